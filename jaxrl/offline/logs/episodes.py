"""Links rows into transitions and episodes, and assigns each to a cross-validation half."""

import enum
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import numpy as np

from jaxrl.offline.logs.columns import Columns
from jaxrl.offline.logs.encoding import MISSING, Rows

# With fewer episodes, the halves consist of about `_SEGMENT_COUNT` segments of consecutive rows.
MIN_EPISODES = 20
_SEGMENT_COUNT = 64
# 2^32 divided by the golden ratio.
_FIBONACCI_MULTIPLIER = 2654435769


class Ending(enum.IntEnum):
    """The status of the episode after a transition, according to the log."""

    CONTINUES = 0
    DONE = 1
    UNKNOWN = 2  # a last step, with no successor and no flag
    TRUNCATED_NO_SUCCESSOR = 3
    TRUNCATED = 4
    DONE_NO_SUCCESSOR = 5


class StepOrderError(Exception):
    """An episode has a step that precedes one that has already been counted."""


class TransitionBatch(NamedTuple):
    """Transitions as parallel arrays [N].

    Attributes:
        successor: The next state or, if none was logged, the state itself.
        ending: An `Ending`.
        half: The cross-validation half, 0 or 1.
        is_first: Whether the transition begins an episode.
        is_last: Whether no transition in the log follows it.
        weight: In a table of counts, the number of occurrences.
    """

    state: np.ndarray
    action: np.ndarray
    successor: np.ndarray
    ending: np.ndarray
    half: np.ndarray
    reward: np.ndarray | None
    is_first: np.ndarray
    is_last: np.ndarray
    weight: np.ndarray | None = None

    def map_columns(self, function: Callable[[np.ndarray], np.ndarray]) -> "TransitionBatch":
        """Apply `function` to each column that is not None."""
        return TransitionBatch._make(
            None if column is None else function(column) for column in self
        )


class _RowFlags(NamedTuple):
    """Masks [N] over rows that are sorted by episode and time."""

    has_next_row: np.ndarray  # the next row has the same episode id
    continues: np.ndarray  # it has, and this row is neither done nor truncated
    is_done: np.ndarray
    is_truncated: np.ndarray


class EpisodeLinker:
    """Links each row to the next row of its episode, across batches.

    Args:
        raise_row_error: Raises an error, given a row's location and a message.
        columns: The roles of the log's columns.
        breaks_terminate: Whether a row that no row follows is done, unless it is truncated.

    Attributes:
        pending_rows: The latest row of each episode id, which is buffered until its next row.
        splits_episodes: Whether there are too few episodes to assign whole ones to the halves.
    """

    def __init__(
        self,
        raise_row_error: Callable[[int, str], NoReturn],
        columns: Columns,
        breaks_terminate: bool,
    ) -> None:
        self._raise_row_error = raise_row_error
        self._columns = columns
        self._breaks_terminate = breaks_terminate
        self.pending_rows: Rows = {}
        self.splits_episodes = False
        self._segment_count = 0
        self._unit_stride_count = 0
        self._long_stride_count = 0
        self._unknown_ending_steps = np.zeros(0, np.int64)

    @property
    def skip_count(self) -> int:
        """How often the order increases by more than 1, if it usually increases by 1; else 0."""
        return self._long_stride_count if self._long_stride_count <= self._unit_stride_count else 0

    @property
    def last_step_range(self) -> tuple[int, int]:
        """The minimum and maximum step index of an `UNKNOWN` ending, after the last batch."""
        steps = self._unknown_ending_steps
        return (int(steps.min()), int(steps.max())) if len(steps) else (0, 0)

    def link_batch(self, rows: Rows, is_last_batch: bool = False) -> TransitionBatch:
        """Return the transitions that `rows` complete, and buffer each episode's latest row.

        Raises:
            StepOrderError: If a row precedes one of an earlier batch.
        """
        row_count = len(rows["state"])
        pending_count = len(self.pending_rows.get("state", ()))
        has_successors = "next_state" in rows
        rows["is_first"] = np.ones(row_count, bool)
        if not has_successors:
            rows["step_index"] = np.zeros(row_count, np.int64)
        if pending_count:
            rows = {name: np.concatenate([self.pending_rows[name], rows[name]]) for name in rows}
        rows, has_next_row = self._sort_rows(rows, pending_count)
        all_false = np.zeros(len(has_next_row), bool)
        is_done = rows.get("done", all_false)
        is_truncated = rows.get("truncated", all_false)
        if self._columns.done_includes_truncation:
            is_done = is_done & ~is_truncated
        continues = has_next_row & ~(is_done | is_truncated)
        flags = _RowFlags(has_next_row, continues, is_done, is_truncated)
        selection: np.ndarray | slice | None
        if has_successors:
            batch = self._link_transitions(rows, flags)
            selection = None
        else:
            batch = self._link_steps(rows, flags)
            selection = rows["action"] != MISSING
        if not is_last_batch:
            pending = np.flatnonzero(~has_next_row)
            self.pending_rows = {name: column[pending] for name, column in rows.items()}
            if selection is not None:
                selection = selection & has_next_row
            else:  # a slice avoids copying
                selection = slice(-1) if len(pending) == 1 else has_next_row
        return batch if selection is None else batch.map_columns(lambda column: column[selection])

    def flush_pending_rows(self) -> TransitionBatch:
        """Return the transitions of the buffered rows, at the end of the log."""
        no_rows = {name: column[:0] for name, column in self.pending_rows.items()}
        return self.link_batch(no_rows, is_last_batch=True)

    def _sort_rows(self, rows: Rows, pending_count: int) -> tuple[Rows, np.ndarray]:
        """Sort by episode and then by time. Also return whether the next row has the same id."""
        ids = rows.get("episode")
        has_next_row = np.ones(len(rows["state"]), bool)
        order = None if ids is None or (ids[1:] >= ids[:-1]).all() else ids.argsort(kind="stable")

        def apply_order(column: np.ndarray) -> np.ndarray:
            return column if order is None else column[order]

        if ids is not None:
            sorted_ids = apply_order(ids)
            has_next_row[:-1] = sorted_ids[1:] == sorted_ids[:-1]
        has_next_row[-1] = False
        if (times := rows.get("order")) is not None:
            if (has_next_row[:-1] & (np.diff(apply_order(times)) < 0)).any():
                order = np.lexsort((times,) if ids is None else (times, ids))
                if (has_next_row[:-1] & (order[1:] < pending_count)).any():
                    raise StepOrderError
            if (is_tie := has_next_row[:-1] & (np.diff(apply_order(times)) == 0)).any():
                episode = "" if ids is None else f" with this {self._columns.get_name('episode')!r}"
                self._raise_row_error(
                    apply_order(rows["location"])[is_tie.argmax() + 1],
                    f"an earlier row{episode} has the same step or time in "
                    f"{self._columns.get_name('order')!r}. Name the columns "
                    "that identify episodes with episode=, or set order=False",
                )
        return {name: apply_order(column) for name, column in rows.items()}, has_next_row

    def _link_transitions(self, rows: Rows, flags: _RowFlags) -> TransitionBatch:
        is_linked = flags.continues.copy()
        is_linked[:-1] &= rows["next_state"][:-1] == rows["state"][1:]
        # A gap within an episode that has an id does not begin another episode.
        rows["is_first"][1:] &= ~(flags.continues if "episode" in rows else is_linked)[:-1]
        is_done = flags.is_done
        if self._breaks_terminate:
            is_done = is_done | (~is_linked & ~flags.is_truncated)
        successors, endings = _read_outcomes(rows, is_done, flags.is_truncated)
        return TransitionBatch(
            state=rows["state"],
            action=rows["action"],
            successor=successors,
            ending=endings,
            half=self._assign_halves(rows),
            reward=rows.get("reward"),
            is_first=rows["is_first"],
            is_last=~is_linked,
        )

    def _link_steps(self, rows: Rows, flags: _RowFlags) -> TransitionBatch:
        """Take successors from next rows. A row without an action is an episode's final state."""
        states = rows["state"]
        is_first = rows["is_first"]
        is_final = rows["action"] == MISSING
        self._reject_missing_actions(rows, is_final & flags.continues)
        precedes_final = flags.has_next_row & np.roll(is_final, -1) & ~is_final
        is_linked = flags.continues | precedes_final
        is_first[1:] &= ~is_linked[:-1]
        self._reject_missing_actions(rows, is_final & is_first & (rows.get("reward", 0) != 0))
        is_last = ~is_linked | precedes_final
        is_done = flags.is_done | (precedes_final & np.roll(flags.is_done, -1))
        is_truncated = flags.is_truncated | (precedes_final & np.roll(flags.is_truncated, -1))
        if self._breaks_terminate:
            is_done = is_done | (is_last & ~is_truncated)
        conditions = {
            Ending.DONE: is_done & is_linked,
            Ending.DONE_NO_SUCCESSOR: is_done,
            Ending.TRUNCATED: is_linked & is_truncated,
            Ending.CONTINUES: is_linked,
            Ending.TRUNCATED_NO_SUCCESSOR: is_truncated | ("done" in rows),
        }
        endings = np.select(list(conditions.values()), list(conditions), Ending.UNKNOWN)
        if "order" in rows:
            strides = np.diff(rows["order"])[is_linked[:-1]]
            self._unit_stride_count += int(np.count_nonzero(strides == 1))
            self._long_stride_count += int(np.count_nonzero(strides > 1))
        if (rewards := rows.get("reward")) is not None:
            rewards = rewards + precedes_final * np.roll(rewards, -1)
        run_starts = np.flatnonzero(~np.roll(is_linked, 1))
        run_lengths = np.diff(run_starts, append=len(states))
        offsets = np.repeat(run_starts - rows["step_index"][run_starts], run_lengths)
        rows["step_index"] = np.arange(len(states)) - offsets
        self._unknown_ending_steps = rows["step_index"][endings == Ending.UNKNOWN]
        return TransitionBatch(
            state=states,
            action=rows["action"],
            successor=np.where(is_linked, np.roll(states, -1), states),
            ending=endings.astype(np.int8),
            half=self._assign_halves(rows),
            reward=rewards,
            is_first=is_first,
            is_last=is_last,
        )

    def _reject_missing_actions(self, rows: Rows, is_invalid: np.ndarray) -> None:
        if is_invalid.any():
            self._raise_row_error(rows["location"][is_invalid.argmax()], "the action is missing")

    def _assign_halves(self, rows: Rows) -> np.ndarray:
        """Return 0 or 1 [N], constant within each episode if there are enough episodes."""
        if "episode" in rows and rows["episode"][-1] + 1 >= MIN_EPISODES:
            return _hash_to_bit(rows["episode"])
        row_count = len(rows["is_first"])
        starts = np.flatnonzero(rows["is_first"][1:]) + 1
        if self._segment_count == 0:
            self.splits_episodes = len(starts) + 1 < MIN_EPISODES
        if self.splits_episodes:
            segment_length = max(1, row_count // _SEGMENT_COUNT)
            starts = np.union1d(starts, np.arange(1, row_count, segment_length))
        halves = _hash_to_bit(np.arange(len(starts) + 1) + self._segment_count)
        self._segment_count += len(starts)
        return np.repeat(halves, np.diff(starts, prepend=0, append=row_count))


def split_counts(rows: Rows, generator: np.random.Generator) -> TransitionBatch:
    """Return the transitions of a table of counts, with each count split binomially in two."""
    counts = rows["count"].astype(np.int64)
    all_false = np.zeros(len(counts), bool)
    first_half_counts = generator.binomial(counts, 0.5)
    successors, endings = _read_outcomes(
        rows, rows.get("done", all_false), rows.get("truncated", all_false)
    )
    batch = TransitionBatch(
        state=rows["state"],
        action=rows["action"],
        successor=successors,
        ending=endings,
        half=all_false,
        reward=rows.get("reward"),
        is_first=all_false,
        is_last=all_false,
    )
    return batch.map_columns(lambda column: np.tile(column, 2))._replace(
        half=np.repeat(np.arange(2, dtype=np.int8), len(counts)),
        weight=np.concatenate([first_half_counts, counts - first_half_counts]).astype(float),
    )


def _read_outcomes(
    rows: Rows, is_done: np.ndarray, is_truncated: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the successors [N] and the `Ending`s [N] of rows that have a next state column."""
    successors = rows["next_state"]
    endings = is_done.astype(np.int8)
    endings[is_truncated & ~is_done] = Ending.TRUNCATED
    if "done" in rows and (is_missing := successors == MISSING).any():
        endings[is_missing] = np.where(
            is_done[is_missing], Ending.DONE_NO_SUCCESSOR, Ending.TRUNCATED_NO_SUCCESSOR
        )
        successors = np.where(is_missing, rows["state"], successors)
    return successors, endings


def _hash_to_bit(numbers: np.ndarray) -> np.ndarray:
    """Apply Fibonacci hashing, which is balanced over any range of numbers and at any stride."""
    return (numbers.astype(np.uint32) * np.uint32(_FIBONACCI_MULTIPLIER) >> 31).astype(np.int8)
