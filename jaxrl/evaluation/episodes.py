"""Sampling complete episodes. Each instance runs one, which avoids a bias to short episodes."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.batch import Batch, BatchState
from jaxrl.core.env import Env
from jaxrl.core.memory import require_call_memory
from jaxrl.core.policy import Policy
from jaxrl.runtime.array_types import Array, ArrayLike, PyTree

# The step limit for an episode that has no horizon and a discount of 1 or near it.
MAX_EPISODE_STEPS = 100_000
# The steps in one compiled call. Their float32 sums are accumulated on the host in float64.
_STEPS_PER_CALL = 256


class Episodes(NamedTuple):
    """The discounted `returns` [N] of episodes, and whether each `terminated` [N]."""

    returns: np.ndarray
    terminated: np.ndarray


class EpisodeProgress(NamedTuple):
    """The state of N episodes after one call of `advance_episodes`.

    Attributes:
        state: The state of the batch.
        is_active: Whether each episode [N] has yet to terminate.
        returns: The sum [N] of the call's rewards, discounted from its first step.
        is_illegal: Whether an active episode [N] took an illegal action in the last step.
    """

    state: BatchState
    is_active: jax.Array
    returns: jax.Array
    is_illegal: jax.Array


def sample_episodes(
    env: Env, policy: Policy, key: jax.Array, count: int, discount: float, max_steps: int
) -> Episodes:
    """Run `count` episodes until each has terminated or taken `max_steps` steps.

    Raises:
        ValueError: The policy took an illegal action.
        MemoryError: The batch of episodes does not fit in memory.
    """
    batch = Batch(env=env, num_envs=count)

    def trace_call() -> jax.stages.Traced:
        state = jax.eval_shape(batch.reset, key)
        is_active = jax.ShapeDtypeStruct((count,), bool)
        return advance_episodes.trace(batch, policy, state, is_active, _STEPS_PER_CALL, discount)

    require_call_memory(trace_call, (batch, policy), f"Sampling {count:,} episodes", "Use fewer.")
    state = batch.reset(key)
    is_active = np.ones(count, bool)
    returns = np.zeros(count)
    for first_step in range(0, max_steps, _STEPS_PER_CALL):
        step_count = min(_STEPS_PER_CALL, max_steps - first_step)
        state, is_active, partial_returns, is_illegal = advance_episodes(
            batch, policy, state, is_active, step_count, discount
        )
        if np.asarray(is_illegal).any():
            raise ValueError(
                f"At step {state.times[0] - 1}, the policy took an action that is illegal or "
                f"outside {env.action_space!r}."
            )
        returns += discount**first_step * np.asarray(partial_returns, np.float64)
        if not np.asarray(is_active).any():
            break
    return Episodes(returns, ~np.asarray(is_active))


@jax.jit
def advance_episodes(
    batch: Batch,
    policy: Policy,
    state: BatchState,
    is_active: Array,
    step_count: ArrayLike,
    discount: float,
) -> EpisodeProgress:
    """Take up to `step_count` steps in each episode that `is_active` [N], with no auto-reset.

    The loop ends early once every episode has terminated, or any has taken an illegal action.
    """

    def take_step(carry: tuple[EpisodeProgress, jax.Array]) -> tuple[EpisodeProgress, jax.Array]:
        (state, is_active, returns, _), time = carry
        actions = batch.act(state, policy)
        is_illegal = is_active & ~batch.allows(state, actions)
        state, transition = batch.advance(state, actions)
        returns += jnp.where(is_active, jnp.float32(discount) ** time * transition.reward, 0)
        is_active &= ~transition.terminated
        return EpisodeProgress(state, is_active, returns, is_illegal), time + 1

    def should_continue(carry: tuple[EpisodeProgress, jax.Array]) -> jax.Array:
        progress, time = carry
        return (time < step_count) & progress.is_active.any() & ~progress.is_illegal.any()

    is_active = jnp.asarray(is_active)
    returns = jnp.zeros(len(is_active), jnp.float32)
    initial = EpisodeProgress(state, is_active, returns, is_illegal=is_active & False)
    progress, _ = jax.lax.while_loop(should_continue, take_step, (initial, jnp.int32(0)))
    return progress


def record_episode(
    env: Env, policy: Policy, key: jax.Array, max_steps: int
) -> tuple[list[PyTree], list[float]]:
    """Run one episode of T <= `max_steps` steps, and return its T + 1 states and T rewards."""
    batch = Batch(env=env, num_envs=1)
    state = batch.reset(key)
    batched_states = [state.states]
    rewards = []
    for _ in range(max_steps):
        state, transition = batch.advance(state, batch.act(state, policy))
        batched_states.append(state.states)
        rewards.append(transition.reward.item())
        if transition.terminated.item() or transition.truncated.item():
            break
    return jax.tree.map(lambda leaf: leaf[0], jax.device_get(batched_states)), rewards
