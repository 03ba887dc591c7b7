"""Sparse storage: rows padded to one width, and a flat overflow for the few that are longer."""

import functools
import operator
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl.backend.indexing import get_row, take_rows
from jaxrl.models.packing import fill_rows, round_up_to_power_of_two, select_row_layout
from jaxrl.models.storage import (
    EntryFunction,
    PolicyOperator,
    Storage,
    allocate_aligned,
    iterate_state_blocks,
)
from jaxrl.runtime.array_types import Array
from jaxrl.runtime.validation import require_memory

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Sums are unrolled, which is several times faster on a CPU, up to this many terms at a time.
_MAX_UNROLLED_TERMS = 32
# Up to this size, unrolling wide rows saves less than the second that it takes to compile.
_SMALL_ENTRIES = 2**22
_MAX_UNTUNED_ENTRIES = 80_000


class Sparse(Storage):
    """A storage of `weights` and `successors` [S, A, K], and overflow entries [N] sorted by row.

    A padding entry has weight 0, and its successor is the state itself.

    Attributes:
        live: The mask [S] of the states whose rows are not cleared, so that `clear_rows` need not
            copy the weights.
        max_overflow: An upper bound on the number of overflow entries in one row.
    """

    successors: Array
    overflow_rows: Array
    overflow_successors: Array
    overflow_weights: Array
    live: Array
    max_overflow: int

    @property
    def width(self) -> int:
        return int(self.weights.shape[2])

    @property
    def num_terms(self) -> int:
        return self.width + self.max_overflow

    @property
    def sum_error(self) -> float:
        return (self.num_terms + 1) * 2.0**-52

    @property
    def benefits_from_tuning(self) -> bool:
        return self.weights.size > _MAX_UNTUNED_ENTRIES and _is_unrolled(self.weights)

    def compute_expectation(self, values: jax.Array) -> jax.Array:
        sums = jnp.where(self.live[:, None], _sum_rows(self.weights, self.successors, values), 0)
        overflow = self.compute_overflow_expectation(values)
        return sums if overflow is None else sums + overflow

    def compute_overflow_expectation(self, values: jax.Array) -> jax.Array | None:
        if not self.max_overflow:
            return None
        sums = jnp.zeros(self.num_states * self.num_actions, values.dtype)
        sums = self._add_overflow(sums, self.overflow_rows, self.overflow_weights, values)
        return sums.reshape(self.num_states, -1)

    def _add_overflow(
        self, sums: jax.Array, indices: Array, weights: Array, values: jax.Array
    ) -> jax.Array:
        terms = weights * take_rows(values, self.overflow_successors)
        return sums.at[indices].add(
            terms, indices_are_sorted=True, mode="promise_in_bounds", wrap_negative_indices=False
        )

    def restrict_to_policy(self, actions: Array, dtype: DTypeLike) -> PolicyOperator:
        rows = jnp.arange(self.num_states, dtype=jnp.int32) * self.num_actions + actions
        weights = take_rows(self.weights.reshape(-1, self.width), rows)
        weights = jnp.where(self.live[:, None], weights, 0).astype(dtype)
        successors = take_rows(self.successors.reshape(-1, self.width), rows)
        if not self.max_overflow:
            return functools.partial(_sum_rows, weights, successors)
        overflow_states = self.overflow_rows // self.num_actions
        is_selected = take_rows(rows, overflow_states) == self.overflow_rows
        overflow_weights = jnp.where(is_selected, self.overflow_weights, 0).astype(dtype)

        def apply_chain(values: jax.Array) -> jax.Array:
            sums = _sum_rows(weights, successors, values)
            return self._add_overflow(sums, overflow_states, overflow_weights, values)

        return apply_chain

    def build_chain_matrix(self, probabilities: jax.Array) -> jax.Array:
        probabilities = jnp.where(self.live[:, None], probabilities, 0)
        chain = jnp.zeros((self.num_states, self.num_states), probabilities.dtype)
        states = jnp.arange(self.num_states)[:, None, None]
        chain = chain.at[states, self.successors].add(probabilities[..., None] * self.weights)
        overflow_states = self.overflow_rows // self.num_actions
        overflow_terms = probabilities.ravel()[self.overflow_rows] * self.overflow_weights
        return chain.at[overflow_states, self.overflow_successors].add(overflow_terms)

    def compute_state_expectation(
        self, values: jax.Array, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        weights = get_row(self.weights, state)
        successors = get_row(self.successors, state)
        weights = jnp.where(get_row(self.live, state), weights, 0)
        self_loops = jnp.where(successors == state, weights, 0)
        return (weights * take_rows(values, successors)).sum(-1), self_loops.sum(-1)

    def get_row(self, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        storage = jax.tree.map(jnp.asarray, self)
        successors = storage.successors[state, action]
        weights = storage.weights[state, action] * storage.live[state]
        if not self.max_overflow:
            return successors, weights
        row = state * self.num_actions + action
        entries = jnp.searchsorted(storage.overflow_rows, row) + jnp.arange(self.max_overflow)
        is_in_row = storage.overflow_rows.at[entries].get(mode="fill", fill_value=-1) == row
        return (
            jnp.concatenate([successors, storage.overflow_successors[entries]]),
            jnp.concatenate([weights, jnp.where(is_in_row, storage.overflow_weights[entries], 0)]),
        )

    @functools.cached_property
    def bandwidth(self) -> int:
        """The maximum difference between the indices of a state and of one of its successors."""
        overflow_distances = abs(self.overflow_successors - self.overflow_rows // self.num_actions)
        bandwidth = int(overflow_distances.max(initial=0))
        for block in iterate_state_blocks(self.num_states, self.weights[0].size):
            states = np.arange(block.start, block.stop, dtype=np.int32)[:, None]
            distances = abs(self.successors[block].reshape(len(states), -1) - states)
            bandwidth = max(bandwidth, int(distances.max()))
        return bandwidth

    @functools.cached_property
    def absorbing_states(self) -> np.ndarray:
        """The indices of the states that no action leaves, ignoring overflow entries."""
        states = np.flatnonzero(self.successors[:, 0, 0] == np.arange(self.num_states))
        return states[(self.successors[states] == states[:, None, None]).all((1, 2))]

    def entries(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the states, successors and weights [N] for `actions` [S], including padding."""
        states = np.arange(self.num_states)
        rows = states * self.num_actions + actions
        weights = self.weights.reshape(-1, self.width).take(rows, axis=0)
        weights[~self.live] = 0
        states = states.repeat(self.width)
        successors = self.successors.reshape(-1, self.width).take(rows, axis=0).ravel()
        if not self.max_overflow:
            return states, successors, weights.ravel()
        overflow_states = self.overflow_rows // self.num_actions
        is_selected = rows[overflow_states] == self.overflow_rows
        return (
            np.append(states, overflow_states[is_selected]),
            np.append(successors, self.overflow_successors[is_selected]),
            np.append(weights, self.overflow_weights[is_selected]),
        )

    def to_scipy(self, actions: np.ndarray | None = None) -> "csr_array":
        import scipy.sparse

        if actions is None:
            live_weights = self.weights * self.live[:, None, None]
            matrix = self._build_csr(live_weights, self.overflow_weights).copy()
        else:
            states, successors, weights = self.entries(actions)
            indices = (states.astype(np.int32), successors)
            matrix = scipy.sparse.csr_array((weights, indices), shape=(self.num_states,) * 2)
        matrix.eliminate_zeros()
        return matrix

    def build_predecessor_matrix(self) -> "csr_array":
        is_edge = self.weights > 0
        is_edge[~self.live] = False
        matrix = self._build_csr(is_edge, self.overflow_weights > 0).T.tocsr()
        matrix.eliminate_zeros()
        return matrix

    def _build_csr(self, padded: Array, overflow: Array) -> "csr_array":
        """Return the CSR matrix [S*A, S] of these entries, sharing memory where possible."""
        import scipy.sparse

        shape = (self.num_states * self.num_actions, self.num_states)
        index_type = scipy.sparse.get_index_dtype(maxval=padded.size)
        indptr = np.arange(0, padded.size + 1, self.width, dtype=index_type)
        matrix = scipy.sparse.csr_array((padded.ravel(), self.successors.ravel(), indptr), shape)
        if not self.max_overflow:
            return matrix
        indices = (self.overflow_rows, self.overflow_successors)
        return matrix + scipy.sparse.csr_array((overflow, indices), shape)

    def mix_actions(self, probabilities: np.ndarray) -> "Sparse":
        import scipy.sparse

        states, actions = (indices.astype(np.int32) for indices in np.nonzero(probabilities))
        if len(states) == self.num_states:
            return Sparse.from_csr(self.to_scipy(actions))
        policy_matrix = scipy.sparse.csr_array(
            (probabilities[states, actions], (states, states * self.num_actions + actions)),
            shape=(self.num_states, probabilities.size),
        )
        return Sparse.from_csr(policy_matrix @ self.to_scipy())

    def map_entries(self, function: EntryFunction) -> Self:
        result = self.create_zeros_like()
        states, actions, _ = np.indices(self.weights.shape, np.int32, sparse=True)
        for block in iterate_state_blocks(self.num_states, self.weights[0].size):
            result.weights[block] = function(states[block], actions, self.successors[block])
        if self.max_overflow:
            states, actions = divmod(self.overflow_rows, self.num_actions)
            result.overflow_weights[:] = function(states, actions, self.overflow_successors)
        return result

    def compute_weighted_sums(self, other: Self) -> np.ndarray:
        sums = np.einsum("sak,sak->sa", self.weights, other.weights)
        np.add.at(
            sums.reshape(-1), self.overflow_rows, self.overflow_weights * other.overflow_weights
        )
        return sums

    def compute_row_sums(self) -> np.ndarray:
        sums = np.einsum("sak->sa", self.weights) * self.live[:, None]
        np.add.at(sums.reshape(-1), self.overflow_rows, self.overflow_weights)
        return sums

    def clear_rows(self, states: np.ndarray) -> Self:
        is_live = ~states[self.overflow_rows // self.num_actions]
        return self.replace(
            live=self.live & ~states, overflow_weights=self.overflow_weights * is_live
        )

    def create_zeros_like(self) -> Self:
        """Return a storage of zero weights that shares this one's successors."""
        return self.replace(
            weights=allocate_aligned(self.weights.shape),
            overflow_weights=allocate_aligned(self.overflow_weights.shape),
        )

    @staticmethod
    def from_padded(weights: Array, successors: Array) -> "Sparse":
        """Create a storage from rows [S, A, K] of one length, which may be traced."""
        empty = np.zeros(0, np.int32)
        return Sparse(
            weights=weights,
            successors=successors,
            overflow_rows=empty,
            overflow_successors=empty,
            overflow_weights=empty.astype(weights.dtype),
            live=np.ones(len(weights), bool),
            max_overflow=0,
        )

    @staticmethod
    def from_csr(matrix: "csr_array") -> "Sparse":
        """Create a storage from a CSR matrix [S*A, S], without validation or normalisation."""
        lengths = np.diff(matrix.indptr)
        storage = Sparse.allocate_rows(lengths.reshape(matrix.shape[1], -1))
        fill_rows([storage], 0, lengths, matrix.indices, [matrix.data], 0)
        return storage

    @staticmethod
    def allocate_rows(lengths: np.ndarray, weight_array_count: int = 1) -> "Sparse":
        """Allocate a storage of zero weights for rows of these `lengths` [S, A].

        Raises:
            MemoryError: If the layout with `weight_array_count` arrays of weights would not fit.
        """
        num_states = len(lengths)
        width, overflow_count, max_overflow = select_row_layout(lengths)
        # The size is rounded up, so that similar models reuse one compilation.
        divisor = 1 if overflow_count < 2**16 else 8
        granularity = max(1, round_up_to_power_of_two(overflow_count) // divisor)
        overflow_size = -(-overflow_count // granularity) * granularity
        slot_count = lengths.size * width + overflow_size
        byte_count = slot_count * (4 + 8 * weight_array_count)
        require_memory(byte_count, f"A model of {slot_count:,} transitions")
        successors = allocate_aligned((*lengths.shape, width), np.int32)
        successors[:] = np.arange(num_states, dtype=np.int32)[:, None, None]
        overflow_rows = allocate_aligned((overflow_size,), np.int32)
        overflow_rows[:] = lengths.size - 1
        overflow_successors = allocate_aligned((overflow_size,), np.int32)
        overflow_successors[:] = num_states - 1
        return Sparse(
            weights=allocate_aligned(successors.shape),
            successors=successors,
            overflow_rows=overflow_rows,
            overflow_successors=overflow_successors,
            overflow_weights=allocate_aligned((overflow_size,)),
            live=np.ones(num_states, bool),
            max_overflow=round_up_to_power_of_two(max_overflow),
        )


def _is_unrolled(weights: Array) -> bool:
    return bool(weights.shape[-1] <= _MAX_UNROLLED_TERMS or weights.size > _SMALL_ENTRIES)


def _sum_rows(weights: Array, successors: Array, values: jax.Array) -> jax.Array:
    """Sum `weights * values[successors]` over the last axis."""
    if not _is_unrolled(weights):
        return jnp.asarray((weights * take_rows(values, successors)).sum(-1))

    def get_column(array: Array, index: int | jax.Array) -> jax.Array:
        return jax.lax.dynamic_index_in_dim(array, index, -1, False, allow_negative_indices=False)

    def sum_columns(start: int | jax.Array, count: int) -> jax.Array:
        terms = (
            get_column(weights, index) * take_rows(values, get_column(successors, index))
            for index in (start + offset for offset in range(count))
        )
        return functools.reduce(operator.add, terms)

    def add_group(group: jax.Array, sums: jax.Array) -> jax.Array:
        return sums + sum_columns(group * _MAX_UNROLLED_TERMS, _MAX_UNROLLED_TERMS)

    group_count, remainder = divmod(weights.shape[-1] - 1, _MAX_UNROLLED_TERMS)
    sums = sum_columns(group_count * _MAX_UNROLLED_TERMS, remainder + 1)
    return jax.lax.fori_loop(0, group_count, add_group, sums) if group_count else sums
