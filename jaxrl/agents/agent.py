"""The interface between the training loop and a learning algorithm."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax

from jaxrl.agents.presets import PRESETS
from jaxrl.core.batch import Transition
from jaxrl.core.env import Env
from jaxrl.core.policy import Policy
from jaxrl.core.struct import Struct, replace_unchecked
from jaxrl.models.objective import resolve_bootstrap_discount
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_count, require_known, require_probability

# The layout of agent states in checkpoints. Release 0.1.0 wrote version 1.
STATE_VERSION = 2

type Metrics = dict[str, jax.Array]


class Spaces(NamedTuple):
    """The properties of an environment from which an agent takes its sizes.

    Attributes:
        observations: The observation space.
        actions: The action space.
        masked: Whether the legal actions vary between states.
    """

    observations: Any
    actions: Any
    masked: bool


class Experience(NamedTuple):
    """The T steps of N environment instances since the last update.

    Attributes:
        moves: The transitions, with arrays [T, N, ...].
        legal: The masks [T, N, A] for `moves.obs`, or None if every action is legal.
        next_legal: The masks [T, N, A] for `moves.next_obs`, or None.
        notes: The second result of `Agent.act`, stacked over the T steps.
    """

    moves: Transition
    legal: jax.Array | None
    next_legal: jax.Array | None
    notes: PyTree


def convert_to_pytree(function: Callable[..., Any]) -> jax.tree_util.Partial:
    """Wrap a function, such as a schedule, as a pytree. A wrapped function is returned as it is."""
    if isinstance(function, jax.tree_util.Partial):
        return function
    return jax.tree_util.Partial(function)


class Agent(Struct):
    """A learning algorithm, whose fields are its hyperparameters. Float fields can be swept.

    The training loop calls `act` for `num_steps` steps of `num_envs` instances, and then `update`.
    A subclass implements `init`, `act`, `update` and `policy` as pure functions.

    Attributes:
        discount: The discount to learn with. By default it is taken from the environment.
        num_envs: The number N of environment instances that step in parallel.
        num_steps: The number T of steps of each instance between updates.
    """

    discount: float | None = None
    num_envs: int = 1
    num_steps: int = 1

    # The names of the scalars that `update` reports.
    metrics: ClassVar[tuple[str, ...]] = ()
    # Whether one trial can shard its instances over devices, with the agent's state replicated.
    is_data_parallel: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is bool and value not in (True, False):
                raise ValueError(f"{field.name} must be True or False, not {value!r}.")
            if field.type == float | None and isinstance(value, str):
                raise ValueError(f"{field.name} must be a number, not {value!r}.")
        require_count(self.num_envs, "num_envs")
        require_count(self.num_steps, "num_steps")
        if self.discount is not None:
            require_probability(self.discount, "discount")

    @classmethod
    def preset(cls, problem: str, **changes: Any) -> Self:
        """Create the agent with hyperparameters that were tuned for a built-in problem.

        Args:
            problem: The name of the environment, as given to `jaxrl.make`.
            **changes: Hyperparameters that override the preset.

        Returns:
            The agent.

        Raises:
            ValueError: If this class has no preset for `problem`.
        """
        presets = PRESETS.get(cls.__name__)
        if not presets:
            raise ValueError(
                f"{cls.__name__} has no presets, so none for problem={problem!r}. Use its defaults."
            )
        require_known(problem, presets, f"{cls.__name__} preset")
        settings = dict(presets[problem])
        if isinstance(changes.get("optimizer"), tuple):  # an Optax instance has a fixed rate
            settings.pop("learning_rate", None)
        return cls(**settings | changes)

    def fit_to_env(self, env: Env, steps: int) -> Self:
        """Validate a run of `steps` steps on `env`, and return the agent with defaults resolved."""
        self.require_supported(env)
        return self.resolve_discount(env)

    def require_supported(self, env: Env) -> None:
        """Raise `ValueError` if the agent cannot learn `env`, whose parameters may be traced."""

    def resolve_discount(self, env: Env) -> Self:
        """Return the agent with `discount` set: to that of `env` if below 1, and else to 0.99."""
        if self.discount is not None:
            return self
        return replace_unchecked(self, {"discount": resolve_bootstrap_discount(self.discount, env)})

    def select_state_version(self, version: int) -> Self:
        """Return the agent whose state has the layout of a checkpoint with this `version`."""
        return self

    @property
    def rows_per_step(self) -> float:
        """The number of observations that the agent processes for one step of all instances."""
        return self.num_envs

    def runs_as_one_kernel(self, env: Env) -> bool:
        """Return whether the training loop is scalar code with no sort, scatter or library call."""
        return False

    def init(self, key: jax.Array, spaces: Spaces) -> PyTree:
        """Create the agent's initial state.

        Args:
            key: A random key.
            spaces: The spaces of the environment.

        Returns:
            The state, which is any pytree of arrays.
        """
        raise NotImplementedError

    def act(
        self,
        state: PyTree,
        key: jax.Array,
        obs: PyTree,
        legal: jax.Array | None,
        progress: jax.Array,
    ) -> tuple[jax.Array, PyTree]:
        """Select an action for each instance, with exploration.

        Args:
            state: The agent's state.
            key: A random key.
            obs: The observations [N, ...].
            legal: The masks [N, A] of legal actions, or None if every action is legal.
            progress: The completed fraction of the run, from 0 to 1.

        Returns:
            The actions [N, ...], and a pytree that `update` receives as `experience.notes`.
        """
        raise NotImplementedError

    def update(
        self, state: PyTree, key: jax.Array, experience: Experience, progress: jax.Array
    ) -> tuple[PyTree, Metrics]:
        """Learn from the steps since the last update.

        Args:
            state: The agent's state.
            key: A random key.
            experience: The steps, with arrays [T, N, ...].
            progress: The completed fraction of the run, from 0 to 1.

        Returns:
            The new state, and a scalar for each name in `metrics`, which is NaN until it is known.
        """
        raise NotImplementedError

    def policy(self, state: PyTree) -> Policy:
        """Return the learned policy, without exploration.

        Args:
            state: The agent's state.

        Returns:
            The policy for the environment that the training loop steps.
        """
        raise NotImplementedError

    def get_snapshot(self, state: PyTree) -> PyTree:
        """Return the part of the state that the training loop reports and saves.

        Args:
            state: The agent's state.

        Returns:
            By default `self.policy(state)`. Tabular agents return their values and visit counts.
        """
        return self.policy(state)
