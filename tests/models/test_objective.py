"""The precedence of discounts, and each caller's fallback."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.core.struct import replace_unchecked
from jaxrl.models.objective import (
    Objective,
    compute_surrogate_discount,
    convert_horizon_to_discount,
    resolve_bootstrap_discount,
    resolve_discount,
    resolve_objective,
    resolve_score_discount,
)


def create_problem(**settings):
    return jaxrl.MDP.from_dense(np.ones((1, 1, 1)), np.ones(1), **settings)


@pytest.mark.parametrize(
    ("argument", "declared", "expected"),
    [(0.5, 0.9, 0.5), (0.0, 0.9, 0.0), (None, 0.9, 0.9), (None, 0.0, 0.0), (None, None, 0.7)],
)
def test_argument_precedes_problem_which_precedes_fallback(argument, declared, expected):
    assert resolve_discount(argument, create_problem(discount=declared), 0.7) == expected


def test_discount_without_fallback_may_be_none():
    assert resolve_discount(None, create_problem()) is None


def test_objective_is_undiscounted_only_with_a_horizon():
    assert resolve_objective(create_problem(), None, 5) == Objective(1.0, 5)
    assert resolve_objective(create_problem(discount=0.9), None, 5) == Objective(0.9, 5)
    with pytest.raises(ValueError, match="declares no objective"):
        resolve_objective(create_problem(max_steps=5), None, None)


@pytest.mark.parametrize(
    ("argument", "declared", "expected"),
    [(1.0, 0.9, 1.0), (None, 0.9, 0.9), (None, 1.0, 0.99), (None, None, 0.99)],
)
def test_bootstrap_discount_replaces_absent_or_unit_discount(argument, declared, expected):
    assert resolve_bootstrap_discount(argument, create_problem(discount=declared)) == expected


def test_bootstrap_discount_accepts_a_traced_discount():
    problem = create_problem()

    def resolve_traced(discount):
        return resolve_bootstrap_discount(None, replace_unchecked(problem, {"discount": discount}))

    assert jax.vmap(resolve_traced)(np.array([0.5, 1.0])).tolist() == pytest.approx([0.5, 0.99])


@pytest.mark.parametrize(
    ("settings", "agent_discounts", "expected"),
    [
        ({"discount": 0.5}, [0.9], None),
        ({"horizon": 5}, [0.9], None),
        ({"max_steps": 5}, [0.9, 0.9], 0.9),
        ({"max_steps": 5}, [0.8, 0.9], 1.0),
        ({}, [0.8, 0.9], 0.9),
    ],
)
def test_score_discount_prefers_the_problem_to_the_agents(settings, agent_discounts, expected):
    assert resolve_score_discount(create_problem(**settings), agent_discounts) == expected


def test_horizon_converts_to_discount_with_equal_total_weight():
    assert 1 / (1 - convert_horizon_to_discount(20)) == pytest.approx(20)


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (Objective(0.9, None), 0.9),
        (Objective(1.0, None), 0.9999),
        (Objective(1.0, None, average=True), 0.999),
        (Objective(1.0, 4), 0.75),
        (Objective(0.5, 4), 0.5),
    ],
)
def test_surrogate_discount_is_below_one(objective, expected):
    assert compute_surrogate_discount(objective) == expected
