"""Sampling that cannot fit in memory raises an error before it allocates."""

import jax
import jax.numpy as jnp
import pytest

import jaxrl
from tests.probes import Arms, Averager

KEY = jax.random.key(0)


class LargeState(Arms):
    """A megabyte of state behind a scalar observation."""

    def reset(self, key):
        return jnp.zeros(2**18)

    def step(self, key, state, action):
        return jnp.roll(state, action) + 1, state[0], False


def test_an_oversized_rollout_raises():
    sizes = {"num_envs": 10**6, "num_steps": 10**6}
    with pytest.raises(MemoryError, match="num_envs=1,000,000 and num_steps=1,000,000 needs"):
        jaxrl.rollout(Arms(), None, KEY, **sizes)
    reduced = jax.eval_shape(
        lambda key: jaxrl.rollout(Arms(), None, key, **sizes).reward.sum(), KEY
    )
    assert reduced.shape == ()


def test_the_memory_check_includes_environment_states():
    with pytest.raises(MemoryError, match="num_envs=10,000,000"):
        jaxrl.rollout(LargeState(), None, KEY, num_envs=10**7, num_steps=3)
    with pytest.raises(MemoryError, match="Sampling 1,000,000 episodes"):
        jaxrl.evaluate(LargeState(), None, horizon=3, episodes=10**6)


def test_an_oversized_eval_episodes_raises():
    with pytest.raises(MemoryError, match="eval_episodes=1,000,000,000,000 needs"):
        jaxrl.train(Arms(), Averager(), steps=4, eval_episodes=10**12)
