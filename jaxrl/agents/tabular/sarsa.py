"""SARSA (Rummery and Niranjan, 1994), with or without eligibility traces."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.agents.tabular.base import TabularState, TabularTransition
from jaxrl.agents.tabular.control import ControlAgent
from jaxrl.agents.tabular.rates import ByVisits, Decay, Rate
from jaxrl.agents.tabular.traces import (
    TraceBuffer,
    apply_traces,
    create_trace_buffer,
    validate_trace_settings,
)
from jaxrl.backend.fusion import prevent_fusion
from jaxrl.backend.table_access import read_entry


class SARSAState(NamedTuple):
    """The auxiliary state of SARSA.

    Attributes:
        next_action: The action that the last update bootstrapped from, or -1 at an episode's start.
        trace_buffer: The recent steps, for SARSA(λ).
    """

    next_action: jax.Array
    trace_buffer: TraceBuffer | None


class SARSA(ControlAgent):
    """Moves Q(s, a) towards r + discount * Q(s', a') (Rummery and Niranjan, 1994).

    Here a' is the action that the agent takes next.
    """

    def create_auxiliary_state(self, q: jax.Array) -> SARSAState:
        return SARSAState(jnp.int32(-1), None)

    def select_action(self, table: TabularState, key: jax.Array, state: jax.Array) -> jax.Array:
        next_action: jax.Array = table.auxiliary.next_action
        return jnp.where(next_action < 0, super().select_action(table, key, state), next_action)

    def update_values(
        self, table: TabularState, key: jax.Array, transition: TabularTransition
    ) -> TabularState:
        next_action = prevent_fusion(super().select_action(table, key, transition.next_state))
        next_value = read_entry(table.q, transition.next_state, next_action)
        error = self.compute_td_error(table.q, transition, next_value)
        next_action = jnp.where(transition.ended, -1, next_action)
        table = table._replace(auxiliary=table.auxiliary._replace(next_action=next_action))
        return self.assign_credit(table, transition, error)

    def assign_credit(
        self, table: TabularState, transition: TabularTransition, error: jax.Array
    ) -> TabularState:
        """Apply the TD `error` of `transition` to the eligible entries of the table."""
        return self.apply_td_update(table, transition.state, transition.action, error)


class SARSALambda(SARSA):
    """SARSA(λ), which also applies each TD error to the step k steps earlier.

    The weight of that update is (discount * λ)^k (Sutton and Barto, 2018, chapter 12).

    Attributes:
        td_lambda: The trace decay λ.
        traces: Whether a repeated visit replaces an entry's trace or adds to it.
        max_trace: The maximum number of steps that one error updates.
    """

    learning_rate: Rate = ByVisits(scale=4)
    epsilon: Rate = Decay(0.5, 0.1, 0.3)
    td_lambda: float = 0.8
    traces: Literal["replacing", "accumulating"] = "replacing"
    max_trace: int = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_trace_settings(self)

    def create_auxiliary_state(self, q: jax.Array) -> SARSAState:
        return SARSAState(jnp.int32(-1), create_trace_buffer(self, q))

    def assign_credit(
        self, table: TabularState, transition: TabularTransition, error: jax.Array
    ) -> TabularState:
        table, buffer = apply_traces(self, table, table.auxiliary.trace_buffer, transition, error)
        return table._replace(auxiliary=table.auxiliary._replace(trace_buffer=buffer))
