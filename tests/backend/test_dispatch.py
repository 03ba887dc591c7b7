"""Accelerator programs, lowered on any machine and run on its default device."""

import collections

import jax
import jax.extend.core
import numpy as np
import pytest

import jaxrl
from jaxrl.backend.dispatch import trace_for_platform
from jaxrl.planning import iteration
from jaxrl.planning.tasks import get_task
from jaxrl.training import loop, programs
from jaxrl.training.request import TrainingRequest
from tests import oracles

AGENT_PROBLEMS = [
    (jaxrl.PPO, "CartPole-v1"),
    (jaxrl.DQN, "CartPole-v1"),
    (jaxrl.PQN, "catch"),
    (jaxrl.SAC, "Pendulum-v1"),
    (jaxrl.QLearning, "forest"),
]


def lower_for_accelerators(function, *inputs):
    leaves, structure = jax.tree.flatten(inputs)
    flat = jax.jit(lambda *x: jax.tree.leaves(function(*structure.unflatten(x))))
    traced = flat.trace(*leaves)
    text = "".join(traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "tpu"))
    assert "f64" not in text and "xla_cpu" not in text and "inlineable" not in text
    return text


def count_primitives(jaxpr):
    counts = collections.Counter(equation.primitive.name for equation in jaxpr.eqns)
    return sum(map(count_primitives, jax.extend.core.subjaxprs(jaxpr)), counts)


def create_job(agent, name):
    (job,) = programs.put_jobs_on_device(
        TrainingRequest(jaxrl.make(name), agent).setup.get_jobs(True)
    )
    return job


def test_a_rollout_lowers_without_branches():
    def roll_out(key):
        return jaxrl.rollout(jaxrl.make("CartPole-v1"), None, key, num_envs=8, num_steps=9)

    assert "stablehlo.case" not in lower_for_accelerators(roll_out, jax.random.key(0))
    with trace_for_platform("gpu"):
        counts = count_primitives(jax.make_jaxpr(roll_out)(jax.random.key(0)).jaxpr)
    assert not counts["cond"] and not counts["while"]


@pytest.mark.parametrize(("agent_class", "name"), AGENT_PROBLEMS)
def test_an_update_lowers_without_data_dependent_control_flow(agent_class, name):
    job = create_job(agent_class(), name)
    spaces = loop.spaces_of(job.env)

    keys = jax.random.split(jax.random.key(0))

    def update(job, keys):
        return jax.vmap(lambda key: loop.iterate(job, loop.begin(job, key, spaces), 0.5))(keys)

    assert "HIGHEST" not in lower_for_accelerators(update, job, keys)
    with trace_for_platform("gpu"):
        counts = count_primitives(jax.make_jaxpr(update)(job, keys).jaxpr)
    assert not counts["cond"] and not counts["while"]


def test_solvers_lower_with_full_precision():
    matrix_free = jaxrl.solve(oracles.Machine(), matrix_free=True, dtype="float32").model
    arrays = oracles.random_model(np.random.default_rng(0), 20, 2)

    def iterate(model):
        state = iteration.create_iteration_state(model, np.zeros(len(model.rewards)))
        return iteration.run_iterations(model, iteration.evaluate_policy_partially, state, 1e-3, 9)

    for mdp in (*oracles.both_storages(*arrays), matrix_free):
        model = iteration.Model(mdp.transitions, get_task(mdp).rewards, 0.9, False)
        text = lower_for_accelerators(iterate, jax.device_put(jax.device_get(model)))
        assert all("HIGHEST" in line for line in text.split("\n") if "dot_general " in line)


@pytest.mark.parametrize(
    "agent",
    [
        jaxrl.PPO(num_envs=8, num_steps=128, num_minibatches=2, num_epochs=1, hidden=(8,)),
        jaxrl.DQN(num_envs=8, num_steps=8, learning_starts=100, gradient_steps=2, hidden=(8,)),
    ],
)
def test_both_implementations_of_an_update_agree(agent):
    job = create_job(agent, "CartPole-v1")
    job = job._replace(env=job.env.replace(max_steps=7))
    state = jax.jit(loop.begin, static_argnums=2)(job, jax.random.key(0), loop.spaces_of(job.env))
    _, experience = jax.jit(loop.collect_experience)(job, state, 0.0)
    results = []
    for platform in ("cpu", "gpu"):
        with trace_for_platform(platform), jax.default_matmul_precision("highest"):
            update = jax.jit(job.agent.update)
            first, _ = update(state.agent, jax.random.key(1), experience, 0.0)
            second, _ = update(first, jax.random.key(2), experience, 0.0)
        results.append(jax.tree.leaves([job.agent.policy(x).params for x in (first, second)]))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_branch_free_resets_draw_independent_start_states():
    env = jaxrl.make("CartPole-v1", max_steps=2)
    with trace_for_platform("gpu"):
        moves = jaxrl.rollout(env, None, jax.random.key(0), num_envs=64, num_steps=40)
    starts = np.asarray(moves.obs[::2])
    assert len(np.unique(starts.reshape(-1, 4), axis=0)) == 20 * 64
    assert abs(starts).max() <= 0.05
    assert starts.std() == pytest.approx(0.1 / 12**0.5, rel=0.05)
    assert np.asarray(moves.truncated)[1::2].all()


@pytest.mark.slow
def test_accelerator_sweeps_solve_dense_and_matrix_free_models(monkeypatch):
    transitions, rewards = oracles.random_model(np.random.default_rng(0), 600, 3)
    problems = [
        (jaxrl.MDP.from_dense(transitions, rewards, discount=0.9), None),
        (jaxrl.make("inventory"), True),
    ]
    for problem, matrix_free in problems:
        expected = jaxrl.solve(problem, matrix_free=matrix_free).values
        with monkeypatch.context() as patch:
            patch.setattr(
                "jaxrl.models.storage.trace_for_array", lambda _: trace_for_platform("gpu")
            )
            actual = jaxrl.solve(problem, matrix_free=matrix_free).values
        np.testing.assert_allclose(actual, expected, atol=2e-6, rtol=0)
