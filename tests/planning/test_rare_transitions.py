"""Ill-conditioned models, against every deterministic policy in rational arithmetic."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

import jaxrl
from tests.oracles import Arrays, exact_values, true_error

RARE_PROBABILITIES = (0, 0, 0.25, 1e-3, 1e-5, 1e-7, 1e-9)


def generate_model(seed, state_count=6, rare_probabilities=RARE_PROBABILITIES):
    """Return transitions [S, 2, S] with a likely and a rare successor, and rewards [S, 2]."""
    rng = np.random.default_rng(seed)
    transitions = np.zeros((state_count, 2, state_count))
    for state, action in np.ndindex(state_count, 2):
        likely, rare = rng.integers(state_count, size=2)
        rare_probability = rng.choice(rare_probabilities)
        transitions[state, action, state if rng.random() < 0.3 else likely] += 1 - rare_probability
        transitions[state, action, rare] += rare_probability
    return transitions, 500.0 * rng.integers(-3, 4, (state_count, 2))


def compute_gains(transitions, rewards, actions):
    """Return a policy's gains [S], as (1 - discount) V at a discount of 1 - 2^-200."""
    discount_gap = Fraction(1, 2**200)
    system = []
    for state, action in enumerate(actions):
        row = np.array(list(map(Fraction, transitions[state, action])))
        row = -(1 - discount_gap) * row / row.sum()
        row[state] += 1
        system.append(np.append(row, discount_gap * Fraction(rewards[state, action])))
    for pivot in range(len(system)):
        system[pivot] = system[pivot] / system[pivot][pivot]
        for other in range(len(system)):
            if other != pivot and system[other][pivot]:
                system[other] = system[other] - system[other][pivot] * system[pivot]
    return np.array([float(row[-1]) for row in system])


def check_average_reward(transitions, rewards, **options):
    model = jaxrl.MDP.from_dense(transitions, rewards, axes="sas")
    solution = jaxrl.solve(model, average=True, **options)
    policies = itertools.product(range(2), repeat=len(rewards))
    expected = np.max([compute_gains(transitions, rewards, policy) for policy in policies], 0)
    assert solution.converged
    assert abs(solution.gains - expected).max() <= solution.error_bound + 1e-12 <= 1.1e-6
    attained = compute_gains(transitions, rewards, solution.policy.table)
    np.testing.assert_allclose(attained, expected, rtol=0, atol=3e-6)
    return solution


@pytest.mark.parametrize("rare_probabilities", [RARE_PROBABILITIES, (0, 1e-9, 1e-9, 1e-8)])
def test_the_gains_match_brute_force(rare_probabilities):
    for seed in range(9, 15):
        check_average_reward(*generate_model(seed, 5, rare_probabilities))


def test_policy_iteration_that_cycles_in_float64_converges():
    check_average_reward(*generate_model(156, rare_probabilities=(0, 1e-9, 1e-9, 1e-8)))


def test_the_gain_of_a_matrix_free_chain_with_two_metastable_states():
    """Moving from one end to the other takes about 1e26 steps."""
    up = np.array([1e-9, 1e-9, 1e-9, 0.5, 0.5, 0.5, 0])
    down = np.array([0, 0.5, 0.5, 0.5, 2e-9, 2e-9, 2e-9])
    chain = np.diag(up[:-1], 1) + np.diag(down[1:], -1) + np.diag(1 - up - down)
    stationary = np.cumprod([1, *(up[:-1] / down[1:])])
    rewards = 100 * np.arange(7.0)
    env = Arrays(transitions=chain[:, None], rewards=rewards[:, None])
    solution = jaxrl.solve(env, average=True, matrix_free=True)
    assert solution.gain == pytest.approx(stationary @ rewards / stationary.sum(), abs=1e-9)


def generate_series(rare_probability, discount):
    """Two rare transitions in series end the episode. The values are about -2,500."""
    transitions = np.zeros((3, 1, 3))
    transitions[1, 0] = rare_probability, 0, 1 - rare_probability
    transitions[2, 0] = 0, rare_probability, 1 - rare_probability
    rewards = -2500 * (rare_probability**2 + (1 - discount)) * np.array([[0], [1], [1]])
    model = jaxrl.MDP.from_dense(transitions, rewards, terminal=[0], discount=discount)
    return model, exact_values(transitions, rewards, discount)


@pytest.mark.parametrize("discount", [1, 1 - 2**-40])
def test_exact_probabilities_give_a_tight_bound(discount):
    model, expected = generate_series(2**-20, discount)
    solution = jaxrl.solve(model)
    assert true_error(solution.values, expected) <= solution.error_bound <= 1e-6


@pytest.mark.parametrize("discount", [1, 1 - 1e-12])
def test_a_wide_bound_is_not_converged(discount):
    model, expected = generate_series(1e-6, discount)
    with pytest.warns(jaxrl.ConvergenceWarning, match="rounding"):
        solution = jaxrl.solve(model)
    assert not solution.converged
    assert true_error(solution.values, expected) <= solution.error_bound < 1


def test_a_slowly_mixing_loop_with_a_net_cost_is_solved():
    transitions = np.zeros((3, 2, 3))
    transitions[1:, 0, 1:] = [[1 - 2**-52, 2**-52], [2**-52, 1 - 2**-52]]
    transitions[1, 1, 0] = 1
    rewards = np.array([[0, 0], [-1, 0], [0.875, -np.inf]])
    model = jaxrl.MDP.from_dense(transitions, rewards, terminal=[0], discount=1)
    np.testing.assert_allclose(jaxrl.solve(model).values, [0, 0, 0.875 * 2**52], atol=1e-6)
