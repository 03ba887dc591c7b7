"""The true error never exceeds `error_bound`, measured in exact rational arithmetic."""

import warnings

import numpy as np
import pytest

import jaxrl
from tests.oracles import METHODS, both_storages, exact_values, true_error


def sample_exact_transitions(rng, state_count, action_count):
    """Sample multiples of 1/64, whose rows sum to exactly 1 and are stored without rounding."""
    probabilities = rng.dirichlet(
        np.full(state_count, rng.choice([0.1, 1.0])), (state_count, action_count)
    )
    return rng.multinomial(64, probabilities) / 64


def solve_with_random_limit(rng, model, **options):
    limits = [
        {},
        {"tolerance": 1e-30},
        {"tolerance": 0.1},
        {"max_iterations": int(rng.integers(1, 6))},
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jaxrl.ConvergenceWarning)
        limit = limits[rng.integers(4)]
        solution = jaxrl.solve(model, **options, **limit)
    assert solution.converged or limit
    return solution


@pytest.mark.parametrize("method", METHODS)
def test_the_discounted_bound_holds(method):
    rng = np.random.default_rng(METHODS.index(method))
    for _ in range(60):
        transitions = sample_exact_transitions(rng, 4, 3)
        rewards = (rng.normal(size=(4, 3)) + rng.choice([0, 50])) * 10.0 ** rng.integers(-3, 7)
        rewards[rng.integers(4), rng.integers(3)] = rng.choice([-np.inf, -1e15, 0])
        discount = rng.choice([0, 0.3, 0.9, 0.999])
        terminal = rng.random(4) < 0.1
        is_nonterminal = ~terminal[:, None]
        expected = exact_values(
            transitions * is_nonterminal[..., None], np.where(is_nonterminal, rewards, 0), discount
        )
        for model in both_storages(transitions, rewards, terminal=terminal):
            solution = solve_with_random_limit(rng, model, discount=discount, method=method)
            assert true_error(solution.values, expected) <= solution.error_bound < np.inf


@pytest.mark.parametrize("method", METHODS)
def test_the_undiscounted_bound_holds(method):
    rng = np.random.default_rng(10 + METHODS.index(method))
    for _ in range(40):
        transitions = sample_exact_transitions(rng, 4, 3)
        transitions[:, 0] = 0.75 * transitions[:, 0] + [0.25, 0, 0, 0]
        rewards = -rng.uniform(0.01, 2, (4, 3))
        rewards += (transitions[..., 0] > 0) * rng.choice([0, 3])
        rewards *= 10.0 ** rng.integers(-2, 5)
        is_nonterminal = np.arange(4)[:, None] > 0
        expected = exact_values(
            transitions * is_nonterminal[..., None], rewards * is_nonterminal, 1
        )
        for model in both_storages(transitions, rewards, terminal=[0]):
            solution = solve_with_random_limit(rng, model, discount=1, method=method)
            assert true_error(solution.values, expected) <= solution.error_bound
