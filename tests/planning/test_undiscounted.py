"""Solving at discount 1: improper policies, cycles and long episodes."""

import numpy as np
import pytest

import jaxrl
from benchmarks import problems
from tests.oracles import METHODS, both_storages

each_method = pytest.mark.parametrize("method", METHODS)


def build_deterministic_mdp(successors, rewards, **options):
    transitions = np.eye(len(successors))[np.array(successors)]
    return jaxrl.MDP.from_dense(transitions, np.array(rewards, float), axes="sas", **options)


@each_method
def test_an_improper_greedy_policy_does_not_prevent_convergence(method):
    model = build_deterministic_mdp(
        [[0, 1], [0, 2], [2, 2]], [[-0.1, -1], [-0.1, -5], [0, 0]], terminal=[2]
    )
    solution = jaxrl.solve(model, discount=1, method=method)
    np.testing.assert_allclose(solution.values, [-6, -5, 0], atol=1e-6)
    assert jaxrl.evaluate(
        model, solution.policy, discount=1
    ).termination_probability == pytest.approx(1)


@each_method
def test_states_without_a_proper_policy_have_value_minus_infinity(method):
    transitions = np.zeros((4, 2, 4))
    transitions[0, 0, [1, 3]] = transitions[1, :, 2:] = 0.5
    transitions[0, 1, 3] = transitions[2, :, 2] = transitions[3, :, 3] = 1
    rewards = np.array([[100, -7], [-1, -1], [-1, -1], [0, 0]])
    for model in both_storages(transitions, rewards, start=0):
        solution = jaxrl.solve(model, discount=1, method=method)
        np.testing.assert_allclose(solution.values, [-7, -np.inf, -np.inf, 0], atol=1e-6)
        np.testing.assert_allclose(solution.q[0], [-np.inf, -7], atol=1e-6)
        assert solution.start_value == pytest.approx(-7) and solution.policy(0) == 1


@each_method
def test_the_policy_of_a_stochastic_maze_attains_its_values(method):
    problem = problems.maze(np.random.default_rng(0), 25)
    solution = jaxrl.solve(problem.model(), discount=1, method=method)
    rows = np.arange(len(solution.values)) * 4 + np.asarray(solution.policy)
    chain = problem.transitions[rows].toarray()[:-1, :-1]
    expected = np.append(np.linalg.solve(np.eye(len(chain)) - chain, -np.ones(len(chain))), 0)
    assert abs(problem.backup(expected, 1) - expected).max() < 1e-6
    assert abs(solution.values - expected).max() < 1e-6


@pytest.mark.parametrize(
    ("forward_reward", "return_reward", "message"),
    [(1, 0, "unbounded"), (3, -2, "unbounded"), (2, -2, "no net cost")],
)
def test_cycles_without_a_net_cost_raise_an_error_that_names_their_states(
    forward_reward, return_reward, message
):
    rewards = [[forward_reward, 1], [return_reward, 1], [0, 0]]
    model = build_deterministic_mdp([[1, 2], [0, 2], [2, 2]], rewards, states=["x", "y", "end"])
    with pytest.raises(ValueError, match=message) as error:
        jaxrl.solve(model, discount=1)
    assert "'x', 'y'" in str(error.value) and "horizon" in str(error.value)


@each_method
@pytest.mark.parametrize(("forward_reward", "return_reward"), [(2, -3), (0, -1)])
def test_a_cycle_with_a_net_cost_is_solved(method, forward_reward, return_reward):
    model = build_deterministic_mdp(
        [[1, 2], [0, 2], [2, 2]], [[forward_reward, 1], [return_reward, 2], [0, 0]]
    )
    values = jaxrl.solve(model, discount=1, method=method).values
    np.testing.assert_allclose(values, [forward_reward + 2, 2, 0], atol=1e-6)


@pytest.mark.parametrize("cost", [1e-4, 1e-9])
def test_the_bound_holds_for_a_cycle_with_a_tiny_cost(cost):
    model = build_deterministic_mdp([[1, 2], [0, 2], [2, 2]], [[-cost, -1], [-cost, -2], [0, 0]])
    solution = jaxrl.solve(model, discount=1)
    assert abs(solution.values - [-1, -1 - cost, 0]).max() <= solution.error_bound <= 1e-6


def test_the_bound_holds_for_a_long_random_walk():
    size = 2001
    transitions = (np.eye(size, k=1) + np.eye(size, k=-1))[:, None] / 2
    model = jaxrl.MDP.from_dense(transitions, -np.ones((size, 1)), terminal=[0, size - 1])
    solution = jaxrl.solve(model, discount=1)
    index = np.arange(size)
    assert abs(solution.values + index * (size - 1 - index)).max() <= solution.error_bound < 0.01


def build_biased_walk(size, probability):
    """Return transitions [S, 1, S] that move away from state 0 with `probability`."""
    transitions = probability * np.eye(size, k=1) + (1 - probability) * np.eye(size, k=-1)
    transitions[-1, -1] += probability
    return transitions[:, None]


@each_method
def test_an_initial_policy_with_very_long_episodes_is_improved(method):
    transitions = np.concatenate([build_biased_walk(60, 0.8), build_biased_walk(60, 0.2)], axis=1)
    model = jaxrl.MDP.from_dense(transitions, -np.ones((60, 2)), terminal=[0])
    expected = np.linalg.solve(np.eye(59) - transitions[1:, 1, 1:], -np.ones(59))
    assert abs(jaxrl.solve(model, discount=1, method=method).values[1:] - expected).max() <= 1e-6


def test_episodes_too_long_for_float64_stop_with_a_warning():
    model = jaxrl.MDP.from_dense(
        build_biased_walk(400, 0.7), -np.ones((400, 1)), terminal=[0], discount=1
    )
    with pytest.warns(jaxrl.ConvergenceWarning, match="rounding"):
        assert jaxrl.solve(model).error_bound == np.inf
    with pytest.warns(jaxrl.ConvergenceWarning):
        evaluation = jaxrl.evaluate(model, None)
    assert evaluation.termination_probability == pytest.approx(1)


@pytest.mark.parametrize(
    ("reward", "error_message"), [(190, None), (199, "no net cost"), (200, "unbounded")]
)
def test_a_long_cycle_is_classified_by_its_net_reward(reward, error_message):
    successors = [[(state + 1) % 200, 200] for state in range(200)] + [[200, 200]]
    model = build_deterministic_mdp(
        successors, [[reward, 0]] + [[-1, 0]] * 199 + [[0, 0]], discount=1
    )
    if error_message:
        with pytest.raises(ValueError, match=error_message):
            jaxrl.solve(model)
    else:
        assert jaxrl.solve(model).values[[0, 199, 5]] == pytest.approx([190, 189, 0], abs=1e-6)


@each_method
def test_a_huge_penalty_does_not_reduce_accuracy(method):
    step = 0.7 * np.eye(3) + 0.3 * np.eye(3, k=-1)
    transitions = np.stack([np.eye(3), step, np.eye(3)[[0, 0, 0]]])
    model = jaxrl.MDP.from_dense(transitions, [[-1, -2, -1e30]] * 3, axes="ass", terminal=[0])
    values = jaxrl.solve(model, discount=1, method=method).values
    assert values == pytest.approx([0, -20 / 3, -40 / 3], abs=1e-6)


def test_auto_switches_method_when_policy_iteration_is_slow():
    size = 1500
    rewards = np.tile([0, -0.001], (size, 1))
    rewards[1, 1] = 10
    model = build_deterministic_mdp(
        [[0, max(state - 1, 0)] for state in range(size)], rewards, terminal=[0]
    )
    solution = jaxrl.solve(model, discount=1)
    assert (
        solution.values[-1] == pytest.approx(10 - 0.001 * (size - 2)) and solution.iterations < 100
    )
