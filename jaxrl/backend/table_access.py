"""Reading and writing tables, by slices that XLA updates in place.

Each is a call of its own. JAX 0.12 does not make a loop one kernel if it sees two independent
operations on large arrays in it.
"""

import jax
import jax.numpy as jnp

from jaxrl.backend.fusion import run_as_opaque_call
from jaxrl.backend.indexing import get_row, set_row
from jaxrl.runtime.array_types import Array, ArrayLike


def read_row(array: Array, index: Array) -> jax.Array:
    """Return `array[index]`."""
    return run_as_opaque_call(lambda: get_row(array, index))


def write_row(array: Array, index: Array, value: Array) -> jax.Array:
    """Return `array.at[index].set(value)`."""
    return run_as_opaque_call(lambda: set_row(array, index, value))


def read_entry(array: Array, state: ArrayLike, action: ArrayLike) -> jax.Array:
    """Return `array[state, action]`."""
    return run_as_opaque_call(
        lambda: jax.lax.dynamic_slice(array, (state, action), (1, 1), allow_negative_indices=False)
    )[0, 0]


def write_entry(array: Array, state: ArrayLike, action: ArrayLike, value: ArrayLike) -> jax.Array:
    """Return `array.at[state, action].set(value)`."""
    value = jnp.asarray(value, array.dtype)[None, None]
    index = (state, action)
    return run_as_opaque_call(
        lambda: jax.lax.dynamic_update_slice(array, value, index, allow_negative_indices=False)
    )
