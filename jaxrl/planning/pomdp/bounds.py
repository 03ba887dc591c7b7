"""Lower and upper bounds on the value of all beliefs, which each point-based backup tightens."""

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxrl.planning.pomdp.dynamics import compute_row_maxima
from jaxrl.planning.pomdp.informed import DelayedBound
from jaxrl.planning.pomdp.tables import GrowableTable, group_by_support, hash_beliefs

# The sawtooth's points are processed this many at a time, so that the products fit in the cache.
_POINT_BLOCK_SIZE = 512
# Successors that are maximal at no witness may enlarge a table by half, plus this many entries.
_EXTRA_SUCCESSOR_ENTRIES = 2**14


class LowerBound:
    """The maximum of K alpha vectors, each the value of an action followed by other such vectors.

    The greedy policy attains the bound provided that no successor vector has been pruned.

    Attributes:
        table: For each vector, its "vectors" [K, S] and a transposed copy in the search dtype
            ("columns"), the belief at which it was created ("witnesses"), its "actions", the round
            in which it was "last_used", and its "successors" [K, O].
        round_number: The current round of the search.
        pruned_size: The table's size after it was last pruned.
    """

    def __init__(
        self, q: np.ndarray, start: np.ndarray, num_observations: int, dtype: DTypeLike
    ) -> None:
        num_actions = q.shape[1]
        self.round_number = 0
        self.pruned_size = num_actions
        actions = np.arange(num_actions, dtype=np.int32)
        # Vectors can be selected in low precision, because every choice gives a valid bound.
        self.table = GrowableTable(
            vectors=q.T,
            columns=q.T.astype(dtype),
            witnesses=np.tile(start, (num_actions, 1)).astype(dtype),
            actions=actions,
            last_used=np.zeros(num_actions, int),
            successors=actions[:, None].repeat(num_observations, 1),
        )

    def find_best_vectors(self, beliefs: np.ndarray) -> np.ndarray:
        """Return the index [N] of the maximal vector at each of `beliefs` [N, S]."""
        columns = self.table["columns"]
        indices = np.empty(len(beliefs), int)
        for rows, states, entries in group_by_support(beliefs):
            indices[rows] = (entries.astype(columns.dtype) @ columns[states]).argmax(1)
        return indices

    def compute_values(self, beliefs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds [N] at `beliefs` [N, S], and the indices [N] of their vectors."""
        indices = self.find_best_vectors(beliefs)
        self.table["last_used"][indices] = self.round_number
        return np.einsum("ns,ns->n", beliefs, self.table["vectors"][indices]), indices

    def add_vectors(
        self, vectors: np.ndarray, action: int, beliefs: np.ndarray, successors: np.ndarray
    ) -> None:
        """Add `vectors` [B, S], which were computed at `beliefs` [B, S]."""
        self.table.append_rows(
            vectors=vectors,
            columns=vectors,
            witnesses=beliefs,
            actions=action,
            last_used=self.round_number,
            successors=successors,
        )

    def prune_table(self, start: np.ndarray, max_bytes: float) -> None:
        """Retain the vectors that are maximal at `start` or at a witness, and their successors."""
        table = self.table
        vectors = table["vectors"]
        start_index = (vectors @ start).argmax()
        best_at_witness = self.find_best_vectors(table["witnesses"])
        table["last_used"][start_index] = self.round_number + 1
        is_dominated = (vectors[best_at_witness] >= vectors - 1e-12 * abs(vectors).max()).all(1)
        replacements = np.where(is_dominated, best_at_witness, np.arange(table.size))
        successors = replacements[table["successors"]]
        retained = frontier = np.union1d(best_at_witness, [start_index])
        spare_count = len(retained) // 2 + _EXTRA_SUCCESSOR_ENTRIES // vectors.shape[1]
        while spare_count and len(frontier := np.setdiff1d(successors[frontier], retained)):
            frontier = _select_recent_rows(table, frontier, spare_count)
            retained = np.union1d(retained, frontier)
            spare_count -= len(frontier)
        retained = _limit_to_size(table, retained, max_bytes)
        # A pruned successor is replaced by the maximal vector at its witness.
        is_retained = np.isin(successors, retained)
        successors = np.where(is_retained, successors, best_at_witness[successors])
        table["successors"][...] = retained.searchsorted(successors).clip(max=len(retained) - 1)
        table.retain_rows(retained)


class UpperBound:
    """The sawtooth bound over P stored beliefs (Hauskrecht, 2000), capped by the informed bounds.

    At a belief b, a point p whose value is d below the plane of the corners lowers that plane by
    d * min(b / p).

    Attributes:
        corner_values: The bound at each belief that is certain of one state, shape [S].
        table: For each point, its "beliefs" [P, S], "values", "support_sizes", the round in which
            it was "last_used", and the scaled d / p as "columns" [S, P].
        round_number: The current round of the search.
        pruned_size: The table's size after it was last pruned.
    """

    def __init__(self, q: np.ndarray, delayed: DelayedBound | None, dtype: DTypeLike) -> None:
        self.q = q
        self.delayed = delayed
        self.corner_values = q.max(1)
        self.round_number = 0
        self.pruned_size = 0
        self._scale = np.ptp(q) or 1.0
        self.table = GrowableTable(
            beliefs=np.zeros((0, len(q))),
            columns=np.zeros((0, len(q)), dtype),
            support_sizes=np.zeros(0),
            values=np.zeros(0),
            last_used=np.zeros(0),
        )

    def compute_informed_values(self, beliefs: np.ndarray) -> np.ndarray:
        """Return the fast informed bounds [N] at `beliefs` [N, S], which are cheap but loose."""
        return compute_row_maxima(beliefs @ self.q)

    def compute_values(self, beliefs: np.ndarray) -> np.ndarray:
        """Return the bounds [N] at `beliefs` [N, S]."""
        compute_cap = self.delayed.compute_values if self.delayed else self.compute_informed_values
        return np.minimum(compute_cap(beliefs), self._compute_sawtooth(beliefs))

    def add_points(self, beliefs: np.ndarray, values: np.ndarray) -> None:
        """Add upper bounds `values` [B] at `beliefs` [B, S]."""
        self.table.append_rows(
            beliefs=beliefs,
            columns=self._compute_columns(beliefs, values),
            values=values,
            support_sizes=np.count_nonzero(beliefs, axis=1),
            last_used=self.round_number,
        )

    def prune_table(self, start: np.ndarray, max_bytes: float) -> None:
        """Merge points at corners into `corner_values`, and drop duplicate and dominated points."""
        table = self.table
        beliefs = table["beliefs"]
        values = table["values"]
        is_corner = np.count_nonzero(beliefs, axis=1) == 1
        np.minimum.at(self.corner_values, beliefs[is_corner].argmax(1), values[is_corner])
        order = values.argsort()
        _, first_indices = np.unique(hash_beliefs(beliefs)[order], return_index=True)
        distinct = order[first_indices]
        self._retain_points(distinct[~is_corner[distinct]])
        is_needed = table["values"] <= self.compute_values(table["beliefs"]) + 1e-12 * self._scale
        self._retain_points(_limit_to_size(table, np.flatnonzero(is_needed), max_bytes))

    def _compute_sawtooth(self, beliefs: np.ndarray) -> np.ndarray:
        table = self.table
        plane = beliefs @ self.corner_values
        if not table.size:
            return np.asarray(plane)
        indices = np.zeros(len(beliefs), int)
        for rows, states, entries in group_by_support(beliefs):
            columns = table["columns"][states]
            candidates = np.arange(table.size)
            if not isinstance(states, slice):  # Only points supported on these states can help.
                candidates = np.flatnonzero((columns < np.inf).sum(0) == table["support_sizes"])
                columns = columns[:, candidates]
            if len(candidates):
                indices[rows] = candidates[_find_tightest_points(entries, columns)]
        points = table["beliefs"][indices]
        table["last_used"][indices] = self.round_number
        with np.errstate(all="ignore"):
            ratios = np.fmin.reduce(beliefs / points, axis=1)
        depths = (points @ self.corner_values - table["values"][indices]).clip(0)
        return np.asarray(plane - ratios * depths)

    def _compute_columns(self, beliefs: np.ndarray, values: np.ndarray) -> np.ndarray:
        depths = np.maximum((beliefs @ self.corner_values - values) / self._scale, 1e-20)
        return np.where(beliefs > 0, depths[:, None] / np.maximum(beliefs, 1e-30), np.inf)

    def _retain_points(self, indices: np.ndarray) -> None:
        table = self.table
        table.retain_rows(indices)
        table["columns"][...] = self._compute_columns(table["beliefs"], table["values"]).T


@jax.jit
def _compute_min_products(factors: jax.Array, columns: jax.Array) -> jax.Array:
    return (factors[:, :, None] * columns).min(1)


def _round_up_size(size: int) -> int:
    """Round `size` up to two significant bits."""
    step = 1 << max(size.bit_length() - 2, 0)
    return -(-size // step) * step


def _find_tightest_points(beliefs: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return, for each belief [N, S], the column of [S, P] with the largest minimum product."""
    # Padding limits the number of compiled shapes, and no minimum or maximum selects it.
    belief_count, state_count = beliefs.shape
    height = 32 if belief_count <= 32 else 96 if belief_count <= 96 else 256
    width = _round_up_size(state_count)
    factors = np.ones((height, width), columns.dtype)
    factors[:belief_count, :state_count] = np.where(beliefs > 0, np.maximum(beliefs, 1e-30), 1e-36)
    best_depths = np.full(belief_count, -1.0)
    best_indices = np.zeros(belief_count, int)
    for start in range(0, columns.shape[1], _POINT_BLOCK_SIZE):
        block = columns[:, start : start + _POINT_BLOCK_SIZE]
        point_count = block.shape[1]
        padded = np.full((width, _POINT_BLOCK_SIZE), np.inf, columns.dtype)
        padded[:state_count, :point_count] = block
        products = np.asarray(_compute_min_products(factors, padded))[:belief_count, :point_count]
        indices = products.argmax(1)
        depths = products[np.arange(belief_count), indices]
        best_indices = np.where(depths > best_depths, start + indices, best_indices)
        best_depths = np.maximum(best_depths, depths)
    return best_indices


def _select_recent_rows(table: GrowableTable, indices: np.ndarray, max_count: int) -> np.ndarray:
    return indices[np.argsort(-table["last_used"][indices], kind="stable")[:max_count]]


def _limit_to_size(table: GrowableTable, indices: np.ndarray, max_bytes: float) -> np.ndarray:
    """Return the most recently used of `indices` whose rows fit in `max_bytes`, sorted."""
    max_count = max(1, int(max_bytes * table.size / max(table.nbytes, 1)))
    return np.sort(_select_recent_rows(table, indices, max_count))
