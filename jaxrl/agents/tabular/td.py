"""Temporal-difference prediction (Sutton, 1988)."""

from typing import Literal

import jax

from jaxrl.agents.tabular.base import TabularState, TabularTransition
from jaxrl.agents.tabular.prediction import PredictionAgent
from jaxrl.agents.tabular.rates import ByVisits, Rate
from jaxrl.agents.tabular.traces import (
    TraceBuffer,
    apply_traces,
    create_trace_buffer,
    validate_trace_settings,
)


class TD(PredictionAgent):
    """TD(λ), which learns state values from the error r + discount * V(s') - V(s) (Sutton, 1988).

    The error updates the state k steps before s with the weight (discount * λ)^k.

    Attributes:
        td_lambda: The trace decay λ. The default of 0 is TD(0).
        traces: Whether a repeated visit adds to a state's trace or replaces it.
        max_trace: The maximum number of steps that one error updates.
    """

    learning_rate: Rate = ByVisits(power=0.7)
    td_lambda: float = 0.0
    traces: Literal["replacing", "accumulating"] = "accumulating"
    max_trace: int = 1024

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_trace_settings(self)

    def create_auxiliary_state(self, q: jax.Array) -> TraceBuffer:
        return create_trace_buffer(self, q)

    def update_values(
        self, table: TabularState, key: jax.Array, transition: TabularTransition
    ) -> TabularState:
        next_value = self.compute_expected_value(table, transition.next_state)
        error = self.compute_td_error(table.q, transition, next_value)
        table, buffer = apply_traces(self, table, table.auxiliary, transition, error)
        return table._replace(auxiliary=buffer)
