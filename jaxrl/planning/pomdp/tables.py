"""Growable tables of rows over the states, and helpers for batches of beliefs."""

import functools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np

# A NumPy array or a SciPy sparse array. SciPy has no type annotations.
type Matrix = Any

# Products are computed for this many beliefs at a time, so that they fit in the cache.
_BLOCK_SIZE = 256
# With fewer states than this, finding the beliefs' supports costs more than it saves.
_MIN_SPARSE_STATES = 128


class BeliefBlock(NamedTuple):
    """Some `rows` of a batch of beliefs, the `states` in their support, and those `entries`."""

    rows: slice | np.ndarray
    states: slice | np.ndarray
    entries: np.ndarray


def group_by_support(beliefs: np.ndarray) -> Iterator[BeliefBlock]:
    """Split `beliefs` [N, S] into blocks with similar supports."""
    belief_count, state_count = beliefs.shape
    if state_count < _MIN_SPARSE_STATES:
        for start in range(0, belief_count, _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            yield BeliefBlock(block, slice(None), beliefs[block])
        return
    is_possible = beliefs > 0
    order = is_possible.argmax(1).argsort()
    block_size = max(32, min(_BLOCK_SIZE, belief_count // 16))
    for start in range(0, belief_count, block_size):
        rows = order[start : start + block_size]
        states = np.flatnonzero(is_possible[rows].any(0))
        if 2 * len(states) > state_count:
            yield BeliefBlock(rows, slice(None), beliefs[rows])
        else:
            yield BeliefBlock(rows, states, beliefs[rows[:, None], states])


@functools.cache
def _get_random_projection(state_count: int) -> np.ndarray:
    return np.random.default_rng(0).random((state_count, 2))


def hash_beliefs(beliefs: Matrix, digits: int = 10) -> np.ndarray:
    """Return complex hashes [N], equal for `beliefs` [N, S] that agree to about `digits` digits."""
    projections = np.ascontiguousarray(beliefs @ _get_random_projection(beliefs.shape[1]))
    return projections.round(digits).view(complex)[:, 0]


def find_distinct_beliefs(beliefs: Matrix, digits: int = 10) -> tuple[np.ndarray, np.ndarray]:
    """Return the first index of each group of equal hashes, and each belief's group [N]."""
    hashes = hash_beliefs(beliefs, digits)
    _, first_indices, groups = np.unique(hashes, return_index=True, return_inverse=True)
    return first_indices, groups


class GrowableTable:
    """Named arrays of `size` rows, with spare capacity. "columns" is read transposed, [S, size].

    Appending and removing rows never overwrites existing ones, so earlier views remain valid.
    """

    def __init__(self, **rows: np.ndarray) -> None:
        self.size = 0
        self._capacity = 0
        self._arrays = {name: array[:0] for name, array in rows.items()}
        self.append_rows(**rows)

    def __getitem__(self, name: str) -> np.ndarray:
        array = self._arrays[name][: self.size]
        return array.T if name == "columns" else array

    @property
    def nbytes(self) -> int:
        """The size of the rows in use."""
        return sum(array[: self.size].nbytes for array in self._arrays.values())

    def get_rows(self) -> dict[str, np.ndarray]:
        """Return the rows in the form that the constructor takes."""
        return {name: array[: self.size] for name, array in self._arrays.items()}

    def append_rows(self, **rows: np.ndarray | int) -> None:
        """Append as many rows as "columns" has. The other arguments are broadcast to that."""
        row_count = np.shape(rows["columns"])[0]
        if self.size + row_count > self._capacity:
            self.retain_rows(slice(None), self.size + row_count)
        for name, array in rows.items():
            self._arrays[name][self.size : self.size + row_count] = array
        self.size += row_count

    def retain_rows(self, indices: slice | np.ndarray, min_capacity: int = 0) -> None:
        """Move the rows at `indices` to new arrays, and drop all others."""
        row_count = len(np.arange(self.size)[indices])
        self._capacity = max(row_count, min_capacity) * 3 // 2 + 8
        for name, array in self._arrays.items():
            order: Literal["C", "F"] = "F" if name == "columns" else "C"
            self._arrays[name] = np.empty((self._capacity, *array.shape[1:]), array.dtype, order)
            self._arrays[name][:row_count] = array[: self.size][indices]
        self.size = row_count
