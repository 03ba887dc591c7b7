import gymnasium
import jax
import numpy as np
import pytest
import scipy.stats

import jaxrl

# The minimum and maximum of each state field
RANGES = {
    "CartPole-v1": ([-4.8, -10, -7, -10], [4.8, 10, 7, 10]),
    "Acrobot-v1": (-np.pi * np.array([1, 1, 4, 9]), np.pi * np.array([1, 1, 4, 9])),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "Pendulum-v1": ([-80, -8], [80, 8]),
}
KEY = jax.random.key(0)


def step_reference(reference, state, action):
    reference.state = np.array(state, np.float64)
    reference.steps_beyond_terminated = None
    return reference.step(action)[:3]


@pytest.mark.parametrize("scale", [1, 0.05])
@pytest.mark.parametrize("name", RANGES)
def test_steps_match_gymnasium_over_the_whole_range(name, scale):
    env = jaxrl.make(name)
    reference = gymnasium.make(name).unwrapped
    rng = np.random.default_rng(0)
    states = np.float32(scale * rng.uniform(*RANGES[name], (1500, len(RANGES[name][0]))))
    if isinstance(env.action_space, jaxrl.Box):
        actions = np.float32(rng.uniform(-3, 3, (1500, 1)))
    else:
        actions = rng.integers(env.action_space.size, size=1500)

    def run_step(state, action):
        next_state, reward, terminated = env.step(KEY, type(env.reset(KEY))(*state), action)
        return env.observe(next_state), reward, terminated

    actual = zip(*jax.device_get(jax.jit(jax.vmap(run_step))(states, actions)), strict=True)
    for state, action, (obs, reward, terminated) in zip(states, actions, actual, strict=True):
        expected_obs, expected_reward, expected_terminated = step_reference(
            reference, state, action
        )
        tolerance = 2e-6 * (1 + abs(expected_obs))
        if name == "Acrobot-v1":
            # At top speed one step amplifies the input's own rounding many thousand times.
            perturbations = np.diag(np.maximum(abs(state), 1) * 1e-6)
            tolerance += sum(
                abs(step_reference(reference, state + n, action)[0] - expected_obs)
                for n in perturbations
            )
            tolerance = tolerance.max()
        assert (abs(obs - expected_obs) <= tolerance).all()
        assert reward == pytest.approx(expected_reward, rel=1e-5, abs=1e-6)
        assert terminated == expected_terminated


@pytest.mark.parametrize("name", RANGES)
def test_limits_spaces_and_starts_match_gymnasium(name):
    env = jaxrl.make(name)
    reference = gymnasium.make(name)
    adapted = jaxrl.to_gymnasium(env)
    assert env.max_steps == reference.spec.max_episode_steps
    assert (adapted.observation_space, adapted.action_space) == (
        reference.observation_space,
        reference.action_space,
    )
    actual = jaxrl.rollout(env, None, KEY, num_envs=3000, num_steps=1).obs[0]
    actual = np.asarray(actual).T
    expected = np.array([reference.reset(seed=seed)[0] for seed in range(3000)])
    assert (
        min(scipy.stats.ks_2samp(a, b).pvalue for a, b in zip(actual, expected.T, strict=True))
        > 1e-4
    )


def test_sin_cos_and_its_derivative_match_numpy():
    angles = np.float32(np.append(np.linspace(-7, 7, 100_001), np.linspace(-1e4, 1e4, 100_001)))
    expected = np.sin(angles, dtype=float), np.cos(angles, dtype=float)
    for function in (jaxrl.sin_cos, jax.jit(jaxrl.sin_cos)):
        np.testing.assert_allclose(function(angles), expected, atol=2e-7, rtol=0)
    np.testing.assert_allclose(
        jax.jacfwd(jaxrl.sin_cos)(0.3), [np.cos(0.3), -np.sin(0.3)], rtol=1e-6
    )
