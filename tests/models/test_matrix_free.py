"""Matrix-free models, compared with stored ones and with the published inventory policy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxrl
from jaxrl.envs.finite.inventory import Inventory
from tests.oracles import Machine


@pytest.mark.parametrize("objective", [{}, {"horizon": 7}, {"average": True}, {"temperature": 1}])
@pytest.mark.slow(except_for=["objective0", "objective1"])
def test_matrix_free_solution_matches_the_stored_model(objective):
    env = Machine()
    unstored, table = (jaxrl.solve(env, matrix_free=flag, **objective) for flag in (True, False))
    assert "matrix-free" in repr(unstored)
    assert unstored.start_value == pytest.approx(table.start_value, abs=2e-6)
    np.testing.assert_allclose(
        unstored.q - unstored.values.min(), table.q - table.values.min(), atol=1e-5
    )
    scores = [
        jaxrl.evaluate(env, table.policy, matrix_free=flag, **table.objective.arguments)
        for flag in (True, False)
    ]
    np.testing.assert_allclose(scores[0].occupancy, scores[1].occupancy, atol=1e-8)


def test_random_policy_values_match_on_a_subset_of_the_space():
    env = jaxrl.make("russell_norvig")
    unstored, table = (jaxrl.evaluate(env, None, matrix_free=flag) for flag in (True, False))
    np.testing.assert_allclose(unstored.values, table.values, atol=1e-8)
    assert unstored.episode_length == pytest.approx(table.episode_length)


@pytest.mark.parametrize(("life", "expected"), [(2, -1603.597427), (3, -1542.698061)])
def test_inventory_start_values_match_the_reference(life, expected):
    solution = jaxrl.solve(jaxrl.make("inventory", useful_life=life), matrix_free=True)
    assert solution.start_value == pytest.approx(expected, abs=2e-6)
    assert len(solution.model.transitions.sources) == 11**life


def test_inventory_matches_the_paper(data):
    name = "de_moor_perishable_m2_exp1_reported_policy.csv"
    published = np.loadtxt(data / "inventory" / name, delimiter=",", skiprows=1)[::-1, 1:]
    orders = np.asarray(jaxrl.solve(jaxrl.make("inventory")).policy).reshape(11, 11)
    assert (orders[: len(published), : len(published)] == published).all()


@pytest.mark.parametrize(("mean", "variation"), [(4, 0.5), (0.3, 3), (7.4, 0.02), (150, 0.8)])
def test_demand_is_a_rounded_gamma(mean, variation):
    env = jaxrl.make("inventory", demand_mean=mean, demand_variation=variation)
    cdf = scipy.stats.gamma.cdf(np.arange(0.5, 100), variation**-2, scale=mean * variation**2)
    with jax.enable_x64(True):
        probabilities = np.asarray(env.outcome_table((0, 0), 0).probability)
    np.testing.assert_allclose(probabilities, np.diff(cdf, prepend=0, append=1), atol=1e-10)


def test_fifo_outcomes_match_a_python_loop():
    env = jaxrl.make("inventory", useful_life=3, issue="fifo")
    table = env.outcome_table((3, 1, 2), 4)
    for demand in range(9):
        stock = [3, 1, 2]
        unmet = demand
        while unmet and any(stock):
            stock[max(age for age in range(3) if stock[age])] -= 1
            unmet -= 1
        assert table.state[demand].tolist() == [4, *stock[:2]]
        assert table.reward[demand] == -(12 + 5 * unmet + 7 * stock[2] + stock[0] + stock[1])


class Faulty(jaxrl.FiniteEnv):
    probability: float = 0.5
    reward: float = 0.0
    stride: int = 0
    discount = 0.9
    states = 5
    actions = 2

    def start(self):
        return 0

    def outcomes(self, state, action):
        is_faulty = (state == 3) & (action == 1)
        probability = jnp.where(is_faulty, self.probability, 0.5)
        reward = jnp.where(is_faulty, self.reward, 0)
        successor = (state + 1) % 5 + is_faulty * self.stride
        return [jaxrl.Outcome(probability, successor, reward), jaxrl.Outcome(0.5, state)]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"probability": 0.4}, "sum to 0.9"),
        ({"probability": -0.5}, "negative"),
        ({"reward": np.nan}, "the reward is nan"),
        ({"stride": 1}, "the next state 5 is outside"),
    ],
)
def test_invalid_outcomes_raise(fault, reason):
    with pytest.raises(ValueError, match=f"In state 3, action 1: .*{reason}"):
        jaxrl.solve(Faulty(**fault), matrix_free=True)


def test_an_inconsistent_post_decision_state_raises():
    class InconsistentInventory(Inventory):
        def post_decision(self, state, action):
            return (action, 0)

    with pytest.raises(ValueError, match="probabilities of the next states differ"):
        jaxrl.solve(InconsistentInventory(), matrix_free=True)


def test_too_many_states_raise_memory_error():
    with pytest.raises(MemoryError, match=r"2,357,947,691 states.*jaxrl\.train"):
        jaxrl.solve(jaxrl.make("inventory", useful_life=9))
