"""Expected SARSA (van Seijen et al., 2009)."""

import jax

from jaxrl.agents.tabular.base import TabularState, TabularTransition
from jaxrl.agents.tabular.control import ControlAgent


class ExpectedSARSA(ControlAgent):
    """Moves Q(s, a) towards r + discount * E[Q(s', a')] (van Seijen et al., 2009).

    The expectation is over the action a' of the behaviour policy.
    """

    def update_values(
        self, table: TabularState, key: jax.Array, transition: TabularTransition
    ) -> TabularState:
        next_value = self.compute_expected_value(table, transition.next_state)
        error = self.compute_td_error(table.q, transition, next_value)
        return self.apply_td_update(table, transition.state, transition.action, error)
