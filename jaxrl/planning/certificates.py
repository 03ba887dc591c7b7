"""Proven bounds on max |values - V*|, including rounding errors. Proofs: docs/error-bounds.md."""

import dataclasses
import math
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.precision import get_machine_epsilon
from jaxrl.models.storage import storage_jit
from jaxrl.planning.bellman import Model, action_values, compute_relative_error
from jaxrl.planning.iterative_solver import IterativeSolver
from jaxrl.runtime import distributed
from jaxrl.runtime.array_types import Array

# The step counts w need only satisfy Tw - w <= this.
_STEP_SLACK = 0.45
_MAX_STEP_ITERATIONS = 200
_MAX_QUICK_STEP_ITERATIONS = 8

type _Scalar = Array | float


class Certificate(NamedTuple):
    """Values with a proven error bound.

    Attributes:
        values: V, shape [S].
        actions: The greedy actions, shape [S].
        error_bound: An upper bound on max |values - V*|.
        floor: The bound that rounding alone would cause, with a residual of 0.
        amplification: The approximate increase of the bound for each unit of residual.
    """

    values: np.ndarray
    actions: np.ndarray
    error_bound: float
    floor: float
    amplification: float

    @property
    def scale(self) -> float:
        """The largest absolute value."""
        return float(max(self.values.max(), -self.values.min()))


def certify_discounted(solver: IterativeSolver) -> Certificate:
    """Certify the latest iterate at a discount below 1, by MacQueen's (1966) bounds.

    V* - TV lies between the minimum and maximum of TV - V, times discount / (1 - discount).
    """
    model = solver.model
    summary = solver.summary
    roundoff = get_machine_epsilon() / 2
    rounding_error = solver.task.compute_rounding_error(summary.max_abs_value)
    sum_error = model.transitions.sum_error + solver.task.mixing_error + 2.0**-51
    min_ratio = 0 if model.can_end else model.discount * (1 - sum_error)
    max_ratio = model.discount * (1 + sum_error)
    values = np.asarray(solver.state.backed_up)
    actions = np.asarray(solver.state.actions)
    if max_ratio >= 1:
        return Certificate(values, actions, math.inf, math.inf, 1.0)
    bounds = extrapolate_bounds(
        summary.min_change,
        summary.max_change,
        summary.max_abs_value,
        rounding_error,
        (min_ratio, max_ratio),
        roundoff,
        np,
    )
    shift, error_bound, floor = map(float, bounds)
    amplification = max(float(max_ratio / (1 - max_ratio)), roundoff)
    return Certificate(
        np.add(values, shift, dtype=float), actions, error_bound, floor, amplification
    )


def extrapolate_bounds(
    min_change: _Scalar,
    max_change: _Scalar,
    max_abs_value: _Scalar,
    rounding_error: _Scalar,
    ratios: tuple[_Scalar, _Scalar],
    roundoff: float,
    xp: ModuleType,
) -> tuple[Array, Array, Array]:
    """Bound V* by summing the range of TV - V over all later backups.

    Args:
        min_change: The minimum of TV - V.
        max_change: The maximum of TV - V.
        max_abs_value: The maximum of |V| and |TV|.
        rounding_error: A bound on the error of TV.
        ratios: The minimum and maximum of the discount times a row's sum.
        roundoff: The unit roundoff.
        xp: `numpy` or `jax.numpy`.

    Returns:
        The shift to add to TV, the error bound after that, and the bound from rounding alone.
    """
    min_factor, max_factor = (ratio / (1 - ratio) for ratio in ratios)

    def compute_bound(low: _Scalar, high: _Scalar) -> tuple[Array, Array]:
        margin = rounding_error + 4 * roundoff * xp.maximum(-low, high)
        lower = xp.minimum((low - margin) * min_factor, (low - margin) * max_factor)
        upper = xp.maximum((high + margin) * min_factor, (high + margin) * max_factor)
        shift = (lower + upper) / 2 * ((lower > 0) | (upper < 0))
        final_error = rounding_error + 8 * roundoff * abs(shift) + roundoff * max_abs_value
        return shift, xp.maximum(upper - shift, shift - lower) * (1 + 8 * roundoff) + final_error

    shift, error_bound = compute_bound(min_change, max_change)
    common_change = (min_change + max_change) / 2 * (shift != 0)
    _, floor = compute_bound(common_change, common_change)
    return shift, error_bound, floor


def certify_undiscounted(
    solver: IterativeSolver, tolerance: float, is_quick: bool, deadline: float
) -> Certificate:
    """Certify the latest iterate at discount 1.

    V* lies within V ± residual * w, where w bounds the expected steps of all nearly greedy
    policies. w is the value of an auxiliary model, in which each step pays 1 minus the action's
    suboptimality in units of the residual, so that clearly worse actions have no effect.

    Args:
        solver: The solver whose iterate to certify.
        tolerance: The error bound that the solve aims for.
        is_quick: Whether to spend only a few iterations on w.
        deadline: The value of `time.monotonic` after which `is_quick` applies in any case.

    Returns:
        The certificate. Its bound is infinite if no valid w was found.
    """
    model = solver.model
    values = np.asarray(solver.state.values)
    backed_up = np.asarray(solver.state.backed_up)
    actions = np.asarray(solver.state.actions)
    sum_error = model.transitions.sum_error
    relative_error = compute_relative_error(model.transitions, np.float64) + sum_error
    relative_error += solver.task.mixing_error
    max_abs_value = max(abs(values).max(), abs(backed_up).max())
    rounding_error = solver.task.compute_rounding_error(max_abs_value) + sum_error * max_abs_value
    max_change = abs(backed_up - values).max()
    residual = float(max_change * (1 + 2 * get_machine_epsilon()) + rounding_error)
    initial_steps = _estimate_step_counts(solver.task.rewards, values, actions)
    initial_steps *= residual * initial_steps.max() <= 100 * max(tolerance, rounding_error)
    rewards = _compute_step_rewards(model, values, backed_up, 2 * residual, 2 * rounding_error)
    step_task = dataclasses.replace(solver.task, rewards=np.asarray(rewards))
    step_solver = IterativeSolver(
        step_task, 1.0, solver.method, True, initial_steps, solver.state_ordering
    )
    del initial_steps
    remaining_count = 1
    while True:
        step_solver.run_chunk(_STEP_SLACK / 2, remaining_count)
        step_error = 2 * relative_error * step_solver.summary.max_abs_value
        excess = step_solver.summary.max_change + step_error
        if excess <= _STEP_SLACK:
            max_steps = float(np.asarray(step_solver.state.values).max())
            factor = max_steps / (1 - excess) * (1 + max(1e-9, 8 * get_machine_epsilon()))
            return Certificate(values, actions, residual * factor, rounding_error * factor, factor)
        is_quick = is_quick or distributed.is_past_deadline(deadline)
        max_iterations = _MAX_QUICK_STEP_ITERATIONS if is_quick else _MAX_STEP_ITERATIONS
        remaining_count = max_iterations - len(step_solver.residuals)
        if remaining_count <= 0 or step_solver.is_singular or step_error > _STEP_SLACK:
            return Certificate(values, actions, math.inf, 0.0, math.inf)


@storage_jit
def _compute_step_rewards(
    model: Model, values: Array, backed_up: Array, scale: float, rounding_error: float
) -> jax.Array:
    """Return 1 minus each action's suboptimality in units of `scale`, shape [S, A]."""
    # Subtracting the rounding error gives a proven lower bound, which is 0 for the greedy action.
    suboptimality = backed_up[:, None] - action_values(model, values) - rounding_error
    return 1 - jnp.maximum(suboptimality, 0) / scale


def _estimate_step_counts(
    rewards: np.ndarray, values: np.ndarray, actions: np.ndarray
) -> np.ndarray:
    """Estimate w from the values, which are proportional to it if all steps cost the same."""
    rewards = rewards[np.arange(len(actions)), actions]
    costs = -rewards[rewards < 0]
    if not len(costs):
        return np.zeros_like(values)
    cost = np.median(costs)
    return (max(values.max() + cost, 0) - values) / cost
