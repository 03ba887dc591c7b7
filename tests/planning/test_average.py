"""The average reward, against brute force and a linear program."""

import numpy as np
import pytest
import scipy.optimize

import jaxrl
from tests.oracles import (
    FOREST,
    METHODS,
    Arrays,
    as_csr,
    best_of_all,
    both_storages,
    chain_of,
    gain_and_bias,
    random_model,
    tangled_model,
)


@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.slow(except_for=["False"])
def test_periodic_and_multichain_models_match_brute_force(matrix_free):
    rng = np.random.default_rng(0)
    multichain_count = 0
    for _ in range(8 if matrix_free else 24):
        transitions, rewards = tangled_model(rng)
        env = Arrays(transitions=transitions, rewards=rewards)
        solution = jaxrl.solve(env, average=True, matrix_free=matrix_free)
        gains = best_of_all(transitions, rewards, lambda *chain: gain_and_bias(*chain)[0])
        assert abs(solution.gains - gains).max() <= solution.error_bound + 1e-9 < 1.1e-6
        assert solution.gain == pytest.approx(gains.mean(), abs=1e-6)
        attained, bias = gain_and_bias(*chain_of(transitions, rewards, solution.policy.table))
        np.testing.assert_allclose(attained, gains, atol=2e-6)
        np.testing.assert_allclose(solution.bias, bias, atol=1e-4)
        multichain_count += np.ptp(gains) > 1e-3
        assert ("multichain" in repr(solution)) == (np.ptp(gains) > 1e-5)
    assert multichain_count > 1


@pytest.mark.parametrize("method", METHODS[:4])
def test_the_gain_matches_a_linear_program(method):
    transitions, rewards = random_model(np.random.default_rng(1), 90, 3, successors=4)
    balance = np.repeat(np.eye(90), 3, axis=1) - transitions.reshape(-1, 90).T
    constraints = {"A_eq": np.vstack([balance, np.ones(270)]), "b_eq": np.eye(91)[-1]}
    gain = -scipy.optimize.linprog(-rewards.ravel(), **constraints).fun
    for mdp in both_storages(transitions, rewards):
        assert jaxrl.solve(mdp, average=True, method=method).gain == pytest.approx(gain, abs=1e-6)


def test_a_long_cycle_has_its_mean_reward_as_gain():
    transitions = np.roll(np.eye(500), 1, axis=1)[:, None]
    rewards = np.arange(500.0)
    solution = jaxrl.solve(jaxrl.MDP.from_sparse(as_csr(transitions), rewards, average=True))
    assert solution.gain == pytest.approx(249.5, abs=1e-6)
    np.testing.assert_allclose(solution.stationary, 1 / 500)


def test_the_forest_solution_is_correct_and_round_trips(tmp_path):
    mdp = jaxrl.MDP.from_dense(*FOREST, average=True)
    solution = jaxrl.solve(mdp)
    assert solution.gain == pytest.approx(3.24, abs=1e-6)
    assert jaxrl.evaluate(mdp, [0, 1, 0]).gain == pytest.approx(0.9 / 1.9)
    np.testing.assert_allclose(solution.q.max(1), solution.values, atol=1e-5)
    solution.save(tmp_path / "solution.npz")
    mdp.save(tmp_path / "mdp.npz")
    loaded = jaxrl.load(tmp_path / "solution.npz")
    assert (loaded.gain, repr(loaded)) == (solution.gain, repr(solution))
    assert (loaded.bias == solution.bias).all()
    assert loaded.table().equals(solution.table())
    assert jaxrl.solve(jaxrl.load(tmp_path / "mdp.npz")).gain == solution.gain
    assert jaxrl.solve(mdp, discount=0.9).values[0] == pytest.approx(26.244)


def test_an_early_stop_has_a_valid_bound():
    mdp = both_storages(*random_model(np.random.default_rng(2), 90, 3, successors=2))[1]
    with pytest.warns(jaxrl.ConvergenceWarning):
        early = jaxrl.solve(mdp, average=True, max_iterations=2)
    assert abs(early.gains - jaxrl.solve(mdp, average=True).gains).max() <= early.error_bound


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"discount": 0.9}, "no discount and no horizon"),
        ({"horizon": 3}, "no discount and no horizon"),
        ({"temperature": 1}, "temperature needs a discount"),
        ({}, "can end in state A"),
    ],
)
def test_incompatible_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.solve(jaxrl.make("classroom"), average=True, **options)
