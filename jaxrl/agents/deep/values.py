"""The reward scaling and the ε schedule of agents that learn action values."""

import jax
import jax.numpy as jnp

from jaxrl.runtime.array_types import Array
from jaxrl.runtime.validation import require_positive, require_probability


def update_reward_scale(scale: Array | None, rewards: Array, normalize: bool) -> jax.Array:
    """Return the unit of learned values: the largest absolute reward so far, or 1.

    Args:
        scale: The previous unit.
        rewards: The new rewards, of any shape.
        normalize: Whether the unit follows the rewards.
    """
    assert scale is not None
    if not normalize:
        return jnp.ones_like(scale)
    return jnp.maximum(jnp.maximum(scale, abs(rewards).max()), 1e-20)


def interpolate_epsilon(
    start: float, end: float, fraction: float, progress: jax.Array
) -> jax.Array:
    """Return ε, which changes linearly from `start` to `end` over the first `fraction` of a run."""
    return jnp.where(progress < fraction, start + (end - start) * progress / fraction, end)


def validate_epsilon_schedule(start: float, end: float, fraction: float) -> None:
    """Raise `ValueError` if an argument of `interpolate_epsilon` is out of range."""
    require_probability(start, "epsilon_start")
    require_probability(end, "epsilon_end")
    require_positive(fraction, "exploration_fraction", allow_zero=True)
