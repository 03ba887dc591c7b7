import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.oracles import Machine

KEY = jax.random.key(0)


class Drift(jaxrl.Env):
    speed: float = 1.0
    goal: float = 100.0
    max_steps = 3

    observation_space = jaxrl.Box(0, np.inf, ())
    action_space = jaxrl.Box(-1, 1, (2,))

    def reset(self, key):
        return jax.random.uniform(key)

    def step(self, key, state, action):
        return state + self.speed, self.speed, state + self.speed >= self.goal


@pytest.mark.parametrize("goal", [100.0, 3.0])
def test_auto_reset_keeps_the_final_observation_and_samples_a_new_start(goal):
    transitions = jaxrl.rollout(Drift(goal=goal), None, KEY, num_envs=50, num_steps=6)
    assert (
        transitions.action.shape == (6, 50, 2)
        and Drift.action_space.contains(transitions.action).all()
    )
    np.testing.assert_allclose(transitions.next_obs, transitions.obs + 1)
    ends = np.broadcast_to(np.arange(6)[:, None] % 3 == 2, (6, 50))
    np.testing.assert_array_equal(transitions.terminated, ends & (goal == 3))
    np.testing.assert_array_equal(transitions.truncated, ends & (goal != 3))
    starts = np.asarray(transitions.obs[::3])
    assert starts.max() < 1 and len(np.unique(starts)) == 100


def test_parameters_batch_under_jit_and_vmap():
    def compute_total_reward(speed):
        return jaxrl.rollout(Drift(speed=speed), None, KEY, num_envs=2, num_steps=5).reward.sum()

    np.testing.assert_allclose(
        jax.jit(jax.vmap(compute_total_reward))(jnp.array([1.0, 2.0])), [10, 20]
    )


def test_random_actions_are_legal_and_varied():
    env = Machine()
    transitions = jaxrl.rollout(env, None, KEY, num_envs=64, num_steps=30)
    assert env.legal(
        env.states.unpack(transitions.obs), env.actions.unpack(transitions.action)
    ).all()
    assert len(np.unique(env.actions.number(transitions.action))) == 4


def test_functions_see_named_states_and_may_return_probabilities():
    env = Machine()

    def choose_action(state):
        return {"repair": (state.wear > 0) & (state.spares > 0), "order": 0}

    transitions = jaxrl.rollout(env, choose_action, KEY, num_envs=64, num_steps=10)
    np.testing.assert_array_equal(transitions.action[..., 0], (transitions.obs > 0).all(-1))
    mixed = jaxrl.rollout(
        env, lambda _: jnp.array([0.75, 0.25, 0, 0]), KEY, num_envs=4000, num_steps=1
    )
    assert mixed.action[..., 1].mean() == pytest.approx(0.25, abs=0.03)


def test_a_timed_policy_uses_the_time_within_each_episode():
    model = jaxrl.MDP.from_dense(np.ones((1, 2, 1)), [[0, 1]], horizon=3)
    transitions = jaxrl.rollout(model, np.array([[0], [0], [1]]), KEY, num_envs=1, num_steps=6)
    assert transitions.action.ravel().tolist() == [0, 0, 1, 0, 0, 1]


def test_a_sampled_score_respects_the_time_limit_of_an_infinite_problem():
    assert jaxrl.evaluate(Drift(), None, discount=0.5, episodes=4).mean == 1.75


def test_replace_sets_parameters_and_rejects_unknown_names():
    assert Drift().replace(speed=2.0).speed == 2
    with pytest.raises(ValueError, match="Did you mean 'speed'"):
        Drift().replace(sped=2.0)
    with pytest.raises(ValueError, match="Annotate it"):
        type("Windy", (Drift,), {"wind": 1.0})(wind=2.0)
