"""Construction of validated, normalised storage from rows of probabilities."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.policy import SUM_TOLERANCE
from jaxrl.core.states import States
from jaxrl.models.dense import Dense, sum_rows_accurately
from jaxrl.models.packing import fill_rows
from jaxrl.models.sparse import Sparse
from jaxrl.models.storage import Storage, allocate_aligned, iterate_state_blocks
from jaxrl.runtime.validation import require_memory

# A dense array with a smaller fraction of non-zeros is faster to solve in sparse storage.
_MAX_SPARSE_DENSITY = 0.15


class AxisLabels(NamedTuple):
    """A problem's states and actions, with which errors describe a row by the user's labels."""

    states: States
    actions: FiniteSpace

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), self.actions.size

    def describe_action(self, action: int | np.integer) -> str:
        """Return the label of the action with this index, as text."""
        return self.actions.describe(self.actions.element(np.asarray(action)))

    def raise_row_error(self, row: int | np.integer, reason: str) -> NoReturn:
        """Raise a `ValueError` that names the state and action of row `s * A + a`."""
        state, action = divmod(int(row), self.actions.size)
        raise ValueError(
            f"In state {self.states.describe(state)}, action {self.describe_action(action)}: "
            f"{reason}."
        )

    def raise_probability_error(
        self, row: int | np.integer, successor_label: str, probability: float
    ) -> NoReturn:
        """Raise a `ValueError` about a negative or NaN `probability` in `row`."""
        description = "NaN" if np.isnan(probability) else f"negative ({probability:g})"
        self.raise_row_error(row, f"the probability of reaching {successor_label} is {description}")


class SparseRows(NamedTuple):
    """Consecutive rows: their `lengths` [R], and their concatenated entries [N]."""

    lengths: np.ndarray
    successors: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray | None = None
    terminated: np.ndarray | None = None

    def select_entries(self, lengths: np.ndarray, selection: slice | np.ndarray) -> "SparseRows":
        """Return rows of these `lengths`, with the entries in a slice or a mask [N]."""
        return SparseRows(
            lengths,
            self.successors[selection],
            self.probabilities[selection],
            None if self.rewards is None else self.rewards[selection],
            None if self.terminated is None else self.terminated[selection],
        )


# Returns the rows of all the actions in a slice of states.
type RowReader = Callable[[slice], SparseRows]


class TransitionTables(NamedTuple):
    """Storages of one layout: the probabilities of continuing and of terminating, and rewards."""

    transitions: Storage
    endings: Storage | None = None
    outcome_rewards: Storage | None = None


def create_csr_reader(
    indptr: np.ndarray, num_actions: int, columns: Sequence[np.ndarray | None]
) -> RowReader:
    """Return a reader of CSR rows.

    Args:
        indptr: The offsets [S*A + 1] of the rows.
        num_actions: A, the number of rows for each state.
        columns: The fields [N] of `SparseRows` that follow `lengths`. Optional ones may be None.
    """
    successors, probabilities, *optional_columns = columns
    assert successors is not None and probabilities is not None
    entries = SparseRows(indptr[:0], successors, probabilities, *optional_columns)

    def read_rows(block: slice) -> SparseRows:
        offsets = indptr[block.start * num_actions : block.stop * num_actions + 1]
        return entries.select_entries(np.diff(offsets), slice(offsets[0], offsets[-1]))

    return read_rows


def build_sparse(
    lengths: np.ndarray, read_rows: RowReader, is_active: np.ndarray, labels: AxisLabels
) -> TransitionTables:
    """Validate, normalise and store sparse rows, a block of states at a time.

    Args:
        lengths: The number of entries in each row [S, A].
        read_rows: The source of the rows.
        is_active: The mask [S, A] of the rows to store. The others are dropped unvalidated.
        labels: The states and actions, for error messages.
    """
    sample = read_rows(slice(0, 1))
    has_endings = sample.terminated is not None
    has_rewards = sample.rewards is not None
    transitions = Sparse.allocate_rows(lengths * is_active, 1 + has_endings + has_rewards)
    endings = transitions.create_zeros_like() if has_endings else None
    outcome_rewards = transitions.create_zeros_like() if has_rewards else None
    storages = [storage for storage in (transitions, endings, outcome_rewards) if storage]
    overflow_count = 0
    for block in iterate_state_blocks(len(lengths), lengths.sum() / len(lengths)):
        first_row = block.start * lengths.shape[1]
        row_mask = is_active[block].ravel()
        rows = read_rows(block)
        if not row_mask.all():
            rows = rows.select_entries(rows.lengths * row_mask, np.repeat(row_mask, rows.lengths))
        rows = _normalise_rows(rows, row_mask, first_row, labels, transitions.sum_error)
        weights = [rows.probabilities]
        if rows.terminated is not None:
            weights = [rows.probabilities * ~rows.terminated, rows.probabilities * rows.terminated]
        if rows.rewards is not None:
            weights.append(rows.rewards)
        overflow_count = fill_rows(
            storages, first_row, rows.lengths, rows.successors, weights, overflow_count
        )
    return TransitionTables(transitions, endings, outcome_rewards)


def build_dense(
    transitions: np.ndarray, is_active: np.ndarray, labels: AxisLabels
) -> TransitionTables:
    """Validate, normalise and store `transitions` [S, A, S], sparsely if most entries are 0.

    `is_active` and `labels` are as for `build_sparse`.
    """
    num_states = len(transitions)
    entries_per_state = transitions[0].size
    blocks = list(iterate_state_blocks(num_states, entries_per_state))
    sample = transitions[:: max(1, num_states // 32)]
    if np.count_nonzero(sample) < _MAX_SPARSE_DENSITY * sample.size:
        lengths = np.concatenate([np.count_nonzero(transitions[block], -1) for block in blocks])

        def read_rows(block: slice) -> SparseRows:
            sub_blocks = iterate_state_blocks(len(lengths[block]), entries_per_state)
            chunks = [transitions[block][sub_block] for sub_block in sub_blocks]
            return SparseRows(
                lengths[block].ravel(),
                np.concatenate([np.flatnonzero(chunk != 0) % num_states for chunk in chunks]),
                np.concatenate([chunk[chunk != 0] for chunk in chunks]),
            )

        return build_sparse(lengths, read_rows, is_active, labels)

    require_memory(8 * transitions.size, f"A dense model of {num_states:,} states")
    weights = allocate_aligned(transitions.shape)
    dense = Dense(weights=weights)
    for block in blocks:
        weights[block] = transitions[block]
        weights[block][~is_active[block]] = 0
        rows = weights[block].reshape(-1, num_states)
        first_row = block.start * is_active.shape[1]
        if not rows.min() >= 0:
            row, successor = np.argwhere(~(rows >= 0))[0]
            successor_label = labels.states.describe(successor)
            labels.raise_probability_error(first_row + row, successor_label, rows[row, successor])
        divisors = compute_row_divisors(
            sum_rows_accurately(rows), is_active[block].ravel(), first_row, labels, dense.sum_error
        )
        if divisors is not None:
            rows /= divisors[:, None]
    return TransitionTables(dense)


def _normalise_rows(
    rows: SparseRows, is_active: np.ndarray, first_row: int, labels: AxisLabels, sum_error: float
) -> SparseRows:
    entry_rows = np.repeat(np.arange(len(rows.lengths)), rows.lengths)
    successors = rows.successors
    probabilities = rows.probabilities.astype(np.float64, copy=False)
    num_states = len(labels.states)
    if (is_outside := (successors < 0) | (successors >= num_states)).any():
        entry = is_outside.argmax()
        reason = f"the successor {successors[entry]} is outside 0 to {num_states - 1}"
        labels.raise_row_error(first_row + entry_rows[entry], reason)
    if (is_invalid := ~(probabilities >= 0)).any():
        entry = is_invalid.argmax()
        successor_label = labels.states.describe(successors[entry])
        labels.raise_probability_error(
            first_row + entry_rows[entry], successor_label, probabilities[entry]
        )
    sums = np.bincount(entry_rows, probabilities, len(rows.lengths))
    divisors = compute_row_divisors(sums, is_active, first_row, labels, sum_error)
    if divisors is not None:
        probabilities = probabilities / divisors[entry_rows]
    return rows._replace(probabilities=probabilities)


def compute_row_divisors(
    sums: np.ndarray, is_active: np.ndarray, first_row: int, labels: AxisLabels, sum_error: float
) -> np.ndarray | None:
    """Validate the sums of consecutive rows, and return the divisors that normalise them.

    Args:
        sums: The sum of each row's probabilities [R].
        is_active: The mask [R] of the rows to check.
        first_row: The index of the first row in the model.
        labels: The states and actions, for error messages.
        sum_error: A row within half of this of summing to 1 is left unchanged.

    Returns:
        The divisors [R], or None if all are 1.

    Raises:
        ValueError: If an active row's sum differs from 1 by more than `SUM_TOLERANCE`.
    """
    errors = np.where(is_active, abs(sums - 1), 0)
    if (is_invalid := errors > SUM_TOLERANCE).any():
        row = int(is_invalid.argmax())
        hint = "" if sums[row] else "; if that is intended, mark it illegal or the state terminal"
        labels.raise_row_error(
            first_row + row, f"the probabilities sum to {sums[row]:.8g}, not 1{hint}"
        )
    # Rounding errors are not corrected, so that a saved model loads bit for bit.
    needs_scaling = errors > sum_error / 2
    return np.where(needs_scaling, sums, 1) if needs_scaling.any() else None
