"""Reductions over a short last axis, such as the actions, unrolled into elementwise operations.

An unrolled reduction fuses with its neighbours, whereas XLA's reduction costs a call per row.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

# Longer axes use XLA's reduction.
MAX_UNROLLED_LENGTH = 16

type _BinaryOperation = Callable[[jax.Array, jax.Array], jax.Array]


def reduce_pairwise(combine: _BinaryOperation, values: Sequence[jax.Array]) -> jax.Array:
    """Reduce `values` as a balanced tree, whose branches can execute in parallel."""
    if len(values) == 1:
        return jnp.asarray(values[0])
    half = len(values) // 2
    return combine(reduce_pairwise(combine, values[:half]), reduce_pairwise(combine, values[half:]))


def _reduce_last_axis(
    values: jax.Array,
    combine: _BinaryOperation,
    reduce_long_axis: Callable[..., jax.Array],
    fold: Callable[[_BinaryOperation, Sequence[jax.Array]], jax.Array] = functools.reduce,
) -> jax.Array:
    if values.shape[-1] > MAX_UNROLLED_LENGTH:
        return reduce_long_axis(values, axis=-1)
    return fold(combine, jnp.unstack(values, axis=-1))


@jax.custom_vjp
def sum_last_axis(values: jax.Array) -> jax.Array:
    """Return the sums [...] of `values` [..., K]."""
    return _reduce_last_axis(values, jnp.add, jnp.sum)


# The gradient of the unrolled sum would be a stack, which XLA does not vectorise.
sum_last_axis.defvjp(
    lambda values: (sum_last_axis(values), values),
    lambda values, cotangent: (jnp.broadcast_to(cotangent[..., None], values.shape),),
)


def compute_row_max(values: jax.Array) -> jax.Array:
    """Return the maxima [...] of `values` [..., K]."""
    return _reduce_last_axis(values, jnp.maximum, jnp.max)


def compute_row_argmax(values: jax.Array) -> jax.Array:
    """Return the int32 index [...] of the first maximum in each row of `values` [..., K]."""
    if values.shape[-1] > MAX_UNROLLED_LENGTH:
        return jax.lax.argmax(values, values.ndim - 1, np.int32)
    maximum, *columns = jnp.unstack(values, axis=-1)
    best_index = jnp.zeros(maximum.shape, jnp.int32)
    for index, column in enumerate(columns, 1):
        best_index = jnp.where(column > maximum, index, best_index)
        maximum = jnp.maximum(column, maximum)
    return best_index


def compute_vector_max(values: jax.Array) -> jax.Array:
    """Return the maximum of one vector [K], with the low latency that a scalar loop needs.

    Unlike `compute_row_max`, this may not propagate NaN.
    """
    return _reduce_last_axis(values, lambda a, b: jnp.where(a > b, a, b), jnp.max, reduce_pairwise)
