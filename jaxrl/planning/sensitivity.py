"""Derivatives of a policy's start value. They require a float64 scope.

    dV(start) = sum_{s, a} d(s, a) dQ(s, a),

where d is the discounted occupancy and dQ holds the successors' values constant. For an optimal
policy this is also the derivative of the optimal value, by the envelope theorem.
"""

import dataclasses
import functools
import numbers
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.compiler_options import host_jit
from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.expansion import list_outcomes
from jaxrl.core.finite_spaces import list_elements
from jaxrl.core.states import States
from jaxrl.core.struct import replace_unchecked
from jaxrl.models.matrix_free import BLOCK_OUTCOMES, compute_expectations
from jaxrl.models.mdp import MDP
from jaxrl.models.tabulation import count_outcomes_per_state
from jaxrl.planning.occupancy import Stage
from jaxrl.runtime.array_types import Array, ArrayLike, PyTree

# One array for each parameter name.
type _Parameters = dict[str, np.ndarray]


class _PairBlock(NamedTuple):
    """Visited state-action pairs [N], with the time index of their successors' values."""

    next_times: np.ndarray
    states: np.ndarray
    actions: np.ndarray
    weights: np.ndarray


def get_real_parameters(env: FiniteEnv) -> dict[str, np.ndarray]:
    """Return the non-static floating-point fields of `env`, except the discount, as float64."""
    parameters = {}
    for field in dataclasses.fields(env):
        value = getattr(env, field.name)
        is_numeric = isinstance(value, numbers.Real | np.ndarray | jax.Array) or (
            type(value) in (tuple, list) and all(isinstance(x, numbers.Real) for x in value)
        )
        is_real = is_numeric and np.asarray(value).dtype.kind == "f"
        if is_real and field.name not in ("discount", *env.get_static_names()):
            parameters[field.name] = np.asarray(value, np.float64)
    return parameters


def affects_discrete_outputs(env: FiniteEnv, name: str) -> bool:
    """Return whether a next state, a termination or a legal mask depends on parameter `name`."""

    def list_discrete_outputs(value: jax.Array) -> PyTree:
        changed_env = replace_unchecked(env, {name: value})
        outcomes, legal = list_outcomes(changed_env, env.observation_space.element(jnp.int32(0)))
        return outcomes.state, outcomes.terminated, legal, changed_env.start_table().state

    try:
        batch = get_real_parameters(env)[name][None]
        jax.eval_shape(jax.vmap(list_discrete_outputs, out_axes=None), batch)
    except ValueError:  # an output is batched
        return True
    return False


def compute_model_gradient(
    mdp: MDP, name: str, stages: Iterable[Stage], next_values: np.ndarray, discount: float
) -> np.ndarray:
    """Differentiate the start value with respect to one array of a model.

    Args:
        mdp: The model.
        name: "discount", "rewards" or "transitions".
        stages: The policy's occupancy.
        next_values: The values [T, S] that `Stage.next_time` indexes.
        discount: The discount of the objective.

    Returns:
        The gradient, with shape [], [S, A] or [S, A, S] according to `name`.
    """
    shapes = {"discount": (), "rewards": mdp.rewards.shape}
    gradient = np.zeros(shapes.get(name, (*mdp.rewards.shape, mdp.num_states)))
    for stage in stages:
        states, actions, weights = stage.list_visited_pairs()
        values = next_values[stage.next_time]
        if name == "rewards":
            np.add.at(gradient.ravel(), states * mdp.num_actions + actions, weights)
        elif name == "transitions":
            gradient[states, actions] += discount * _multiply_no_nan(weights[:, None], values)
        else:
            finite_values = np.where(np.isfinite(values), values, 0)
            means = compute_expectations(mdp.transitions.on_device, finite_values)
            gradient += _multiply_no_nan(weights, np.asarray(means)[states, actions]).sum()
    return gradient


def _multiply_no_nan(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply elementwise, with 0 times infinity defined as 0."""
    return np.asarray(np.where(right != 0, left, 0) * np.where(left != 0, right, 0))


def compute_parameter_gradients(
    env: FiniteEnv,
    params: dict[str, np.ndarray],
    states: States,
    stages: Iterable[Stage],
    next_values: np.ndarray,
    start_values: np.ndarray | None,
    discount: float,
) -> dict[str, np.ndarray]:
    """Differentiate the start value with respect to parameters of an environment.

    Args:
        env: The environment.
        params: The parameters to differentiate, from `get_real_parameters`.
        states: The states of the environment's model.
        stages: The policy's occupancy.
        next_values: The values [T, S] that `Stage.next_time` indexes.
        start_values: The values [S] at time 0, or None to hold the start distribution constant.
        discount: The discount of the objective.

    Returns:
        A gradient with the shape of each parameter. It is NaN where a change would give positive
        probability to a state that has no finite value.
    """
    state_elements = states.elements()
    action_elements = list_elements(env.action_space)
    outcomes_per_action = count_outcomes_per_state(env) // len(action_elements)
    env, states = jax.device_put((env, states))
    block_size = min(len(state_elements), max(1, BLOCK_OUTCOMES // outcomes_per_action))
    next_values = jax.device_put(next_values, may_alias=True)

    # Row 0 is the gradient of the value, and row 1 that of the probability of an unknown state.
    zeros = {name: np.zeros((2, *value.shape)) for name, value in params.items()}
    total = zeros
    recurrent_total = zeros
    if start_values is not None:
        total = _add_trees(total, _differentiate_start(params, env, states, start_values[None]))
    for block in _iterate_blocks(stages, block_size):
        pairs = (state_elements[block.states], action_elements[block.actions], block.next_times)
        inputs = (params, env, states, next_values, discount, *pairs)
        is_recurrent = np.isinf(block.weights)
        finite_weights = np.where(is_recurrent, 0, block.weights)
        total = _add_trees(total, _differentiate_steps(*inputs, finite_weights))
        if is_recurrent.any():
            gradients = _differentiate_steps(*inputs, is_recurrent.astype(np.float64))
            recurrent_total = _add_trees(recurrent_total, gradients)
    infinite_part = jax.tree.map(lambda x: _multiply_no_nan(x, np.array(np.inf)), recurrent_total)
    return {
        name: np.where(unknown_gradient == 0, gradient, np.nan)
        for name, (gradient, unknown_gradient) in _add_trees(total, infinite_part).items()
    }


def _iterate_blocks(stages: Iterable[Stage], block_size: int) -> Iterator[_PairBlock]:
    """Yield the visited pairs in blocks of equal size. The padding of the last has weight 0."""
    indices = np.zeros(0, int)
    pending = _PairBlock(indices, indices, indices, np.zeros(0))
    for stage in stages:
        states, actions, weights = stage.list_visited_pairs()
        pairs = _PairBlock(np.full(len(states), stage.next_time), states, actions, weights)
        pending = _PairBlock(*map(np.append, pending, pairs))
        while len(pending.states) >= block_size:
            yield _PairBlock(*(column[:block_size] for column in pending))
            pending = _PairBlock(*(column[block_size:] for column in pending))
    if pair_count := len(pending.states):
        padded = _PairBlock(*(np.resize(column, block_size) for column in pending))
        yield padded._replace(weights=np.pad(pending.weights, (0, block_size - pair_count)))


def _add_trees(left: _Parameters, right: _Parameters) -> _Parameters:
    return jax.tree.map(np.add, left, right)


def _compute_expected_value(
    outcomes: Outcome, time: ArrayLike, states: States, values: Array
) -> jax.Array:
    """Return the mean of `values[time]` over outcomes [K], and the mass on states without one."""
    successors = states.find(outcomes.state)
    probabilities = jnp.where(outcomes.terminated, 0, outcomes.probability)
    next_values = values[time, successors]
    is_known = (successors >= 0) & jnp.isfinite(next_values)
    mean = probabilities @ jnp.where(is_known, next_values, 0)
    return jnp.stack([mean, probabilities @ ~is_known])


@host_jit
@jax.jacrev
def _differentiate_start(
    params: _Parameters, env: FiniteEnv, states: States, start_values: jax.Array
) -> jax.Array:
    outcomes = replace_unchecked(env, params).start_table()
    return _compute_expected_value(outcomes, 0, states, start_values)


@host_jit
@jax.jacrev
def _differentiate_steps(
    params: _Parameters,
    env: FiniteEnv,
    states: States,
    next_values: jax.Array,
    discount: float,
    state_elements: jax.Array,
    action_elements: jax.Array,
    next_times: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    compute_outcomes = jax.vmap(replace_unchecked(env, params).outcome_table)
    outcomes = compute_outcomes(state_elements, action_elements)
    rewards = jnp.where(jnp.isfinite(outcomes.reward), outcomes.reward, 0)
    compute_mean = functools.partial(_compute_expected_value, states=states, values=next_values)
    expected_values = jax.vmap(compute_mean)(outcomes, next_times)
    total_reward = weights @ (outcomes.probability * rewards).sum(1)
    return discount * weights @ expected_values + jnp.stack([total_reward, 0])
