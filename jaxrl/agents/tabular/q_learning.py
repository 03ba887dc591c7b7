"""Q-learning (Watkins, 1989)."""

import jax

from jaxrl.agents.tabular.base import TabularState, TabularTransition
from jaxrl.agents.tabular.control import ControlAgent
from jaxrl.backend.reductions import compute_vector_max
from jaxrl.backend.table_access import read_row


class QLearning(ControlAgent):
    """Moves Q(s, a) towards r + discount * max Q(s', ·) (Watkins, 1989)."""

    def update_values(
        self, table: TabularState, key: jax.Array, transition: TabularTransition
    ) -> TabularState:
        next_value = compute_vector_max(read_row(table.q, transition.next_state))
        error = self.compute_td_error(table.q, transition, next_value)
        return self.apply_td_update(table, transition.state, transition.action, error)
