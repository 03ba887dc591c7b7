"""A POMDP's transition and backup operators, on batches of beliefs and alpha vectors."""

from typing import NamedTuple

import numpy as np

from jaxrl.models.pomdp import POMDP
from jaxrl.planning.pomdp.tables import Matrix
from jaxrl.runtime.validation import require_memory

# A matrix multiplies faster in dense format up to this size, or above this density.
_MAX_DENSE_ENTRIES = 2**15
_MAX_SPARSE_DENSITY = 0.05


class SuccessorBeliefs(NamedTuple):
    """The N beliefs that can follow a batch of B beliefs.

    Attributes:
        indices: Flat indices [N] into the [B, A, O] array of parents, actions and observations.
        probabilities: The probability [N] of the observation, given the parent and the action.
        beliefs: The updated beliefs, shape [N, S].
    """

    indices: np.ndarray
    probabilities: np.ndarray
    beliefs: np.ndarray


class Dynamics:
    """The operators of a POMDP at one discount.

    Attributes:
        emissions: P(o | a, s'), shape [A, O, S].
        transitions: P(s' | s, a), a sparse matrix [S * A, S].
        joint: P(o, s' | s, a), a sparse matrix [S * A * O, S].
    """

    def __init__(self, pomdp: POMDP, discount: float) -> None:
        import scipy.sparse

        self.discount = discount
        self.rewards = np.asarray(pomdp.rewards)
        self.start = pomdp.start
        self.emissions = np.ascontiguousarray(pomdp.emissions.swapaxes(1, 2))
        self.num_actions, self.num_observations, self.num_states = self.emissions.shape
        self.transitions = scipy.sparse.csr_array(pomdp.mdp.transitions.to_scipy())
        self.transitions.eliminate_zeros()
        matrices = [
            self.transitions[action :: self.num_actions] for action in range(self.num_actions)
        ]
        self._action_matrices = list(map(choose_matrix_format, matrices))
        self._prediction_matrix = choose_matrix_format(scipy.sparse.hstack(matrices, "csr"))
        self._emission_supports = [np.nonzero(emissions.T) for emissions in self.emissions]
        self.joint = self._build_joint_matrix(pomdp)

    def _build_joint_matrix(self, pomdp: POMDP) -> Matrix:
        import scipy.sparse

        emissions = scipy.sparse.csr_array(pomdp.emissions.reshape(-1, self.num_observations))
        entries = self.transitions.tocoo()
        emission_rows = entries.row % self.num_actions * self.num_states + entries.col
        row_count = self.transitions.shape[0] * self.num_observations
        entry_count = np.diff(emissions.indptr)[emission_rows].sum()
        require_memory(64 * entry_count + 32 * row_count * self.num_actions, f"Solving {pomdp!r}")
        indices, observations, probabilities = scipy.sparse.find(emissions[emission_rows])
        rows = entries.row[indices].astype(np.int64) * self.num_observations + observations
        return scipy.sparse.csr_array(
            (probabilities * entries.data[indices], (rows, entries.col[indices])),
            shape=(row_count, self.num_states),
        )

    def compute_successors(self, beliefs: np.ndarray) -> SuccessorBeliefs:
        """Apply Bayes' rule to `beliefs` [B, S], for each action and possible observation."""
        predicted = beliefs @ self._prediction_matrix
        predicted = predicted.reshape(len(beliefs), self.num_actions, self.num_states)
        probabilities = predicted.swapaxes(0, 1) @ self.emissions.swapaxes(1, 2)
        probabilities = probabilities.swapaxes(0, 1).ravel()
        indices = np.flatnonzero(probabilities > 1e-200)
        emission_rows = indices % (self.num_actions * self.num_observations)
        successors = predicted.reshape(-1, self.num_states)[indices // self.num_observations]
        successors *= self.emissions.reshape(-1, self.num_states)[emission_rows]
        successors /= probabilities[indices, None]
        return SuccessorBeliefs(indices, probabilities[indices], successors)

    def compute_q_values(
        self, beliefs: np.ndarray, successors: SuccessorBeliefs, values: np.ndarray
    ) -> np.ndarray:
        """Return Q [B, A] at `beliefs` [B, S], given the `values` [N] of their successors."""
        pairs = successors.indices // self.num_observations
        pair_count = len(beliefs) * self.num_actions
        expected = np.bincount(pairs, successors.probabilities * values, pair_count)
        expected = expected.reshape(len(beliefs), -1)
        return np.asarray(beliefs @ self.rewards + self.discount * expected)

    def compute_alpha_vectors(
        self, action: int, successor_indices: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        """Return the values [B, S] of plans that start with `action`.

        Args:
            action: The first action's index.
            successor_indices: The row of `vectors` to follow after each observation, shape [B, O].
            vectors: Alpha vectors, shape [K, S].
        """
        states, observations = self._emission_supports[action]
        probabilities = self.emissions[action, observations, states]
        terms = vectors[successor_indices[:, observations], states] * probabilities
        starts = states.searchsorted(np.arange(self.num_states))
        next_values = np.add.reduceat(terms, starts, axis=1)
        expected = (self._action_matrices[action] @ next_values.T).T
        return np.asarray(self.rewards[:, action] + self.discount * expected)

    def apply_blind_backup(self, q: np.ndarray) -> np.ndarray:
        """Back up Q [S, A] of the policies that repeat one action, which gives a lower bound."""
        columns = [matrix @ q[:, action] for action, matrix in enumerate(self._action_matrices)]
        return np.asarray(self.rewards + self.discount * np.stack(columns, 1))

    def apply_qmdp_backup(self, q: np.ndarray) -> np.ndarray:
        """Back up Q [S, A] as if all later states were observed (Littman et al., 1995)."""
        expected = (self.transitions @ q.max(1)).reshape(q.shape)
        return np.asarray(self.rewards + self.discount * expected)

    def apply_informed_backup(self, q: np.ndarray) -> np.ndarray:
        """Back up Q [S, A] as if each state were observed one step late (Hauskrecht, 2000)."""
        expected = compute_row_maxima(self.joint @ q).reshape(*q.shape, -1).sum(-1)
        return np.asarray(self.rewards + self.discount * expected)


def choose_matrix_format(matrix: Matrix) -> Matrix:
    """Return a SciPy `matrix`, converted to a dense array if that multiplies faster."""
    size = matrix.shape[0] * matrix.shape[1]
    is_dense = size <= _MAX_DENSE_ENTRIES or matrix.nnz > _MAX_SPARSE_DENSITY * size
    return matrix.toarray() if is_dense else matrix


def compute_row_maxima(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix.max(1)`, which NumPy computes slowly for short rows."""
    maxima = matrix[:, 0].copy()
    for column in matrix.T[1:]:
        np.maximum(maxima, column, out=maxima)
    return maxima
