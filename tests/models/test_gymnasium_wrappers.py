"""`MDP.from_gymnasium` applies reward wrappers and time limits, and rejects other changes."""

import itertools

import gymnasium
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv

import jaxrl


def make_corridor(**options):
    """Return a lake whose goal is 3 steps to the right, with reward 1."""
    return gymnasium.make("FrozenLake-v1", desc=["SFFG"], is_slippery=False, **options)


def get_start_value(env):
    return jaxrl.solve(jaxrl.MDP.from_gymnasium(env), discount=0.5).start_value


class StepCost(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward - 1


class GoalBonus(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + (self.unwrapped.s == 2)


class TimeDecay(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward * 0.9 ** (self.get_wrapper_attr("_elapsed_steps") or 0)


class AliasedBonus(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.lake = env.unwrapped

    def reward(self, reward):
        return reward + getattr(self.lake, "visit_count", 0)


class DelayedBonus(gymnasium.RewardWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.history = []

    def reward(self, reward):
        self.history.append(reward)
        return reward + (len(self.history) > 1000)


class NeverTerminates(gymnasium.Wrapper):
    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return obs, reward, False, truncated, info


class ShapedLake(FrozenLakeEnv):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward - 1, *rest


def test_reward_wrappers_apply_from_the_inside_out():
    env = wrappers.TransformReward(StepCost(make_corridor()), lambda reward: 10 * reward + 4)
    env = wrappers.RecordEpisodeStatistics(wrappers.ClipReward(env, -8, 2))
    env.reset(seed=0)
    assert get_start_value(env) == pytest.approx(-6 - 0.5 * 6 + 0.25 * 2)
    assert [env.step(2)[1] for _ in range(3)] == [-6, -6, 2]


def test_wrappers_that_preserve_the_problem_are_accepted():
    env = wrappers.FlattenObservation(gymnasium.Wrapper(wrappers.Autoreset(make_corridor())))
    assert get_start_value(env) == pytest.approx(0.25)


def test_a_stateful_reward_wrapper_raises_and_is_not_modified():
    env = DelayedBonus(make_corridor())
    with pytest.raises(ValueError, match=r"DelayedBonus.*modifies its attribute `history`"):
        jaxrl.MDP.from_gymnasium(env)
    assert env.history == []


def test_the_smallest_time_limit_applies():
    cases = {
        7: wrappers.TimeLimit(FrozenLakeEnv(), 7),
        5: wrappers.TimeLimit(make_corridor(max_episode_steps=5), 9),
        None: FrozenLakeEnv(),
    }
    for expected, env in cases.items():
        assert jaxrl.MDP.from_gymnasium(env).max_steps == expected


@pytest.mark.parametrize(
    "wrap_env",
    [
        lambda env: wrappers.TransformAction(env, lambda action: 0, env.action_space),
        lambda env: wrappers.TransformObservation(env, lambda obs: 0, env.observation_space),
        lambda env: wrappers.TransformReward(env, lambda _, n=itertools.count(): next(n)),  # noqa: B008
        lambda env: wrappers.StickyAction(env, 0.5),
        lambda env: ShapedLake(),
        wrappers.NormalizeReward,
        lambda env: wrappers.TransformReward(env, lambda reward: reward + env.unwrapped.s),
        GoalBonus,
        TimeDecay,
        AliasedBonus,
        NeverTerminates,
    ],
)
def test_other_changes_raise_an_error_naming_the_class(wrap_env):
    env = wrap_env(make_corridor())
    with pytest.raises(ValueError, match=type(env).__name__):
        jaxrl.MDP.from_gymnasium(wrappers.TimeLimit(env, 9))
