"""Encoding and normalisation of observations as the float32 inputs of a network."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.finite_spaces import Discrete, Fields
from jaxrl.core.spaces import Box, Space
from jaxrl.runtime.array_types import PyTree

# A field with more values is encoded as several one-hot digits, which keeps the network small.
_MAX_ONE_HOT_SIZE = 512
_DIGIT_BASE = 64
_MAX_Z_SCORE = 10.0


class Moments(NamedTuple):
    """The running mean and variance of `count` values."""

    count: jax.Array  # type: ignore[assignment]  # shadows tuple.count
    mean: jax.Array
    variance: jax.Array

    @staticmethod
    def create_empty(*shape: int) -> "Moments":
        """Return the moments of no values of this `shape`, with mean 0 and variance 1."""
        return Moments(jnp.float32(0), jnp.zeros(shape, jnp.float32), jnp.ones(shape, jnp.float32))

    @property
    def std(self) -> jax.Array:
        """The standard deviation, with a lower bound above the rounding error of the mean."""
        return jnp.sqrt(self.variance + jnp.square(1e-5 * self.mean) + 1e-20)

    def add_values(self, values: jax.Array) -> "Moments":
        """Return the moments that also include `values` [..., *shape]."""
        values = values.reshape(-1, *self.mean.shape).astype(jnp.float32)
        count = self.count + len(values)
        weight = len(values) / count
        batch_mean = values.mean(0)
        batch_variance = jnp.square(values - batch_mean).mean(0)
        delta = batch_mean - self.mean
        variance = (1 - weight) * (self.variance + weight * jnp.square(delta))
        variance += weight * batch_variance
        return Moments(count, self.mean + weight * delta, variance)


def list_subspaces(space: Space) -> list[Space]:
    """Return the space of each array in an observation, in pytree order."""
    return jax.tree.leaves(space.parts)


def is_image(space: Space) -> bool:
    """Return whether `space` is a `Box` [H, W, C] that is large enough for a 3 x 3 filter."""
    return isinstance(space, Box) and len(space.shape) == 3 and min(space.shape[:2]) >= 3


def has_pixel_bounds(space: Box) -> bool:
    """Return whether all entries have one pixel range, such as [0, 1], [-1, 1] or [0, 255]."""
    low = space.low.min()
    high = space.high.max()
    is_uniform = (space.low == low).all() and (space.high == high).all()
    return bool(is_uniform and -1 <= low <= 0 and 1 <= high <= 255)


def create_observation_moments(
    space: Space, normalize: bool, normalize_images: bool = True
) -> list[Moments | None]:
    """Create the normaliser of an observation space.

    Args:
        space: The observation space.
        normalize: Whether any `Box` is standardised.
        normalize_images: Whether that includes images. Those with pixel bounds never are.

    Returns:
        For each subspace, empty moments if it is standardised, and otherwise None.
    """

    def is_standardized(part: Space) -> bool:
        if not (normalize and isinstance(part, Box)):
            return False
        return not is_image(part) or (normalize_images and not has_pixel_bounds(part))

    return [
        Moments.create_empty(math.prod(part.shape)) if is_standardized(part) else None
        for part in list_subspaces(space)
    ]


def create_dummy_observation(space: Space) -> PyTree:
    """Return a batch of one all-zero observation, for shape inference."""
    return jax.tree.map(lambda part: np.zeros((1, *part.shape), part.dtype), space.parts)


def encode_observations(space: Space, moments: list[Moments | None], obs: PyTree) -> PyTree:
    """Encode observations as network inputs.

    Args:
        space: The observation space.
        moments: The normaliser, from `create_observation_moments`.
        obs: The observations [B, ...].

    Returns:
        Vectors [B, D] and images [B, H, W, C], with the pytree structure of `obs`.
    """
    arrays, structure = jax.tree.flatten(obs)
    return jax.tree.unflatten(structure, map(_encode_array, list_subspaces(space), moments, arrays))


def _encode_array(space: Space, moments: Moments | None, values: jax.Array) -> jax.Array:
    if isinstance(space, Discrete):
        return jnp.concatenate(_encode_digits(space, values), axis=1)
    if isinstance(space, Fields):
        return _encode_fields(list(space.fields.values()), values)
    assert isinstance(space, Box)
    values = jnp.asarray(values, jnp.float32)
    if moments is not None:
        values = (values.reshape(len(values), -1) - moments.mean) / moments.std
        values = jnp.clip(values, -_MAX_Z_SCORE, _MAX_Z_SCORE)
    elif is_image(space):
        bound = max(abs(space.low).max(), abs(space.high).max())
        values = values / bound if 1 < bound <= 2**16 else values
    return values.reshape(len(values), *(space.shape if is_image(space) else [-1]))


def _encode_fields(fields: list[Discrete], values: jax.Array) -> jax.Array:
    digits = [x for i, field in enumerate(fields) for x in _encode_digits(field, values[:, i])]
    # An unlabelled field is also given as a number in [-1, 1], along which a network generalises.
    ordinal = [i for i, field in enumerate(fields) if field.labels is None and field.size > 2]
    midpoints = np.array([fields[i].start + (fields[i].size - 1) / 2 for i in ordinal], "float32")
    scales = np.array([2 / (fields[i].size - 1) for i in ordinal], "float32")
    scaled_values = (values[:, np.array(ordinal, int)].astype(jnp.float32) - midpoints) * scales
    return jnp.concatenate([*digits, scaled_values], axis=1)


def _encode_digits(space: Discrete, values: jax.Array) -> list[jax.Array]:
    """Return a one-hot array for each digit of the values' indices, least significant first."""
    indices = space.number(values)
    size = space.size
    digits = []
    while size > _MAX_ONE_HOT_SIZE:
        digits.append(jax.nn.one_hot(indices % _DIGIT_BASE, _DIGIT_BASE, dtype=jnp.float32))
        indices = indices // _DIGIT_BASE
        size = -(-size // _DIGIT_BASE)
    return [*digits, jax.nn.one_hot(indices, size, dtype=jnp.float32)]
