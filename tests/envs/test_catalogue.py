"""Properties of every built-in environment."""

import dataclasses

import jax
import numpy as np
import PIL.Image
import pytest

import jaxrl
from jaxrl.envs.registry import REGISTRY, get_env_class

FINITE = [name for name in REGISTRY if issubclass(get_env_class(name), jaxrl.FiniteEnv)]
OTHER_VALUES = {
    "issue": "fifo",
    "useful_life": 1,
    "track": "O",
    "crash": "restart",
    "max_speed": 2,
    "maze": ["S.E"],
    "opponent": "perfect",
    "first": "opponent",
    "lake": "8x8",
    "min_stake": 0,
    "means": (0.2, 0.3),
}


@pytest.mark.parametrize("name", REGISTRY)
@pytest.mark.slow(except_for=["tiger", "forest", "CartPole-v1", "catch"])
def test_each_env_passes_check_env_and_can_be_drawn(name, tmp_path):
    env = jaxrl.make(name)
    jaxrl.check_env(env)
    jaxrl.animate(env, None, tmp_path / "a.gif", max_steps=2)
    with PIL.Image.open(tmp_path / "a.gif") as image:
        assert image.n_frames >= 2 and np.asarray(image.convert("L")).std() > 5


@pytest.mark.parametrize("name", FINITE)
@pytest.mark.slow(except_for=["classroom", "forest", "russell_norvig"])
def test_exact_and_sampled_scores_agree(name):
    env = jaxrl.make(name)
    solution = jaxrl.solve(env)
    legal = solution.model.legal
    greedy = solution.policy.table[:, None] == np.arange(legal.shape[1])
    for policy in (greedy * 1.0, 0.7 * greedy + 0.3 * legal / legal.sum(1, keepdims=True)):
        exact = jaxrl.evaluate(env, policy)
        sampled = jaxrl.evaluate(env, policy, episodes=2000)
        assert exact.mean <= solution.start_value + 1e-5
        assert abs(sampled.mean - exact.mean) <= np.ptp(sampled.interval) + 1e-4 * (
            1 + abs(exact.mean)
        )


def record_behaviour(env):
    if isinstance(env, jaxrl.FiniteEnv) and type(env).step is jaxrl.FiniteEnv.step:
        model = jaxrl.tabulate(env)
        return [model.rewards, model.transitions.weights, model.start]
    policy = (lambda obs: jax.numpy.sign(obs[1:])) if "Continuous" in type(env).__name__ else None
    if type(env).__name__ == "MountainCar":
        policy = lambda obs: 2 * (obs[1] > 0)  # noqa: E731
    return jaxrl.rollout(env, policy, jax.random.key(0), num_envs=64, num_steps=200)


@pytest.mark.parametrize("name", REGISTRY)
@pytest.mark.slow(except_for=["forest", "CartPole-v1"])
def test_every_parameter_changes_behaviour(name):
    env = jaxrl.make(name)
    original = record_behaviour(env)
    for field in (field for field in dataclasses.fields(env)[3:] if field.init):
        value = getattr(env, field.name)
        if field.name in OTHER_VALUES:
            value = OTHER_VALUES[field.name]
        else:
            value = value + 2 if isinstance(value, int) else 0.9 * value or 0.1
        changed = record_behaviour(env.replace(**{field.name: value}))
        assert not all(map(np.array_equal, original, changed)), field.name


@pytest.mark.parametrize(
    ("name", "params", "nearest"),
    [
        ("cartpole", {}, "CartPole-v1"),
        ("frozen_lake", {}, "FrozenLake-v1"),
        ("tictactoe", {}, "tic_tac_toe"),
        ("CartPole-v1", {"gravty": 1.0}, "gravity"),
        ("tic_tac_toe", {"opponent": "perfekt"}, "perfect"),
    ],
)
def test_the_error_for_an_unknown_name_suggests_the_nearest(name, params, nearest):
    with pytest.raises(ValueError, match=f"Did you mean '{nearest}'"):
        jaxrl.make(name, **params)
