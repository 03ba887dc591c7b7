"""Eligibility traces, stored as recent steps so that their cost is independent of table size."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.agents.tabular.base import TabularState, TabularTransition
from jaxrl.backend.fusion import prevent_fusion
from jaxrl.backend.table_access import read_entry, read_row, write_entry, write_row
from jaxrl.runtime.validation import require_count, require_known, require_probability

if TYPE_CHECKING:
    from jaxrl.agents.tabular.sarsa import SARSALambda
    from jaxrl.agents.tabular.td import TD

type TraceAgent = SARSALambda | TD

# A trace is dropped once its weight is at most this multiple of the machine epsilon.
_MIN_WEIGHT_IN_EPSILONS = 8


class TraceBuffer(NamedTuple):
    """A ring buffer of recent steps.

    Attributes:
        steps: The state and the action [L, 2] of each step.
        newest_index: The row of the most recent step.
        length: The number of rows that belong to the current episode.
        last_visits: For replacing traces, the row [S, A] of each entry's last visit.
    """

    steps: jax.Array
    newest_index: jax.Array
    length: jax.Array
    last_visits: jax.Array | None


class _TracePass(NamedTuple):
    age: jax.Array
    weight: jax.Array
    q: jax.Array


def validate_trace_settings(agent: TraceAgent) -> None:
    """Raise `ValueError` if `td_lambda`, `traces` or `max_trace` is out of range."""
    require_probability(agent.td_lambda, "td_lambda")
    require_known(agent.traces, ("replacing", "accumulating"), "kind of traces")
    require_count(agent.max_trace, "max_trace")


def create_trace_buffer(agent: TraceAgent, q: jax.Array) -> TraceBuffer:
    """Return an empty buffer for the table `q` [S, A]."""
    return TraceBuffer(
        steps=jnp.zeros((agent.max_trace, 2), jnp.int32),
        newest_index=jnp.int32(0),
        length=jnp.int32(0),
        last_visits=jnp.zeros(q.shape, jnp.int32) if agent.traces == "replacing" else None,
    )


def apply_traces(
    agent: TraceAgent,
    table: TabularState,
    buffer: TraceBuffer,
    transition: TabularTransition,
    error: jax.Array,
) -> tuple[TabularState, TraceBuffer]:
    """Append `transition`, and apply `error` * (discount * λ)^k to the entry k steps earlier.

    Returns:
        The updated `table` and `buffer`.
    """
    capacity = agent.max_trace
    entry = (transition.state, transition.action)
    error = prevent_fusion(error)
    newest = jnp.where(buffer.newest_index + 1 == capacity, 0, buffer.newest_index + 1)
    newest = prevent_fusion(newest)
    length = jnp.minimum(buffer.length + 1, capacity)
    steps = write_row(buffer.steps, newest, jnp.stack(entry))
    last_visits = buffer.last_visits
    if last_visits is not None:
        last_visits = write_entry(last_visits, *entry, newest)

    def update_entry(carry: _TracePass) -> _TracePass:
        age, weight, q = carry
        index = jnp.where(age > newest, newest - age + capacity, newest - age)
        state, action = read_row(steps, index)
        is_eligible = last_visits is None or read_entry(last_visits, state, action) == index
        weighted_error = jnp.where(is_eligible, weight * error, 0)
        q = agent.apply_td_update(table._replace(q=q), state, action, weighted_error).q
        return _TracePass(age + 1, weight * jnp.asarray(agent.discount) * agent.td_lambda, q)

    def has_eligible_entries(carry: _TracePass) -> jax.Array:
        min_weight = _MIN_WEIGHT_IN_EPSILONS * jnp.finfo(error.dtype).eps
        return (carry.age < length) & (carry.weight > min_weight)

    initial = _TracePass(jnp.int32(0), jnp.ones_like(error), table.q)
    q = jax.lax.while_loop(has_eligible_entries, update_entry, initial).q
    buffer = TraceBuffer(steps, newest, jnp.where(transition.ended, 0, length), last_visits)
    return table._replace(q=q), buffer
