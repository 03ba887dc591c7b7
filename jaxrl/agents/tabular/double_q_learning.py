"""Double Q-learning (van Hasselt, 2010)."""

import jax
import jax.numpy as jnp

from jaxrl.agents.tabular.action_selection import sample_epsilon_greedy
from jaxrl.agents.tabular.base import TabularState, TabularTransition
from jaxrl.agents.tabular.control import ControlAgent
from jaxrl.agents.tabular.rates import evaluate_rate
from jaxrl.backend.fusion import prevent_fusion
from jaxrl.backend.table_access import read_entry, read_row, write_entry
from jaxrl.core.keys import hash_key_to_uniform, offset_key


class DoubleQLearning(ControlAgent):
    """Q-learning with two tables, which avoids maximisation bias (van Hasselt, 2010).

    Each step picks one table Q1 at random and moves Q1(s, a) towards
    r + discount * Q2(s', argmax Q1(s', ·)). The agent acts on the mean of both tables.
    """

    def create_auxiliary_state(self, q: jax.Array) -> jax.Array:
        """Return the second table."""
        return q

    def get_value_table(self, table: TabularState) -> jax.Array:
        return jnp.asarray((table.q + table.auxiliary) / 2)

    def read_action_values(self, table: TabularState, state: jax.Array) -> jax.Array:
        return (read_row(table.q, state) + read_row(table.auxiliary, state)) / 2

    def update_values(
        self, table: TabularState, key: jax.Array, transition: TabularTransition
    ) -> TabularState:
        table_sample = prevent_fusion(hash_key_to_uniform(offset_key(key, 0)))
        tie_sample = prevent_fusion(hash_key_to_uniform(offset_key(key, 1)))
        updates_first = table_sample < 0.5
        q_tables = (table.q, table.auxiliary)
        first_row, second_row = (read_row(q, transition.next_state) for q in q_tables)
        selection_row = jnp.where(updates_first, first_row, second_row)
        next_action = sample_epsilon_greedy(selection_row, 0.0, tie_sample)
        next_value = read_row(jnp.where(updates_first, second_row, first_row), next_action)
        entry = (transition.state, transition.action)
        visit_count = read_entry(table.visits, *entry)
        rate = evaluate_rate(self.learning_rate, table.step_counter, visit_count)
        values = [
            read_entry(q, *entry)
            + jnp.where(is_updated, rate * self.compute_td_error(q, transition, next_value), 0)
            for q, is_updated in zip(q_tables, (updates_first, ~updates_first), strict=True)
        ]
        first_value, second_value = prevent_fusion(jnp.stack(values))
        return table._replace(
            q=write_entry(table.q, *entry, first_value),
            auxiliary=write_entry(table.auxiliary, *entry, second_value),
        )
