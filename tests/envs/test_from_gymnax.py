import importlib.metadata

import jax
import numpy as np
import pytest

import jaxrl

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
gymnax = pytest.importorskip("gymnax")
purerl = pytest.importorskip("gymnax.wrappers.purerl")
CartPole = gymnax.environments.CartPole
KEY = jax.random.key(0)


@pytest.mark.parametrize(
    "name", ["Breakout-MinAtar", "SpaceInvaders-MinAtar", "Pendulum-v1", "FourRooms-misc"]
)
def test_steps_match_gymnax(name):
    env = jaxrl.from_gymnax(name)
    reference, params = gymnax.make(name)
    state = env.reset(KEY)
    step = jax.jit(env.step)
    reference_step = jax.jit(reference.step_env)
    _, inner = reference.reset_env(KEY, params)
    for key in jax.random.split(KEY, 20):
        action = env.action_space.sample(key)
        state, reward, terminated = step(key, state, action)
        obs, inner, *expected, _ = reference_step(key, inner, action, params)
        np.testing.assert_allclose(env.observe(state), obs, atol=1e-5)
        np.testing.assert_allclose([reward, terminated], expected, atol=1e-5)


def test_minatar_passes_the_check_and_can_be_scored_and_drawn(tmp_path):
    env = jaxrl.from_gymnax("Breakout-MinAtar")
    jaxrl.check_env(env)
    assert 0.1 < jaxrl.evaluate(env, None, episodes=256).mean < 2
    jaxrl.animate(env, None, tmp_path / "a.png")
    assert (tmp_path / "a.png").stat().st_size > 1000


def test_the_time_limit_truncates_and_parameters_apply():
    env = jaxrl.from_gymnax(*gymnax.make("Pendulum-v1"), max_steps_in_episode=3, max_speed=0.01)
    transitions = jaxrl.rollout(env, None, KEY, num_envs=4, num_steps=6)
    assert transitions.truncated.sum() == 8 and not transitions.terminated.any()
    assert abs(transitions.next_obs[..., 2]).max() <= 0.01
    with pytest.raises(ValueError, match="Did you mean 'Breakout-MinAtar'"):
        jaxrl.from_gymnax("breakout-minatar")


class Doubled(purerl.GymnaxWrapper):
    """Doubles observations and rewards, but not `info["final_observation"]`."""

    def reset(self, key, params):
        obs, state = self._env.reset(key, params)
        return 2 * obs, state

    def step(self, key, state, action, params):
        obs, state, reward, *rest = self._env.step(key, state, action, params)
        return 2 * obs, state, 2 * reward, *rest


class FrameSkip(purerl.GymnaxWrapper):
    def step(self, key, state, action, params):
        return self._env.step(key, self._env.step(key, state, action, params)[1], action, params)


class ShortEpisodes(purerl.GymnaxWrapper):
    def step(self, key, state, action, params):
        obs, state, reward, terminated, truncated, info = self._env.step(key, state, action, params)
        return obs, state, reward, terminated, truncated | (state.time > 3), info


class CountsSteps(purerl.GymnaxWrapper):
    def reset(self, key, params):
        obs, state = self._env.reset(key, params)
        return obs, (state, 0)

    def step(self, key, state, action, params):
        obs, inner, *rest = self._env.step(key, state[0], action, params)
        return obs, (inner, state[1] + 1), *rest


class OverridesStep(CartPole):
    def step(self, key, state, action, params):
        return super().step(key, state, 0, params)


class InheritsStepOverride(OverridesStep):
    def step_env(self, key, state, action, params):
        return super().step_env(key, state, action, params)


class OverridesStepAndHook(CartPole):
    step = OverridesStep.step
    step_env = CartPole.step_env


class DefinesHook(purerl.GymnaxWrapper):
    def reset_env(self, key, params):
        return self._env.reset_env(key, params)


class OmitsParams(purerl.GymnaxWrapper):
    def reset(self, key, params):
        return self._env.reset(key)

    def step(self, key, state, action, params):
        obs, state, reward, *rest = self._env.step(key, state, action)
        return obs, state, 100 * reward, *rest


@pytest.mark.parametrize(
    ("build_env", "owner"),
    [
        (InheritsStepOverride, "OverridesStep"),
        (OverridesStepAndHook, "OverridesStepAndHook"),
        (lambda: DefinesHook(OverridesStep()), "OverridesStep"),
        (lambda: DefinesHook(purerl.LogWrapper(Doubled(CartPole()))), "Doubled"),
        (lambda: DefinesHook(purerl.StickyActionWrapper(CartPole(), 0.5)), "StickyActionWrapper"),
    ],
)
def test_defining_a_hook_does_not_hide_an_override(build_env, owner):
    with pytest.raises(ValueError, match=f"{owner} overrides step"):
        jaxrl.from_gymnax(build_env())


def test_a_wrapper_can_define_a_hook_or_omit_params():
    env = jaxrl.from_gymnax(OmitsParams(DefinesHook(purerl.LogWrapper(CartPole()))))
    _, reward, _ = env.step(KEY, env.reset(KEY), 0)
    assert reward == 100


def test_wrappers_apply_up_to_the_last_observation():
    def sample_transitions(env, action):
        env = jaxrl.from_gymnax(env, max_steps_in_episode=4)
        return jaxrl.rollout(env, lambda obs: action, KEY, num_envs=2, num_steps=9)

    # With probability 1, the initial previous action of 0 replaces every action.
    wrapped = purerl.LogWrapper(Doubled(purerl.StickyActionWrapper(CartPole(), 1.0)))
    actual = sample_transitions(wrapped, 1)
    expected = sample_transitions(CartPole(), 0)
    assert actual.truncated.sum() == 4
    for name in ("obs", "reward", "next_obs"):
        np.testing.assert_allclose(getattr(actual, name), 2 * getattr(expected, name), atol=1e-6)


def test_a_flattened_observation_matches_its_space():
    env = jaxrl.from_gymnax(purerl.FlattenObservationWrapper(gymnax.make("Catch-bsuite")[0]))
    assert env.observe(env.reset(KEY)).shape == env.observation_space.shape == (50,)


@pytest.mark.parametrize("wrap", [FrameSkip, ShortEpisodes, CountsSteps, lambda _: OverridesStep()])
def test_the_error_names_an_unsupported_wrapper_or_subclass(wrap):
    env = wrap(CartPole())
    with pytest.raises(ValueError, match=type(env).__name__):
        jaxrl.from_gymnax(Doubled(env))


@pytest.mark.parametrize("version", ["0.0.9", "1.0.2"])
def test_a_release_that_terminates_at_time_limits_is_rejected(monkeypatch, version):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    with pytest.raises(ValueError, match=f"gymnax {version} reports time limits as terminations"):
        jaxrl.make("gymnax:Pendulum-v1")
