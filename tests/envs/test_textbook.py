import itertools

import gymnasium
import jax
import numpy as np
import pytest

import jaxrl
from tests.oracles import optimal_values


def test_the_5x5_grid_matches_the_published_values():
    env = jaxrl.make("gridworld_5x5")
    assert jaxrl.evaluate(env, None).values[:5] == pytest.approx(
        [3.31, 8.79, 4.43, 5.32, 1.49], abs=5e-3
    )
    assert jaxrl.solve(env).values[:5] == pytest.approx(
        [21.98, 24.42, 21.98, 19.42, 17.48], abs=5e-3
    )


def test_the_4x4_grid_matches_the_published_values():
    assert jaxrl.evaluate(jaxrl.make("gridworld_4x4"), None).values[:3] == pytest.approx(
        [-14, -20, -22]
    )


def test_random_walk_values_are_linear():
    assert jaxrl.evaluate(jaxrl.make("random_walk"), None).values == pytest.approx(
        np.arange(1, 6) / 6
    )


def test_car_rental_matches_the_reference_values():
    values = jaxrl.solve(jaxrl.make("car_rental")).values.reshape(21, 21).diagonal()[::10]
    assert values == pytest.approx([421.414063, 574.948324, 636.989607], abs=2e-6)


def test_the_gambler_matches_the_reference_values():
    solution = jaxrl.solve(jaxrl.make("gambler"))
    values = [solution.values[solution.states.index(capital)] for capital in (1, 25, 50, 51, 99)]
    assert values == pytest.approx([0.002066, 0.16, 0.4, 0.403098, 0.964333], abs=2e-6)
    assert solution.policy(50) == 50 and np.asarray(solution.policy).min() >= 1


def test_the_forest_matches_the_reference_values():
    env = jaxrl.make("forest")
    assert jaxrl.solve(env).values == pytest.approx([26.244, 29.484, 33.484], abs=2e-6)
    assert jaxrl.solve(env, horizon=3).values[0] == pytest.approx([2.6973, 5.9373, 9.9373])


@pytest.mark.parametrize(
    ("name", "params", "reference_params", "value"),
    [
        ("FrozenLake-v1", {}, {}, 0.542026),
        ("FrozenLake-v1", {"lake": "8x8"}, {"map_name": "8x8"}, None),
        ("FrozenLake-v1", {"slip": 0.0}, {"is_slippery": False}, 0.99**5),
        ("CliffWalking-v1", {}, {}, -13),
    ],
)
def test_toy_text_problems_match_gymnasiums_tables(name, params, reference_params, value):
    env = jaxrl.make(name, **params)
    reference = gymnasium.make(name, **reference_params)
    solution = jaxrl.solve(env)
    expected = jaxrl.solve(jaxrl.MDP.from_gymnasium(reference), discount=env.discount)
    np.testing.assert_allclose(solution.q, expected.q[solution.states.elements()], atol=2e-6)
    assert solution.start_value == pytest.approx(value or expected.start_value, abs=2e-6)
    assert env.max_steps == reference.spec.max_episode_steps


def test_bandits_have_the_given_means_and_noise():
    for name in ("bernoulli_bandit", "gaussian_bandit"):
        solution = jaxrl.solve(jaxrl.make(name, means=[0.2, 0.8, 0.5]))
        assert solution.q[0] == pytest.approx([0.2, 0.8, 0.5]) and solution.policy(0) == 1
    pulls = jaxrl.evaluate(jaxrl.make("gaussian_bandit", noise=2.0), [0], episodes=5000)
    assert pulls.returns.std() == pytest.approx(2, abs=0.1)
    with pytest.raises(ValueError, match="means"):
        jaxrl.make("bernoulli_bandit", means=[1.2])


def test_rock_paper_scissors_matches_a_reference_model():
    beats = {0: 2, 1: 0, 2: 1}
    histories = [h for n in range(3) for h in itertools.product(range(3), repeat=n)]
    transitions = np.zeros((13, 3, 13))
    rewards = np.zeros((13, 3))
    for (index, history), hand in itertools.product(enumerate(histories), range(3)):
        most_frequent = [
            h for h in range(3) if history.count(h) == max(map(history.count, range(3)))
        ]
        transitions[index, hand, histories.index((hand, *history)[:2])] = 1
        for reply in range(3):
            probability = 0.1 / 3 + 0.9 * (beats[reply] in most_frequent) / len(most_frequent)
            rewards[index, hand] += probability * ((beats[hand] == reply) - (beats[reply] == hand))
    env = jaxrl.make("rock_paper_scissors", memory=2)
    assert jaxrl.solve(env).start_value == pytest.approx(
        optimal_values(transitions, rewards, 0.95)[0]
    )
    assert jaxrl.evaluate(env, lambda _: "rock").mean == pytest.approx(-0.9 * 19)
    assert jaxrl.evaluate(env, None).mean == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("opponent", "first", "value"),
    [
        ("random", "agent", 9.947917),
        ("random", "opponent", 9.248677),
        ("random", "either", (9.947917 + 9.248677) / 2),
        ("perfect", "agent", 0),
        ("perfect", "opponent", 0),
    ],
)
@pytest.mark.slow
def test_tic_tac_toe_matches_the_reference_values(opponent, first, value):
    solution = jaxrl.solve(jaxrl.make("tic_tac_toe", opponent=opponent, first=first))
    assert solution.start_value == pytest.approx(value, abs=2e-6)
    assert (opponent, first) != ("random", "agent") or len(solution.values) == 2423


@pytest.mark.slow
def test_any_policy_can_be_the_opponent():
    def make_game(opponent, first="agent"):
        return jaxrl.make("tic_tac_toe", opponent=opponent, first=first)

    second = jaxrl.solve(make_game("random", "opponent"))
    # The same games, seen from the other side of the board.
    assert jaxrl.evaluate(make_game(second.policy), None).mean == pytest.approx(-second.start_value)
    for leftmost in (lambda board: board.index(0), lambda board: jax.numpy.stack(board).argmin()):
        assert jaxrl.evaluate(make_game(leftmost), leftmost).mean == pytest.approx(10)
    with pytest.raises(ValueError, match="no action for"):
        make_game(second.policy, "opponent")
    with pytest.raises(ValueError, match="illegal"):
        make_game(lambda board: 4)


def test_car_rental_with_a_high_rate_samples_without_overflow():
    env = jaxrl.make("car_rental", first_requests=110.0, capacity=150)
    transitions = jaxrl.rollout(env, lambda _: 0, jax.random.key(0), num_envs=500, num_steps=1)
    assert transitions.reward.mean() == pytest.approx(10 * (75 + 4), abs=4)
