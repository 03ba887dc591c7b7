"""Monte Carlo tree search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from tests.probes import create_probe


class Wager(jaxrl.FiniteEnv):
    """Take 0.5, or gamble: the next reward is 1 with `probability`, and otherwise -1."""

    probability: float = 0.3
    discount = 1.0
    states = 3
    actions = 2

    def start(self):
        return 0

    def outcomes(self, state, action):
        is_safe = (state == 0) & (action == 0)
        reward = jnp.array([0.5 * is_safe, 1, -1])[state]
        probabilities = jnp.array([self.probability, 1 - self.probability])
        return jaxrl.Outcome(probabilities, jnp.array([1, 2]), reward, is_safe | (state > 0))


def test_random_outcomes_are_averaged():
    def sample_first_actions(env):
        policy = jaxrl.MCTS(env, depth=2)
        return jaxrl.rollout(env, policy, jax.random.key(0), num_envs=500, num_steps=1).action

    assert not sample_first_actions(Wager(probability=0.3)).any()
    assert sample_first_actions(Wager(probability=0.95)).mean() > 0.97


def test_only_legal_actions_are_tried_at_any_depth():
    # An illegal action pays NaN. Waiting a step for 2 beats 1 at once.
    legal = [[True, False, True], [False, True, True]]
    env = create_probe([[1, 9, 0], [9, 2, -1]], 1, [[True, True, False], [True] * 3], legal)
    policy = jaxrl.MCTS(env, simulations=100, depth=3)
    counts, values = jax.jit(type(policy).search)(policy, jax.random.key(0), np.int32(0))
    assert (counts.sum(), counts[1], values[0]) == (100, 0, 1)
    assert 1.5 < values[2] < 2
    assert policy(np.int32(0)) == 1
    assert jaxrl.MCTS(env, simulations=100, depth=3, discount=0.4)(np.int32(0)) == -1


def test_the_search_never_loses_at_tic_tac_toe():
    env = jaxrl.make("tic_tac_toe", opponent="perfect", first="either")
    games = jaxrl.evaluate(env, jaxrl.MCTS(env, simulations=1000, depth=5), episodes=32)
    assert (games.returns == 0).all()


def test_the_search_uses_labels_and_the_remaining_horizon():
    # Resting pays 1. Working pays nothing, but from then on every step pays 3.
    transitions = np.eye(2)[[[0, 1], [1, 1]]]
    rewards = [[1, 0], [3, 3]]
    names = {"states": ["poor", "rich"], "actions": ["rest", "work"]}
    policy = jaxrl.MCTS(jaxrl.MDP.from_dense(transitions, rewards, axes="sas", horizon=3, **names))
    assert [policy("poor", time=time) for time in range(3)] == ["work", "work", "rest"]


def test_continuous_actions_are_rejected():
    with pytest.raises(ValueError, match="needs finite actions"):
        jaxrl.MCTS(jaxrl.make("Pendulum-v1"))


def test_the_best_action_is_selected_despite_poor_early_returns():
    env = jaxrl.make("forest")
    transitions = jaxrl.rollout(env, jaxrl.MCTS(env), jax.random.key(0), num_envs=32, num_steps=1)
    assert transitions.action.mean() < 0.1  # waiting is best
