"""Backward induction over a finite horizon, for the optimal policy or a given one."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.indexing import set_row
from jaxrl.backend.precision import get_machine_epsilon
from jaxrl.models.storage import allocate_aligned, storage_jit
from jaxrl.planning.bellman import (
    Model,
    action_values,
    compute_min_max,
    compute_relative_error,
    compute_residual,
    get_underflow_bound,
    require_finite,
)
from jaxrl.planning.checkpointer import SolverCheckpoint
from jaxrl.planning.host_loop import Convergence, Solver, SolverOutput, run_solver
from jaxrl.planning.iteration import (
    BackupSummary,
    IterationState,
    apply_backup,
    create_iteration_state,
)
from jaxrl.planning.stopping_rule import SolverOptions, StopReason
from jaxrl.runtime.array_types import Array, ArrayLike
from jaxrl.runtime.validation import require_memory

# A compiled chunk reads about this many bytes of the model.
_CHUNK_BYTES = 2**30
# It returns at most this many stages, and this many values.
_MAX_CHUNK_STAGES = 256
_MAX_CHUNK_VALUES = 2**19


def run_backward_induction(
    model: Model,
    horizon: int,
    final_values: np.ndarray,
    options: SolverOptions,
    policy: np.ndarray | None = None,
) -> SolverOutput:
    """Compute V_t = max_a (r + discount * P V_{t+1}) for t = T - 1, ..., 0.

    Args:
        model: The model to solve.
        horizon: The number of steps T.
        final_values: V_T, shape [S].
        options: The stopping criteria and callbacks.
        policy: Action indices [T, S] or probabilities [T, S, A] to follow instead of maximising.

    Returns:
        The values [T + 1, S] and actions [T, S]. After an early stop, the missing stages repeat
        the earliest computed one, and the error bound is infinite.
    """
    solver = BackwardInductionSolver(model, horizon, final_values, options, policy)
    return solver.build_output(run_solver(solver, options))


class BackwardInductionSolver(Solver):
    """Computes one compiled chunk of stages in each step, from the last stage to the first."""

    def __init__(
        self,
        model: Model,
        horizon: int,
        final_values: np.ndarray,
        options: SolverOptions,
        policy: np.ndarray | None,
    ) -> None:
        state_count = len(final_values)
        description = f"A horizon of {horizon:,} over {state_count:,} states"
        require_memory(12 * state_count * (horizon + 1), description)
        self._model = model
        self._horizon = horizon
        self._options = options
        self._policy = policy
        self._values = allocate_aligned((horizon + 1, state_count))
        self._values[horizon] = final_values
        self._actions = np.empty((horizon, state_count), np.int32)
        self._residuals = np.empty(horizon)
        capacity = min(
            _CHUNK_BYTES // model.transitions.sweep_bytes, _MAX_CHUNK_VALUES // state_count
        )
        self._capacity = int(np.clip(capacity, 1, _MAX_CHUNK_STAGES))
        self._relative_error = compute_relative_error(model.transitions, np.float64)
        self._relative_error += 0 if policy is None else 2.0**-52 * model.rewards.shape[1]
        self._state = create_iteration_state(model, final_values)
        # The earliest computed stage, its error, and the largest error of any stage.
        self._earliest_stage = horizon
        self._stage_error = 0.0
        self._error_bound = 0.0
        # The stages, values and actions of a chunk that has not been copied into the tables.
        self._pending_chunk: tuple[slice, np.ndarray, np.ndarray] | None = None

    @property
    def iteration_count(self) -> int:
        return self._horizon - self._earliest_stage

    @property
    def needs_first_step(self) -> bool:
        return self._earliest_stage > 0 and self.iteration_count < self._options.max_iterations

    def run_step(self) -> float:
        remaining_count = self._options.max_iterations - self.iteration_count
        max_stages = int(min(self._earliest_stage, self._capacity, remaining_count))
        chunk = _run_stages(
            self._model, self._state, max_stages, self._slice_policy(), self._capacity
        )
        self._state = chunk.state
        # The previous chunk is copied while the device computes this one.
        self._store_pending_chunk()
        count = int(chunk.stage_count)
        values = np.asarray(chunk.values)[:count]
        actions = np.asarray(chunk.actions)[:count]
        packed_summaries = np.asarray(chunk.packed_summaries)[:count]
        require_finite(values[-1])
        stage = self._earliest_stage - count
        stages = slice(stage, self._earliest_stage)
        self._pending_chunk = (stages, values[::-1], actions[::-1])
        summaries = BackupSummary(packed_summaries.T)
        residuals = np.maximum(abs(summaries.min_change), abs(summaries.max_change))
        self._residuals[stages] = residuals[::-1]
        errors = self._relative_error * summaries.max_abs_value.astype(float)
        if chunk.is_stationary and stage:
            self._store_pending_chunk()
            summary = BackupSummary(packed_summaries[-1].tolist())
            errors = np.concatenate([errors, self._extrapolate_stages(stage, summary, errors[-1])])
            stage = 0
        self._accumulate_errors(errors)
        self._earliest_stage = stage
        return float(self._residuals[stage])

    def check_convergence(self) -> Convergence:
        return Convergence.IN_PROGRESS if self._earliest_stage else Convergence.CONVERGED

    def finalize_result(self, stopped_by: StopReason | None) -> StopReason | None:
        if stopped_by or self._options.is_converged(self._error_bound, self._error_bound):
            return stopped_by
        return StopReason.ROUNDING

    def export_state(self) -> SolverCheckpoint:
        self._store_pending_chunk()
        return self._state.to_checkpoint() | {
            "values": self._values[self._earliest_stage :],
            "actions": self._actions[self._earliest_stage :],
            "residuals": self._residuals[self._earliest_stage :],
            "errors": np.array([self._stage_error, self._error_bound]),
        }

    def restore_state(self, checkpoint: SolverCheckpoint) -> None:
        self._earliest_stage = self._horizon - len(checkpoint["actions"])
        self._values[self._earliest_stage :] = checkpoint["values"]
        self._actions[self._earliest_stage :] = checkpoint["actions"]
        self._residuals[self._earliest_stage :] = checkpoint["residuals"]
        self._stage_error, self._error_bound = checkpoint["errors"].tolist()
        self._state = IterationState.from_checkpoint(checkpoint)

    def build_output(self, stopped_by: StopReason | None) -> SolverOutput:
        """Return the result, with any missing stages filled from the earliest computed one."""
        self._store_pending_chunk()
        if stage := self._earliest_stage:
            self._values[:stage] = self._values[stage]
            self._actions[:stage] = self._actions[stage]
        return SolverOutput(
            values=self._values,
            actions=self._actions,
            error_bound=np.inf if stage else self._error_bound,
            residuals=self._residuals[stage:][::-1],
            method="backward_induction",
            stopped_by=stopped_by,
        )

    def _slice_policy(self) -> np.ndarray | None:
        """Return the policy's tables for the next chunk, latest first."""
        if self._policy is None:
            return None
        # A stationary policy is broadcast over time, so one table is transferred for each chunk.
        table_count = 1 if self._policy.strides[0] == 0 else self._capacity
        return self._policy[np.maximum(self._earliest_stage - 1 - np.arange(table_count), 0)]

    def _store_pending_chunk(self) -> None:
        if self._pending_chunk is not None:
            stages, values, actions = self._pending_chunk
            self._values[stages] = values
            self._actions[stages] = actions
            self._pending_chunk = None

    def _accumulate_errors(self, rounding_errors: np.ndarray) -> None:
        """Propagate the error through stages that add `rounding_errors`, latest first."""
        growth = self._model.discount * (1 + self._model.transitions.sum_error)
        underflow_bound = get_underflow_bound()
        error = self._stage_error
        bound = self._error_bound
        for rounding_error in rounding_errors.tolist():
            error = growth * error + rounding_error + underflow_bound
            bound = max(bound, error)
        self._stage_error = error
        self._error_bound = bound

    def _extrapolate_stages(
        self, stage: int, summary: BackupSummary, rounding_error: float
    ) -> np.ndarray:
        """Fill the stages before `stage`, whose backup changed all values by the same amount.

        Each earlier stage adds that amount, discounted once more. Returns the error that each
        adds, latest first.
        """
        model = self._model
        common_change = 0.0 if model.can_end else (summary.min_change + summary.max_change) / 2
        changes = common_change * model.discount ** np.arange(1.0, stage + 1)
        shifts = changes.cumsum()
        np.add(self._values[stage], shifts[::-1, None], out=self._values[:stage])
        require_finite(self._values[0])
        self._actions[:stage] = self._actions[stage]
        self._residuals[:stage] = abs(changes)[::-1]
        deviation = max(summary.max_change - common_change, common_change - summary.min_change)
        drift = (model.transitions.sum_error + 2.0**-50) * (abs(shifts) + abs(common_change))
        addition_error = 2 * get_machine_epsilon() * summary.max_abs_value
        return deviation + rounding_error + drift + addition_error


class _Chunk(NamedTuple):
    """The last iterate, and the results of `stage_count` stages, latest first and padded."""

    state: IterationState
    stage_count: Array | int
    values: jax.Array
    actions: jax.Array
    packed_summaries: jax.Array
    is_stationary: ArrayLike


@functools.partial(storage_jit, static_argnums=4)
def _run_stages(
    model: Model, state: IterationState, max_stages: int, policy: jax.Array | None, capacity: int
) -> _Chunk:
    """Run up to `max_stages` stages, ending early once they differ only by a constant."""
    relative_error = compute_relative_error(model.transitions, state.values.dtype)

    def run_stage(chunk: _Chunk) -> _Chunk:
        state = chunk.state
        index = jnp.asarray(chunk.stage_count)
        is_stationary: ArrayLike = False
        if policy is None:
            state = apply_backup(model, state, state.backed_up)
            low = state.summary.min_change
            high = state.summary.max_change
            residual = jnp.where(model.can_end, compute_residual(low, high, True), (high - low) / 2)
            is_stationary = residual <= relative_error * state.summary.max_abs_value
        else:
            state = _apply_policy_backup(model, state, policy[jnp.minimum(index, len(policy) - 1)])
        return _Chunk(
            state=state,
            stage_count=index + 1,
            values=set_row(chunk.values, index, state.backed_up),
            actions=set_row(chunk.actions, index, state.actions),
            packed_summaries=set_row(chunk.packed_summaries, index, state.packed_summary),
            is_stationary=is_stationary,
        )

    def should_continue(chunk: _Chunk) -> jax.Array:
        return jnp.less(chunk.stage_count, max_stages) & jnp.invert(chunk.is_stationary)

    values, actions, packed_summaries = (
        jnp.zeros((capacity, len(row)), row.dtype)
        for row in (state.backed_up, state.actions, state.packed_summary)
    )
    initial = _Chunk(state, 0, values, actions, packed_summaries, False)
    return jax.lax.while_loop(should_continue, run_stage, initial)


def _apply_policy_backup(model: Model, state: IterationState, policy: jax.Array) -> IterationState:
    """Back up under action indices [S] or probabilities [S, A]."""
    next_values = state.backed_up
    q = action_values(model, next_values)
    if policy.ndim == 1:
        policy = policy[:, None] == jnp.arange(q.shape[1])
    terms = jnp.where(policy > 0, policy * q, 0)
    values = terms.sum(1)
    max_abs_value = jnp.maximum(abs(terms).sum(1), abs(next_values)).max()
    statistics = jnp.stack([*compute_min_max(values - next_values), max_abs_value])
    packed_summary = jnp.asarray(state.packed_summary).at[: len(statistics)].set(statistics)
    return state._replace(backed_up=values, packed_summary=packed_summary)
