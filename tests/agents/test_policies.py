"""Learned policies: observation types, users' modules, exact scores, and saving."""

from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxrl
from tests.probes import Aim

NO_EVALUATION = {"eval_episodes": 0, "progress": False}


class MixedObservation(NamedTuple):
    image: object
    extras: object


class MixedObservationEnv(jaxrl.Env):
    """The correct action is the bright corner of an image and whether a reading exceeds 5,000."""

    discount = 1.0
    action_space = jaxrl.Fields(corner=2, high=2)
    observation_space = jaxrl.Tree(
        MixedObservation(
            jaxrl.Box(0, 255, (4, 4, 1), np.uint8),
            {"reading": jaxrl.Box(-np.inf, np.inf, ()), "mode": jaxrl.Discrete(3)},
        )
    )

    def reset(self, key):
        return jax.random.bernoulli(key, shape=(2,))

    def step(self, key, state, action):
        return state, (action == state).mean(), True

    def observe(self, state):
        image = jnp.uint8(255) * (jnp.arange(16) == 15 * state[0]).reshape(4, 4, 1)
        return MixedObservation(image, {"reading": 4999.0 + 2 * state[1], "mode": jnp.int32(1)})


def test_a_saved_policy_retains_its_normalizer_and_reads_mixed_observations(tmp_path):
    env = MixedObservationEnv()
    agent = jaxrl.A2C(hidden=(16,), num_steps=4)
    jaxrl.train(env, agent, steps=40_000, **NO_EVALUATION).policy[0].save(tmp_path / "policy.npz")
    policy = jaxrl.load(tmp_path / "policy.npz")
    states = np.array([[0, 0], [0, 1], [1, 0], [1, 1]], bool)
    assert [policy(env.observe(state)) for state in states] == list(map(tuple, states))
    assert jaxrl.evaluate(env, policy, episodes=64).mean == 1
    with pytest.raises(ValueError, match=r"obs\[0\] must be numbers of shape \[4, 4, 1\]"):
        policy(env.observe(states[0])._replace(image=np.zeros((4, 4))))
    with pytest.raises(ValueError, match="The policy observes"):
        image, extras = MixedObservationEnv.observation_space.spaces
        renamed = {"mode": extras["mode"], "speed": extras["reading"]}
        policy.require_observations(jaxrl.Tree(MixedObservation(image, renamed)))


def test_a_finite_problem_is_scored_exactly_and_its_policy_stores_the_legal_actions(tmp_path):
    env = jaxrl.make("gambler", goal=6)
    agent = jaxrl.A2C(hidden=(16,), learning_rate=1e-2, discount=1.0)
    run = jaxrl.train(env, agent, steps=100_000, seeds=2, **NO_EVALUATION)
    scores = jaxrl.evaluate(env, run.policy)
    assert scores.mean == pytest.approx([jaxrl.solve(env).start_value] * 2, abs=1e-5)
    assert scores.values.shape == (2, len(scores.states))

    run.save(tmp_path / "run")
    loaded = jaxrl.load(tmp_path / "run")
    assert loaded.metrics.equals(run.metrics)
    assert repr(loaded) == repr(run)
    assert [loaded.policy[1](capital) for capital in (1, 3, 5)] == [1, 3, 1]
    with pytest.raises(ValueError, match=r"batch of \[2\] policies"):
        loaded.policy(1)
    with pytest.raises(ValueError, match=r"run.best\(env\)"):
        loaded.best()

    # With zero weights, the policy is uniform over the legal stakes.
    uniform = run.policy[0].replace(
        sample=True, params=jax.tree.map(np.zeros_like, run.policy[0].params)
    )
    assert jaxrl.evaluate(env, uniform).mean == pytest.approx(jaxrl.evaluate(env, None).mean)
    assert {uniform(2, key=jax.random.key(seed)) for seed in range(20)} == {1, 2}


class LinenModule(nn.Module):
    widths: list

    @nn.compact
    def __call__(self, x):
        return nn.tanh(nn.Dense(self.widths[0])(x))


def build_nnx_module(rngs):
    return nnx.Sequential(nnx.Linear(1, 8, rngs=rngs), nnx.tanh)


@pytest.mark.parametrize(
    "create_settings",
    [
        lambda: {"network": LinenModule([8]), "optimizer": optax.adamw(3e-3)},
        lambda: {
            "network": build_nnx_module,
            "learning_rate": optax.linear_schedule(2e-2, 0, 300),
        },
    ],
    ids=["linen", "nnx"],
)
def test_custom_modules_and_optimizers_train_and_reload(create_settings, tmp_path):
    settings = create_settings()
    path = tmp_path / "policy.npz"
    jaxrl.train(Aim(), jaxrl.A2C(**settings), steps=80_000, **NO_EVALUATION).policy.save(path)
    with pytest.raises(ValueError, match="give the same one as `network`"):
        jaxrl.load(path)
    is_linen = isinstance(settings["network"], LinenModule)
    policy = jaxrl.load(
        path, network=LinenModule([8]) if is_linen else build_nnx_module(nnx.Rngs(1))
    )
    assert policy([1.0]) == pytest.approx([13, -1], abs=0.3)
    assert policy([-1.0]) == pytest.approx([11, -1], abs=0.3)
    with pytest.raises(ValueError, match=r"has shape|differ by name"):
        jaxrl.load(path, network=LinenModule([9]))


def test_copies_of_an_agent_with_a_schedule_have_the_same_structure():
    agent = jaxrl.PPO(learning_rate=optax.linear_schedule(1e-3, 0, 100))
    assert jax.tree.structure(agent.replace(clip_range=0.1)) == jax.tree.structure(agent)


def test_unsupported_modules_and_optimizers_raise():
    with pytest.raises(ValueError, match="no batch statistics"):
        jaxrl.PPO(network=nnx.BatchNorm(1, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match="no batch statistics"):
        jaxrl.train(Aim(), jaxrl.PPO(network=nn.BatchNorm(use_running_average=True)))
    with pytest.raises(TypeError, match="network must be"):
        jaxrl.PPO(network=LinenModule)
    with pytest.raises(ValueError, match="learning_rate would change nothing"):
        jaxrl.train(Aim(), jaxrl.PPO(optimizer=optax.sgd(0.1)), sweep={"learning_rate": [1, 2]})


def test_a_run_of_format_version_1_still_opens():
    run = jaxrl.load(Path(__file__).parents[1] / "version_1" / "run.npz")
    best = run.best(jaxrl.make("CartPole-v1"), episodes=64)
    assert best.setting == {"learning_rate": 0.01}
    assert best.mean > 475
    assert run.metrics.step.max() == run.steps.max()
