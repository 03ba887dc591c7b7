"""Returns and episode statistics of experience with time on the first axis. All are pure."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from jaxrl.core.batch import Transition
from jaxrl.runtime.array_types import ArrayLike
from jaxrl.runtime.validation import require_probability

type _ArrayPair = tuple[jax.Array, jax.Array]


def lambda_returns(
    moves: Transition, next_values: ArrayLike, discount: ArrayLike, lambda_: ArrayLike
) -> jax.Array:
    """Compute λ-returns (Sutton and Barto, section 12.1).

        G_t = r_t + discount * ((1 - λ) V(s_t+1) + λ G_t+1)

    Termination stops the bootstrap. Truncation and the last step bootstrap from V alone.

    Args:
        moves: Transitions [T, ...]. Only `reward`, `terminated` and `truncated` are read.
        next_values: V(`moves.next_obs`), [T, ...] or a scalar.
        discount: A scalar in [0, 1].
        lambda_: λ, a scalar in [0, 1].

    Returns:
        The returns G [T, ...].

    Raises:
        ValueError: If `discount` or `lambda_` is out of range, or `next_values` has another shape.
    """
    require_probability(discount, "discount")
    require_probability(lambda_, "lambda_")
    rewards = jnp.asarray(moves.reward)
    if jnp.shape(next_values) not in ((), rewards.shape):
        raise ValueError(
            f"next_values must have the rewards' shape {list(rewards.shape)}, "
            f"not {list(jnp.shape(next_values))}."
        )
    dtype = jnp.result_type(rewards, next_values, float)
    next_values = jnp.broadcast_to(jnp.asarray(next_values, dtype), rewards.shape)

    def step_backward(next_return: jax.Array, step: tuple[jax.Array, ...]) -> _ArrayPair:
        reward, value, terminated, truncated = step
        bootstrap = jnp.where(truncated, value, (1 - lambda_) * value + lambda_ * next_return)
        step_return = (reward + discount * jnp.where(terminated, 0, bootstrap)).astype(dtype)
        return step_return, step_return

    steps = (rewards, next_values, jnp.asarray(moves.terminated), jnp.asarray(moves.truncated))
    chex.assert_equal_shape_prefix(steps, 1)
    return jax.lax.scan(step_backward, next_values[-1], steps, reverse=True)[1]


def discounted_returns(
    moves: Transition, discount: ArrayLike, next_values: ArrayLike = 0.0
) -> jax.Array:
    """Compute the discounted sum of rewards from each step to the end of its episode.

    Args:
        moves: Transitions [T, ...]. Only `reward`, `terminated` and `truncated` are read.
        discount: A scalar in [0, 1].
        next_values: The bootstrap values, [T, ...] or a scalar, for where an episode is truncated
            or the data ends.

    Returns:
        The returns [T, ...].

    Raises:
        ValueError: If `discount` is out of range, or `next_values` has another shape.
    """
    return lambda_returns(moves, next_values, discount, 1.0)


class EpisodeStatistics(NamedTuple):
    """The episodes in a segment of experience.

    Attributes:
        returns: The undiscounted return [T, ...] where an episode ends, and NaN elsewhere.
        lengths: The episode's number of steps [T, ...] where it ends, and 0 elsewhere.
        unfinished: The partial returns and lengths [...] of the episodes still running.
    """

    returns: jax.Array
    lengths: jax.Array
    unfinished: tuple[jax.Array, jax.Array]

    @property
    def num_episodes(self) -> jax.Array:
        """The number of episodes that ended."""
        return (self.lengths > 0).sum()

    @property
    def mean_return(self) -> jax.Array:
        """The mean return of the episodes that ended, or NaN if none did."""
        return jnp.where(self.lengths > 0, self.returns, 0).sum() / self.num_episodes

    @property
    def mean_length(self) -> jax.Array:
        """The mean length of the episodes that ended, or NaN if none did."""
        return self.lengths.sum(dtype=self.returns.dtype) / self.num_episodes


def episode_statistics(
    moves: Transition, earlier: EpisodeStatistics | None = None
) -> EpisodeStatistics:
    """Compute the return and the length of each episode that ends within `moves`.

    Args:
        moves: Transitions [T, ...]. Only `reward`, `terminated` and `truncated` are read.
        earlier: The result for the preceding segment, whose unfinished episodes continue here.

    Returns:
        The returns and lengths [T, ...], and the totals [...] of the unfinished episodes.
    """
    rewards = jnp.asarray(moves.reward, jnp.result_type(moves.reward, float))

    def accumulate_step(running: _ArrayPair, step: _ArrayPair) -> tuple[_ArrayPair, _ArrayPair]:
        total, length = running
        reward, has_ended = step
        total = total + reward
        length = length + 1
        running = (jnp.where(has_ended, 0, total), jnp.where(has_ended, 0, length))
        return running, (jnp.where(has_ended, total, jnp.nan), jnp.where(has_ended, length, 0))

    zeros = (jnp.zeros_like(rewards[0]), jnp.zeros_like(rewards[0], jnp.int32))
    steps = (rewards, jnp.logical_or(moves.terminated, moves.truncated))
    chex.assert_equal_shape_prefix(steps, 1)
    initial = earlier.unfinished if earlier else zeros
    unfinished, finished = jax.lax.scan(accumulate_step, initial, steps)
    returns, lengths = finished
    return EpisodeStatistics(returns, lengths, unfinished)
