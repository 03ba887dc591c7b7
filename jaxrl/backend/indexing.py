"""Indexing without bounds checks, which XLA compiles to plain loads and stores."""

import jax


def take_rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Return `array[indices]`, for indices known to be in bounds and not negative."""
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def get_row(array: jax.Array, index: jax.Array) -> jax.Array:
    """Return `array[index]` as a slice, for one index that is not negative."""
    return jax.lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)


def set_row(array: jax.Array, index: jax.Array, value: jax.Array) -> jax.Array:
    """Return `array.at[index].set(value)` as a slice, which is written in place."""
    return jax.lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)
