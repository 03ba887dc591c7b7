"""Action selection from one state's action values `q` [A], which are -inf for illegal actions."""

import jax
import jax.numpy as jnp

from jaxrl.backend.reductions import MAX_UNROLLED_LENGTH, compute_vector_max, reduce_pairwise
from jaxrl.runtime.array_types import ArrayLike


def sample_weighted_action(weights: jax.Array, uniform_sample: ArrayLike) -> jax.Array:
    """Sample an action index by inverting the cumulative distribution.

    Args:
        weights: The unnormalised probabilities [A].
        uniform_sample: A uniform random number in [0, 1).
    """
    threshold = jnp.minimum(uniform_sample, 1 - 2**-20) * weights.sum()

    def accumulate_weight(
        carry: tuple[jax.Array, jax.Array], weight: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        total, action = carry
        total = total + weight
        return (total, action + (total <= threshold)), None

    initial = (jnp.zeros((), weights.dtype), jnp.int32(0))
    (_, action), _ = jax.lax.scan(accumulate_weight, initial, weights, unroll=32)
    return action


def mark_best_actions(scores: jax.Array) -> jax.Array:
    """Return weights [A] that are 1 where `scores` [A] is maximal and 0 elsewhere."""
    return (scores == compute_vector_max(scores)).astype(scores.dtype)


def sample_epsilon_greedy(q: jax.Array, epsilon: ArrayLike, uniform_sample: jax.Array) -> jax.Array:
    """Sample an action index ε-greedily, breaking ties uniformly.

    Args:
        q: The action values [A].
        epsilon: The probability of a uniformly random legal action.
        uniform_sample: A uniform random number in [0, 1).
    """
    explores = uniform_sample < epsilon
    # Given `explores`, the rescaled sample is again uniform, so one number serves both draws.
    offset = jnp.where(explores, uniform_sample, 1 - uniform_sample)
    uniform_sample = offset / jnp.where(explores, epsilon, 1 - epsilon)
    threshold = jnp.where(explores, jnp.finfo(q.dtype).min, compute_vector_max(q))
    if len(q) > MAX_UNROLLED_LENGTH:
        return sample_weighted_action((q >= threshold).astype(q.dtype), uniform_sample)
    # The candidates are the set bits of one integer, and the result is set bit number `rank`.
    bits = [(value >= threshold).astype(jnp.uint32) << i for i, value in enumerate(jnp.unstack(q))]
    mask = reduce_pairwise(jnp.bitwise_or, bits)
    fixed_point_sample = jnp.minimum(uniform_sample * 2**24, 2**24 - 1)
    rank = (fixed_point_sample.astype(jnp.uint32) * jax.lax.population_count(mask)) >> 24
    is_skipped = [jax.lax.population_count(mask & (2**i - 1)) <= rank for i in range(1, len(q))]
    return reduce_pairwise(jnp.add, [jnp.int32(0), *(x.astype(jnp.int32) for x in is_skipped)])


def compute_epsilon_greedy_weights(q: jax.Array, epsilon: ArrayLike) -> jax.Array:
    """Return the action probabilities [A] of `sample_epsilon_greedy`."""
    legal = (q > -jnp.inf).astype(q.dtype)
    best = mark_best_actions(q)
    return jnp.asarray(epsilon * legal / legal.sum() + (1 - epsilon) * best / best.sum())


def compute_softmax_weights(q: jax.Array, temperature: ArrayLike) -> jax.Array:
    """Return weights [A] that are proportional to exp(`q` / `temperature`)."""
    return jnp.exp((q - q.max()) / temperature)


def compute_ucb_weights(q: jax.Array, visits: jax.Array, scale: ArrayLike) -> jax.Array:
    """Mark the actions [A] that maximise `q` + `scale` * sqrt(ln N / n).

    Here n is `visits` [A] and N is its sum. Legal actions with no visits take precedence.
    """
    counts = visits.astype(q.dtype)
    bonus = scale * jnp.sqrt(jnp.log(jnp.maximum(counts.sum(), 1)) / jnp.maximum(counts, 1))
    return mark_best_actions(jnp.where((visits == 0) & (q > -jnp.inf), jnp.inf, q + bonus))
