"""Dense storage: one array [S, A, S]."""

import functools
import operator
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxrl.backend.dispatch import select_by_platform
from jaxrl.backend.indexing import take_rows
from jaxrl.models.storage import (
    EntryFunction,
    PolicyOperator,
    Storage,
    allocate_aligned,
    copy_aligned,
    iterate_state_blocks,
)
from jaxrl.runtime.array_types import Array

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Rows are summed in blocks of this length, which bounds the rounding error of long sums.
_SUM_BLOCK_SIZE = 64
# Selected rows are read this many entries at a time, each row as this many parallel segments.
_GATHER_ENTRIES = 2**20
_SEGMENT_COUNT = 8
_SMALL_ENTRIES = 2**20


class Dense(Storage):
    """A storage whose `weights` have shape [S, A, S]."""

    @property
    def num_terms(self) -> int:
        return self.num_states

    @property
    def sum_error(self) -> float:
        block_count = self.num_states // _SUM_BLOCK_SIZE + 1
        return (min(self.num_states, _SUM_BLOCK_SIZE) + block_count) * 2.0**-52

    @property
    def is_small(self) -> bool:
        """Whether reading all rows costs less than compiling the code that selects some."""
        return bool(self.weights.size <= _SMALL_ENTRIES)

    def compute_expectation(self, values: jax.Array) -> jax.Array:
        matrix = self.weights.reshape(-1, self.num_states)
        return _multiply_matrices(matrix, values).reshape(self.num_states, -1)

    def compute_row_expectations(
        self, values: jax.Array, rows: jax.Array, count: int | jax.Array
    ) -> jax.Array:
        """Return the expectations [N] for `rows` [N]. Only the first `count` are computed."""
        matrix = self.weights.reshape(-1, self.num_states)
        max_batch_size = max(8, min(_GATHER_ENTRIES // self.num_states, self.num_states // 2))
        batch_size = min(len(rows), max_batch_size)

        def compute_batch(index: jax.Array, sums: jax.Array) -> jax.Array:
            batch_rows = jax.lax.dynamic_slice_in_dim(rows, index * batch_size, batch_size)
            batch_sums = _multiply_rows(matrix, batch_rows, values)
            return jax.lax.dynamic_update_slice_in_dim(sums, batch_sums, index * batch_size, 0)

        batch_count = -(-count // batch_size)
        return jax.lax.fori_loop(0, batch_count, compute_batch, jnp.zeros_like(rows, values.dtype))

    def restrict_to_policy(self, actions: Array, dtype: DTypeLike) -> PolicyOperator:
        rows = jnp.arange(self.num_states, dtype=jnp.int32) * self.num_actions + actions

        def gather_chain() -> jax.Array:
            return take_rows(self.weights.reshape(-1, self.num_states), rows)

        if self.is_small:
            return functools.partial(_multiply_matrices, gather_chain().astype(dtype))

        # The rows are read in place: a copy would cost more than the few sweeps that follow.
        def apply_chain(values: jax.Array) -> jax.Array:
            values = values.astype(self.weights.dtype)
            return select_by_platform(
                cpu=lambda: self.compute_row_expectations(values, rows, len(rows)),
                default=lambda: (gather_chain() * values).sum(1),
            ).astype(dtype)

        return apply_chain

    def build_chain_matrix(self, probabilities: jax.Array) -> jax.Array:
        return _multiply_matrices(probabilities[:, None], self.weights)[:, 0]

    def compute_state_expectation(
        self, values: jax.Array, state: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        rows = self.weights[state]
        return _multiply_matrices(rows, values), rows[:, state]

    def get_row(self, state: jax.Array, action: jax.Array) -> tuple[jax.Array, jax.Array]:
        successors = jnp.arange(self.num_states, dtype=jnp.int32)
        return successors, jnp.asarray(self.weights)[state, action]

    def to_scipy(self, actions: np.ndarray | None = None) -> "csr_array":
        import scipy.sparse

        rows = self.weights if actions is None else self.weights[range(len(actions)), actions]
        return scipy.sparse.csr_array(rows.reshape(-1, self.num_states))

    def build_predecessor_matrix(self) -> "csr_array":
        import scipy.sparse

        is_edge = np.ascontiguousarray((self.weights > 0).reshape(-1, self.num_states).T)
        indptr = np.concatenate([[0], np.count_nonzero(is_edge, axis=1).cumsum()])
        rows = np.broadcast_to(np.arange(is_edge.shape[1], dtype=np.int32), is_edge.shape)
        indptr = indptr.astype(scipy.sparse.get_index_dtype(maxval=indptr[-1]))
        csr_arrays = (np.ones(indptr[-1], bool), rows[is_edge], indptr)
        return scipy.sparse.csr_array(csr_arrays, shape=is_edge.shape)

    def mix_actions(self, probabilities: np.ndarray) -> "Dense":
        chain = allocate_aligned((self.num_states, 1, self.num_states))
        rows = np.flatnonzero(probabilities)
        if len(rows) == self.num_states:
            self.weights.reshape(-1, self.num_states).take(rows, 0, chain[:, 0], "clip")
        else:
            np.matmul(probabilities[:, None, :], self.weights, out=chain)
        return Dense(weights=chain)

    def map_entries(self, function: EntryFunction) -> Self:
        weights = allocate_aligned(self.weights.shape)
        states, actions, successors = np.ix_(*map(np.arange, weights.shape))
        for block in iterate_state_blocks(self.num_states, weights[0].size):
            weights[block] = function(states[block], actions, successors)
        return self.replace(weights=weights)

    def compute_weighted_sums(self, other: Self) -> np.ndarray:
        return np.einsum("saj,saj->sa", self.weights, other.weights)

    def compute_row_sums(self) -> np.ndarray:
        return self.weights.sum(-1)

    def clear_rows(self, states: np.ndarray) -> Self:
        weights = copy_aligned(self.weights)
        weights[states] = 0
        return self.replace(weights=weights)


def sum_rows_accurately(rows: np.ndarray) -> np.ndarray:
    """Sum over the last axis, to within half of `Dense.sum_error`."""
    block_starts = np.arange(0, rows.shape[-1], _SUM_BLOCK_SIZE)
    return np.add.reduceat(rows, block_starts, axis=-1).sum(-1)


def _multiply_rows(matrix: Array, rows: jax.Array, vector: jax.Array) -> jax.Array:
    """Return `matrix[rows] @ vector`. Adding the segments first avoids copying the rows."""
    width, remainder = divmod(len(vector), _SEGMENT_COUNT)

    def multiply_segment(start: int, length: int) -> jax.Array:
        start_indices = jnp.stack([rows, jnp.full_like(rows, start)], axis=1)
        axes = jax.lax.GatherDimensionNumbers((1,), (0,), (0, 1))
        segment = jax.lax.gather(matrix, start_indices, axes, (1, length), mode="promise_in_bounds")
        return segment * vector[start : start + length]

    segments = (multiply_segment(index * width, width) for index in range(_SEGMENT_COUNT))
    segment_sum = functools.reduce(operator.add, segments)
    sums = _multiply_matrices(segment_sum, jnp.ones(width, vector.dtype))
    return sums + multiply_segment(_SEGMENT_COUNT * width, remainder).sum(1)


def _multiply_matrices(left: Array, right: Array) -> jax.Array:
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)
