import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core import keys


class Levels(jaxrl.Env):
    """The state is a key, which action 1 replaces by the step's key."""

    select: object = jaxrl.static()
    observation_space = jaxrl.Box(0, 1, ())
    action_space = jaxrl.Discrete(2)

    def reset(self, key):
        return key

    def step(self, key, state, action):
        return self.select(action == 1, key, state), jax.random.uniform(key), False

    def observe(self, state):
        return jax.random.uniform(state)


@pytest.mark.parametrize(
    "select",
    [
        jnp.where,
        lambda is_new, new, old: jax.lax.cond(is_new, lambda: new, lambda: old),
        lambda is_new, new, old: jnp.stack([old, new])[is_new.astype(int)],
    ],
    ids=["where", "cond", "stack"],
)
def test_a_stored_key_combines_with_the_step_key(select):
    transitions = jaxrl.rollout(
        Levels(select=select), None, jax.random.key(0), num_envs=4, num_steps=5
    )
    assert 0 < transitions.action.mean() < 1
    np.testing.assert_array_equal(
        transitions.next_obs, np.where(transitions.action, transitions.reward, transitions.obs)
    )


def test_derived_keys_accept_a_four_word_generator():
    with jax.default_prng_impl("rbg"):
        key = jax.random.key(0)
        derived = [key, keys.offset_key(key, 1), keys.offset_key(key, 2)]
        assert len({float(keys.hash_key_to_uniform(key)) for key in derived}) == 3
