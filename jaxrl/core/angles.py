"""Sine and cosine as polynomials, which vectorise. On a CPU, XLA calls libm for each element."""

import math

import jax
import jax.numpy as jnp

from jaxrl.backend.fusion import prevent_recomputation
from jaxrl.runtime.array_types import Array, ArrayLike

# π/2 in three parts. The first two have so few bits that their multiples are exact in float32.
_HALF_PI_PARTS = (1.5703125, 4.837512969970703e-4, 7.549789954891882e-8)


@jax.custom_jvp
@jax.jit  # so that it is traced once, however often a step calls it
def sin_cos(angle: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Compute the sine and cosine of an angle, by range reduction and Taylor polynomials.

    The error is below 2e-7 for float32 angles up to 10^4. Other dtypes use `jnp.sin` and `jnp.cos`.

    Args:
        angle: Radians, of any shape.

    Returns:
        The sine and the cosine, each with the shape of `angle`.
    """
    angle = jnp.asarray(angle)
    if angle.dtype != jnp.float32:
        return jnp.sin(angle), jnp.cos(angle)
    quarter_turns = jnp.floor(angle * (2 / math.pi) + 0.5)
    for part in _HALF_PI_PARTS:
        angle -= quarter_turns * part
    square = angle * angle
    sine = angle + angle * square * _evaluate_taylor_terms(square, (3, 5, 7, 9))
    cosine = 1 + square * _evaluate_taylor_terms(square, (2, 4, 6, 8))
    quadrant = quarter_turns.astype(jnp.int32)
    unsigned_sine = jnp.where(quadrant & 1, cosine, sine)
    unsigned_cosine = jnp.where(quadrant & 1, sine, cosine)
    sine = jnp.where(quadrant & 2, -unsigned_sine, unsigned_sine)
    cosine = jnp.where(quadrant + 1 & 2, -unsigned_cosine, unsigned_cosine)
    return prevent_recomputation(sine), prevent_recomputation(cosine)


@sin_cos.defjvp
def _sin_cos_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    sine, cosine = sin_cos(*primals)
    return (sine, cosine), (cosine * tangents[0], -sine * tangents[0])


def _evaluate_taylor_terms(square: jax.Array, powers: tuple[int, ...]) -> jax.Array | float:
    total: jax.Array | float = 0.0
    for power in reversed(powers):
        total = total * square + (-1) ** (power // 2) / math.factorial(power)
    return total


def wrap_angle(angle: Array) -> jax.Array:
    """Return the equivalent angle in [-π, π]."""
    turns = jnp.floor(angle * (0.5 / math.pi) + 0.5)
    for part in _HALF_PI_PARTS:
        angle = angle - turns * (4 * part)
    return jnp.asarray(angle)
