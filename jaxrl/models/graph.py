"""Reachability and end components of a model's transition graph, computed on the host."""

import functools
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxrl.models.storage import Storage

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class SearchTree(NamedTuple):
    """The nodes [n] that a breadth-first search reached, in order, and each node's parent [N]."""

    order: np.ndarray
    parents: np.ndarray

    @property
    def reached(self) -> np.ndarray:
        """The mask [N] of the nodes in `order`."""
        return self.parents >= 0


def search_breadth_first(
    indptr: np.ndarray,
    rows: np.ndarray,
    roots: np.ndarray,
    rows_per_node: int = 1,
    row_mask: np.ndarray | None = None,
) -> SearchTree:
    """Search a CSR graph of N nodes from several roots.

    Args:
        indptr: The offsets [N + 1] of each node's edges.
        rows: The edges [E]. An entry `row` leads to node `row // rows_per_node`.
        roots: The indices of the start nodes. Their parent is reported as N.
        rows_per_node: The number of actions, where `rows` index state-action pairs.
        row_mask: If given, an edge is followed only where `row_mask[row]` is True.
    """
    from scipy.sparse.csgraph import breadth_first_order

    node_count = len(indptr) - 1
    targets = np.empty(len(rows) + len(roots), np.int32)
    targets[len(rows) :] = roots
    edges = targets[: len(rows)]
    np.floor_divide(rows, rows_per_node, out=edges)
    if row_mask is not None and not row_mask.all():
        edges[~row_mask[rows]] = node_count
    graph = _build_adjacency_matrix(np.concatenate([indptr, [len(targets)]]), targets)
    order, parents = breadth_first_order(graph, node_count)
    return SearchTree(order[1:], parents[:node_count])


def search_predecessors(
    incoming: "csr_array", roots: np.ndarray, rows: np.ndarray | None = None
) -> SearchTree:
    """Find the states that can reach `roots`, nearest first.

    Args:
        incoming: The result [S, S*A] of `Storage.build_predecessor_matrix`.
        roots: State indices.
        rows: The mask [S*A] of the usable rows. By default all are usable.
    """
    num_states, num_rows = incoming.shape
    return search_breadth_first(
        incoming.indptr, incoming.indices, roots, num_rows // num_states, rows
    )


def _build_adjacency_matrix(indptr: np.ndarray, targets: np.ndarray) -> "csr_array":
    """Return a square CSR matrix for SciPy's graph routines, whose weights take no memory."""
    import scipy.sparse

    if len(targets) >= 2**31:
        raise ValueError(f"Graph analysis takes under 2^31 transitions, not {len(targets):,}.")
    node_count = len(indptr) - 1
    csr_arrays = (np.broadcast_to(1.0, len(targets)), targets, indptr.astype(np.int32))
    return scipy.sparse.csr_array(csr_arrays, shape=(node_count, node_count))


class Graph:
    """The transitions of a model that have positive probability.

    In every method, `roots` are state indices, and `rows` is a mask [S, A] of the usable actions.
    """

    def __init__(self, transitions: Storage) -> None:
        self.transitions = transitions

    @functools.cached_property
    def _incoming(self) -> "csr_array":
        return self.transitions.build_predecessor_matrix()

    def find_reaching_states(self, roots: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the mask [S] of the states from which `rows` can lead to `roots`."""
        return search_predecessors(self._incoming, roots, rows.ravel()).reached

    def find_reaching_states_under(self, roots: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the mask [S] of the states from which the policy `actions` [S] reaches `roots`."""
        chain = self.transitions.to_scipy(actions).tocsc()
        return search_breadth_first(chain.indptr, chain.indices, roots).reached

    def compute_approach_probabilities(self, roots: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return each action's probability [S, A] of moving nearer to `roots` along `rows`."""
        order = search_predecessors(self._incoming, roots, rows.ravel()).order
        ranks = np.full(len(rows), len(rows))
        ranks[order] = np.arange(len(order))
        is_nearer = self.transitions.map_entries(
            lambda states, _, successors: ranks[successors] < ranks[states]
        )
        return self.transitions.compute_weighted_sums(is_nearer)

    def _find_incoming_rows(self, states: np.ndarray) -> np.ndarray:
        """Return the indices of the rows that can lead to `states`."""
        indptr = self._incoming.indptr
        starts = indptr[states]
        lengths = indptr[states + 1] - starts
        entries = np.arange(lengths.sum()) + np.repeat(starts - lengths.cumsum() + lengths, lengths)
        return np.asarray(self._incoming.indices[entries])

    def _partition_states(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return labels [S] that split no end component, and the rows that can change label.

        If there are no such rows, the labels are the strongly connected components.
        """
        from scipy.sparse.csgraph import connected_components

        indptr = self._incoming.indptr
        indices = self._incoming.indices
        targets = np.repeat(np.arange(len(rows), dtype=np.int32), np.diff(indptr))
        sources = (indices // rows.shape[1]).astype(np.int32)
        is_usable = rows.reshape(-1)[indices]
        graph = _build_adjacency_matrix(indptr, np.where(is_usable, sources, targets)).copy()
        graph.sum_duplicates()  # SciPy's component search may not terminate on repeated edges.
        _, labels = connected_components(graph, connection="strong")
        return labels, indices[is_usable & (labels[sources] != labels[targets])]

    def _remove_states(self, rows: np.ndarray, states: np.ndarray) -> None:
        """Clear in place the `rows` of and into `states`, recursing on states left with none."""
        while len(states):
            rows[states] = False
            incoming_rows = self._find_incoming_rows(states)
            incoming_rows = incoming_rows[rows.reshape(-1)[incoming_rows]]
            rows.reshape(-1)[incoming_rows] = False
            predecessors = np.unique(incoming_rows // rows.shape[1])
            states = predecessors[~rows[predecessors].any(1)]

    def find_end_components(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the maximal end components: closed, strongly connected sub-MDPs of `rows`.

        Returns:
            The mask [S, A] of the rows that can be taken indefinitely, and component labels [S].
        """
        rows = rows.copy()
        labels = np.zeros(len(rows), int)
        while rows.any():
            self._remove_states(rows, np.flatnonzero(~rows.any(1)))
            if rows.any():
                labels, crossing_rows = self._partition_states(rows)
                if not len(crossing_rows):
                    break
                rows.reshape(-1)[crossing_rows] = False
        return rows, labels

    def find_proper_actions(self, rows: np.ndarray, exits: np.ndarray) -> np.ndarray:
        """Return the `rows` after which a policy takes one of `exits` [S, A] with probability 1."""
        rows = rows.copy()
        is_removed = np.zeros(len(rows), bool)
        while True:
            can_exit = self.find_reaching_states(np.flatnonzero((rows & exits).any(1)), rows)
            if (can_exit | is_removed).all():
                return rows
            self._remove_states(rows, np.flatnonzero(~can_exit & ~is_removed))
            is_removed[:] = ~rows.any(1)
