"""Gauss-Seidel value iteration over a sliding window of states, ordered by distance from a goal.

One in-place sweep in breadth-first order propagates the goal's value to every state, but stochastic
transitions make a state depend on slightly more distant ones. Sweeping only a few levels beyond the
last converged state skips both the converged states and those whose successors are still wrong.
"""

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.fusion import run_as_one_kernel
from jaxrl.backend.indexing import get_row, set_row
from jaxrl.models.graph import search_predecessors
from jaxrl.models.storage import copy_aligned
from jaxrl.planning.bellman import Model
from jaxrl.planning.iteration import IterationState
from jaxrl.runtime.array_types import Array

if TYPE_CHECKING:
    import scipy.sparse

_LOG2_WINDOW_LEVELS = 6
# The number of breadth-first levels in a window.
_WINDOW_LEVELS = 2**_LOG2_WINDOW_LEVELS
# A pass uses the previous value of a restart state, so restarts need about this many passes.
_PASSES_WITH_RESTARTS = 16
# After about this many updates, a pass advances the window whether or not it has converged.
_UPDATES_PER_PASS = 5e7
_MIN_UPDATES_PER_STATE = 16
_MAX_UPDATES_PER_STATE = 64


class StateOrdering(NamedTuple):
    """The states in order of their distance from a goal.

    Attributes:
        order: The state indices [S].
        window_end: For each index into `order` [S], the end of the window that starts there.
        depth: The number of breadth-first levels.
        is_local: Whether transitions rarely lead beyond the window, as restarts do.
    """

    order: Array
    window_end: Array
    depth: int
    is_local: bool

    @property
    def is_deep(self) -> bool:
        """Whether passes are faster than full backups, which propagate a value one level each."""
        return self.depth > _WINDOW_LEVELS * (1 if self.is_local else _PASSES_WITH_RESTARTS)


class _PassState(NamedTuple):
    values: jax.Array
    window_start: jax.Array
    remaining_updates: jax.Array


def order_by_distance(predecessors: "scipy.sparse.csr_array", goals: np.ndarray) -> StateOrdering:
    """Order the states by their distance from `goals`, with those that cannot reach one last.

    Args:
        predecessors: The matrix [S, S * A] from `Storage.build_predecessor_matrix`.
        goals: The indices of the states at distance 0.
    """
    tree = search_predecessors(predecessors, goals)
    size = len(tree.parents)
    reached_count = len(tree.order)
    order = np.concatenate([tree.order, np.flatnonzero(~tree.reached)], dtype=np.int32)
    ranks = np.full(size + 1, -1, np.int32)
    ranks[order] = np.arange(size, dtype=np.int32)
    # A breadth-first queue spans one level: it ends after the children of all lower ranks.
    child_counts = np.bincount(ranks[tree.parents[tree.order]] + 1, minlength=size + 1)
    next_level = child_counts.cumsum(dtype=np.int32)
    next_level[next_level >= reached_count] = size
    window_end = next_level
    for _ in range(_LOG2_WINDOW_LEVELS):
        window_end = window_end[window_end]
    depth = 0
    rank = 0
    for jump_table, level_count in ((window_end, _WINDOW_LEVELS), (next_level, 1)):
        while jump_table[rank] < size:
            rank = jump_table[rank]
            depth += level_count
    stride = 1 + predecessors.nnz // 4096
    sampled_entries = np.arange(0, predecessors.nnz, stride, dtype=predecessors.indptr.dtype)
    sources = predecessors.indices[sampled_entries] // (predecessors.shape[1] // size)
    targets = predecessors.indptr.searchsorted(sampled_entries, side="right") - 1
    is_distant = (ranks[targets] >= window_end[ranks[sources]]) & (ranks[targets] < reached_count)
    return StateOrdering(
        order=copy_aligned(order[:size], np.int32),
        window_end=copy_aligned(window_end[:size], np.int32),
        depth=depth + 1,
        is_local=bool(is_distant.sum() <= 0.01 * len(is_distant)),
    )


def run_gauss_seidel_pass(
    model: Model, state: IterationState, target: jax.Array, ordering: StateOrdering
) -> jax.Array:
    """Slide the window once over all states, updating values in place.

    Args:
        model: The transitions, rewards and discount.
        state: The last backup, whose TV is the initial iterate.
        target: A state has converged when an update changes its value by at most this.
        ordering: The order of the updates.

    Returns:
        The new values [S].
    """
    overflow = model.transitions.compute_overflow_expectation(state.backed_up)
    if overflow is not None:
        model = model._replace(rewards=model.rewards + model.discount * overflow)
    run_pass = functools.partial(_slide_window, model, state.backed_up, target, ordering)
    return run_as_one_kernel(run_pass) if len(state.values) > 1 else run_pass()


def _slide_window(
    model: Model, values: jax.Array, target: jax.Array, ordering: StateOrdering
) -> jax.Array:
    def update_state(
        rank: jax.Array, carry: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        values, first_unconverged = carry
        state = get_row(ordering.order, rank)
        expectations, self_loop_weights = model.transitions.compute_state_expectation(values, state)
        old_value = get_row(values, state)
        advantages = get_row(model.rewards, state) + model.discount * expectations - old_value
        # The division solves for this state's value exactly, so a self-loop takes one update.
        change = (advantages / jnp.maximum(1 - model.discount * self_loop_weights, 2.0**-30)).max()
        first_unconverged = jnp.where(
            abs(change) > target, jnp.minimum(first_unconverged, rank), first_unconverged
        )
        return set_row(values, state, old_value + change), first_unconverged

    def sweep_window(carry: _PassState) -> _PassState:
        start = carry.window_start
        end = get_row(ordering.window_end, start)
        values, first_unconverged = jax.lax.fori_loop(start, end, update_state, (carry.values, end))
        next_start = jnp.where(carry.remaining_updates > 0, first_unconverged, end)
        return _PassState(values, next_start, carry.remaining_updates - (end - start))

    size = len(values)
    per_state = np.clip(_UPDATES_PER_PASS / size, _MIN_UPDATES_PER_STATE, _MAX_UPDATES_PER_STATE)
    carry = _PassState(values, jnp.int32(0), jnp.array(per_state * size, values.dtype))
    return jax.lax.while_loop(lambda carry: carry.window_start < size, sweep_window, carry).values
