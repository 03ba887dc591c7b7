"""The base class of tabular control agents, which implements exploration."""

import math
from typing import Literal

import jax
import jax.numpy as jnp

from jaxrl.agents.tabular.action_selection import (
    compute_epsilon_greedy_weights,
    compute_softmax_weights,
    compute_ucb_weights,
    sample_epsilon_greedy,
    sample_weighted_action,
)
from jaxrl.agents.tabular.base import TabularAgent, TabularState
from jaxrl.agents.tabular.rates import Rate, evaluate_rate, validate_rate
from jaxrl.backend.fusion import prevent_fusion
from jaxrl.backend.table_access import read_row
from jaxrl.core.keys import hash_key_to_uniform
from jaxrl.runtime.validation import require_known, require_positive

# The hyperparameter that each exploration strategy reads.
_EXPLORATION_SETTINGS = {"epsilon_greedy": "epsilon", "softmax": "temperature", "ucb": "ucb_scale"}


class ControlAgent(TabularAgent):
    """A tabular agent that learns action values while it explores.

    Attributes:
        exploration: The exploration strategy: "epsilon_greedy", "softmax" or "ucb".
        epsilon: The probability of a random action. A `ByVisits` counts visits to the state.
        temperature: The softmax temperature, which takes the same forms as `epsilon`.
        ucb_scale: The constant c in Q + c sqrt(ln N / n).
    """

    exploration: Literal["epsilon_greedy", "softmax", "ucb"] = "epsilon_greedy"
    epsilon: Rate = 0.1
    temperature: Rate = 1.0
    ucb_scale: float = math.sqrt(2)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_known(self.exploration, _EXPLORATION_SETTINGS, "exploration")
        vars(self)["epsilon"] = validate_rate(self.epsilon, "epsilon")
        vars(self)["temperature"] = validate_rate(
            self.temperature, "temperature", is_fraction=False
        )
        require_positive(self.ucb_scale, "ucb_scale", allow_zero=True)
        for name in self.list_unused_settings():
            if (value := getattr(self, name)) not in (getattr(type(self), name), 0):
                raise ValueError(
                    f"{name} has no effect on the exploration of this {type(self).__name__}. "
                    f"Remove {name}={value!r}."
                )

    def list_unused_settings(self) -> set[str]:
        """Return the hyperparameters of other strategies, which must be 0 or their defaults."""
        return {*_EXPLORATION_SETTINGS.values()} - {_EXPLORATION_SETTINGS[self.exploration]}

    def read_action_values(self, table: TabularState, state: jax.Array) -> jax.Array:
        """Return the values [A] from which the agent selects an action in `state`."""
        return read_row(table.q, state)

    def compute_action_weights(self, table: TabularState, state: jax.Array) -> jax.Array:
        """Return the unnormalised probabilities [A] of the behaviour policy in `state`."""
        q = self.read_action_values(table, state)
        if self.exploration == "softmax":
            return compute_softmax_weights(q, _evaluate_state_rate(self.temperature, table, state))
        if self.exploration == "ucb":
            return compute_ucb_weights(q, read_row(table.visits, state), self.ucb_scale)
        return compute_epsilon_greedy_weights(q, _evaluate_state_rate(self.epsilon, table, state))

    def compute_expected_value(self, table: TabularState, state: jax.Array) -> jax.Array:
        weights = self.compute_action_weights(table, state)
        return jnp.where(weights > 0, weights * read_row(table.q, state), 0).sum() / weights.sum()

    def select_action(self, table: TabularState, key: jax.Array, state: jax.Array) -> jax.Array:
        uniform_sample = prevent_fusion(hash_key_to_uniform(key))
        if self.exploration != "epsilon_greedy":
            return sample_weighted_action(self.compute_action_weights(table, state), uniform_sample)
        epsilon = _evaluate_state_rate(self.epsilon, table, state)
        return sample_epsilon_greedy(self.read_action_values(table, state), epsilon, uniform_sample)


def _evaluate_state_rate(rate: Rate, table: TabularState, state: jax.Array) -> jax.Array:
    visit_count = read_row(table.visits, state).sum(dtype=jnp.float32) + 1
    return evaluate_rate(rate, table.step_counter, visit_count)
