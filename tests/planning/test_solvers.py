"""The infinite-horizon solvers, against NumPy reference solutions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxrl
from benchmarks import problems
from jaxrl.planning import iterative_solver, pure
from jaxrl.planning.bellman import Model, backup
from tests.oracles import FOREST, METHODS, as_csr, both_storages, optimal_values, random_model

parametrize_methods = pytest.mark.parametrize("method", METHODS)


@parametrize_methods
def test_forest_values_are_corrected_after_stopping_on_the_span(method):
    solution = jaxrl.solve(jaxrl.MDP.from_dense(*FOREST), discount=0.9, method=method)
    assert abs(solution.values - [26.244, 29.484, 33.484]).max() <= solution.error_bound + 1e-13
    assert solution.error_bound <= 1e-6


@parametrize_methods
@pytest.mark.parametrize("successors", [None, 3, 40])
def test_random_models_match_policy_iteration_in_numpy(method, successors):
    transitions, rewards = random_model(np.random.default_rng(0), 300, 6, successors)
    rewards[::7, 2] = -np.inf
    model = jaxrl.MDP.from_dense(transitions, rewards)
    solution = jaxrl.solve(model, discount=0.95, method=method)
    expected = optimal_values(transitions, rewards, 0.95)
    q = rewards + 0.95 * transitions @ expected
    np.testing.assert_allclose(solution.values, expected, atol=1e-6, rtol=0)
    np.testing.assert_allclose(solution.q, q, atol=1e-6, rtol=0)
    np.testing.assert_array_equal(solution.policy, q.argmax(1))


def test_screening_retains_actions_with_low_rewards_and_high_values(monkeypatch):
    monkeypatch.setattr("jaxrl.models.dense._SMALL_ENTRIES", 0)
    rng = np.random.default_rng(1)
    for _ in range(10):
        transitions, rewards = random_model(rng, 300, 6)
        transitions[:, rng.integers(6), :3] += rng.uniform(0, 3)
        transitions /= transitions.sum(-1, keepdims=True)
        rewards[:3] += rng.uniform(-20, 20)
        solution = jaxrl.solve(jaxrl.MDP.from_dense(transitions, rewards), discount=0.99)
        assert abs(solution.values - optimal_values(transitions, rewards, 0.99)).max() <= 1e-6


@parametrize_methods
def test_rows_that_overflow_the_sparse_layout_are_solved(method):
    rng = np.random.default_rng(2)
    transitions, rewards = random_model(rng, 200, 2, 2)
    transitions[[0, 57, 199], [1, 0, 1]] = rng.dirichlet(np.ones(200), 3)
    rewards[[0, 57, 199], [1, 0, 1]] += 3
    model = jaxrl.MDP.from_sparse(as_csr(transitions), rewards)
    assert model.transitions.max_overflow
    solution = jaxrl.solve(model, discount=0.9, method=method)
    assert abs(solution.values - optimal_values(transitions, rewards, 0.9)).max() <= 1e-6


@pytest.mark.parametrize(
    ("generator", "size", "expected_method"),
    [
        (problems.sparse, 3000, "modified_policy_iteration"),
        (problems.maze, 120, "gauss_seidel"),
        (problems.queue, 3000, "policy_iteration"),
        (problems.tandem, 60, None),
    ],
)
def test_auto_selects_the_method_by_structure(generator, size, expected_method):
    problem = generator(np.random.default_rng(3), size)
    solution = jaxrl.solve(problem.model(), discount=0.999)
    assert abs(problem.backup(solution.values, 0.999) - solution.values).max() <= 2e-9
    assert solution.iterations < 100
    if expected_method and solution.device == "cpu":
        assert solution.method == expected_method


@parametrize_methods
def test_tied_actions_converge(method):
    transitions, rewards = random_model(np.random.default_rng(4), 300, 1)
    model = jaxrl.MDP.from_dense(transitions.repeat(6, 1), rewards.repeat(6, 1))
    solution = jaxrl.solve(model, discount=0.9, method=method)
    assert solution.converged
    assert all(len(ties) == 5 for ties in solution.table().ties)


@parametrize_methods
@pytest.mark.parametrize(("state_count", "action_count"), [(1, 1), (1, 2), (2, 1)])
def test_degenerate_models_converge(method, state_count, action_count):
    transitions, rewards = random_model(np.random.default_rng(5), state_count, action_count, 1)
    for discount, scale in [(0.9, 1), (0, 1), (0.9, 0), (1, 0)]:
        expected = optimal_values(transitions, rewards, discount) if scale else 0
        for model in both_storages(transitions, rewards * scale):
            solution = jaxrl.solve(model, discount=discount, method=method)
            assert solution.converged and abs(solution.values - expected).max() <= 1e-6


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("max_iterations", 3, "max_iterations"),
        ("time_limit", 1e-9, "time_limit"),
        ("tolerance", 1e-20, "rounding"),
    ],
)
def test_an_early_stop_warns_with_the_remedy(name, value, reason):
    model = problems.queue(np.random.default_rng(0), 50).model()
    with pytest.warns(jaxrl.ConvergenceWarning, match=f"error bound.*Increase {name}"):
        solution = jaxrl.solve(model, discount=0.99, method="value_iteration", **{name: value})
    expected = jaxrl.solve(model, discount=0.99, tolerance=1e-9).values
    assert not solution.converged and "no:" in repr(solution)
    assert type(solution.stopped_by) is str and solution.stopped_by == reason
    assert abs(solution.values - expected).max() <= solution.error_bound + 1e-9


def test_the_default_tolerance_is_relaxed_to_the_rounding_floor():
    solution = jaxrl.solve(jaxrl.MDP.from_dense(FOREST[0], FOREST[1] * 1e12), discount=0.9)
    assert solution.converged and 1e-6 < solution.error_bound < 10


def test_overflow_raises():
    with pytest.raises(ValueError, match="overflow"):
        jaxrl.solve(jaxrl.MDP.from_dense(FOREST[0], FOREST[1] * 4e307), discount=0.99)


def test_an_interrupt_returns_the_current_result(monkeypatch):
    run_chunk = iterative_solver.IterativeSolver.run_chunk

    def run_once(self, *args):
        if self.residuals:
            raise KeyboardInterrupt
        run_chunk(self, *args)

    model = problems.queue(np.random.default_rng(0), 50).model()
    expected = jaxrl.solve(model, discount=0.999).values
    monkeypatch.setattr(iterative_solver.IterativeSolver, "run_chunk", run_once)
    with pytest.warns(jaxrl.ConvergenceWarning, match="interrupted"):
        solution = jaxrl.solve(model, discount=0.999, method="value_iteration")
    assert 1 < abs(solution.values - expected).max() <= solution.error_bound


def test_value_iteration_residuals_contract():
    model = problems.queue(np.random.default_rng(0), 50).model()
    solution = jaxrl.solve(model, discount=0.99, method="value_iteration")
    assert solution.iterations > 300
    assert (solution.residuals[1:] <= 0.99 * solution.residuals[:-1] + 1e-13).all()


@parametrize_methods
@pytest.mark.parametrize("successors", [None, 3])
def test_another_model_or_discount_does_not_recompile(method, successors, compilations):
    rng = np.random.default_rng(6)
    first, second = (jaxrl.MDP.from_dense(*random_model(rng, 71, 2, successors)) for _ in range(2))
    jaxrl.solve(first, discount=0.9, method=method)
    compilations.clear()
    jaxrl.solve(second, discount=0.95, method=method, tolerance=1e-8)
    jaxrl.solve(second.replace(rewards=np.ones(71)), discount=0, method=method)
    assert not compilations


def test_a_million_states_stay_sparse():
    size = 1_000_000
    step = scipy.sparse.eye_array(size, k=1) + scipy.sparse.eye_array(size, k=1 - size)
    model = jaxrl.MDP.from_sparse([step], np.ones(size))
    assert model.transitions.nbytes < 16 * size
    assert jaxrl.solve(model, discount=0.5).start_value == pytest.approx(2)


def test_pure_functions_compose_and_follow_their_dtype():
    transitions, rewards = random_model(np.random.default_rng(7), 6, 2)
    for mdp in both_storages(transitions, rewards):
        model = Model(mdp.transitions, mdp.rewards, 0.0)
        discounts = jnp.array([0.5, 0.9])
        solve = jax.vmap(lambda d, m=model: pure.solve(m._replace(discount=d)))
        values, _, _, bounds = jax.jit(solve)(discounts)
        assert values.dtype == jnp.float32
        for row, discount, bound in zip(values, [0.5, 0.9], bounds, strict=True):
            assert abs(row - optimal_values(transitions, rewards, discount)).max() <= bound < 1e-3
        model = jax.tree.map(jnp.asarray, model._replace(discount=0.9))
        gradient = jax.grad(lambda v, m=model: backup(m, v)[0][0])(jnp.zeros(6))
        np.testing.assert_allclose(gradient, 0.9 * transitions[0, rewards[0].argmax()], rtol=1e-5)


def test_solve_restores_the_default_dtype_and_rejects_tracers():
    model = jaxrl.MDP.from_dense(*FOREST)
    assert jaxrl.solve(model, discount=0.9).values.dtype == np.float64
    assert jnp.ones(1).dtype == jnp.float32
    for transform in (jax.jit, jax.grad):
        with pytest.raises(TypeError, match="pure functions"):
            transform(lambda d: jaxrl.solve(model, discount=d).start_value)(0.9)
    with pytest.raises(TypeError, match="pure functions"):
        jax.jit(lambda: jaxrl.solve(model, discount=0.9).start_value)()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no objective"),
        ({"discount": 1.1}, "from 0 to 1"),
        ({"discount": float("nan")}, "from 0 to 1"),
        ({"discount": "0.9"}, "from 0 to 1"),
        ({"horizon": 2.5}, "whole number"),
        ({"discount": 0.9, "tolerance": 0}, "positive"),
        ({"discount": 0.9, "method": "policy_iter"}, "Did you mean 'policy_iteration'"),
        ({"discount": 0.9, "final_values": [0, 0, 0]}, "needs a horizon"),
        ({"horizon": 2, "final_values": [0, 0]}, r"shape \[3\]"),
        ({"horizon": 2, "method": "gauss_seidel"}, "backward induction"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.solve(jaxrl.MDP.from_dense(*FOREST), **options)


@pytest.mark.parametrize("method", ["value_iteration", "modified_policy_iteration"])
def test_a_periodic_chain_converges_despite_rounding(method):
    model = jaxrl.MDP.from_sparse(as_csr(np.eye(2)[::-1, None]), [1e6, -1e6])
    solution = jaxrl.solve(model, discount=0.999, method=method)
    assert abs(solution.values[0] - 1e6 / 1.999) <= solution.error_bound + 1e-9 < 2e-6
