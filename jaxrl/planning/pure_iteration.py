"""The traceable iteration behind `pure.solve`: modified policy iteration, then Newton's method.

A `temperature` of None selects the hard Bellman equation, and any other value the soft one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.models.matrix_free import MatrixFree
from jaxrl.planning.bellman import Model, action_values, compute_relative_error, select_greedy
from jaxrl.planning.certificates import extrapolate_bounds
from jaxrl.planning.linear import LinearMap, solve_by_bicgstab, transpose_linear_map
from jaxrl.planning.stopping_rule import FLOOR_MULTIPLE, get_relative_tolerance
from jaxrl.runtime.array_types import Array, ArrayLike

_MAX_FACTORISED_STATES = 256
# Newton's method starts when an iteration multiplies the error bound by this factor or more.
_MAX_CONTRACTION_RATIO = 0.7
_EVALUATION_SWEEPS = 8
_MAX_RESTARTS = 200
# The rounding floor is a worst case. Below it, further Newton steps aim at a residual of few ulps.
_MAX_REFINEMENT_STEPS = 8
_REFINED_ULPS = 4


class Estimate(NamedTuple):
    """The estimate of V* from one backup.

    Attributes:
        values: The extrapolated values [S].
        error_bound: A bound on max |values - V*|.
        floor: The part of a bound that rounding alone can cause.
        next_iterate: The values [S] to back up next.
        residual: The Bellman residual that accounts for the rest of the bound.
    """

    values: jax.Array
    error_bound: jax.Array
    floor: jax.Array
    next_iterate: jax.Array
    residual: jax.Array


class _SweepState(NamedTuple):
    estimate: Estimate
    previous_bound: jax.Array
    actions: jax.Array


class _NewtonState(NamedTuple):
    estimate: Estimate
    step_count: Array | int
    refinement_count: Array | int


class _KrylovState(NamedTuple):
    solution: jax.Array
    residual: jax.Array
    restart_count: Array | int


def compute_values_and_policy(
    q: jax.Array, temperature: Array | float | None
) -> tuple[jax.Array, jax.Array]:
    """Return V [S] and the greedy or softmax policy's probabilities [S, A], for `q` [S, A]."""
    max_q, actions = select_greedy(q)
    if temperature is None:
        return max_q, jax.nn.one_hot(actions, q.shape[1], dtype=q.dtype)
    legal = q > -jnp.inf
    max_q = jax.lax.stop_gradient(max_q)
    weights = jnp.where(legal, jnp.exp(jnp.where(legal, q - max_q[:, None], 0) / temperature), 0)
    return max_q + temperature * jnp.log(weights.sum(1)), weights / weights.sum(1, keepdims=True)


def iterate_to_tolerance(
    model: Model,
    temperature: Array | float | None,
    initial_values: jax.Array | None,
    tolerance: ArrayLike,
    max_newton_steps: Array | int | None,
) -> Estimate:
    """Run sweeps while they converge quickly, and then Newton's method (policy iteration).

    Args:
        model: A model with a discount below 1.
        temperature: The weight of the policy's entropy, or None.
        initial_values: The first iterate [S], or None for 0.
        tolerance: The error bound at which to stop.
        max_newton_steps: The limit on Newton steps. None omits them from the compiled program.

    Returns:
        The last estimate. Every field is NaN if the model is invalid or the values overflow.
    """
    dtype = model.rewards.dtype
    legal = model.rewards > -jnp.inf
    relative_error = compute_relative_error(model.transitions, dtype)
    roundoff = float(jnp.finfo(dtype).eps) / 2
    zeros = jnp.zeros_like(model.rewards[:, 0])
    row_sums = model.transitions.compute_expectation(zeros + 1)
    min_sum = jnp.where(legal, row_sums, jnp.inf).min()
    max_sum = jnp.where(legal, row_sums, 0).max()
    min_ratio = model.discount * min_sum * (1 - 2 * relative_error)
    max_ratio = model.discount * max_sum * (1 + 2 * relative_error)
    # The third test detects NaN, which XLA's max can drop.
    is_valid_model = (
        (min_sum >= 0)
        & (max_ratio < 1)
        & (jnp.where(legal, row_sums, 0) + jnp.minimum(model.rewards, 0) < jnp.inf).all()
    )
    is_valid_model &= (model.discount >= 0) & (True if temperature is None else temperature > 0)
    has_uniform_sums = max_sum - min_sum < (1 - model.discount) / 8

    def compute_estimate(values: jax.Array, q: jax.Array) -> Estimate:
        backed_up, _ = compute_values_and_policy(q, temperature)
        magnitude = jnp.maximum(abs(values), abs(backed_up)).max()
        change = backed_up - values
        rounding_error = relative_error * magnitude + jnp.finfo(dtype).tiny
        if temperature is not None:
            rounding_error += 4 * roundoff * (magnitude + temperature * (q.shape[1] + 4))
        ratios = (min_ratio, max_ratio)
        shift, error_bound, min_error_bound = extrapolate_bounds(
            change.min(), change.max(), magnitude, rounding_error, ratios, roundoff, jnp
        )
        floor = rounding_error / (1 - max_ratio)
        next_iterate = backed_up + jnp.where(has_uniform_sums, shift, 0)
        residual = (error_bound - min_error_bound) * (1 - max_ratio)
        error_bound = jnp.where(is_valid_model, error_bound, jnp.nan)
        return Estimate(backed_up + shift, error_bound, floor, next_iterate, residual)

    def can_improve(estimate: Estimate, can_refine: ArrayLike = True) -> jax.Array:
        is_unrefined = estimate.residual > _REFINED_ULPS * roundoff * abs(estimate.values).max()
        needs_refinement = can_refine & is_unrefined & ~is_proven_accurate(estimate, temperature)
        return (estimate.error_bound > tolerance) & (~is_at_floor(estimate) | needs_refinement)

    def run_sweeps(state: _SweepState) -> _SweepState:
        values = state.estimate.next_iterate
        if temperature is None:
            values = _evaluate_partially(model, state.actions, values)
        q = action_values(model, values)
        estimate = compute_estimate(values, q)
        _, actions = select_greedy(q)
        return _SweepState(estimate, state.estimate.error_bound, actions)

    def is_contracting(state: _SweepState) -> jax.Array:
        return can_improve(state.estimate) & (
            state.estimate.error_bound < _MAX_CONTRACTION_RATIO * state.previous_bound
        )

    def run_newton_step(state: _NewtonState) -> _NewtonState:
        values = state.estimate.next_iterate
        backed_up, policy = compute_values_and_policy(action_values(model, values), temperature)
        values += solve_policy_system(model, policy, temperature is None, backed_up - values, 1e-3)
        return _NewtonState(
            estimate=compute_estimate(values, action_values(model, values)),
            step_count=state.step_count + 1,
            refinement_count=state.refinement_count + is_at_floor(state.estimate),
        )

    def needs_newton_step(state: _NewtonState) -> jax.Array:
        assert max_newton_steps is not None
        can_refine = state.refinement_count < _MAX_REFINEMENT_STEPS
        return can_improve(state.estimate, can_refine) & (state.step_count < max_newton_steps)

    q = model.rewards if initial_values is None else action_values(model, initial_values)
    estimate = compute_estimate(zeros if initial_values is None else initial_values, q)
    previous_bound = jnp.array(jnp.inf, dtype)
    _, actions = select_greedy(q)
    sweep_state = _SweepState(estimate, previous_bound, actions)
    estimate = jax.lax.while_loop(is_contracting, run_sweeps, sweep_state).estimate
    if max_newton_steps is not None:
        newton_state = _NewtonState(estimate, step_count=0, refinement_count=0)
        estimate = jax.lax.while_loop(needs_newton_step, run_newton_step, newton_state).estimate
    is_valid = is_valid_model & jnp.isfinite(estimate.values).all()
    return jax.tree.map(lambda field: jnp.where(is_valid, field, jnp.nan), estimate)


def is_at_floor(estimate: Estimate) -> jax.Array:
    """Return whether rounding prevents a much smaller error bound."""
    return estimate.error_bound <= FLOOR_MULTIPLE * estimate.floor


def is_proven_accurate(estimate: Estimate, temperature: Array | float | None) -> jax.Array:
    """Return whether the error bound is negligible relative to the values and any `temperature`."""
    scale = abs(estimate.values).max()
    if temperature is not None:
        scale = jnp.minimum(scale, 10 * temperature)
    return estimate.error_bound <= get_relative_tolerance(float(jnp.finfo(scale.dtype).eps)) * scale


def _evaluate_partially(model: Model, actions: jax.Array, values: jax.Array) -> jax.Array:
    """Run sweeps under `actions` [S], each of which reads 1 / A of the rows that a backup reads."""
    compute_expectation = model.transitions.restrict_to_policy(actions, values.dtype)
    rewards = model.rewards[jnp.arange(len(actions)), actions]

    def run_sweep(_: jax.Array, values: jax.Array) -> jax.Array:
        return rewards + model.discount * compute_expectation(values)

    return jax.lax.fori_loop(0, _EVALUATION_SWEEPS, run_sweep, values)


def solve_policy_system(
    model: Model,
    policy: jax.Array,
    is_deterministic: bool,
    rhs: jax.Array,
    relative_tolerance: float | None = None,
) -> jax.Array:
    """Solve (I - discount * P_policy) x = `rhs`.

    Args:
        model: The transitions and the discount.
        policy: Action probabilities [S, A].
        is_deterministic: Whether every row of `policy` is one-hot.
        rhs: The right-hand side [S].
        relative_tolerance: The target residual, as a fraction of max |rhs|. With None, the result
            is differentiable, and either accurate or NaN.

    Returns:
        x, shape [S].
    """
    transitions = model.transitions
    if len(rhs) <= _MAX_FACTORISED_STATES and not isinstance(transitions, MatrixFree):
        identity = jnp.eye(len(rhs), dtype=rhs.dtype)
        matrix = identity - model.discount * transitions.build_chain_matrix(policy)
        return jnp.linalg.solve(matrix, rhs)
    compute_expectation: Callable[[jax.Array], jax.Array] = (
        transitions.restrict_to_policy(policy.argmax(1).astype(jnp.int32), rhs.dtype)
        if is_deterministic
        else lambda x: (policy * transitions.compute_expectation(x)).sum(1)
    )

    def apply_system(x: jax.Array) -> jax.Array:
        return x - model.discount * compute_expectation(x)

    if relative_tolerance is not None:
        solution, _ = solve_by_bicgstab(
            apply_system, rhs, jnp.zeros_like(rhs), relative_tolerance * abs(rhs).max()
        )
        return solution
    return jax.lax.custom_linear_solve(
        apply_system,
        rhs,
        solve=lambda _, b: _solve_with_restarts(apply_system, b),
        transpose_solve=lambda _, b: _solve_with_restarts(transpose_linear_map(apply_system, b), b),
    )


def _solve_with_restarts(apply_system: LinearMap, rhs: jax.Array) -> jax.Array:
    """Restart BiCGSTAB until it converges, or return NaN."""
    epsilon = float(jnp.finfo(rhs.dtype).eps)
    tolerance = epsilon**0.6 * abs(rhs).max()

    def is_unconverged(state: _KrylovState) -> jax.Array:
        return state.residual > jnp.maximum(tolerance, 32 * epsilon * abs(state.solution).max())

    def restart_solver(state: _KrylovState) -> _KrylovState:
        solution, residual = solve_by_bicgstab(apply_system, rhs, state.solution, tolerance)
        return _KrylovState(solution, residual, state.restart_count + 1)

    state = jax.lax.while_loop(
        lambda state: is_unconverged(state) & (state.restart_count < _MAX_RESTARTS),
        restart_solver,
        _KrylovState(jnp.zeros_like(rhs), abs(rhs).max(), restart_count=0),
    )
    return jnp.where(is_unconverged(state), jnp.nan, state.solution)
