"""Dyna-Q (Sutton, 1990)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.agents.tabular.base import TabularState, TabularTransition
from jaxrl.agents.tabular.q_learning import QLearning
from jaxrl.backend.fusion import prevent_fusion
from jaxrl.backend.table_access import read_entry, read_row, write_row
from jaxrl.core.keys import hash_key_to_bits, offset_key
from jaxrl.runtime.validation import require_count, require_positive


class SampleModel(NamedTuple):
    """The observed outcomes of each state-action pair (s, a), whose index is `s * A + a`.

    Attributes:
        outcomes: The last M outcomes of each pair [S * A * M, 2]. Column 0 is twice the successor,
            plus 1 for a termination, and column 1 is the bit pattern of the float32 reward.
        visited_pairs: The indices [S * A + 1] of the visited pairs, followed by unused entries.
        pair_count: The number of visited pairs.
    """

    outcomes: jax.Array
    visited_pairs: jax.Array
    pair_count: jax.Array


class DynaQ(QLearning):
    """Q-learning that follows each real step with updates on stored transitions (Sutton, 1990).

    Attributes:
        planning_steps: The number of stored transitions that are replayed after each real step.
        model_size: The number of outcomes stored per state and action. The textbook algorithm
            stores 1, which suits only deterministic problems.
    """

    planning_steps: float = 5
    model_size: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self.planning_steps, "planning_steps", allow_zero=True)
        if self.planning_steps % 1:
            raise ValueError(f"planning_steps must be an integer, not {self.planning_steps}.")
        require_count(self.model_size, "model_size")

    def create_auxiliary_state(self, q: jax.Array) -> SampleModel:
        if q.size * self.model_size >= 2**31:
            raise MemoryError(
                f"model_size={self.model_size:,} times {q.size:,} state-action pairs exceeds the "
                "limit of 2^31. Reduce model_size."
            )
        outcomes = jnp.zeros((q.size * self.model_size, 2), jnp.int32)
        return SampleModel(outcomes, jnp.zeros(q.size + 1, jnp.int32), jnp.int32(0))

    def update_values(
        self, table: TabularState, key: jax.Array, transition: TabularTransition
    ) -> TabularState:
        model = self._record_transition(table, transition)
        apply_q_learning = super().update_values

        def run_planning_step(step: jax.Array, q: jax.Array) -> jax.Array:
            simulated = self._sample_transition(model, table.visits, key, step)
            return apply_q_learning(table._replace(q=q), key, simulated).q

        step_count = jnp.int32(self.planning_steps)
        q = apply_q_learning(table, key, transition).q
        q = jax.lax.fori_loop(jnp.int32(0), step_count, run_planning_step, q)
        return table._replace(q=q, auxiliary=model)

    def _record_transition(self, table: TabularState, transition: TabularTransition) -> SampleModel:
        model: SampleModel = table.auxiliary
        pair = transition.state * table.q.shape[1] + transition.action
        visit_count = prevent_fusion(read_entry(table.visits, transition.state, transition.action))
        reward_bits = jax.lax.bitcast_convert_type(jnp.float32(transition.reward), jnp.int32)
        outcome = jnp.stack([2 * transition.next_state + transition.terminated, reward_bits])
        row = pair * self.model_size + (visit_count - 1) % self.model_size
        return SampleModel(
            outcomes=write_row(model.outcomes, row, outcome),
            visited_pairs=write_row(model.visited_pairs, model.pair_count, pair),
            pair_count=model.pair_count + (visit_count == 1),
        )

    def _sample_transition(
        self, model: SampleModel, visits: jax.Array, key: jax.Array, step: jax.Array
    ) -> TabularTransition:
        """Sample a visited pair uniformly, and then one of its stored outcomes."""

        def sample_index(key_offset: jax.Array, count: jax.Array) -> jax.Array:
            bits = hash_key_to_bits(offset_key(key, key_offset))
            return (bits % count.astype(jnp.uint32)).astype(jnp.int32)

        pair_index = sample_index(2 * step, model.pair_count)
        pair = prevent_fusion(read_row(model.visited_pairs, pair_index))
        action_count = jnp.int32(visits.shape[1])
        state = jax.lax.div(pair, action_count)
        action = jax.lax.rem(pair, action_count)
        outcome_count = jnp.minimum(read_entry(visits, state, action), self.model_size)
        row = pair * self.model_size + sample_index(2 * step + 1, outcome_count)
        packed_successor, reward_bits = prevent_fusion(read_row(model.outcomes, row))
        return TabularTransition(
            state=state,
            action=action,
            reward=jax.lax.bitcast_convert_type(reward_bits, jnp.float32),
            next_state=packed_successor >> 1,
            terminated=(packed_successor & 1) == 1,
            truncated=jnp.bool_(False),
        )
