"""Backward induction over a finite horizon."""

import numpy as np
import pytest

import jaxrl
from tests.oracles import FOREST, both_storages, random_model


def test_the_forest_has_its_known_values_and_policy():
    solution = jaxrl.solve(jaxrl.MDP.from_dense(*FOREST), discount=0.9, horizon=3)
    np.testing.assert_allclose(solution.values[0], [2.6973, 5.9373, 9.9373])
    assert solution.values.shape == (4, 3) and not solution.values[3].any()
    assert (solution.policy(1), solution.policy(1, time=2)) == (0, 1)
    assert list(solution.table(time=2).value) == [0, 1, 4]


@pytest.mark.parametrize("horizon", [1, 7, 600])
def test_values_and_policy_match_a_numpy_loop(horizon):
    rng = np.random.default_rng(horizon)
    transitions, rewards = random_model(rng, 9, 3, 4)
    rewards[2, 1] = -np.inf
    final_values = rng.normal(size=9)
    values = [final_values.astype(np.longdouble)]
    q = []
    for _ in range(horizon):
        q.insert(0, rewards + transitions @ values[0])
        values.insert(0, q[0].max(1))
    for model in both_storages(transitions, rewards):
        solution = jaxrl.solve(model, horizon=horizon, final_values=final_values)
        assert abs(solution.values - values).max() <= solution.error_bound < 1e-8
        np.testing.assert_allclose(solution.q, np.array(q, float), atol=1e-9)
        np.testing.assert_array_equal(solution.policy, np.argmax(q, -1))
        evaluation = jaxrl.evaluate(
            model, solution.policy, horizon=horizon, final_values=final_values
        )
        np.testing.assert_allclose(evaluation.values, solution.values, atol=1e-9)


def test_final_values_skip_episodes_that_have_ended():
    model = jaxrl.MDP.from_dense([[[0.5, 0.5]], [[0, 1]]], [[1], [0]], terminal=[1])
    assert jaxrl.solve(model, horizon=1, final_values=lambda state: 10).start_value == 6


def test_an_early_stop_has_an_infinite_bound():
    with pytest.warns(jaxrl.ConvergenceWarning):
        solution = jaxrl.solve(jaxrl.MDP.from_dense(*FOREST), horizon=10, max_iterations=2)
    assert solution.error_bound == np.inf and solution.iterations == 2


def test_a_horizon_too_long_for_memory_raises():
    with pytest.raises(MemoryError, match="horizon"):
        jaxrl.solve(jaxrl.MDP.from_dense(*FOREST), horizon=10**13)
