"""A solver for the hard or the soft Bellman equation that works under `jit`, `vmap` and `grad`.

    hard: V(s) = max_a Q(s, a)
    soft: V(s) = temperature * log sum_a exp(Q(s, a) / temperature)

Derivatives follow from the implicit function theorem: dV = (I - discount * P_policy)^-1 dT. They
cost one linear solve, however many iterations V took. Every function follows its input's dtype.
"""

import functools
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxrl.backend.dispatch import select_by_platform
from jaxrl.core.batch import refresh_env
from jaxrl.core.env import FiniteEnv
from jaxrl.core.policy import SUM_TOLERANCE
from jaxrl.core.states import States
from jaxrl.models.dense import Dense
from jaxrl.models.objective import resolve_discount
from jaxrl.models.sparse import Sparse
from jaxrl.models.tabulation import expand_element
from jaxrl.planning.bellman import Model, action_values
from jaxrl.planning.pure_iteration import (
    Estimate,
    compute_values_and_policy,
    is_at_floor,
    is_proven_accurate,
    iterate_to_tolerance,
    solve_policy_system,
)
from jaxrl.runtime.array_types import Array
from jaxrl.runtime.validation import require_positive

# On a CPU, `vmap` solves models with at least this many weights sequentially.
_MIN_SEQUENTIAL_WEIGHTS = 2000
# The result is NaN if rounding is likely to change the values by more than this fraction, or a
# soft policy's probabilities by more than this amount.
_MAX_VALUE_ROUNDING = 5e-4
_MAX_POLICY_ROUNDING = 1e-3
# A softmax's second derivative subtracts terms of order step_count², which loses about a tenth of
# eps * step_count² of its value.
_MAX_CURVATURE_ROUNDING = 0.15

# V [S], Q [S, A] and the error bound.
type _FixedPoint = tuple[jax.Array, jax.Array, jax.Array]
# The model, the temperature, the tolerance and the iteration limit.
type _Inputs = tuple[Model, jax.Array | None, Array | float, Array | int]


class Optimum(NamedTuple):
    """The result of `solve`. Every field is NaN if the model is invalid or was not solved.

    Attributes:
        values: V [S].
        q: Q [S, A]; -inf where the action is illegal.
        policy: Action probabilities [S, A]: 1 for the first optimal action or, with a temperature,
            the softmax of Q / temperature.
        error_bound: A proven scalar bound on max |values - V*|, including rounding error.
    """

    values: jax.Array
    q: jax.Array
    policy: jax.Array
    error_bound: jax.Array

    @property
    def actions(self) -> jax.Array:
        """The index of the most probable action in each state, shape [S]."""
        return self.policy.argmax(-1)


def from_dense(transitions: Array, rewards: Array, discount: Array | float) -> Model:
    """Build a model from dense arrays, any of which may be traced.

    Args:
        transitions: p(s' | s, a), shape [S, A, S]. A row's missing mass is the probability that
            the episode terminates.
        rewards: The expected rewards, shape [S, A]; -inf where the action is illegal.
        discount: A scalar from 0 to below 1.

    Returns:
        A model for `solve` and the functions of `jaxrl.planning.bellman`. A legal action's reward
        is NaN if its row has a negative probability, so the result of `solve` is NaN too.

    Raises:
        ValueError: The shapes are not [S, A, S] and [S, A].
    """
    if np.shape(transitions) != (*np.shape(rewards), len(rewards)) or np.ndim(rewards) != 2:
        raise ValueError(
            f"Expected transitions [S, A, S] and rewards [S, A], not {list(np.shape(transitions))} "
            f"and {list(np.shape(rewards))}. For many models, use jax.vmap."
        )
    weights = jnp.asarray(transitions)
    return Model(
        Dense(weights=weights), _mark_invalid_rows(weights, jnp.asarray(rewards)), discount
    )


@jax.jit
def _mark_invalid_rows(weights: jax.Array, rewards: jax.Array) -> jax.Array:
    """Make the reward NaN for each legal row with a negative weight, which its sum can hide."""
    is_invalid = (weights < 0).any(-1) & (rewards > -jnp.inf)
    # Unlike selecting NaN, adding it keeps the reward's derivative, so that becomes NaN too.
    return rewards + jnp.where(is_invalid, jnp.nan, 0)


def from_env(env: FiniteEnv, states: States, discount: Array | float | None = None) -> Model:
    """Build the model of an environment whose parameters may be traced.

    Args:
        env: The environment.
        states: The S states of the model, usually `jaxrl.tabulate(env).states`.
        discount: A scalar from 0 to below 1. The default is `env.discount`.

    Returns:
        A model with sparse transitions. An action's reward is NaN if it has an outcome that
        `tabulate` would reject, or one that leads outside `states`.

    Raises:
        ValueError: Both `discount` and `env.discount` are None.
    """
    discount = resolve_discount(discount, env)
    if discount is None:
        raise ValueError(
            f"{type(env).__name__} declares no discount, and discount=None. Pass a discount."
        )
    refresh_env(env)
    expand_states = jax.vmap(functools.partial(expand_element, env, only_legal=True))
    outcomes, legal = expand_states(jnp.asarray(states.elements()))
    probabilities, next_states, rewards, terminated = outcomes
    successors = states.find(next_states)
    is_known = jnp.where(terminated, states.space.contains(next_states), successors >= 0)
    totals = jnp.where(legal, probabilities.sum(-1), 1)
    is_valid_outcome = (probabilities == 0) | (probabilities > 0) & is_known & jnp.isfinite(rewards)
    is_valid = is_valid_outcome.all(-1) & (abs(totals - 1) <= SUM_TOLERANCE)
    is_included = legal[..., None] & is_known & jnp.isfinite(rewards)
    probabilities = jnp.where(is_included, probabilities, 0) / totals[..., None]
    mean_rewards = (probabilities * jnp.where(is_included, rewards, 0)).sum(-1)
    mean_rewards = jnp.where(is_valid, mean_rewards, jnp.nan)
    weights = jnp.where(terminated, 0, probabilities)
    transitions = Sparse.from_padded(weights, jnp.maximum(successors, 0))
    return Model(transitions, jnp.where(legal, mean_rewards, -jnp.inf), discount)


def solve(
    model: Model,
    *,
    temperature: Array | float | None = None,
    tolerance: Array | float = 1e-6,
    max_iterations: Array | int = 500,
) -> Optimum:
    """Compute the optimal values and policy of a discounted model.

    It runs modified policy iteration while that converges quickly, and then policy iteration. It
    stops at `tolerance` or at the rounding floor of the dtype. The result is differentiable to any
    order with respect to the model and `temperature`.

    Args:
        model: The transitions, the rewards and a discount below 1.
        temperature: A positive scalar for the soft Bellman equation, or None for the hard one.
        tolerance: The target bound on max |V - V*|.
        max_iterations: The maximum number of policy iteration steps.

    Returns:
        The values [S], Q [S, A], policy [S, A] and error bound. They and their derivatives are NaN
        if the model is invalid, if `max_iterations` is reached first, or if the dtype is too
        imprecise for the model, as float32 is at a discount of 0.9999. Use `jax.enable_x64` then.

    Raises:
        ValueError: The discount is outside [0, 1), or `temperature` is not positive. A traced
            value cannot be validated, and makes the result NaN instead.
    """
    if isinstance(model.discount, numbers.Real) and not 0 <= float(model.discount) < 1:
        raise ValueError(f"The discount must be from 0 to below 1, not {model.discount}.")
    if temperature is not None:
        require_positive(temperature, "temperature")
    return _compute_optimum(model, temperature, tolerance, max_iterations)


@jax.jit
def _compute_optimum(
    model: Model,
    temperature: Array | float | None,
    tolerance: Array | float,
    max_iterations: Array | int,
) -> Optimum:
    dtype = jnp.result_type(model.transitions.weights, model.rewards, 1.0)
    rewards = jnp.asarray(model.rewards, dtype)
    model = Model(model.transitions, rewards, jnp.asarray(model.discount, dtype))
    temperature = None if temperature is None else jnp.asarray(temperature, dtype)
    values, q, error_bound = _solve_fixed_point(model, temperature, tolerance, max_iterations)
    _, policy = compute_values_and_policy(q, temperature)
    return Optimum(values, q, policy + (_propagate_nan(error_bound) - 1), error_bound)


def _propagate_nan(error_bound: jax.Array) -> jax.Array:
    """Return a factor that is NaN if `error_bound` is NaN, and otherwise 1."""
    return jnp.where(jnp.isnan(error_bound), jnp.nan, 1).astype(error_bound.dtype)


@jax.custom_jvp
def _solve_fixed_point(
    model: Model,
    temperature: jax.Array | None,
    tolerance: Array | float,
    max_iterations: Array | int,
) -> _FixedPoint:
    def run_iteration(
        model: Model,
        temperature: jax.Array | None,
        tolerance: Array | float,
        max_iterations: Array | int,
    ) -> tuple[Estimate, jax.Array]:
        estimate = iterate_to_tolerance(model, temperature, None, tolerance, max_iterations)
        return estimate, action_values(model, estimate.values)

    inputs = (model, temperature, tolerance, max_iterations)
    if model.transitions.weights.size < _MIN_SEQUENTIAL_WEIGHTS:
        estimate, q = run_iteration(*inputs)
    else:
        # Solved sequentially, each model stays in the CPU's cache and stops when it has converged.
        estimate, q = select_by_platform(
            cpu=lambda: jax.custom_batching.sequential_vmap(run_iteration)(*inputs),
            default=lambda: run_iteration(*inputs),
        )
    is_proven = (estimate.error_bound <= tolerance) | is_proven_accurate(estimate, temperature)
    is_limited_by_rounding = is_at_floor(estimate) & ~is_proven
    is_stable = _is_well_conditioned(model, temperature, estimate, q, is_limited_by_rounding)
    is_accurate = is_proven | (is_limited_by_rounding & is_stable)
    return (
        jnp.where(is_accurate, estimate.values, jnp.nan),
        jnp.where(is_accurate, q, jnp.nan),
        jnp.where(is_accurate, estimate.error_bound, jnp.nan),
    )


@functools.partial(_solve_fixed_point.defjvp, symbolic_zeros=True)
def _compute_fixed_point_jvp(
    primals: _Inputs, tangents: _Inputs
) -> tuple[_FixedPoint, _FixedPoint]:
    values, q, error_bound = _solve_fixed_point(*primals)
    model, temperature, *_ = primals
    model_tangent, temperature_tangent, *_ = tangents
    leaves, structure = jax.tree.flatten((model, temperature))
    nonzero_tangents = {
        index: tangent * _propagate_nan(error_bound).astype(tangent.dtype)
        for index, tangent in enumerate(jax.tree.leaves((model_tangent, temperature_tangent)))
        if type(tangent) is not SymbolicZero
    }

    def apply_backup(
        perturbed: dict[int, jax.Array],
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        model, temperature = jax.tree.unflatten(
            structure, [perturbed.get(index, leaf) for index, leaf in enumerate(leaves)]
        )
        q = action_values(model, values)
        backed_up, policy = compute_values_and_policy(q, temperature)
        return (backed_up, q), policy

    perturbed = {index: leaves[index] for index in nonzero_tangents}
    _, (backup_tangent, direct_q_tangent), policy = jax.jvp(
        apply_backup, (perturbed,), (nonzero_tangents,), has_aux=True
    )
    value_tangent = solve_policy_system(model, policy, temperature is None, backup_tangent)
    indirect_q_tangent = model.discount * model.transitions.compute_expectation(value_tangent)
    q_tangent = direct_q_tangent + indirect_q_tangent
    return (values, q, error_bound), (value_tangent, q_tangent, jnp.zeros_like(error_bound))


class _StepCountState(NamedTuple):
    step_count: Array | float
    is_pending: Array | bool


def _is_well_conditioned(
    model: Model,
    temperature: jax.Array | None,
    estimate: Estimate,
    q: jax.Array,
    is_needed: jax.Array,
) -> jax.Array:
    """Return whether rounding barely affects the values and policy. Valid only if `is_needed`."""
    epsilon = float(jnp.finfo(q.dtype).eps)
    _, policy = compute_values_and_policy(q, temperature)

    def count_steps(state: _StepCountState) -> _StepCountState:
        # Depending on the loop state stops XLA from hoisting the solve out of the loop.
        loop_policy = jnp.where(state.is_pending, policy, 0)
        ones = jnp.ones_like(estimate.values)
        step_counts = solve_policy_system(model, loop_policy, temperature is None, ones)
        return _StepCountState(abs(step_counts).max(), is_pending=False)

    # Each step adds a rounding error. Episodes that end take fewer steps than the discount allows.
    max_steps = _MAX_VALUE_ROUNDING / epsilon
    if temperature is not None:
        max_steps = min(max_steps, (_MAX_CURVATURE_ROUNDING / epsilon) ** 0.5)
    effective_horizon = 1 / (1 - model.discount)
    state = _StepCountState(effective_horizon, is_needed & (effective_horizon > max_steps))
    # Unlike `cond`, a loop skips its body under `vmap` too.
    state = jax.lax.while_loop(lambda state: state.is_pending, count_steps, state)
    is_stable = state.step_count <= max_steps
    if temperature is None:
        return jnp.asarray(is_stable)
    sensitivity = (policy * (1 - policy)).max(1) * abs(estimate.values) / temperature
    return jnp.asarray(is_stable & (epsilon * sensitivity.max() <= _MAX_POLICY_ROUNDING))
