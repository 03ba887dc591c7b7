"""An adaptive affine map of a Gaussian policy, for action bounds far wider than the good actions.

A network's outputs, its exploration noise and its gradient steps all start in proportion to the
bounds, and gradient descent alone takes too long to reduce them a hundredfold. As in natural
evolution strategies, the map follows the advantages' correlation with the score functions of its
offset and scale. Correlations within sampling error change nothing.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.deep.distributions import Gaussian, is_bounded
from jaxrl.core.spaces import Box

# The map narrows a dimension to this half-width in action units. Narrower ones are unchanged.
_MIN_HALF_WIDTH = 2.0
_SIGNIFICANT_STANDARD_ERRORS = 3.0


class ActionScaling(NamedTuple):
    """The map x -> `offset` + exp(`log_scale`) * x of raw actions. Both fields have shape [D]."""

    offset: jax.Array
    log_scale: jax.Array

    def transform_distribution(self, normal: Gaussian) -> Gaussian:
        """Apply the map to the distribution that the network outputs."""
        mean = self.offset + jnp.exp(self.log_scale) * normal.mean
        return Gaussian(mean, normal.log_std + self.log_scale)

    def update(
        self,
        space: Box,
        normal: Gaussian,
        raw_actions: jax.Array,
        advantages: jax.Array,
        step_size: jax.Array,
    ) -> "ActionScaling":
        """Return the map after one adaptation step.

        Args:
            space: The action space.
            normal: The transformed distributions [B, D] that the actions were sampled from.
            raw_actions: The samples [B, D].
            advantages: The advantage [B] of each sample.
            step_size: The multiplier of the correlations.
        """
        std = jnp.exp(normal.log_std)
        center = normal.mean.mean(0)
        noise = (raw_actions - normal.mean) / std
        # The scale multiplies both the noise and the means' deviation from their centre.
        scale_scores = jnp.square(noise) - 1 + noise * (normal.mean - center) / std
        min_log_scale = _compute_min_log_scale(space)
        log_scale = self.log_scale + step_size * _compute_correlations(scale_scores, advantages)
        log_scale = jnp.clip(log_scale, min_log_scale, 0)
        shift = step_size * std.mean(0) * _compute_correlations(noise, advantages)
        ratio = jnp.exp(log_scale - self.log_scale)
        offset = jnp.clip(center + shift, -1, 1) + ratio * (self.offset - center)
        return ActionScaling(jnp.where(min_log_scale < 0, offset, 0), log_scale)


def create_action_scaling(space: Box) -> ActionScaling | None:
    """Return the identity map, or None if no dimension of `space` has wide bounds."""
    min_log_scale = _compute_min_log_scale(space)
    zeros = jnp.zeros(min_log_scale.shape, jnp.float32)
    return ActionScaling(zeros, zeros) if min_log_scale.any() else None


def _compute_min_log_scale(space: Box) -> np.ndarray:
    half_width = np.where(is_bounded(space), space.high / 2 - space.low / 2, 0).ravel()
    return np.asarray(-np.log(np.maximum(half_width / _MIN_HALF_WIDTH, 1)), np.float32)


def _compute_correlations(scores: jax.Array, advantages: jax.Array) -> jax.Array:
    """Return the soft-thresholded correlations [D] of `scores` [B, D] with `advantages` [B]."""

    def standardize(values: jax.Array) -> jax.Array:
        return jax.nn.standardize(values, axis=0, epsilon=1e-20, algorithm="stable")  # type: ignore[call-arg]

    correlations = (standardize(scores) * standardize(advantages)[:, None]).mean(0)
    threshold = _SIGNIFICANT_STANDARD_ERRORS / len(advantages) ** 0.5
    return correlations - jnp.clip(correlations, -threshold, threshold)
