"""The Bellman optimality operator T, as pure functions that follow their input's dtype.

    Q(s, a) = r(s, a) + discount * sum_s' p(s' | s, a) V(s')
    (TV)(s) = max_a Q(s, a)

See Puterman, *Markov Decision Processes* (1994), chapter 6. In shapes, S is the number of states
and A the number of actions.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl.backend.dispatch import select_by_platform
from jaxrl.backend.precision import get_machine_epsilon
from jaxrl.models.dense import Dense
from jaxrl.models.storage import Storage
from jaxrl.runtime.array_types import Array, ArrayLike

# Gathering rows of a dense array costs about twice as much per row as reading all of them.
_MAX_GATHERED_FRACTION = 0.4

type _ValuesAndActions = tuple[jax.Array, jax.Array]


class Model(NamedTuple):
    """The inputs of the Bellman operator. It is a pytree, so it can be batched and differentiated.

    Build one with `pure.from_dense`, `pure.from_env` or `Model(mdp.transitions, rewards, 0.9)`.

    Attributes:
        transitions: The probability of reaching each successor without terminating.
        rewards: The expected rewards [S, A]; -inf where the action is illegal.
        discount: A scalar from 0 to 1.
        can_end: False guarantees that every legal row sums to 1, which tightens error bounds.
    """

    transitions: Storage
    rewards: Array
    discount: Array | float
    can_end: Array | bool = True


def action_values(model: Model, values: jax.Array) -> jax.Array:
    """Compute Q(s, a) = r(s, a) + discount * sum_s' p(s' | s, a) V(s').

    Args:
        model: The transitions, rewards and discount.
        values: V, shape [S]. It must be finite.

    Returns:
        Q, shape [S, A]; -inf where the action is illegal.
    """
    return model.rewards + model.discount * model.transitions.compute_expectation(values)


def backup(model: Model, values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Apply one Bellman backup, (TV)(s) = max_a Q(s, a).

    The derivative of TV is that of the greedy action's Q.

    Args:
        model: The transitions, rewards and discount.
        values: V, shape [S]. It must be finite.

    Returns:
        TV, shape [S], and the greedy action indices, int32 [S]. A tie selects the lowest index.
    """
    return select_greedy(action_values(model, values))


@jax.custom_jvp
def select_greedy(q: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the maximum [...] of `q` [..., A] and its first index [...], in one pass."""
    # A CPU reduces in order, so ties need no comparison there, which saves a fifth of the time.
    return select_by_platform(
        cpu=lambda: _reduce_argmax(q, is_ordered=True),
        default=lambda: _reduce_argmax(q, is_ordered=False),
    )


def _reduce_argmax(q: jax.Array, is_ordered: bool) -> _ValuesAndActions:
    def select_maximum(left: _ValuesAndActions, right: _ValuesAndActions) -> _ValuesAndActions:
        left_value, left_action = left
        right_value, right_action = right
        use_right = right_value > left_value
        if not is_ordered:
            use_right |= (right_value == left_value) & (right_action < left_action)
        return jnp.maximum(left_value, right_value), jnp.where(use_right, right_action, left_action)

    actions = jax.lax.broadcasted_iota(jnp.int32, q.shape, q.ndim - 1)
    identity = (jnp.array(-jnp.inf, q.dtype), jnp.int32(0))
    return jax.lax.reduce((q, actions), identity, select_maximum, (q.ndim - 1,))


@select_greedy.defjvp
def _compute_greedy_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[_ValuesAndActions, tuple[Array, Array]]:
    values, actions = select_greedy(*primals)
    (q_tangent,) = tangents
    value_tangent = jnp.take_along_axis(q_tangent, actions[..., None], -1)[..., 0]
    return (values, actions), (value_tangent, np.zeros(actions.shape, jax.dtypes.float0))


def apply_screened_backup(
    model: Model, values: jax.Array, q_upper_bound: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Apply `backup` to dense storage, skipping suboptimal actions (Hastings' elimination test).

    In each state it computes Q for the action with the highest upper bound, and then for the
    actions whose upper bound exceeds that Q.

    Args:
        model: A model with `Dense` transitions.
        values: V, shape [S].
        q_upper_bound: An upper bound on Q, shape [S, A].

    Returns:
        TV [S], the greedy actions [S], and the upper bound [S, A], exact for the computed rows.
    """
    transitions = model.transitions
    assert isinstance(transitions, Dense)
    size = q_upper_bound.size
    rewards = model.rewards.ravel()

    def refine_q(_: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        q, is_selected = carry
        row_count = is_selected.sum() * values.any()  # if V is 0, no row needs to be read

        def compute_selected_rows() -> jax.Array:
            indices = jnp.where(is_selected.ravel(), jnp.cumsum(is_selected) - 1, size)
            rows = jnp.zeros(size, jnp.int32).at[indices].set(jnp.arange(size, dtype=jnp.int32))
            sums = transitions.compute_row_expectations(values, rows, row_count)[indices]
            return jnp.where(is_selected, (rewards + model.discount * sums).reshape(q.shape), q)

        q = jax.lax.cond(
            row_count > _MAX_GATHERED_FRACTION * size,
            lambda: action_values(model, values),
            compute_selected_rows,
        )
        return q, (q == -jnp.inf) & (q_upper_bound > q.max(1, keepdims=True))

    def compute_screened_q() -> jax.Array:
        actions = jnp.arange(q_upper_bound.shape[1])
        _, first_actions = select_greedy(q_upper_bound)
        is_selected = actions == first_actions[:, None]
        initial_q = jnp.full_like(q_upper_bound, -jnp.inf)
        q, _ = jax.lax.fori_loop(0, 2, refine_q, (initial_q, is_selected))
        return q

    # An accelerator reads every row faster than it runs the data-dependent loop.
    q = select_by_platform(cpu=compute_screened_q, default=lambda: action_values(model, values))
    return *select_greedy(q), jnp.where(q == -jnp.inf, q_upper_bound, q)


def compute_min_max(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the minimum and the maximum of `array`."""
    return array.min(), array.max()


def compute_residual(min_change: Array, max_change: Array, can_end: ArrayLike) -> jax.Array:
    """Compute the residual that bounds the error, from the minimum and maximum of TV - V.

    If all changes have one sign and every row sums to 1, their common part can be extrapolated
    exactly, so the residual is half their span. Otherwise it is max |TV - V|.
    """
    can_extrapolate = ~jnp.asarray(can_end) & ((min_change > 0) | (max_change < 0))
    half_span = (max_change - min_change) / 2
    return jnp.where(can_extrapolate, half_span, jnp.maximum(max_change, -min_change))


def get_underflow_bound() -> float:
    """Return an upper bound on the total error from XLA's flushing of subnormal numbers to 0."""
    return 1e-290 if get_machine_epsilon() < 1e-10 else 1e-30


def require_finite(values: ArrayLike) -> None:
    """Raise ValueError if `values`, which must not be traced, have overflowed."""
    if not np.isfinite(values).all():
        raise ValueError("The values overflow. Scale the rewards down.")


def compute_relative_error(transitions: Storage, dtype: DTypeLike) -> float:
    """Bound the rounding error of one backup, relative to the maximum of |V| and |TV|.

    A sum of n products has relative error n u, where u is the unit roundoff (Higham, *Accuracy and
    Stability of Numerical Algorithms*, chapter 3). The discount and the reward add one rounding
    each, and 1% covers the second-order terms. Float32 also rounds the probabilities, the
    discount, V, and a reward that can be as large as |V| + |TV|.
    """
    epsilon = float(jnp.finfo(jax.dtypes.canonicalize_dtype(dtype)).eps)
    term_count = transitions.num_terms + 2 + 5 * (epsilon > 1e-10)
    return (1.01 if term_count * epsilon < 0.01 else 2) * term_count * epsilon / 2
