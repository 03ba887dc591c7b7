"""The compiled loop that the iterative methods share: update the values, then back them up."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.models.dense import Dense
from jaxrl.models.sparse import Sparse
from jaxrl.models.storage import allocate_aligned, copy_aligned
from jaxrl.planning.bellman import (
    Model,
    apply_screened_backup,
    backup,
    compute_min_max,
    compute_relative_error,
    compute_residual,
)
from jaxrl.planning.checkpointer import SolverCheckpoint, export_attributes
from jaxrl.runtime.array_types import Array, ArrayLike, PyTree

# The maximum number of iterations in one call of `run_iterations`.
MAX_CHUNK_ITERATIONS = 256
# The maximum number of sweeps in one partial policy evaluation.
MAX_SWEEPS = 32
SUMMARY_SIZE = 5

# The field of `IterationState` for each checkpoint key.
_SAVED_FIELDS = {
    "last_values": "values",
    "last_backed_up": "backed_up",
    "last_actions": "actions",
    "last_ceiling": "q_upper_bounds",
    "last_summary": "packed_summary",
}


@dataclasses.dataclass(frozen=True)
class BackupSummary:
    """Named access to a backup's statistics, which share one array to reach the host in one copy.

    Attributes:
        packed: The statistics along the first axis, in the order below.
        min_change: The minimum of TV - V.
        max_change: The maximum of TV - V.
        max_abs_value: The maximum of |V| and |TV|.
        changed_fraction: The fraction of states whose greedy action changed.
        backup_count: The number of backups so far.
    """

    packed: Array | list[float]

    min_change = property(lambda self: self.packed[0])
    max_change = property(lambda self: self.packed[1])
    max_abs_value = property(lambda self: self.packed[2])
    changed_fraction = property(lambda self: self.packed[3])
    backup_count = property(lambda self: self.packed[4])


class IterationState(NamedTuple):
    """An iterate and its Bellman backup.

    Attributes:
        values: V, shape [S].
        backed_up: TV, shape [S].
        actions: The greedy actions, shape [S].
        q_upper_bounds: For large dense storage, upper bounds on Q, shape [S, A].
        packed_summary: The array of a `BackupSummary`, shape [SUMMARY_SIZE].
    """

    values: Array
    backed_up: Array
    actions: Array
    q_upper_bounds: Array | None
    packed_summary: Array

    @property
    def summary(self) -> BackupSummary:
        """The statistics of the backup."""
        return BackupSummary(self.packed_summary)

    def to_checkpoint(self) -> SolverCheckpoint:
        """Copy the fields to the host, under their checkpoint keys."""
        return export_attributes(self, _SAVED_FIELDS)

    @classmethod
    def from_checkpoint(cls, checkpoint: SolverCheckpoint) -> "IterationState":
        """Return the state that `to_checkpoint` exported."""
        fields: dict[str, Any] = {name: checkpoint.get(key) for key, name in _SAVED_FIELDS.items()}
        return cls(**fields)


# Maps (model, state, residual target, state ordering) to the values [S] to back up next.
type UpdateRule = Callable[[Model, IterationState, jax.Array, PyTree], Array]


def create_iteration_state(model: Model, values: np.ndarray) -> IterationState:
    """Return the state whose first backup is of `values` [S]. It uses NumPy to avoid compiling."""
    dtype = model.rewards.dtype
    is_screened = isinstance(model.transitions, Dense) and not model.transitions.is_small
    return IterationState(
        values=allocate_aligned(values.shape, dtype),
        backed_up=copy_aligned(values, dtype),
        actions=allocate_aligned(values.shape, np.int32),
        q_upper_bounds=model.rewards if is_screened else None,
        packed_summary=np.zeros(SUMMARY_SIZE, dtype),
    )


def apply_backup(model: Model, previous: IterationState, values: Array) -> IterationState:
    """Return the state for `values` [S], the iterate that follows `previous`."""
    q_bounds = previous.q_upper_bounds
    if q_bounds is None:
        backed_up, actions = backup(model, values)
    else:
        increase = (values - previous.values).max()
        increase = model.discount * jnp.where(model.can_end, jnp.maximum(increase, 0), increase)
        relative_error = compute_relative_error(model.transitions, values.dtype)
        relative_error += model.transitions.sum_error
        margin = 2 * relative_error * (previous.summary.max_abs_value + abs(values).max())
        q_bounds = q_bounds + (increase + margin)
        q_bounds = jnp.where(q_bounds > -jnp.inf, jnp.nextafter(q_bounds, jnp.inf), q_bounds)
        backed_up, actions, q_bounds = apply_screened_backup(model, values, q_bounds)
    max_abs_value = jnp.maximum(abs(values), abs(backed_up)).max()
    changed_fraction = (actions != previous.actions).mean(dtype=values.dtype)
    min_change, max_change = compute_min_max(backed_up - values)
    backup_count = previous.summary.backup_count + 1
    summary = jnp.stack([min_change, max_change, max_abs_value, changed_fraction, backup_count])
    return IterationState(values, backed_up, actions, q_bounds, summary)


def clamp_residual_target(model: Model, state: IterationState, target: ArrayLike) -> jax.Array:
    """Return `target`, raised if necessary to the rounding error of one backup."""
    relative_error = compute_relative_error(model.transitions, state.values.dtype)
    return jnp.maximum(target, relative_error * state.summary.max_abs_value)


class _IterationCarry(NamedTuple):
    state: IterationState
    residuals: jax.Array
    iteration_count: ArrayLike
    should_continue: ArrayLike


def run_iterations(
    model: Model,
    update_values: UpdateRule,
    state: IterationState,
    target: ArrayLike,
    max_iterations: ArrayLike,
    state_ordering: PyTree = None,
) -> tuple[IterationState, jax.Array]:
    """Iterate at least once, until the residual is at most `target`.

    Args:
        model: The model to solve.
        update_values: The method's update rule.
        state: The state to continue from.
        target: The residual at which to stop.
        max_iterations: At most `MAX_CHUNK_ITERATIONS`.
        state_ordering: Passed to `update_values`. Only Gauss-Seidel uses it.

    Returns:
        The last state, and the residuals [MAX_CHUNK_ITERATIONS], padded with NaN.
    """

    def run_iteration(carry: _IterationCarry) -> _IterationCarry:
        previous, residuals, count, _ = carry
        clamped_target = clamp_residual_target(model, previous, target)
        values = jax.lax.cond(
            previous.summary.backup_count > 0,
            lambda: update_values(model, previous, clamped_target, state_ordering),
            lambda: previous.backed_up,
        )
        state = apply_backup(model, previous, values)
        summary = state.summary
        residual = compute_residual(summary.min_change, summary.max_change, model.can_end)
        is_above_target = residual > clamp_residual_target(model, state, target)
        should_continue = is_above_target & jnp.less(count + 1, max_iterations)
        return _IterationCarry(state, residuals.at[count].set(residual), count + 1, should_continue)

    residuals = jnp.full(MAX_CHUNK_ITERATIONS, jnp.nan, state.values.dtype)
    initial = _IterationCarry(state, residuals, 0, True)
    final = jax.lax.while_loop(lambda carry: carry.should_continue, run_iteration, initial)
    return final.state, final.residuals


def get_backed_up_values(
    model: Model, state: IterationState, target: jax.Array, state_ordering: None
) -> Array:
    """Return TV, which is the update rule of value iteration."""
    return state.backed_up


class _SweepCarry(NamedTuple):
    previous: Array
    correction: Array
    sweep_count: ArrayLike


def evaluate_policy_partially(
    model: Model, state: IterationState, target: jax.Array, state_ordering: None
) -> Array:
    """Apply the update rule of modified policy iteration (Puterman and Shin, 1978).

    Sweeps under the greedy policy solve x = (TV - V) + discount * P x for a correction x, and
    become more numerous as fewer actions change. x is scaled to about 1, so float32 suffices: the
    backup that follows certifies the result.
    """
    compute_expectation = model.transitions.restrict_in_float32(state.actions)
    min_change = state.summary.min_change
    max_change = state.summary.max_change
    changed_fraction = state.summary.changed_fraction
    residual = compute_residual(min_change, max_change, model.can_end)
    relative_target = jnp.maximum(target / residual / 2, jnp.clip(changed_fraction, 4e-6, 0.1))
    # A change common to all states is omitted, because the final extrapolation accounts for it.
    is_extrapolated = residual < jnp.maximum(max_change, -min_change)
    common_change = jnp.where(is_extrapolated, (min_change + max_change) / 2, 0)
    change = ((state.backed_up - state.values - common_change) / residual).astype(jnp.float32)
    # Sparse sweeps are so cheap that convergence is tested only after every second one.
    stride = 2 if isinstance(model.transitions, Sparse) else 1

    def run_sweeps(carry: _SweepCarry) -> _SweepCarry:
        correction = carry.correction
        for _ in range(stride):
            previous = correction
            correction = change + jnp.float32(model.discount) * compute_expectation(previous)
        return _SweepCarry(previous, correction, carry.sweep_count + stride)

    def should_continue(carry: _SweepCarry) -> jax.Array:
        previous, correction, count = carry
        sweep_residual = compute_residual(*compute_min_max(correction - previous), model.can_end)
        # The next backup contracts the residual like one more sweep.
        predicted_residual = sweep_residual ** (1 + 1 / jnp.maximum(count, 1))
        is_first = jnp.equal(count, 0)
        return is_first | (predicted_residual > relative_target) & jnp.less(count, MAX_SWEEPS)

    final = jax.lax.while_loop(should_continue, run_sweeps, _SweepCarry(change, change, 0))
    return state.values + jnp.where(residual > 0, residual * final.correction, 0)
