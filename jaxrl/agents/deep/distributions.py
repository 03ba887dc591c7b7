"""Action distributions, parameterised by a network's outputs [..., K].

Their samples are *raw actions*: action indices [...], or vectors [..., D] in which -1 and 1
correspond to the bounds of a `Box`. `convert_to_actions` maps them to the action space.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.fusion import prevent_recomputation
from jaxrl.backend.reductions import compute_row_argmax, compute_row_max, sum_last_axis
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.spaces import Box
from jaxrl.runtime.array_types import Array

# This is finite, so that its product with a probability of 0 is not NaN.
_ILLEGAL_SCORE = -1e30
_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
_LOG_STD_RANGE = (-10.0, 2.0)


def mask_scores(scores: jax.Array, legal: Array | None) -> jax.Array:
    """Replace `scores` [..., A] by a large negative number where `legal` [..., A] is False."""
    return scores if legal is None else jnp.where(legal, scores, _ILLEGAL_SCORE)


def compute_masked_max(scores: jax.Array, legal: jax.Array | None) -> jax.Array:
    """Return the maximum [...] of `scores` [..., A] over the legal actions."""
    return compute_row_max(mask_scores(scores, legal))


def compute_masked_argmax(scores: jax.Array, legal: jax.Array | None) -> jax.Array:
    """Return the index [...] of the first legal action that maximises `scores` [..., A]."""
    return compute_row_argmax(mask_scores(scores, legal))


def gather_action_scores(scores: jax.Array, actions: jax.Array) -> jax.Array:
    """Index `scores` [..., A] by `actions` [...], so that the gradient needs no scatter."""
    return sum_last_axis(jnp.where(actions[..., None] == jnp.arange(scores.shape[-1]), scores, 0))


def sample_epsilon_greedy(
    key: jax.Array, q: jax.Array, legal: jax.Array | None, epsilon: jax.Array
) -> jax.Array:
    """Sample action indices ε-greedily.

    Args:
        key: A random key.
        q: The action values [N, A].
        legal: The masks [N, A] of legal actions, or None if every action is legal.
        epsilon: The probability of a uniformly random legal action.

    Returns:
        The action indices [N].
    """
    chex.assert_rank(q, 2)
    noise = _sample_noise(jax.random.uniform, key, (len(q), q.shape[1] + 1))
    return compute_masked_argmax(jnp.where(noise[:, :1] < epsilon, noise[:, 1:], q), legal)


def _sample_noise(
    sampler: Callable[..., jax.Array], key: jax.Array, shape: tuple[int, ...]
) -> jax.Array:
    """Sample noise [..., A] once, transposed so that the long batch axis vectorises."""
    return prevent_recomputation(sampler(key, shape[::-1], jnp.float32)).T


class Categorical(NamedTuple):
    """The softmax of `logits` [..., A], which are already masked."""

    logits: jax.Array

    @property
    def log_probs(self) -> jax.Array:
        """The log probabilities [..., A]."""
        shifted = self.logits - compute_row_max(jax.lax.stop_gradient(self.logits))[..., None]
        return shifted - jnp.log(sum_last_axis(jnp.exp(shifted)))[..., None]

    def mode(self) -> jax.Array:
        """Return the most probable action indices [...]."""
        return compute_row_argmax(self.logits)

    def sample(self, key: jax.Array) -> jax.Array:
        """Sample action indices [...] with the Gumbel-max trick."""
        noise = _sample_noise(jax.random.gumbel, key, self.logits.shape)
        return compute_row_argmax(self.logits + noise)

    def log_prob_and_entropy(self, raw_actions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log probabilities [...] of `raw_actions` [...], and the entropies [...]."""
        log_probs = self.log_probs
        action_log_probs = gather_action_scores(log_probs, raw_actions)
        return action_log_probs, -sum_last_axis(jnp.exp(log_probs) * log_probs)


class Gaussian(NamedTuple):
    """Independent normal distributions, with `mean` and `log_std` [..., D]."""

    mean: jax.Array
    log_std: jax.Array

    def mode(self) -> jax.Array:
        """Return the means [..., D]."""
        return self.mean

    def sample(self, key: jax.Array) -> jax.Array:
        """Sample raw actions [..., D]."""
        noise = _sample_noise(jax.random.normal, key, self.mean.shape)
        return self.mean + jnp.exp(self.log_std) * noise

    def log_prob_and_entropy(self, raw_actions: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the log densities [...] of `raw_actions` [..., D], and the entropies [...]."""
        noise = (raw_actions - self.mean) * jnp.exp(-self.log_std)
        log_normalizer = sum_last_axis(self.log_std + _LOG_SQRT_TWO_PI)
        log_probs = -0.5 * sum_last_axis(jnp.square(noise)) - log_normalizer
        return log_probs, log_normalizer + 0.5 * self.mean.shape[-1]


class SquashedGaussian(NamedTuple):
    """The tanh of independent normal variables, with `mean` and `log_std` [..., D]."""

    mean: jax.Array
    log_std: jax.Array

    def mode(self) -> jax.Array:
        """Return the deterministic raw actions [..., D], which are tanh(`mean`)."""
        return jnp.tanh(self.mean)

    def sample(self, key: jax.Array) -> jax.Array:
        """Sample raw actions [..., D]."""
        noise = _sample_noise(jax.random.normal, key, self.mean.shape)
        raw_actions, _ = self.transform_noise(noise)
        return raw_actions

    def transform_noise(self, noise: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Map standard normal `noise` [..., D] to raw actions [..., D] and log densities [...]."""
        log_std = jnp.clip(self.log_std, *_LOG_STD_RANGE)
        pre_tanh = self.mean + jnp.exp(log_std) * noise
        # This is a numerically stable form of log(1 - tanh^2).
        log_jacobian = 2 * (math.log(2) - pre_tanh - jax.nn.softplus(-2 * pre_tanh))
        log_density = -0.5 * jnp.square(noise) - log_std - _LOG_SQRT_TWO_PI - log_jacobian
        return jnp.tanh(pre_tanh), sum_last_axis(log_density)


def convert_to_actions(space: FiniteSpace | Box, raw_actions: jax.Array) -> jax.Array:
    """Map `raw_actions` to elements [..., *space.shape] of `space`, clipped to its bounds."""
    if isinstance(space, FiniteSpace):
        return jnp.asarray(space.element(raw_actions))
    bounded = is_bounded(space)
    low = np.where(bounded, space.low, -1)
    high = np.where(bounded, space.high, 1)
    raw_actions = raw_actions.reshape(*raw_actions.shape[:-1], *space.shape)
    actions = (low + high) / 2 + (high - low) / 2 * raw_actions
    return jnp.clip(actions, space.low, space.high).astype(space.dtype)


def is_bounded(space: Box) -> np.ndarray:
    """Return the mask of entries with two finite bounds. Some libraries write infinity as 3e38."""
    return np.asarray((space.low > -1e30) & (space.high < 1e30))
