"""Users' own metrics, policies and loops."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.policy import TablePolicy
from jaxrl.training import loop
from tests.probes import Aim, Arms, Averager


class GreedyPolicy(jaxrl.Policy):
    params: Any

    def act(self, key, obs, legal=None, time=0):
        return jnp.argmax(self.params["estimates"]).astype(jnp.int32)


class CustomAgent(Averager):
    metrics: ClassVar = ("infinite",)

    def update(self, state, key, experience, progress):
        return super().update(state, key, experience, progress)[0], {"infinite": jnp.inf}

    def policy(self, state):
        params = {"estimates": state, "half": state.astype(jnp.bfloat16)}
        return GreedyPolicy(action_space=Arms.action_space, params=params)


def train_custom_agent(output_directory):
    sweep = {"prize": [-1, 2]}
    return jaxrl.train(Arms(), CustomAgent(), steps=400, seeds=3, sweep=sweep, out=output_directory)


def test_a_run_with_a_custom_policy_and_an_infinite_metric_is_saved(tmp_path):
    run = train_custom_agent(tmp_path / "run")
    assert (run.status == "finished").all()
    assert (run.metrics.infinite == np.inf).all()

    loaded = jaxrl.load(tmp_path / "run")
    assert loaded.metrics.equals(run.metrics)
    assert (loaded.policy.arrays["params/estimates"] == run.policy.params["estimates"]).all()
    with pytest.raises(TypeError, match="arrays of a GreedyPolicy, but not its code"):
        jaxrl.evaluate(Arms(), loaded.policy)

    loaded.policy[1, 2].save(tmp_path / "policy.npz")
    arrays = jaxrl.load(tmp_path / "policy.npz")
    policy = arrays.restore(CustomAgent().policy(jnp.zeros(2)))
    assert policy.act(None, 0) == 1
    assert (policy.params["half"] == run.policy[1, 2].params["half"]).all()
    with pytest.raises(ValueError, match=r"has shape \[2\], but this GreedyPolicy needs \[3\]"):
        arrays.restore(CustomAgent().policy(jnp.zeros(3)))


def test_a_subclass_of_a_built_in_policy_does_not_load_as_its_base(tmp_path):
    class InvertedPolicy(TablePolicy):
        def act(self, *inputs):
            return 1 - super().act(*inputs)

    table = Averager().policy(jnp.zeros(2))
    InvertedPolicy(**vars(table)).save(tmp_path / "policy.npz")
    assert jaxrl.load(tmp_path / "policy.npz").class_name == "InvertedPolicy"


@pytest.mark.parametrize(
    ("base", "name"),
    [(Averager, "score"), (Averager, "seed"), (Averager, "step"), (jaxrl.QLearning, "regret")],
)
def test_a_metric_with_a_built_in_name_is_rejected(base, name):
    class LoggingAgent(base):
        metrics: ClassVar = (name,)

    with pytest.raises(ValueError, match=f"LoggingAgent.metrics has '{name}'"):
        jaxrl.train(jaxrl.make("forest"), LoggingAgent())


def test_swept_names_do_not_replace_columns():
    class NamedArms(Arms):
        steps: float = 0.0
        seed: float = 0.0
        estimate: float = 0.0

    sweep = {"steps": [7.0], "seed": [8.0], "estimate": [9.0]}
    run = jaxrl.train(NamedArms(), Averager(), steps=40, seeds=[3], sweep=sweep, eval_episodes=0)
    row = run.table().iloc[0]
    assert (row.sweep_steps, row.steps, row.sweep_seed, row.seed) == (7, 40, 8, 3)
    assert (run.metrics.sweep_estimate == 9).all()


@pytest.mark.parametrize("name", ["PPO", "A2C", "REINFORCE", "DQN", "PQN", "SAC"])
def test_default_agents_run_in_the_pure_loop(name):
    env = jaxrl.make("CartPole-v1")

    def run_loop(job):
        state = loop.begin(job, jax.random.key(0), loop.spaces_of(env))
        return jax.lax.fori_loop(0, 2, lambda i, state: loop.iterate(job, state, i / 2), state)

    jax.eval_shape(run_loop, loop.Job(getattr(jaxrl, name)(), env))


@pytest.mark.parametrize(("declared", "expected"), [(None, 0.99), (1.0, 0.99), (0.5, 0.5)])
def test_the_default_discount_is_the_same_under_jit(declared, expected):
    def get_discount(env):
        return Averager().resolve_discount(env).discount

    env = Arms(discount=declared)
    assert get_discount(env) == jax.jit(get_discount)(env) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("agent", "message"), [(jaxrl.DQN, "needs finite actions"), (jaxrl.SARSA, "Use jaxrl.train")]
)
def test_the_pure_loop_rejects_an_unsupported_agent(agent, message):
    with pytest.raises(ValueError, match=message):
        loop.begin(loop.Job(agent(), Aim()), jax.random.key(0), loop.spaces_of(Aim()))
