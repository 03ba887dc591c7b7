"""Discount 1 with zero-reward cycles, against brute force and published values."""

import gymnasium
import numpy as np
import pytest

import jaxrl
from tests.oracles import Arrays, best_of_all, chain_of, tangled_model, total_reward


@pytest.mark.parametrize("matrix_free", [False, True])
@pytest.mark.slow(except_for=["False"])
def test_the_policy_attains_the_optimal_total_reward(matrix_free):
    rng = np.random.default_rng(0)
    infinite_cost_count = 0
    for _ in range(40):
        transitions, rewards = tangled_model(rng)
        is_terminal = rng.random(rewards.shape) < 0.25
        transitions[is_terminal] = 0
        rewards = np.where(is_terminal, rewards, np.minimum(rewards, 0))
        env = Arrays(transitions=transitions, rewards=rewards)
        solution = jaxrl.solve(env, discount=1, matrix_free=matrix_free)
        values = best_of_all(transitions, rewards, total_reward)
        attained = total_reward(*chain_of(transitions, rewards, solution.policy.table))
        evaluated = jaxrl.evaluate(env, solution.policy, discount=1, matrix_free=matrix_free).values
        for actual in (solution.values, attained, evaluated):
            np.testing.assert_allclose(actual, values, atol=2e-6)
        infinite_cost_count += np.isinf(values).any()
    assert infinite_cost_count > 2


def test_frozen_lake_reaches_the_goal():
    mdp = jaxrl.MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    for problem in (mdp, jaxrl.make("FrozenLake-v1")):
        solution = jaxrl.solve(problem, discount=1)
        assert solution.start_value == pytest.approx(14 / 17, abs=1e-6)
        assert jaxrl.evaluate(problem, solution.policy, discount=1).mean == pytest.approx(14 / 17)
        assert solution.termination_probability == pytest.approx(1)


def test_the_gambler_policy_avoids_zero_stakes():
    solution = jaxrl.solve(jaxrl.make("gambler", min_stake=0))
    actual = [solution.values[solution.states.index(capital)] for capital in (1, 25, 50, 51, 99)]
    assert actual == pytest.approx([0.002066, 0.16, 0.4, 0.403098, 0.964333], abs=2e-6)
    assert min(map(solution.policy, range(1, 100))) > 0
