"""A replay buffer, and the base class of the agents that learn from one."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl.agents.agent import Experience, Spaces
from jaxrl.agents.deep.base import DeepAgent
from jaxrl.agents.deep.batches import flatten_steps
from jaxrl.agents.deep.features import create_dummy_observation
from jaxrl.backend.dispatch import select_by_platform
from jaxrl.backend.fusion import run_as_opaque_call
from jaxrl.backend.indexing import take_rows
from jaxrl.core.batch import Transition
from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.keys import draw_bounded_integers
from jaxrl.runtime.array_types import ArrayLike, PyTree
from jaxrl.runtime.validation import require_count, require_positive, require_probability


class ReplayBatch(NamedTuple):
    """B transitions of k <= `n_step` steps, with TD targets `reward` + `discount` * V(`next_obs`).

    Attributes:
        obs: The first observations [B, ...].
        legal: Their masks [B, A] of legal actions, or None.
        raw_action: The first actions [B] or [B, D], as samples of the policy's distribution.
        reward: The discounted sums [B] of the k rewards.
        discount: The agent's discount to the power k [B], or 0 after a termination.
        next_obs: The observations [B, ...] after the k steps.
        next_legal: Their masks [B, A] of legal actions, or None.
    """

    obs: PyTree
    legal: jax.Array | None
    raw_action: jax.Array
    reward: jax.Array
    discount: jax.Array
    next_obs: PyTree
    next_legal: jax.Array | None


class ReplayBuffer(NamedTuple):
    """A ring buffer of steps, ordered by time and then by instance.

    Attributes:
        rows: The steps [C, ...], with the raw actions as `notes`.
        write_index: The row at which the next step is written.
        size: The number of filled rows.
    """

    rows: Experience
    write_index: jax.Array
    size: jax.Array

    @property
    def capacity(self) -> int:
        """The number C of rows."""
        return len(self.rows.moves.reward)

    def add_steps(self, experience: Experience) -> "ReplayBuffer":
        """Store steps [T, N] whose `notes` are raw actions. T * N must divide the capacity."""
        transitions: Any = experience.moves
        new_rows = flatten_steps(experience._replace(moves=transitions._replace(action=None)))
        row_count = len(new_rows.moves.reward)

        def write_column(old: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(
                old, new.astype(old.dtype), self.write_index, 0, allow_negative_indices=False
            )

        write_index = (self.write_index + row_count) % self.capacity
        size = jnp.minimum(self.size + row_count, self.capacity)
        rows = run_as_opaque_call(lambda: jax.tree.map(write_column, self.rows, new_rows))
        return ReplayBuffer(rows, write_index, size)

    def sample(
        self, key: jax.Array, batch_size: int, num_envs: int, n_step: int, discount: ArrayLike
    ) -> ReplayBatch:
        """Sample n-step transitions uniformly, with replacement.

        Args:
            key: A random key.
            batch_size: The number B of transitions.
            num_envs: The number of rows between consecutive steps of one instance.
            n_step: The number of steps in a transition, unless its episode ends sooner.
            discount: The discount per step.
        """
        min_age = (n_step - 1) * num_envs
        ages = draw_bounded_integers(key, (batch_size,), self.size - min_age) + min_age
        first = (self.write_index - 1 - ages) % self.capacity
        last = first
        transitions: Any = self.rows.moves
        reward = take_rows(transitions.reward, first)
        weight = discount * jnp.ones(batch_size, jnp.float32)
        for _ in range(n_step - 1):
            ended = take_rows(transitions.terminated, last) | take_rows(transitions.truncated, last)
            last = jnp.where(ended, last, (last + num_envs) % self.capacity)
            reward += jnp.where(ended, 0, weight * take_rows(transitions.reward, last))
            weight = jnp.where(ended, weight, weight * discount)

        def gather_rows(column: PyTree, indices: jax.Array) -> PyTree:
            return jax.tree.map(lambda x: take_rows(x, indices), column)

        return ReplayBatch(
            obs=gather_rows(transitions.obs, first),
            legal=gather_rows(self.rows.legal, first),
            raw_action=gather_rows(self.rows.notes, first),
            reward=reward,
            discount=jnp.where(gather_rows(transitions.terminated, last), 0, weight),
            next_obs=gather_rows(transitions.next_obs, last),
            next_legal=gather_rows(self.rows.next_legal, last),
        )


class ReplayAgent(DeepAgent):
    """The base class of agents that learn from a replay buffer.

    Attributes:
        buffer_size: The capacity in steps, rounded up to a multiple of `num_envs * num_steps`.
        batch_size: The number of transitions in each gradient step.
        learning_starts: The number of steps before the first gradient step.
        gradient_steps: The number of gradient steps after every `num_envs * num_steps` steps.
        n_step: The number of rewards that are summed before bootstrapping.
        tau: The fraction by which an update moves a target network towards the online network.
        normalize_rewards: Whether values are learned in units of the largest absolute reward.
    """

    buffer_size: int = 100_000
    batch_size: int = 128
    learning_starts: float = 1000
    gradient_steps: int = 1
    n_step: int = 1
    tau: float = 0.005
    normalize_rewards: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("buffer_size", "batch_size", "gradient_steps", "n_step"):
            require_count(getattr(self, name), name)
        require_positive(self.learning_starts, "learning_starts", allow_zero=True)
        require_positive(self.tau, "tau")
        require_probability(self.tau, "tau")
        required_sizes = {
            "batch_size": self.batch_size,
            "num_envs * num_steps": self.num_envs * self.num_steps,
            "num_envs * n_step": self.num_envs * self.n_step,
        }
        for name, size in required_sizes.items():
            if size > self.buffer_size:
                raise ValueError(
                    f"{name} ({size:,}) is larger than buffer_size ({self.buffer_size:,}). "
                    "Increase buffer_size."
                )
        if self.buffer_size > 2**30:
            raise ValueError(f"buffer_size ({self.buffer_size:,}) is above the limit of 2^30.")

    @property
    def rows_per_step(self) -> float:
        return self.num_envs + self.batch_size * self.gradient_steps / self.num_steps

    def fit_to_env(self, env: Env, steps: int) -> Self:
        agent = super().fit_to_env(env, steps)
        if steps < self.learning_starts:
            message = f"The run ends before learning_starts ({self.learning_starts:,.0f} steps)."
            warnings.warn(message, stacklevel=2)
        return agent

    def create_replay_buffer(self, spaces: Spaces) -> ReplayBuffer:
        """Return an empty buffer for an environment with these `spaces`."""
        actions = spaces.actions
        obs = create_dummy_observation(spaces.observations)
        flag = np.zeros(1, bool)
        reward = np.zeros(1, np.float32)
        legal = np.zeros((1, actions.size), bool) if spaces.masked else None
        if isinstance(actions, FiniteSpace):
            raw_action = np.zeros(1, np.int32)
        else:
            raw_action = np.zeros((1, actions.low.size), np.float32)
        row = Experience(Transition(obs, None, reward, obs, flag, flag), legal, legal, raw_action)  # type: ignore[arg-type]
        rows_per_update = self.num_envs * self.num_steps
        capacity = -(-self.buffer_size // rows_per_update) * rows_per_update

        def allocate_column(x: np.ndarray) -> jax.Array:
            return jnp.zeros((capacity, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))

        return ReplayBuffer(jax.tree.map(allocate_column, row), jnp.int32(0), jnp.int32(0))

    def is_learning(self, replay: ReplayBuffer, warmup_steps: jax.Array) -> jax.Array:
        """Return whether no `warmup_steps` remain and `replay` holds an n-step transition."""
        return (warmup_steps <= 0) & (replay.size >= self.n_step * self.num_envs)

    def run_gradient_steps[Carry](
        self, train_step: Callable[[jax.Array, Carry], Carry], carry: Carry, is_learning: jax.Array
    ) -> Carry:
        """Apply `carry = train_step(index, carry)` `gradient_steps` times if `is_learning`."""

        def run_dynamic_loop() -> PyTree:
            # A loop of no iterations skips the work; a `cond` would copy the buffer.
            step_count = jnp.where(is_learning, jnp.int32(self.gradient_steps), 0)
            return jax.lax.fori_loop(jnp.int32(0), step_count, train_step, carry)

        def run_masked_loop() -> PyTree:
            # With a fixed trip count, an accelerator does not wait for the host.
            steps = jnp.arange(self.gradient_steps, dtype=jnp.int32)
            result, _ = jax.lax.scan(lambda old, step: (train_step(step, old), None), carry, steps)
            return jax.tree.map(lambda new, old: jnp.where(is_learning, new, old), result, carry)

        result: Carry = select_by_platform(cpu=run_dynamic_loop, default=run_masked_loop)
        return result

    def update_target(
        self, target_params: PyTree, params: PyTree, is_due: ArrayLike = True
    ) -> PyTree:
        """Return `tau` * `params` + (1 - `tau`) * `target_params` if `is_due`, else the latter."""
        return run_as_opaque_call(
            lambda: optax.incremental_update(params, target_params, self.tau * is_due)
        )

    def sample_batch(self, replay: ReplayBuffer, key: jax.Array) -> ReplayBatch:
        """Sample `batch_size` transitions of up to `n_step` steps from `replay`."""
        discount = self.discount
        assert discount is not None
        return run_as_opaque_call(
            lambda: replay.sample(key, self.batch_size, self.num_envs, self.n_step, discount)
        )
