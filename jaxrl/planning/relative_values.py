"""Relative value iteration and policy iteration for the average reward.

For any h, the optimal gain of a closed set of states lies between the minimum and the maximum of
Th - h over that set (Odoni, 1969).
"""

import array
import dataclasses
import functools
import zlib

import jax
import numpy as np

from jaxrl.backend.precision import get_machine_epsilon
from jaxrl.models.storage import Storage, storage_jit
from jaxrl.planning.bellman import backup, require_finite
from jaxrl.planning.checkpointer import SolverCheckpoint, export_attributes, restore_attributes
from jaxrl.planning.iterative_solver import (
    MODIFIED_POLICY_ITERATION,
    POLICY_ITERATION,
    VALUE_ITERATION,
)
from jaxrl.planning.linear import MAX_DENSE_STATES, ChainSolver, is_banded
from jaxrl.planning.precise import Budget, bracket_gains
from jaxrl.planning.tasks import Task
from jaxrl.runtime.array_types import Array

# Sweeps take this fraction of a full step, without which a periodic chain would never converge.
_DAMPING = 0.8
_MIN_SWEEPS = 6
_MAX_SWEEPS = 48
# Linear solves use a discount of 1 minus this, so that a multichain policy has a unique solution.
_DISCOUNT_GAP = 1e-11
# "auto" switches method if the best residual has not halved in this many iterations.
_MAX_STALLED_ITERATIONS = {MODIFIED_POLICY_ITERATION: 2, POLICY_ITERATION: 40}
# The solver has stalled after this many such iterations within this factor of the rounding error.
_MAX_ITERATIONS_NEAR_FLOOR = 12
_NEAR_FLOOR_FACTOR = 1000
# Policy iteration has stalled after this many repeated policies without halving the best residual:
# with a direct solver available, and with iterative solves alone.
_MAX_REPEATS_DIRECT = 12
_MAX_REPEATS_ITERATIVE = 200

# The attribute for each checkpoint key.
_SAVED_ATTRIBUTES = {
    "method": "method",
    "values": "values",
    "actions": "actions",
    "residuals": "residuals",
    "_change": "_centred_change",
    "_sweeps": "_sweep_count",
    "_best": "_best_residual",
    "_best_at": "_best_iteration",
    "_switched_at": "_switch_iteration",
    "_policy_hashes": "_policy_hashes",
}

_compiled_backup = storage_jit(backup)


class RelativeValueSolver:
    """Brackets the optimal gain of each of G closed sets of states. Requires a float64 scope.

    Attributes:
        groups: Each state's set [S], from 0 to G - 1, or G if it is in none. A scalar 0 means that
            all states form one set.
        values: The relative values h, shape [S].
        actions: The greedy actions, shape [S].
        low: A proven lower bound [G] on each set's optimal gain, and on the gain of `actions`.
        high: A proven upper bound [G].
        rounding_error: The part of either bound that accounts for rounding.
        residuals: Half the width of the widest bracket, after each iteration.
        has_brackets: Whether a step has set `low` and `high`, which a checkpoint does not hold.
    """

    def __init__(
        self,
        task: Task,
        method: str = "auto",
        groups: np.ndarray | None = None,
        group_count: int = 1,
    ) -> None:
        self.task = task
        self.model = task.build_model(1.0)
        self.groups = np.zeros((), np.int32) if groups is None else groups
        self._group_count = group_count
        state_count = len(task.rewards)
        is_direct = state_count <= MAX_DENSE_STATES or is_banded(task.transitions)
        self.is_adaptive = method == "auto"
        self.method = method
        if self.is_adaptive:
            self.method = POLICY_ITERATION if is_direct else MODIFIED_POLICY_ITERATION
        self.values = np.zeros(state_count)
        self.residuals = array.array("d")
        self.has_brackets = False
        self._best_residual = np.inf
        self._best_iteration = 0
        self._switch_iteration = 0
        self._sweep_count = _MIN_SWEEPS
        self._policy_hashes = array.array("d")

    @staticmethod
    def for_end_components(
        task: Task, end_components: np.ndarray, labels: np.ndarray, method: str = "auto"
    ) -> "RelativeValueSolver":
        """Return a solver restricted to the mask `end_components` [S, A], with `labels` [S]."""
        is_outside = np.asarray(~end_components.any(1))
        task = dataclasses.replace(task, rewards=np.where(end_components, task.rewards, -np.inf))
        _, groups = np.unique(np.where(is_outside, len(labels), labels), return_inverse=True)
        return RelativeValueSolver(
            task.with_terminal_states(is_outside, 0.0),
            method,
            groups.astype(np.int32),
            group_count=groups[~is_outside].max() + 1,
        )

    @property
    def is_stalled(self) -> bool:
        """Whether rounding errors prevent further progress."""
        repeat_count = len(self._policy_hashes) - len(set(self._policy_hashes))
        is_direct = len(self.values) <= self._chain_solver.limit
        if repeat_count > (_MAX_REPEATS_DIRECT if is_direct else _MAX_REPEATS_ITERATIVE):
            return True
        is_slow = len(self.residuals) - self._best_iteration > _MAX_ITERATIONS_NEAR_FLOOR
        return self.residuals[-1] <= (_NEAR_FLOOR_FACTOR if is_slow else 1.5) * self.rounding_error

    @property
    def scale(self) -> float:
        """The magnitude relative to which the brackets' width is judged."""
        gain = max(self.low.max(), -self.high.min())
        # A gain near 0 is a difference of rewards, and cannot be more precise than they are.
        return float(max(gain, min(1e10 * get_machine_epsilon(), 1) * self._max_abs_best_reward))

    def run_step(self, target: float) -> None:
        """Improve the values towards a residual of `target`, and bracket the gains."""
        values = self.values
        if self.residuals:
            values = self._centre_groups(values + self._compute_correction(target))
        backed_up, actions = map(np.asarray, _compiled_backup(self.model, values))
        backed_up = backed_up.astype(float, copy=False)
        change = backed_up - values
        low, high = self._compute_group_extremes(change)
        require_finite([low, high])
        max_abs_value = max(abs(values).max(), abs(backed_up).max())
        rounding_error = self.task.compute_rounding_error(max_abs_value)
        rounding_error += (self.task.transitions.sum_error + 2.0**-50) * max_abs_value
        self._centred_change = change - ((low + high) / 2)[self.groups]
        self.values = values
        self.actions = actions
        self.rounding_error = rounding_error
        self.low = low[: self._group_count] - rounding_error
        self.high = high[: self._group_count] + rounding_error
        self.residuals.append((self.high - self.low).max() / 2)
        self.has_brackets = True
        self._adapt_method()

    def refine_brackets(self, budget: Budget) -> None:
        """Solve again in decimal arithmetic, and use the result if its brackets are narrower."""
        if (bracket := bracket_gains(self.task, self.actions, budget)) is None:
            return
        low, _ = self._compute_group_extremes(bracket.low)
        _, high = self._compute_group_extremes(bracket.high)
        low = low[: self._group_count]
        high = high[: self._group_count]
        residual = np.nextafter((high - low).max() / 2, np.inf) + 2.0**-52 * abs(high).max()
        if residual < self.residuals[-1]:
            self.values = bracket.values
            self.actions = bracket.actions
            self.low = low
            self.high = high
            self.rounding_error = residual
            self.residuals[-1] = residual

    def estimate_gains(self) -> np.ndarray:
        """Return each set's gain [G]: its bracket's midpoint, clipped to its range of rewards."""
        min_rewards, _ = self._compute_group_extremes(self._get_policy_rewards())
        _, max_rewards = self._compute_group_extremes(self.task.rewards.max(1))
        return np.clip(
            (self.low + self.high) / 2,
            min_rewards[: self._group_count] - self.task.reward_error,
            max_rewards[: self._group_count] + self.task.reward_error,
        )

    def export_state(self) -> SolverCheckpoint:
        """Return all that `restore_state` needs."""
        factorise = np.asarray(self._chain_solver.factorise)
        return export_attributes(self, _SAVED_ATTRIBUTES) | {"factorise": factorise}

    def restore_state(self, checkpoint: SolverCheckpoint) -> None:
        """Continue from the state that `export_state` returned."""
        restore_attributes(self, _SAVED_ATTRIBUTES, checkpoint)
        self._chain_solver.factorise = checkpoint["factorise"].item()
        self.has_brackets = False

    @functools.cached_property
    def _max_abs_best_reward(self) -> float:
        return float(abs(self.task.rewards.max(1)).max())

    @functools.cached_property
    def _chain_solver(self) -> ChainSolver:
        return ChainSolver(self.task.transitions, 1 - _DISCOUNT_GAP, self.groups)

    @functools.cached_property
    def _group_segments(self) -> tuple[np.ndarray, np.ndarray]:
        """The states [S] sorted by set, and the index at which each set starts."""
        order = np.argsort(self.groups, kind="stable")
        return order, np.flatnonzero(np.diff(self.groups[order], prepend=-1))

    def _get_policy_rewards(self) -> np.ndarray:
        return self.task.rewards[np.arange(len(self.actions)), self.actions]

    def _compute_group_extremes(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each set's minimum and maximum of `values` [S]."""
        if not self.groups.ndim:
            return values.min(keepdims=True), values.max(keepdims=True)
        order, starts = self._group_segments
        values = values[order]
        return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)

    def _centre_groups(self, values: np.ndarray) -> np.ndarray:
        low, high = self._compute_group_extremes(values)
        return np.asarray(values - ((low + high) / 2)[self.groups])

    def _adapt_method(self) -> None:
        iteration_count = len(self.residuals)
        residual = self.residuals[-1]
        if iteration_count > 1 and residual > self.residuals[-2] / 4:
            self._sweep_count = min(2 * self._sweep_count, _MAX_SWEEPS)
        if residual <= self._best_residual / 2:
            self._best_residual = residual
            self._best_iteration = iteration_count
            del self._policy_hashes[:]
        stalled_count = iteration_count - max(self._best_iteration, self._switch_iteration)
        if self.is_adaptive and stalled_count >= _MAX_STALLED_ITERATIONS[self.method]:
            is_sweeping = self.method == MODIFIED_POLICY_ITERATION
            self.method = POLICY_ITERATION if is_sweeping else MODIFIED_POLICY_ITERATION
            self._switch_iteration = iteration_count

    def _compute_correction(self, target: float) -> np.ndarray:
        residual = self.residuals[-1]
        if self.method == VALUE_ITERATION:
            return _DAMPING * self._centred_change
        if self.method == MODIFIED_POLICY_ITERATION:
            change = (self._centred_change / residual).astype(np.float32)
            scaled = _run_sweeps(self.model.transitions, self.actions, change, self._sweep_count)
            return residual * np.asarray(scaled, np.float64)
        self._policy_hashes.append(zlib.crc32(self.actions.tobytes()))
        solve_chain = functools.partial(self._chain_solver.solve, self.actions)
        rewards = self._get_policy_rewards()
        if residual > 1e4 * max(np.ptp(rewards), self.residuals[0]):
            # A correction's rounding error is proportional to the residual, and would compound.
            accuracy = max(target / 4, 1e-6 * np.ptp(rewards))
            return solve_chain(self._centre_groups(rewards), accuracy) - self.values
        accuracy = max(target / 4, 1e-6 * residual)
        correction = self._centre_groups(solve_chain(self._centred_change, accuracy))
        if _DISCOUNT_GAP * abs(correction).max() > accuracy:  # Add what the discount omitted.
            correction += solve_chain(_DISCOUNT_GAP * correction, accuracy)
        return correction


@storage_jit
def _run_sweeps(transitions: Storage, actions: Array, change: Array, sweep_count: int) -> jax.Array:
    """Run damped sweeps of x = `change` + P x, in float32."""
    compute_expectation = transitions.restrict_in_float32(actions)

    def run_sweep(_: int, x: jax.Array) -> jax.Array:
        return (1 - _DAMPING) * x + _DAMPING * (change + compute_expectation(x))

    return jax.lax.fori_loop(0, sweep_count, run_sweep, _DAMPING * change)
