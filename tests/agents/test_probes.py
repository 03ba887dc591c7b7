"""Every agent on problems whose values and best actions are known."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.training import loop, programs
from tests.probes import Aim, create_probe

SMALL = {"hidden": (16,), "discount": 0.75, "learning_rate": 1e-2, "num_envs": 8}
REPLAY = {"batch_size": 32, "buffer_size": 1003, "learning_starts": 64, "n_step": 2}
EPOCHS = {"num_steps": 6, "num_epochs": 2, "num_minibatches": 2}
AGENTS = {
    "DQN": jaxrl.DQN(**SMALL, **REPLAY, target_update_interval=100, dueling=True),
    "PQN": jaxrl.PQN(**SMALL, **EPOCHS),
    "REINFORCE": jaxrl.REINFORCE(**SMALL, num_steps=6),
    "A2C": jaxrl.A2C(**SMALL, num_steps=6),
    "PPO": jaxrl.PPO(**SMALL, **EPOCHS),
    "SAC": jaxrl.SAC(**SMALL, **REPLAY, temperature=1e-4, tau=0.1),
}


def train_agent(env, agent):
    run = jaxrl.train(env, agent, steps=20_000, eval_episodes=0, progress=False)
    return run.policy[0], run.metrics.iloc[-1]


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.slow(except_for=["DQN", "PPO", "SAC"])
def test_agents_learn_known_values_with_finite_actions(name):
    agent = AGENTS[name]
    # A time limit must not stop the bootstrap, and a termination must.
    only_first = [True, False, False]
    assert train_agent(create_probe(2, legal=only_first), agent)[1].value == pytest.approx(
        8, abs=0.1
    )
    assert train_agent(create_probe(2, ends=True, legal=only_first), agent)[
        1
    ].value == pytest.approx(2, abs=0.03)

    assert train_agent(create_probe(2e-7, legal=only_first), agent)[1].value == pytest.approx(
        8e-7, rel=0.02
    )

    # An immediate reward of 1 is worse than 2 a step later. An illegal action would pay NaN.
    legal = [[True, False, True], [False, True, True]]
    env = create_probe([[1, 9, 0], [9, 2, -1]], 1, [[True, True, False], [True] * 3], legal)
    policy, final_metrics = train_agent(env, agent)
    assert [policy(obs, legal=mask) for obs, mask in zip(np.eye(2), legal, strict=True)] == [1, 0]
    assert np.isfinite(final_metrics.value_loss)
    with pytest.raises(ValueError, match="give their mask as `legal`"):
        policy([1, 0])

    # If every legal reward is negative, an untrained illegal action has the highest value.
    policy, final_metrics = train_agent(
        create_probe(-1, [[1], [0]], [[False], [True]], [only_first, only_first[::-1]]), agent
    )
    assert final_metrics.value == pytest.approx((-1.75 - 1) / 2, abs=0.05)
    if name.endswith("QN"):
        assert policy.q([1, 0], legal=only_first) == pytest.approx(
            [-1.75, -np.inf, -np.inf], abs=0.03
        )


@pytest.mark.parametrize("name", ["REINFORCE", "PPO", "SAC"])
def test_agents_learn_known_continuous_actions(name):
    changes = {"hidden": (32, 32)} | (
        {"baseline": False, "num_envs": 16} if name == "REINFORCE" else {}
    )
    policy, _ = train_agent(Aim(), AGENTS[name].replace(**changes))
    assert policy([1.0]) == pytest.approx([13, -1], abs=0.3)
    assert policy([-1.0]) == pytest.approx([11, -1], abs=0.3)


@pytest.mark.parametrize("name", AGENTS)
def test_updates_preserve_dtypes_when_float64_is_enabled(name):
    env = create_probe(1) if name.endswith("QN") else Aim()
    with jax.enable_x64(True):
        job = programs.put_jobs_on_device([loop.Job(AGENTS[name], env)])[0]
        state = jax.eval_shape(lambda: loop.begin(job, jax.random.key(0), loop.spaces_of(env)))
        after = jax.eval_shape(loop.iterate, job, state, np.float32(0))
    assert [x.dtype for x in jax.tree.leaves(after)] == [x.dtype for x in jax.tree.leaves(state)]
