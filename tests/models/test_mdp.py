"""Construction, validation and sampling of an `MDP`."""

import gymnasium
import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.stats

import jaxrl
from jaxrl import MDP
from tests.oracles import FOREST, as_csr, both_storages, optimal_values, random_model


def solve_values(model):
    return jaxrl.solve(model, discount=0.9, tolerance=1e-10).values


@pytest.mark.parametrize("successors", [None, 2])
def test_every_form_of_input_gives_the_same_model(successors):
    rng = np.random.default_rng(0)
    transitions, _ = random_model(rng, 20, 3, successors)
    outcome_rewards = rng.normal(size=transitions.shape)
    expected = (transitions * outcome_rewards).sum(-1)
    by_action = transitions.transpose(1, 0, 2)
    rewards_by_action = outcome_rewards.transpose(1, 0, 2)
    matrices = [scipy.sparse.coo_matrix(matrix) for matrix in by_action]
    models = [
        MDP.from_dense(transitions.tolist(), expected),
        MDP.from_dense(transitions, outcome_rewards),
        MDP.from_dense(by_action, rewards_by_action),
        MDP.from_sparse(as_csr(transitions).tocsc(), expected.ravel()),
        MDP.from_sparse(as_csr(transitions), as_csr(outcome_rewards)),
        MDP.from_sparse(as_csr(transitions), outcome_rewards),
        MDP.from_sparse(matrices, [scipy.sparse.lil_array(matrix) for matrix in rewards_by_action]),
        MDP.from_sparse(matrices, np.zeros(20)).replace(rewards=rewards_by_action),
    ]
    for model in models:
        np.testing.assert_allclose(solve_values(model), optimal_values(transitions, expected, 0.9))


def test_storage_preserves_rows_of_any_length():
    rng = np.random.default_rng(1)
    for _ in range(10):
        size = int(rng.choice([50, 60_000]))
        lengths = np.minimum(rng.zipf(rng.uniform(1.8, 4), 2 * size), size)
        rows = np.repeat(np.arange(2 * size), lengths)
        entries = (1 / lengths[rows], (rows, rng.integers(size, size=len(rows))))
        matrix = scipy.sparse.coo_array(entries, shape=(2 * size, size)).tocsr()
        for argument in (matrix, [matrix[0::2], matrix[1::2]]):
            stored = MDP.from_sparse(argument, np.zeros(size)).transitions
            assert abs(stored.to_scipy() - matrix).max() < 1e-12
            assert stored.nbytes < 70 * matrix.nnz


def test_duplicates_are_summed_without_modifying_the_input():
    matrix = scipy.sparse.csr_array(([0.25, 0.25, 0.500001, 1], [1, 1, 0, 1], [0, 3, 4]), (2, 2))
    stored = MDP.from_sparse(matrix, [1, 0]).transitions.to_scipy().toarray()
    np.testing.assert_allclose(stored, [[0.5, 0.5], [0, 1]], atol=1e-6)
    np.testing.assert_allclose(stored.sum(1), 1, atol=1e-15, rtol=0)
    assert list(matrix.data) == [0.25, 0.25, 0.500001, 1]


def test_float32_rows_are_normalised_in_float64():
    transitions = np.tile(np.float32([0.8, 0.1, 0.1]), (3, 1, 1))
    solution = jaxrl.solve(MDP.from_dense(transitions, np.ones(3)), discount=0.999)
    np.testing.assert_allclose(solution.values, 1000, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([0.5, 0.48, 0], "sum to 0.98"),
        ([0, 0, 0], "sum to 0"),
        ([1.5, -0.5, 0], "reaching 'mid' is negative"),
        ([0.5, np.nan, 0.5], "reaching 'mid' is NaN"),
        ([0.5, np.inf, 0.5], "sum to inf"),
    ],
)
def test_errors_name_the_invalid_row(row, message):
    transitions = FOREST[0].transpose(1, 0, 2).copy()
    transitions[2, 1] = row
    labels = {"states": ["young", "mid", "old"], "actions": ["wait", "cut"]}
    for build, argument in ((MDP.from_dense, transitions), (MDP.from_sparse, as_csr(transitions))):
        with pytest.raises(ValueError, match=f"state 'old', action 'cut'.*{message}"):
            build(argument, FOREST[1], **labels)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": np.ones((3, 3))}, "must have shape"),
        ({"transitions": np.ones((2, 3, 4))}, "must have shape"),
        ({"transitions": np.ones((3, 3, 3)) / 3}, "ambiguous"),
        ({"transitions": [[[1], [1, 0]]]}, "ragged"),
        ({"transitions": FOREST[0] * 1j}, "real numbers"),
        ({"transitions": [scipy.sparse.eye_array(3)]}, "from_sparse"),
        ({"axes": "sas"}, r"\[S, A, S\]"),
        ({"rewards": FOREST[1].T}, "Rewards must have shape"),
        ({"rewards": [0, np.nan, 0]}, "state 1, action 0: the reward is NaN"),
        ({"rewards": [0, np.inf, 0]}, r"\+inf"),
        ({"rewards": [0, 0, -np.inf]}, "State 2 has no legal action"),
        ({"legal": [[1, 1], [0, 0], [1, 1]]}, "State 1 has no legal action"),
        ({"legal": [True, True]}, "boolean mask"),
        ({"states": ["a", "b"]}, "3 states, but 2 labels"),
        ({"states": ["a", "b", "a"]}, "'a' is repeated"),
        ({"start": [0.5, 0.4, 0]}, "sum to 0.9"),
        ({"start": 3}, "outside"),
        ({"terminal": [0, 0, 1]}, "boolean dtype"),
        ({"discount": 2}, "from 0 to 1"),
        ({"terminals": [0]}, "Did you mean 'terminal'"),
    ],
)
def test_invalid_arguments_raise(changes, message):
    with pytest.raises(ValueError, match=message):
        MDP.from_dense(**({"transitions": FOREST[0], "rewards": FOREST[1]} | changes))


@pytest.mark.parametrize("successor", [2, -1])
def test_out_of_range_successors_raise(successor):
    matrix = scipy.sparse.csr_array(([1.0, 1.0], [0, successor], [0, 1, 2]), shape=(2, 2))
    with pytest.raises(
        ValueError, match=f"state 1, action 0: the successor {successor} is outside"
    ):
        MDP.from_sparse(matrix, [0, 0])


def test_oversized_models_raise_before_allocating():
    with pytest.raises(MemoryError, match="GB"):
        MDP.from_dense(np.broadcast_to(1e-6, (10**6, 4, 10**6)), np.zeros(10**6))
    with pytest.raises(MemoryError, match="GB"):
        MDP.from_sparse(scipy.sparse.coo_array((4 * 10**11, 10**11)), [0])


def test_illegal_actions_need_no_row():
    transitions, rewards = random_model(np.random.default_rng(2), 5, 3)
    legal = rewards < rewards.max(1, keepdims=True)
    transitions[~legal] = 0
    masked = np.where(legal, rewards, -np.inf)
    models = [
        *both_storages(transitions, rewards, legal=legal),
        *both_storages(transitions, masked),
        *both_storages(transitions, masked[..., None].repeat(5, -1)),
    ]
    for model in [*models, models[2].replace(rewards=rewards)]:
        np.testing.assert_allclose(solve_values(model), optimal_values(transitions, masked, 0.9))


def test_only_a_state_reward_applies_in_a_terminal_state():
    transitions = np.array([[[0.0, 1.0]], [[0.0, 0.0]]])
    for rewards, expected, steps in (([1, 10], [10, 10], 2), ([[1], [10]], [1, 0], 1)):
        for model in both_storages(transitions, rewards, terminal=[1]):
            np.testing.assert_allclose(solve_values(model), expected)
            np.testing.assert_allclose(solve_values(model.replace(rewards=model.rewards)), expected)
            assert jaxrl.solve(model, discount=0.9).table().action.tolist() == [0, None]
            trajectory = jaxrl.rollout(model, None, jax.random.key(0), num_envs=1, num_steps=2)
            assert trajectory.terminated.sum() == 2 // steps


def test_replacing_rewards_shares_the_transitions():
    model = MDP.from_dense(*FOREST)
    doubled = model.replace(rewards=2 * FOREST[1])
    assert doubled.transitions is model.transitions
    np.testing.assert_allclose(solve_values(doubled), 2 * solve_values(model))


def test_a_model_samples_successors_and_rewards_from_its_rows():
    rng = np.random.default_rng(3)
    transitions, _ = random_model(rng, 40, 2, 2)
    transitions[3, 1] = rng.dirichlet(np.ones(40))
    rewards = rng.normal(size=transitions.shape)
    dense = MDP.from_dense((transitions + 1 / 40) / 2, rewards, start=3)
    sparse = MDP.from_sparse(as_csr(transitions), rewards, start=3)
    for model, row in ((dense, (transitions[3, 1] + 1 / 40) / 2), (sparse, transitions[3, 1])):
        trajectory = jaxrl.rollout(
            model, np.ones(40, int), jax.random.key(0), num_envs=40_000, num_steps=1
        )
        successors = np.asarray(trajectory.next_obs[0])
        assert (
            scipy.stats.chisquare(np.bincount(successors, minlength=40), 40_000 * row).pvalue > 1e-4
        )
        np.testing.assert_allclose(trajectory.reward[0], rewards[3, 1, successors], rtol=1e-6)


def test_starts_are_sampled_from_the_start_distribution():
    model = MDP.from_sparse(
        [scipy.sparse.eye_array(5000)], np.zeros(5000), start={7: 0.25, 4999: 0.75}
    )
    starts = np.asarray(jax.vmap(model.reset)(jax.random.split(jax.random.key(0), 4000)))
    assert set(starts) == {7, 4999} and (starts == 7).mean() == pytest.approx(0.25, abs=0.03)


def test_gymnasium_tables_give_the_known_values():
    lake = MDP.from_gymnasium(gymnasium.make("FrozenLake-v1"))
    assert jaxrl.solve(lake, discount=0.99).start_value == pytest.approx(0.542026, abs=2e-6)
    assert lake.max_steps == 100
    # The goal's rows also have reward -1, so termination must belong to the transition.
    cliff = MDP.from_gymnasium(gymnasium.make("CliffWalking-v1"))
    assert jaxrl.solve(cliff, discount=1).start_value == pytest.approx(-13)
    with pytest.raises(ValueError, match="no transition table"):
        MDP.from_gymnasium(gymnasium.make("CartPole-v1"))


def test_an_optimal_policy_reaches_the_goal_in_the_gymnasium_environment():
    env = gymnasium.make("CliffWalking-v1")
    policy = jaxrl.solve(MDP.from_gymnasium(env), discount=1).policy
    state, _ = env.reset(seed=0)
    for _ in range(13):
        state, _, done, _, _ = env.step(policy(state))
    assert done
