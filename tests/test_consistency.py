"""Behaviour that all entry points, or all results, share."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrl
from jaxrl.runtime.thread_pool import JaxThreadPool
from tests.oracles import Machine

KEY = jax.random.key(0)
ENTRY_POINTS = {
    "solve": jaxrl.solve,
    "tabulate": jaxrl.tabulate,
    "check_env": jaxrl.check_env,
    "MCTS": jaxrl.MCTS,
    "evaluate": lambda problem: jaxrl.evaluate(problem, None),
    "compare": lambda problem: jaxrl.compare(problem, {"random": None}),
    "what_if": lambda problem: jaxrl.what_if(problem, {}),
    "train": lambda problem: jaxrl.train(problem, jaxrl.PPO(), steps=10),
    "rollout": lambda problem: jaxrl.rollout(problem, None, KEY, num_envs=1, num_steps=1),
    "animate": lambda problem: jaxrl.animate(problem, None, "unused.gif"),
}


class Branching(jaxrl.FiniteEnv):
    discount = 0.9
    states = 2
    actions = 2

    def start(self):
        return 0

    def outcomes(self, state, action):
        return jaxrl.Outcome(1, 1 if action else 0)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_a_name_or_class_as_problem_raises_with_a_remedy(entry_point):
    with pytest.raises(TypeError, match=r"Use jaxrl.make\('forest'\)"):
        ENTRY_POINTS[entry_point]("forest")
    with pytest.raises(TypeError, match=r"Make an instance of it: Branching\(\)"):
        ENTRY_POINTS[entry_point](Branching)


@pytest.mark.parametrize("entry_point", ["solve", "check_env", "train", "rollout"])
def test_code_that_cannot_be_traced_is_named_by_its_line(entry_point):
    line = Branching.outcomes.__code__.co_firstlineno + 1
    with pytest.raises(TypeError, match=rf"Branching.outcomes, line {line}, .*jnp.where"):
        ENTRY_POINTS[entry_point](Branching())


def test_counts_may_be_written_as_1e3():
    env = jaxrl.make("forest")
    solution = jaxrl.solve(env, horizon=1e1, max_iterations=1e3)
    assert solution.values.shape == (11, 3)
    assert len(jaxrl.evaluate(env, solution, horizon=1e1, episodes=1e2).returns) == 100
    with pytest.raises(ValueError, match="horizon must be a whole number"):
        jaxrl.solve(env, horizon=2.5)


def test_a_solution_is_accepted_as_a_policy():
    env = jaxrl.make("forest")
    solution = jaxrl.solve(env)
    transitions = jaxrl.rollout(env, solution, KEY, num_envs=4, num_steps=9)
    np.testing.assert_array_equal(transitions.action, np.asarray(solution.policy)[transitions.obs])


def test_every_table_saves_as_csv_in_a_new_directory(tmp_path):
    env = jaxrl.make("forest")
    log = pd.DataFrame({"state": [0, 1], "action": 0, "reward": 1, "next_state": [1, 0]})
    results = [
        jaxrl.solve(env),
        jaxrl.solve(env, sweep={"fire": [0.1, 0.9]}),
        jaxrl.evaluate(env, None),
        jaxrl.what_if(env, {"cut_reward": 99}),
        jaxrl.estimate(log),
        jaxrl.train(env, jaxrl.QLearning(), steps=1000),
    ]
    for index, result in enumerate(results):
        result.save(path := tmp_path / str(index) / "new" / "table.CSV")
        saved = pd.read_csv(path)
        numbers = result.table().select_dtypes("number")
        assert len(numbers)
        np.testing.assert_allclose(saved[numbers.columns], numbers)
    for result in results[1:4]:
        with pytest.raises(ValueError, match=r"saved as \.csv"):
            result.save(tmp_path / "table.npz")
    with pytest.raises(ValueError, match="not a writable directory"):
        jaxrl.solve(env, out=path / "best.npz")


def test_a_sweep_is_plotted_against_the_name_with_most_values():
    sweep = {"discount": [0.5, 0.9], "fire": [0.3, 0.1, 0.2]}
    batch = jaxrl.solve(jaxrl.make("forest"), sweep=sweep)
    (axes,) = batch.plot().axes
    assert axes.get_xlabel() == "fire"
    for line, values in zip(axes.lines, batch.start_value, strict=True):
        np.testing.assert_array_equal(line.get_xydata().T, [[0.1, 0.2, 0.3], values[[1, 2, 0]]])


def test_threads_compute_in_their_callers_precision():
    with JaxThreadPool() as pool:
        with jax.enable_x64(True):
            future = pool.submit(jnp.zeros, 1)
        assert (future.result().dtype, pool.submit(jnp.zeros, 1).result().dtype) == ("f8", "f4")


def test_a_continuous_action_is_clipped_and_may_be_a_number():
    env = jaxrl.make("MountainCarContinuous-v0")  # which charges for the action as it is given
    scores = [jaxrl.evaluate(env, lambda _, x=x: x, horizon=5, episodes=2).mean for x in (1.0, 9.0)]
    assert scores == pytest.approx([-0.5, -0.5])
    with pytest.raises(ValueError, match=r"shape \[2\], not \[1\]"):
        jaxrl.evaluate(env, lambda obs: obs, episodes=2)


def test_tables_have_a_column_for_each_field_of_the_action():
    solution = jaxrl.solve(Machine())
    for table in (solution.table(), jaxrl.evaluate(Machine(), solution).table()):
        actions = [tuple(solution.policy(state)) for state in solution.states]
        assert list(table.filter(like="action_").itertuples(False, None)) == actions
    for policy in (solution.table(), "best.npz"):
        with pytest.raises(TypeError, match="is not a policy"):
            jaxrl.evaluate(Machine(), policy)


@pytest.mark.parametrize("path", ["~/best.npz", "s3://bucket/best.npz"])
def test_a_tilde_or_url_path_creates_no_directory(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"expanduser|is a URL"):
        jaxrl.solve(jaxrl.make("forest")).save(path)
    assert not list(tmp_path.iterdir())
