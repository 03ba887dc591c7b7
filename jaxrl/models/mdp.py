"""The finite model, which is also an environment that samples its transitions."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import Env, draw_index
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.states import States
from jaxrl.core.struct import static
from jaxrl.formats.archive import Arrays, Header, write_archive
from jaxrl.formats.files import PathLike
from jaxrl.formats.pomdp_reader import SUFFIXES
from jaxrl.formats.pomdp_writer import write_pomdp
from jaxrl.models import inputs, labelled_inputs
from jaxrl.models.build import AxisLabels, TransitionTables, build_dense, build_sparse
from jaxrl.models.cassandra import convert_to_cassandra
from jaxrl.models.gymnasium_table import read_gymnasium
from jaxrl.models.inputs import TableLike
from jaxrl.models.matrix_free import MatrixFree
from jaxrl.models.rewards import Rewards, compute_expected_rewards, find_illegal_actions
from jaxrl.models.saving import serialize_model
from jaxrl.models.storage import Storage
from jaxrl.runtime.array_types import Array, PyTree
from jaxrl.runtime.validation import (
    require_count,
    require_known,
    require_memory,
    require_probability,
)

if TYPE_CHECKING:
    from jaxrl.models.objective import Objective

_SETTINGS = ("discount", "horizon", "average", "max_steps")
_OPTIONS = ("states", "actions", "legal", "start", "terminal", *_SETTINGS)
# `reset` samples a group of this many states, and then a state in the group.
_START_GROUP_SIZE = 1024

# `build_dense` or `build_sparse`, followed by its arguments before `is_active`.
type Builder = tuple[Callable[..., TransitionTables], *tuple[object, ...]]


class MDP(Env):
    """A finite model, stored in float64. Build one with a `from_*` method or `jaxrl.tabulate`.

    Attributes:
        transitions: The probabilities of moving to a successor without terminating.
        endings: The probabilities of moving to a successor and terminating, if any are positive.
        outcome_rewards: The reward of each transition, if rewards depend on the successor.
        rewards: The expected rewards [S, A], which are -inf where the action is illegal.
        start: The start distribution [S].
        terminal: The mask [S] of the states in which no action is taken.
        states: The states' numbering and labels.
        actions: The actions' numbering and labels.
        axes: The order of the axes in which R(s, a, s') is given.
        average: Whether the model's objective is the average reward.
    """

    transitions: Storage
    endings: Storage | None
    outcome_rewards: Storage | None
    rewards: Array
    start: Array
    terminal: Array
    states: States
    actions: FiniteSpace = static()
    axes: str = "sas"
    average: bool = False

    def __post_init__(self) -> None:
        if self.discount is not None:
            require_probability(self.discount, "discount")
        if self.horizon is not None:
            require_count(self.horizon, "horizon")
        if self.average and (self.discount, self.horizon) != (None, None):
            raise ValueError(
                "A model with average=True can have no discount and no horizon, but got "
                f"discount={self.discount} and horizon={self.horizon}. Set both to None."
            )

    @classmethod
    def from_dense(
        cls, transitions: TableLike, rewards: TableLike, *, axes: str | None = None, **options: Any
    ) -> Self:
        """Build a model from probabilities [S, A, S] (`axes="sas"`) or [A, S, S] (`axes="ass"`).

        pandas objects are aligned by label, and supply `states` and `actions` if those are omitted.

        Args:
            transitions: The probabilities. Rows within 1e-5 of summing to 1 are normalised.
            rewards: [S], [S, A], or shaped as the transitions. -inf makes an action illegal.
            axes: Required only where S equals A.
            **options: `states` and `actions` (labels), `legal` (a mask [S, A]), `start` (a state,
                a dict or probabilities [S]), `terminal` (states or a mask [S]), `discount`,
                `horizon`, `average` and `max_steps`.

        Returns:
            The validated model, which is stored sparsely if most probabilities are 0.

        Raises:
            ValueError: If a shape, label, probability, reward or option is invalid.
            MemoryError: If the model would not fit in memory.
        """
        if inputs.is_sparse(transitions):
            raise ValueError("The transitions are SciPy sparse matrices: use MDP.from_sparse.")
        if not labelled_inputs.has_labels(transitions):
            transitions = inputs.convert_to_real_array(transitions, "transitions")
        full_shape = labelled_inputs.find_shape(transitions)
        axes = inputs.resolve_dense_axes(full_shape, axes)
        shape = (full_shape[2], full_shape[axes.index("a")])
        transitions, rewards, options = labelled_inputs.align_arguments(
            shape, axes, transitions, rewards, options
        )
        transitions = inputs.convert_to_real_array(transitions, "transitions")
        transitions = transitions.transpose(1, 0, 2) if axes == "ass" else transitions
        if 0 in transitions.strides or isinstance(transitions.base, np.memmap):
            require_memory(8 * transitions.size, f"A dense model of {len(transitions):,} states")
        rewards = inputs.read_rewards(rewards, shape, axes)
        return cls.assemble(shape, (build_dense, transitions), rewards, axes, options)

    @classmethod
    def from_sparse(cls, transitions: TableLike, rewards: TableLike, **options: Any) -> Self:
        """Build a model from SciPy sparse matrices.

        Args:
            transitions: One matrix [S*A, S] with row `s * A + a`, or a list of A matrices [S, S].
                Duplicate entries are summed.
            rewards: [S], [S, A], or in the same form as the transitions.
            **options: As for `from_dense`.

        Returns:
            The validated model.

        Raises:
            ValueError: If a shape, label, probability, reward or option is invalid.
            MemoryError: If the model would not fit in memory.
        """
        matrices = inputs.SparseInput(transitions, "transitions")
        axes = "sas" if hasattr(transitions, "tocsr") else "ass"
        _, rewards, options = labelled_inputs.align_arguments(
            matrices.shape, axes, None, rewards, options
        )
        rewards = inputs.read_rewards(rewards, matrices.shape, axes)
        builder = (build_sparse, matrices.count_entries(), matrices.read_rows)
        return cls.assemble(matrices.shape, builder, rewards, axes, options)

    @classmethod
    def from_gymnasium(cls, env: Any, **options: Any) -> Self:
        """Build a model from a Gymnasium environment's table, start distribution and time limit.

        Args:
            env: An environment with a table `P`, such as a toy-text one.
            **options: As for `from_dense`. They override the environment's values.

        Returns:
            The validated model, with any wrappers that are functions of the reward applied.

        Raises:
            ValueError: If `env` has no valid table, or if a wrapper or subclass may change the
                problem in a way that the table does not show.
        """
        lengths, read_rows, defaults = read_gymnasium(env)
        builder = (build_sparse, lengths, read_rows)
        return cls.assemble(lengths.shape, builder, None, "sas", defaults | options)

    @classmethod
    def assemble(
        cls,
        shape: tuple[int, int],
        builder: Builder,
        rewards: Rewards | None,
        axes: str,
        options: dict[str, Any],
    ) -> Self:
        """Validate the options and build the model, for all the constructors.

        Args:
            shape: (S, A).
            builder: The function that builds the transitions, and its leading arguments.
            rewards: The result of `read_rewards`, or None if the builder's rows have rewards.
            axes: "sas" or "ass".
            options: As for `from_dense`. The dict is modified.
        """
        for name in options:
            require_known(name, _OPTIONS, "option")
        labels = inputs.create_axis_labels(
            shape, options.pop("states", None), options.pop("actions", None)
        )
        legal = inputs.read_legal(options.pop("legal", None), labels)
        legal = legal & ~find_illegal_actions(rewards)
        terminal = inputs.read_terminal(options.pop("terminal", None), labels.states)
        start = inputs.read_start(options.pop("start", None), terminal, labels.states)
        build_tables, *arguments = builder
        tables = build_tables(*arguments, legal & ~terminal[:, None], labels)
        expected_rewards, outcome_rewards = compute_expected_rewards(
            tables, rewards, legal, terminal, labels
        )
        return cls(
            transitions=tables.transitions,
            endings=tables.endings,
            outcome_rewards=outcome_rewards,
            rewards=expected_rewards,
            start=start,
            terminal=terminal,
            states=labels.states,
            actions=labels.actions,
            axes=axes,
            **options,
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy that shares the transitions. Illegal actions remain illegal.

        Args:
            **changes: New `rewards`, `start`, `discount`, `horizon`, `average` or `max_steps`.

        Returns:
            The validated copy.

        Raises:
            ValueError: If a name is not one of those, or if a value is invalid.
        """
        for name in changes:
            require_known(name, ("rewards", "start", *_SETTINGS), "replaceable part")
        if "rewards" in changes:
            labels = AxisLabels(self.states, self.actions)
            rewards = labelled_inputs.align_rewards(changes["rewards"], labels, self.axes)
            rewards = inputs.read_rewards(rewards, labels.shape, self.axes)
            changes["rewards"], changes["outcome_rewards"] = compute_expected_rewards(
                TransitionTables(self.transitions, self.endings),
                rewards,
                self.legal & ~find_illegal_actions(rewards),
                self.terminal,
                labels,
                has_terminal_rewards=bool((self.terminal & ~self.finished).any()),
            )
        if "start" in changes:
            changes["start"] = inputs.read_start(changes["start"], self.terminal, self.states)
        return dataclasses.replace(self, **changes)

    def save(self, path: PathLike) -> None:
        """Write the model to a file that `jaxrl.load` reads.

        Args:
            path: A name that ends in `.mdp` selects Cassandra's format. The default is `.npz`.

        Raises:
            ValueError: If the model is matrix-free, or has illegal actions in Cassandra's format.
        """
        if Path(path).suffix.lower() in SUFFIXES:
            write_pomdp(convert_to_cassandra(self), path)
        else:
            write_archive(path, *self.to_saved())

    def to_saved(self) -> tuple[str, Header, Arrays]:
        """Return the kind, header and arrays of the model's `.npz` file."""
        return "model", *serialize_model(self)

    @property
    def num_states(self) -> int:
        return len(self.states)

    @property
    def num_actions(self) -> int:
        return self.actions.size

    @property
    def is_matrix_free(self) -> bool:
        """Whether the transitions are computed from an environment, and not stored."""
        return isinstance(self.transitions, MatrixFree)

    @property
    def legal(self) -> Array:
        """The mask [S, A] of legal actions."""
        return self.rewards > -np.inf

    @property
    def fallback(self) -> np.ndarray:
        """The action probabilities [S, A] that apply where a policy from a log has no action."""
        return np.asarray(self.legal / self.legal.sum(1, keepdims=True))

    @property
    def finished(self) -> Array:
        """The mask [S] of the states that end the episode on arrival.

        It excludes a terminal state with a reward R(s), which takes one more step to collect it.
        """
        return self.terminal & (self.rewards[:, 0] == 0)

    def apply_pessimism(self, objective: "Objective") -> "MDP":
        """Return the model that `solve` optimises for `objective`. Without a log, it is `self`."""
        return self

    def remove_pessimism(self) -> "MDP":
        """Return the model that learners sample and `evaluate` scores."""
        return self

    def evaluate_held_out(self, objective: "Objective", actions: np.ndarray) -> Any:
        """Return the `HeldOut` of action indices [S] or [T, S]; None, as this model has no log."""
        return None

    def ending_probabilities(self) -> np.ndarray:
        """Return the probability [S, A] that the episode terminates after each action."""
        if self.endings:
            probabilities = self.endings.compute_row_sums()
        else:
            probabilities = np.zeros(self.rewards.shape)
        probabilities[self.terminal] = 1
        return probabilities

    @property
    def observation_space(self) -> FiniteSpace:
        return self.states.space

    @property
    def action_space(self) -> FiniteSpace:
        return self.actions

    def reset(self, key: jax.Array) -> jax.Array:
        # One float32 sample cannot distinguish millions of states, so two are used.
        num_states = len(self.start)
        padded = jnp.pad(jnp.asarray(self.start), (0, -num_states % _START_GROUP_SIZE))
        has_groups = num_states > _START_GROUP_SIZE
        groups = padded.reshape(-1, _START_GROUP_SIZE) if has_groups else self.start[None]
        group_key, state_key = jax.random.split(key)
        group = draw_index(group_key, groups.sum(1))
        return group * _START_GROUP_SIZE + draw_index(state_key, jnp.asarray(groups)[group])

    def step(
        self, key: jax.Array, state: jax.Array, action: PyTree
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        action = self.actions.number(self.actions.pack(action))
        rewards = jnp.asarray(self.rewards)
        terminal = jnp.asarray(self.terminal)
        successors, weights = self.transitions.get_row(state, action)
        if self.endings:
            _, ending_weights = self.endings.get_row(state, action)
            weights = jnp.concatenate([weights, ending_weights])
        is_ending, entry = divmod(draw_index(key, weights), len(successors))
        successor = successors[entry]
        reward = rewards[state, action]
        is_empty_row = terminal[state] | (reward == -jnp.inf)
        if self.outcome_rewards:
            _, entry_rewards = self.outcome_rewards.get_row(state, action)
            reward = jnp.where(is_empty_row, reward, entry_rewards[entry])
        terminated = is_empty_row | jnp.asarray(self.finished)[successor] | (is_ending == 1)
        return jnp.where(is_empty_row, state, successor), reward.astype(jnp.float32), terminated

    def observe(self, state: jax.Array) -> jax.Array:
        return self.states.elements(jnp.asarray(state, jnp.int32))

    def legal_actions(self, state: jax.Array) -> jax.Array:
        return jnp.asarray(self.rewards)[state] > -jnp.inf

    def __repr__(self) -> str:
        storage_name = type(self.transitions).__name__.lower().replace("free", "-free")
        return (
            f"MDP({self.num_states:,} states, {self.num_actions:,} actions, "
            f"{storage_name}{format_settings(self, _SETTINGS)})"
        )


def format_settings(model: Env, names: Iterable[str]) -> str:
    """Return ", name=value" for each of the named attributes that is neither None nor False."""
    items = ((name, getattr(model, name)) for name in names)
    return "".join(
        f", {name}={value}" for name, value in items if value is not None and value is not False
    )
