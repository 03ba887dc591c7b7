"""Random keys for many instances: JAX's Threefry generator, bit for bit, in a form that fuses.

On a CPU, JAX runs Threefry as a loop that writes every round to memory. Unrolled, its twenty
rounds stay in vector registers and fuse with the code that uses the numbers. Only draws are
unrolled: a split exposes both halves of the block, and fusing those takes XLA exponential time.
"""

import contextlib
import math
from collections.abc import Callable

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrl.runtime.array_types import Array, ArrayLike, PyTree
from jaxrl.runtime.validation import require_count

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_GOLDEN_RATIO_INCREMENT = np.array([0x9E3779B9, 0x7F4A7C15], np.uint32)


@jax.jit
def _apply_threefry(key: jax.Array, counter: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32-20 of the blocks (0, `counter`) under `key` [2]."""
    words = (key[0], key[1], key[0] ^ key[1] ^ _PARITY)
    left = jnp.broadcast_to(words[0], counter.shape)
    right = counter + words[1]
    for round_index in range(20):
        rotation = _ROTATIONS[round_index % 8]
        left = lax.add(left, right)
        high = lax.shift_left(right, np.uint32(rotation))
        right = lax.bitwise_or(high, lax.shift_right_logical(right, np.uint32(32 - rotation)))
        right = lax.bitwise_xor(right, left)
        if round_index % 4 == 3:
            injection = round_index // 4 + 1
            left = lax.add(left, words[injection % 3])
            right = lax.add(right, words[(injection + 1) % 3] + np.uint32(injection))
    return left, right


def _create_counters(shape: tuple[int, ...]) -> jax.Array:
    return lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def wrap_threefry_key(data: Array) -> jax.Array:
    """Wrap the key data [2] as a standard Threefry key."""
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def is_key(array: Array) -> bool:
    """Whether `array` holds typed keys, which NumPy can read only through `jax.random.key_data`."""
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _fold_in(key: Array, data: ArrayLike) -> jax.Array:
    return jax.random.key_data(jax.random.fold_in(wrap_threefry_key(key), data))


def _generate_bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    left, right = _apply_threefry(key, _create_counters(shape))
    if width == 64:
        return left.astype(np.uint64) << 32 | right.astype(np.uint64)
    return (left ^ right).astype(f"uint{width}")


FUSED_THREEFRY = jax.extend.random.define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: jax.random.key_data(jax.random.key(seed, impl="threefry2x32")),
    split=lambda key, shape: jax.random.key_data(jax.random.split(wrap_threefry_key(key), shape)),
    random_bits=_generate_bits,
    fold_in=_fold_in,
    name="fused_threefry2x32",
    tag="ffry",
)


def require_seed(seed: int) -> None:
    """Raise a `ValueError` unless `seed` is in [0, 2^32). JAX would silently drop high bits."""
    require_count(seed, "seed", minimum=0)
    if seed >= 2**32:
        raise ValueError(f"seed must be below 2^32, not {seed}.")


def create_key(seed: int) -> jax.Array:
    """Validate a user's `seed`, and return its Threefry key."""
    require_seed(seed)
    return wrap_threefry_key(np.array([0, seed], np.uint32))


def derive_seed(key: jax.Array) -> jax.Array:
    """Return two well-mixed words [2] from one key of any generator."""
    if not hasattr(key, "dtype") or key.dtype in (np.int32, np.int64):
        raise TypeError(f"key must be a random key, such as jax.random.key(0), not {key!r}.")
    data = jax.random.key_data(key)
    if data.ndim != 1:
        raise ValueError(f"key must be one key, not an array of shape {data.shape[:-1]}.")
    return _fold_in(data, 0) if len(data) == 2 else _get_key_words(key)


def _get_key_words(key: jax.Array) -> jax.Array:
    """Return the key data [2] or, for a generator such as `rbg` with another size, two draws."""
    data = jax.random.key_data(key)
    return data if data.shape[-1] == 2 else jax.random.bits(key, (2,), np.uint32)


def advance_seed(seed: jax.Array) -> jax.Array:
    """Return the seed [2] or seeds [2, N] of the next step, by adding 2^64 / the golden ratio.

    Multiples of that increment are maximally spaced, so no two steps share a key.
    """
    shape = (2,) + (1,) * (seed.ndim - 1)
    next_seed = seed + _GOLDEN_RATIO_INCREMENT.reshape(shape)
    return next_seed + (next_seed[1] < _GOLDEN_RATIO_INCREMENT[1]) * np.array(
        [1, 0], np.uint32
    ).reshape(shape)


def derive_instance_keys(seed: jax.Array, stream: int, count: int) -> jax.Array:
    """Return key data [count, 2] for one random `stream` in one step.

    Threefry is a cipher, so distinct keys give independent numbers. Incrementing a well-mixed
    seed [2] therefore replaces `split`, at no cost. With one seed per instance, [2, count], the
    keys do not depend on an instance's index.
    """
    first = jnp.broadcast_to(seed[0] + np.uint32(stream), count)
    second = seed[1] + _create_counters((count,)) if seed.ndim == 1 else seed[1]
    return jnp.stack([first, second], axis=-1)


def wrap_fused_key(data: jax.Array) -> jax.Array:
    """Wrap the key data [2] as a `FUSED_THREEFRY` key."""
    return jax.random.wrap_key_data(data, impl=FUSED_THREEFRY)


def offset_key(key: jax.Array, number: ArrayLike) -> jax.Array:
    """Return the key at offset `number` from a well-mixed `key`. Do not offset the result again."""
    steps = jnp.asarray(number, np.uint32) * np.array([0, 1], np.uint32)
    return wrap_fused_key(_get_key_words(key) + steps)


def draw_bounded_integers(key: jax.Array, shape: tuple[int, ...], bound: ArrayLike) -> jax.Array:
    """Sample integers in [0, `bound`), uniform to `bound` parts in 2^32, without a split."""
    return (jax.random.bits(key, shape, np.uint32) % jnp.asarray(bound, np.uint32)).astype(np.int32)


def call_with_key(function: Callable[[jax.Array], PyTree], data: jax.Array) -> PyTree:
    """Call `function` with the key of `data` [2]: fused if it accepts that, and else standard."""
    fused = wrap_fused_key(data)

    def convert_fused_key(leaf: PyTree) -> PyTree:
        is_fused = getattr(leaf, "dtype", None) is not None and fused.dtype == leaf.dtype
        return wrap_threefry_key(jax.random.key_data(leaf)) if is_fused else leaf

    # The fused dtype is only an optimisation. `jax.random.poisson` rejects it, as does any
    # operation that combines it with a standard key. Unrelated errors recur in the second call.
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):
        return jax.tree.map(convert_fused_key, function(fused))  # a state may store its key
    return function(wrap_threefry_key(data))


def hash_uint32(words: Array) -> Array:
    """Hash each 32-bit word with MurmurHash3's finaliser."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)


def hash_key_to_bits(key: jax.Array) -> jax.Array:
    """Return 32 random bits by hashing the key's words. A single Threefry draw is far slower."""
    first, second = _get_key_words(key)
    return jnp.asarray(hash_uint32(hash_uint32(first) + second))


def hash_key_to_uniform(key: jax.Array) -> jax.Array:
    """Return `hash_key_to_bits` as a float32 in [0, 1)."""
    return (hash_key_to_bits(key) >> 8).astype(np.int32).astype(np.float32) * 2**-24
