"""The graph of a matrix-free model, searched by sweeps so that no edge is stored."""

import numpy as np

from jaxrl.backend.compiler_options import host_jit
from jaxrl.models.graph import Graph
from jaxrl.models.matrix_free import MatrixFree, compute_expectations, compute_flow
from jaxrl.models.storage import Storage
from jaxrl.runtime.build_monitor import report_build_progress

_PROGRESS_MESSAGE = "searching its graph"

_compute_max_successor_label = host_jit(MatrixFree.compute_max_successor_label)


class MatrixFreeGraph(Graph):
    """A graph in which each level of a search costs one sweep. Needs a float64 scope."""

    def _compute_entry_probabilities(self, state_mask: np.ndarray) -> np.ndarray:
        """Return each row's probability [S, A] of moving into `state_mask` [S]."""
        report_build_progress(_PROGRESS_MESSAGE)
        transitions = self.transitions.on_device
        return np.asarray(compute_expectations(transitions, state_mask.astype(np.float64)))

    def _create_mask(self, states: np.ndarray) -> np.ndarray:
        return np.bincount(states, minlength=self.transitions.num_states) > 0

    def _search_backwards(
        self, roots: np.ndarray, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the states [S] that reach `roots`, and the approach probabilities [S, A]."""
        is_reached = self._create_mask(roots)
        approach_probabilities = np.zeros(rows.shape)
        while not is_reached.all():
            probabilities = self._compute_entry_probabilities(is_reached)
            frontier = (rows & (probabilities > 0)).any(1) & ~is_reached
            if not frontier.any():
                break
            approach_probabilities[frontier] = probabilities[frontier]
            is_reached |= frontier
        return is_reached, approach_probabilities

    def find_reaching_states(self, roots: np.ndarray, rows: np.ndarray) -> np.ndarray:
        is_reached, _ = self._search_backwards(roots, rows)
        return is_reached

    def find_reaching_states_under(self, roots: np.ndarray, actions: np.ndarray) -> np.ndarray:
        one_hot = actions[:, None] == np.arange(self.transitions.num_actions)
        graph = MatrixFreeGraph(self.transitions.mix_actions(one_hot))
        return graph.find_reaching_states(roots, np.ones((len(actions), 1), bool))

    def compute_approach_probabilities(self, roots: np.ndarray, rows: np.ndarray) -> np.ndarray:
        _, probabilities = self._search_backwards(roots, rows)
        return probabilities

    def _find_incoming_rows(self, states: np.ndarray) -> np.ndarray:
        return np.flatnonzero(self._compute_entry_probabilities(self._create_mask(states)) > 0)

    def _partition_states(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        transitions = self.transitions.on_device
        states = np.arange(len(rows), dtype=np.int32)

        def compute_max_labels(labels: np.ndarray) -> np.ndarray:
            report_build_progress(_PROGRESS_MESSAGE)
            return np.where(rows, _compute_max_successor_label(transitions, labels), -1)

        # The maximum reachable state index is constant over an end component.
        labels = states
        previous = states[:0]
        while not np.array_equal(labels, previous):
            previous = labels
            labels = np.maximum(labels, compute_max_labels(labels).max(1))
            labels = labels[labels]
        min_labels = len(rows) - compute_max_labels(len(rows) - labels)
        if len(crossing_rows := np.flatnonzero(rows & (min_labels < labels[:, None]))):
            return labels, crossing_rows
        # Every state now reaches its label, so the states that a label reaches form a component.
        is_inside = labels == states
        previous = states[:0]
        while not np.array_equal(is_inside, previous):
            report_build_progress(_PROGRESS_MESSAGE)
            previous = is_inside
            inflow = compute_flow(transitions, (rows & is_inside[:, None]).astype(np.float64))
            is_inside = is_inside | (np.asarray(inflow) > 0)
        can_enter = self._compute_entry_probabilities(is_inside) > 0
        return labels, np.flatnonzero(rows & ~is_inside[:, None] & can_enter)


def build_graph(transitions: Storage) -> Graph:
    """Return the graph implementation for this kind of storage."""
    return (MatrixFreeGraph if isinstance(transitions, MatrixFree) else Graph)(transitions)
