import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxrl
from jaxrl.core.keys import FUSED_THREEFRY
from tests.oracles import Camera, Machine

KEY = jax.random.key(0)


class Noise(jaxrl.Env):
    """Observes its start state. A lower start gives a higher probability of termination."""

    rate: float = 0.5
    discount = 1.0
    observation_space = jaxrl.Box(0, 1, (2,))
    action_space = jaxrl.Box(0, 1, ())

    def reset(self, key):
        return jax.random.uniform(key, (2,))

    def step(self, key, state, action):
        reward, draw = jax.random.uniform(key, (2,))
        return state, reward, draw < self.rate * (1.1 - state[0])


@pytest.mark.parametrize(("num_envs", "num_steps"), [(1, 20_000), (2000, 30)])
def test_starts_are_uniform_and_independent(num_envs, num_steps):
    transitions = jax.device_get(
        jaxrl.rollout(Noise(), None, KEY, num_envs=num_envs, num_steps=num_steps)
    )
    times, instances = np.nonzero(transitions.terminated[:-1])
    starts = transitions.obs[times + 1, instances]
    assert len(np.unique(np.vstack([transitions.obs[0], starts]), axis=0)) == num_envs + len(starts)
    assert scipy.stats.kstest(starts, "uniform").pvalue.min() > 1e-3
    others = [starts[:, 1], np.roll(starts[:, 0], 1), transitions.obs[times, instances, 0]]
    others += [
        field[times + shift, instances]
        for field in (transitions.reward, transitions.action)
        for shift in (0, 1)
    ]
    for other in others:
        cells = np.histogram2d(starts[:, 0], other, 5, [(0, 1), (0, 1)])[0]
        assert scipy.stats.chi2_contingency(cells).pvalue > 1e-4


def test_noise_is_uncorrelated_across_instances_steps_and_seeds():
    runs = [
        jaxrl.rollout(Noise(), None, jax.random.key(s), num_envs=300, num_steps=100) for s in (0, 1)
    ]
    noise = np.asarray(runs[0].reward)
    shifted = [np.roll(noise, shift, (0, 1)) for shift in ((0, 1), (1, 0), (1, 1), (1, -1))]
    for other in (*shifted, runs[0].action, runs[1].reward, np.roll(runs[1].reward, 1, 1)):
        assert abs(np.corrcoef(noise.ravel(), np.ravel(other))[0, 1]) < 4 / np.sqrt(noise.size)


def test_the_fused_generator_is_jaxs_threefry_bit_for_bit():
    def draw_samples(key):
        first, second = jax.random.split(jax.random.fold_in(key, 7))
        return [
            jax.random.bits(first, (3, 5)),
            jax.random.bits(second, (4,), np.uint8),
            jax.random.uniform(second, (3,)),
            jax.random.key_data(jax.random.split(first, (2, 3))),
        ]

    for x64 in (False, True):
        with jax.enable_x64(x64):
            fused = draw_samples(jax.random.key(42, impl=FUSED_THREEFRY))
            jax.tree.map(np.testing.assert_array_equal, fused, draw_samples(jax.random.key(42)))


@pytest.mark.slow
def test_poisson_and_gamma_accept_legacy_and_rbg_keys():
    class Arrivals(Noise):
        def step(self, key, state, action):
            return state, jax.random.poisson(key, 3.0) + jax.random.gamma(key, 2.0), False

    for key in (jax.random.PRNGKey(0), jax.random.key(0, impl="rbg")):
        transitions = jaxrl.rollout(Arrivals(), None, key, num_envs=100, num_steps=30)
        assert transitions.reward.mean() == pytest.approx(5, abs=0.25)


def test_a_custom_loop_matches_rollout():
    env = jaxrl.make("CartPole-v1", max_steps=7)
    batch = jaxrl.Batch(env=env, num_envs=4)
    expected = jaxrl.rollout(env, lambda obs: obs[2] > 0, KEY, num_envs=4, num_steps=20)
    state = batch.reset(KEY)
    for time in range(20):
        state, transition = batch.step(state, (batch.observe(state)[:, 2] > 0).astype(int))
        for field, expected_field in zip(transition, expected, strict=True):
            np.testing.assert_allclose(field, expected_field[time], atol=1e-5)
    with pytest.raises(ValueError, match=r"shape \[4\]"):
        batch.step(state, jnp.zeros((4, 1), int))
    batch = jaxrl.Batch(env=Machine(), num_envs=3)
    assert batch.legal_actions(batch.reset(KEY)).shape == (3, 4)


def test_parameters_differ_by_instance_without_recompiling(compilations):
    def count_terminations(rates):
        vary = {"rate": np.array(rates)}
        transitions = jaxrl.rollout(Noise(), None, KEY, num_envs=2, num_steps=50, vary=vary)
        return np.asarray(transitions.terminated).sum(0).tolist()

    assert count_terminations([0.0, 10.0]) == [0, 50]
    compilations.clear()
    assert count_terminations([10.0, 0.0]) == [50, 0] and not compilations


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"rat": [1, 2]}, "Did you mean 'rate'"),
        ({"rate": [1]}, r"shape \[2\]"),
        ({"max_steps": [1, 2]}, "differ"),
    ],
)
def test_an_invalid_vary_raises(vary, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.Batch(env=Noise(), num_envs=2, vary=vary)


def test_observations_may_be_trees():
    transitions = jaxrl.rollout(
        Camera(), lambda obs: obs["parts"][0] % 2, KEY, num_envs=3, num_steps=6
    )
    assert (
        transitions.obs["image"].shape == (6, 3, 4, 4, 3)
        and Camera.observation_space.contains(transitions.obs).all()
    )
    assert transitions.action[:, 0].tolist() == [0, 1, 0, 1, 0, 0]


def test_sampled_scores_do_not_favour_short_episodes():
    # An episode from x lasts 1 / (0.05 (1.1 - x)) steps on average, and the mean reward is 0.5.
    expected = 0.5 / 0.05 * np.log(11)
    coverage_count = 0
    for seed in range(200):
        low, high = jaxrl.evaluate(Noise(rate=0.05), None, episodes=1000, seed=seed).interval
        coverage_count += low <= expected <= high
    assert coverage_count >= 176 and high - low < 0.3 * expected


def test_sampling_rejects_an_action_outside_the_space():
    with pytest.raises(ValueError, match=r"At step 2.*outside"):
        jaxrl.evaluate(Camera(), lambda obs: obs["parts"][0], discount=1)


def test_gradients_flow_through_reset_and_auto_reset():
    class Scaled(Noise):
        max_steps = 2

        def reset(self, key):
            return self.rate * jax.random.uniform(key, (2,))

        def step(self, key, state, action):
            return state, state[0], False

    def compute_total_reward(rate):
        return jaxrl.rollout(Scaled(rate=rate), None, KEY, num_envs=3, num_steps=8).reward.sum()

    assert jax.grad(compute_total_reward)(0.5) == pytest.approx(compute_total_reward(1.0))


def test_a_state_may_store_a_key():
    class KeyState(Noise):
        def reset(self, key):
            return key

        def step(self, key, state, action):
            return jax.random.fold_in(state, 1), jax.random.poisson(state, 3.0), False

        def observe(self, state):
            return jax.random.uniform(state, (2,))

    jaxrl.check_env(KeyState(max_steps=9))
    assert jaxrl.evaluate(KeyState(), None, horizon=10).mean == pytest.approx(30, abs=0.5)


def test_varied_values_are_checked_and_keep_the_states_dtype():
    with pytest.raises(ValueError, match="slip must be"):
        jaxrl.Batch(env=jaxrl.make("FrozenLake-v1"), num_envs=3, vary={"slip": [0.1, 2, 0.3]})
    with jax.enable_x64(True):
        env = jaxrl.make("CartPole-v1")
        vary = {"gravity": jnp.linspace(1, 9, 2)}
        assert jaxrl.rollout(env, None, KEY, num_envs=2, num_steps=2, vary=vary).obs.dtype == "f4"
