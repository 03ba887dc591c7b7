"""Aggregates transitions by sorting, as hashing is far slower once the table exceeds the cache."""

from typing import NamedTuple

import numpy as np

from jaxrl.offline.logs.episodes import Ending, TransitionBatch
from jaxrl.runtime.validation import require_memory

_ENDING_BITS = 3
_HALF_BITS = 1
_MAX_KEY_BITS = 63


class KeyFields(NamedTuple):
    """The bit fields [N] of transition keys, from the most significant to the least."""

    state: np.ndarray
    action: np.ndarray
    successor: np.ndarray
    ending: np.ndarray
    half: np.ndarray


class Totals(NamedTuple):
    """Sums [E] over the occurrences of each distinct transition."""

    counts: np.ndarray
    reward_sums: np.ndarray
    squared_reward_sums: np.ndarray


class TransitionCounter:
    """Accumulates totals for each distinct transition.

    Attributes:
        keys: The packed `KeyFields` [E] of the transitions, sorted.
        totals: The totals for each key.
        start_counts: The number of episodes that began in each state [S].
        stop_counts: The number of episodes that stopped in each state [S] without a flag.
    """

    def __init__(self) -> None:
        self.keys = np.zeros(0, np.int64)
        self.totals = Totals(*np.zeros((3, 0)))
        self.start_counts = np.zeros(0, np.int64)
        self.stop_counts = np.zeros(0, np.int64)
        self._bit_widths = (0, 0, 0, _ENDING_BITS, _HALF_BITS)

    def unpack_keys(self) -> KeyFields:
        """Split `keys` into their fields."""
        widths = self._bit_widths
        shifts = np.cumsum(widths[::-1])[::-1] - widths
        return KeyFields._make(
            self.keys >> shift & (1 << width) - 1
            for shift, width in zip(shifts, widths, strict=True)
        )

    def add_batch(self, batch: TransitionBatch, num_states: int, num_actions: int) -> None:
        """Count the transitions of `batch`, whose codes are below the two sizes."""
        purpose = f"A log of {num_states:,} states and {num_actions:,} actions"
        required_bytes = 120 * len(self.keys) + 32 * num_states * num_actions
        require_memory(required_bytes, purpose, "Are they discrete?")
        state_bits = num_states.bit_length()
        widths = (state_bits, num_actions.bit_length(), state_bits, _ENDING_BITS, _HALF_BITS)
        if sum(widths) > _MAX_KEY_BITS:
            raise ValueError(f"{purpose} is too large to count.")
        if widths != self._bit_widths:
            fields = self.unpack_keys()
            self._bit_widths = widths
            self.keys = self._pack_keys(fields)
        last_rows = np.flatnonzero(batch.is_last)
        stop_states = batch.successor[last_rows[batch.ending[last_rows] == Ending.CONTINUES]]
        self.start_counts = _add_counts(self.start_counts, batch.state[batch.is_first], num_states)
        self.stop_counts = _add_counts(self.stop_counts, stop_states, num_states)
        if len(batch.state):
            self._merge_totals(*self._reduce_batch(batch))

    def _pack_keys(self, fields: KeyFields) -> np.ndarray:
        keys = fields.state.astype(np.int32 if sum(self._bit_widths) < 32 else np.int64)
        for field, width in zip(fields[1:], self._bit_widths[1:], strict=True):
            keys <<= width
            keys |= field
        return np.asarray(keys, np.int64)

    def _reduce_batch(self, batch: TransitionBatch) -> tuple[np.ndarray, Totals]:
        """Return the sorted distinct keys of `batch`, and their totals."""
        keys = self._pack_keys(
            KeyFields(batch.state, batch.action, batch.successor, batch.ending, batch.half)
        )
        row_count = len(keys)
        row_bits = row_count.bit_length()
        if sum(self._bit_widths) + row_bits <= _MAX_KEY_BITS:
            # `sort` is vectorised, so it is faster than `argsort`.
            keys <<= row_bits
            keys |= np.arange(row_count)
            keys.sort()
            order = keys & (1 << row_bits) - 1
            keys >>= row_bits
        else:
            order = keys.argsort()
            keys = keys[order]
        is_run_start = np.ones(row_count, bool)
        np.not_equal(keys[1:], keys[:-1], out=is_run_start[1:])
        run_starts = np.flatnonzero(is_run_start)
        totals = Totals(*np.zeros((3, len(run_starts))))
        weights = None if batch.weight is None else batch.weight[order]
        if weights is None:
            totals.counts[:] = np.diff(run_starts, append=row_count)
        else:
            totals.counts[:] = np.add.reduceat(weights, run_starts)
        if batch.reward is not None:
            rewards = batch.reward.take(order, mode="clip")
            weighted_rewards = rewards if weights is None else rewards * weights
            totals.reward_sums[:] = np.add.reduceat(weighted_rewards, run_starts)
            squares = np.multiply(weighted_rewards, rewards, out=rewards)
            totals.squared_reward_sums[:] = np.add.reduceat(squares, run_starts)
        return keys[run_starts], totals

    def _merge_totals(self, keys: np.ndarray, totals: Totals) -> None:
        indices = self.keys.searchsorted(keys)
        is_new = self.keys.take(indices, mode="clip") != keys if len(self.keys) else indices == 0
        if is_new.any():
            self.keys = np.insert(self.keys, indices[is_new], keys[is_new])
            self.totals = Totals._make(np.insert(sums, indices[is_new], 0) for sums in self.totals)
            indices += np.cumsum(is_new) - is_new
        for sums, increments in zip(self.totals, totals, strict=True):
            np.add.at(sums, indices, increments)


def _add_counts(previous_counts: np.ndarray, states: np.ndarray, num_states: int) -> np.ndarray:
    counts = np.bincount(states, minlength=num_states)
    counts[: len(previous_counts)] += previous_counts
    return counts
