import jax
import numpy as np
import pytest
import scipy.sparse

import jaxrl
from tests.oracles import FOREST, Machine, both_storages, policy_values, random_model


@pytest.mark.parametrize(("states", "successors"), [(8, 3), (150, None), (150, 2)])
def test_values_and_q_match_a_linear_solve(states, successors):
    rng = np.random.default_rng(0)
    transitions, rewards = random_model(rng, states, 3, successors)
    actions = rng.integers(3, size=states)
    probabilities = rng.dirichlet(np.ones(3), states)
    for model in both_storages(transitions, rewards):
        for policy, table in (
            (actions, np.eye(3)[actions]),
            (probabilities, probabilities),
            (None, probabilities * 0 + 1 / 3),
        ):
            evaluation = jaxrl.evaluate(model, policy, discount=0.99)
            expected = policy_values(transitions, rewards, 0.99, table)
            np.testing.assert_allclose(evaluation.values, expected, atol=1e-9, rtol=0)
            np.testing.assert_allclose(
                evaluation.q, rewards + 0.99 * transitions @ expected, atol=1e-9
            )
            assert evaluation.interval[0] <= expected.mean() <= evaluation.interval[1]
            assert evaluation.termination_probability == 0


def test_cycles_at_discount_one_have_zero_or_infinite_cost():
    # From 0: terminate, or enter a cycle with negative reward (1) or zero reward (2).
    transitions = np.zeros((4, 2, 4))
    transitions[0] = [[0.2, 0.2, 0, 0.6], [0.5, 0, 0.25, 0.25]]
    transitions[1, :, 1] = transitions[2, :, 2] = 1
    for model in both_storages(transitions, [-1, -1, 0, 0], terminal=[3], start=0, discount=1):
        costly, free = (jaxrl.evaluate(model, [action] * 4) for action in (0, 1))
        assert costly.mean == -np.inf and costly.termination_probability == pytest.approx(0.75)
        np.testing.assert_allclose(free.values, [-2, -np.inf, 0, 0])
        np.testing.assert_allclose(free.termination, [0.5, 0, 0, 1])
        short = jaxrl.evaluate(model, [0] * 4, horizon=2)
        assert (short.mean, short.termination_probability) == pytest.approx((-1.4, 0.72))


def test_policies_may_use_state_and_action_labels():
    model = jaxrl.MDP.from_dense(*FOREST, states=["young", "mid", "old"], actions=["wait", "cut"])
    expected = policy_values(FOREST[0].transpose(1, 0, 2), FOREST[1], 0.9, np.eye(2)[[0, 0, 1]])
    for policy in (
        ["wait", "wait", "cut"],
        {"old": "cut", "mid": "wait", "young": "wait"},
        lambda state: "cut" if state == "old" else "wait",
        lambda state: [0.0, 1.0] if state == "old" else "wait",
        np.eye(2, dtype=int)[[0, 0, 1]],
    ):
        np.testing.assert_allclose(jaxrl.evaluate(model, policy, discount=0.9).values, expected)


def test_functions_of_named_fields_need_not_be_traceable():
    def traceable(state):
        return {"repair": (state.wear > 1) & (state.spares > 0), "order": state.spares == 0}

    def untraceable(state):
        return (1, 0) if state.wear > 1 and state.spares else (0, 0 if state.spares else 1)

    assert jaxrl.evaluate(Machine(), traceable).mean == jaxrl.evaluate(Machine(), untraceable).mean


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (
            lambda state: (1, 0),
            r"state \(wear=0, spares=0\), action \(repair=1, order=0\).*illegal",
        ),
        (lambda state: (2, 0), "outside"),
        ([0] * 11, r"actions \[12\]"),
        ([0] * 11 + [4], r"gives 4 in state \(wear=3, spares=2\)"),
        (np.full((12, 4), 0.2), "sum to 1"),
        ({(0, 0): (0, 0)}, r"no action for state \(wear=0, spares=1\)"),
        (np.zeros((5, 12), int), "horizon=5"),
    ],
)
def test_invalid_policies_are_rejected(policy, message):
    with pytest.raises(ValueError, match=message):
        jaxrl.evaluate(Machine(), policy)


def test_a_policy_is_matched_to_another_problem_by_state():
    slow, fast = (jaxrl.make("racetrack", max_speed=speed) for speed in (2, 5))
    evaluation = jaxrl.evaluate(slow, jaxrl.solve(fast).policy)
    assert -np.inf < evaluation.mean <= jaxrl.solve(slow).start_value
    with pytest.raises(ValueError, match="no action for"):
        jaxrl.evaluate(fast, jaxrl.solve(slow).policy)
    with pytest.raises(ValueError, match="acts in"):
        jaxrl.evaluate(Machine(), evaluation.policy)


def test_a_random_racetrack_policy_is_scored_exactly():
    env = jaxrl.make("racetrack", crash="restart")
    evaluation = jaxrl.evaluate(env, None)
    np.testing.assert_allclose(evaluation.q.mean(1), evaluation.values, rtol=1e-9)
    assert evaluation.mean < -1000 and evaluation.termination_probability == pytest.approx(1)


@pytest.mark.parametrize("horizon", [None, 4])
@pytest.mark.parametrize("env", [Machine(), jaxrl.make("classroom", max_steps=2)], ids=repr)
@pytest.mark.slow
def test_sampled_scores_agree_with_exact_ones(env, horizon):
    for problem in (env, jaxrl.tabulate(env)):
        for policy in (None, jaxrl.solve(env, horizon=horizon).policy):
            exact = jaxrl.evaluate(problem, policy, horizon=horizon)
            sampled = jaxrl.evaluate(problem, policy, horizon=horizon, episodes=3000)
            assert abs(sampled.mean - exact.mean) < np.ptp(sampled.interval)
            assert sampled.termination_probability == pytest.approx(
                exact.termination_probability, abs=0.04
            )


def test_nonterminating_episodes_warn():
    model = jaxrl.MDP.from_dense([[[1.0]]], [-1.0])
    with pytest.warns(jaxrl.ConvergenceWarning, match="had not ended"):
        jaxrl.evaluate(model, None, discount=1, episodes=2)


def test_a_stochastic_policy_is_greedy_unless_given_a_key():
    model = jaxrl.MDP.from_dense(*FOREST, actions=["wait", "cut"])
    policy = jaxrl.evaluate(model, [[0.4, 0.6]] * 3, discount=0.9).policy
    assert policy(0) == "cut"
    assert {policy(0, key=jax.random.key(seed)) for seed in range(20)} == {"wait", "cut"}


def test_a_long_chain_is_solved_despite_krylov_breakdown():
    size = 5000
    step = scipy.sparse.eye_array(size, k=1) + scipy.sparse.eye_array(size, k=1 - size)
    model = jaxrl.MDP.from_sparse([step], -np.ones((size, 1)), terminal=[0])
    np.testing.assert_allclose(
        jaxrl.evaluate(model, None, discount=1).values[1:], np.arange(1 - size, 0)
    )


def test_the_interval_includes_the_rounding_error_of_a_mixture():
    model = jaxrl.MDP.from_dense(np.ones((1, 3, 1)), [[1e12, 1 - 1e12, 0.3]])
    policy = [[0.1, 0.1, 0.8]]
    with pytest.warns(jaxrl.ConvergenceWarning, match="rounding"):
        for horizon, expected in ((None, 3.4), (1, 0.34)):
            low, high = jaxrl.evaluate(model, policy, discount=0.9, horizon=horizon).interval
            assert low <= expected <= high < 4


@pytest.mark.parametrize("actions", [range(1, 4), [3, 1, 2]])
def test_numeric_action_labels_are_not_read_as_indices(actions):
    model = jaxrl.MDP.from_dense(np.ones((1, 3, 1)), [list(actions)], actions=actions, discount=0.5)
    solution = jaxrl.solve(model)
    for policy in ([2], np.array([2]), lambda _: 2, {0: 2}, {0: {1: 0.5, 3: 0.5}}):
        assert jaxrl.evaluate(model, policy).mean == pytest.approx(4)
    for policy in (np.asarray(solution.policy), solution.table().action):
        assert list(policy) == [3] and jaxrl.evaluate(model, policy).mean == pytest.approx(6)


def test_named_values_equal_both_their_name_and_their_number():
    env = jaxrl.make("classroom")
    solution = jaxrl.solve(env)
    assert solution.policy("A") == "left" and solution.policy(env.states.A) == env.actions.left
    rebuilt = {state: solution.policy(state) for state in solution.states}
    assert jaxrl.evaluate(env, rebuilt).mean == pytest.approx(solution.start_value)


def test_sampling_rejects_illegal_actions():
    with pytest.raises(ValueError, match="illegal"):
        jaxrl.evaluate(Machine(), lambda state: (1, 0), episodes=10)
    solution = jaxrl.solve(Machine())
    assert jaxrl.evaluate(Machine(), solution).mean == pytest.approx(solution.start_value)


def test_comparing_a_name_with_a_traced_integer_is_rejected():
    classroom = jaxrl.make("classroom")
    with pytest.raises(TypeError, match="integer array here, so it never equals 'A'"):
        jaxrl.evaluate(classroom, lambda seat: seat == "A")

    class ComparesName(type(jaxrl.make("rock_paper_scissors"))):
        def outcomes(self, state, action):
            return jaxrl.Outcome(1, state, state.last_1 == "rock")

    with pytest.raises(TypeError, match="never equals 'rock'"):
        jaxrl.solve(ComparesName())
