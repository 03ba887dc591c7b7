"""Packing of rows of any length into the padded arrays and the overflow of `Sparse` storage."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxrl.models.storage import iterate_state_blocks

if TYPE_CHECKING:
    from jaxrl.models.sparse import Sparse

# An overflow entry costs as much as this many padded ones. Any overflow also costs two per row.
_OVERFLOW_COST = 5
# Padding may add half to the entries, or fill this many slots, whichever is more.
_FREE_SLOTS = 2**24


class RowLayout(NamedTuple):
    """The padded `width`, and the entries beyond it in total and in the longest row."""

    width: int
    overflow_count: int
    max_overflow: int


def fill_rows(
    storages: Sequence["Sparse"],
    first_row: int,
    lengths: np.ndarray,
    successors: np.ndarray,
    weights: Sequence[np.ndarray],
    overflow_count: int,
) -> int:
    """Write consecutive rows, in place, into storages that have one layout.

    Args:
        storages: The destinations, which share their arrays of successors.
        first_row: The index of the first row to write.
        lengths: The number of entries in each row [R].
        successors: The concatenated successors of the rows [N].
        weights: For each storage, the concatenated weights [N].
        overflow_count: The number of overflow entries written so far.

    Returns:
        The new `overflow_count`.
    """
    layout = storages[0]
    rows = slice(first_row, first_row + len(lengths))
    width = layout.width
    is_occupied = np.arange(width) < lengths[:, None]
    excess = np.maximum(lengths - width, 0)
    overflow_slice = slice(overflow_count, overflow_count + int(excess.sum()))
    layout.overflow_rows[overflow_slice] = np.repeat(np.arange(rows.start, rows.stop), excess)
    fits = None
    if excess.any():
        fits = np.arange(len(successors)) < np.repeat(lengths.cumsum() - excess, lengths)
    targets = [(layout.successors, layout.overflow_successors)]
    targets += [(storage.weights, storage.overflow_weights) for storage in storages]
    for (padded, overflow), entries in zip(targets, [successors, *weights], strict=True):
        padded.reshape(-1, width)[rows][is_occupied] = entries if fits is None else entries[fits]
        if fits is not None:
            overflow[overflow_slice] = entries[~fits]
    return overflow_slice.stop


def select_row_layout(lengths: np.ndarray) -> RowLayout:
    """Return the fastest layout within the padding limit, for rows of `lengths` [S, A]."""
    histogram = np.zeros(max(int(lengths.max()), 1) + 1, np.int64)
    for block in iterate_state_blocks(*lengths.shape):
        block_histogram = np.bincount(lengths[block].ravel())
        histogram[: len(block_histogram)] += block_histogram
    # These arrays are indexed by the candidate width.
    longer_row_counts = lengths.size - histogram.cumsum()
    overflow = longer_row_counts[::-1].cumsum()[::-1]
    padded = lengths.size * np.arange(len(histogram))
    memory = (padded + overflow * 4 / 3)[1:]
    is_within_limit = memory <= max(1.5 * overflow[0], _FREE_SLOTS, memory.min())
    cost = padded + _OVERFLOW_COST * overflow + 2 * lengths.size * (overflow > 0)
    width = 1 + int(np.where(is_within_limit, cost[1:], np.inf).argmin())
    return RowLayout(width, int(overflow[width]), len(histogram) - 1 - width)


def round_up_to_power_of_two(count: int) -> int:
    """Return the smallest power of two that is at least `count`, or 0 for 0."""
    return count and 1 << (count - 1).bit_length()
