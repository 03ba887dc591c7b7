"""A bounded sample of a log, including its unused columns, and statistics of its row order."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl.offline.logs import cells
from jaxrl.offline.logs.cells import RowError
from jaxrl.offline.logs.columns import split_words
from jaxrl.offline.logs.encoding import CHUNK_STRIDE, MISSING, LogEncoder, Rows
from jaxrl.offline.logs.sources import Source

SAMPLE_ROWS = 2**14
MAX_P_VALUE = 0.01
# A pattern over fewer linked rows is not significant.
MIN_LINKS = 5
_MIN_EPISODES = 32
_MAX_FLAG_SPELLINGS = 8
_MIN_SCORE_GAIN = 0.02
_MIN_Z_SCORE = 4
_NUMBER = r"\W*\d[\d\W]*([eE][-+]?\d+)?"
_DATE = (
    r"(?i)\d[-/.](\d+|[a-z]{3,})[-/.]\d|\d:\d\d|\d [a-z]{3,},? \d\d|[a-z]{3}\.? \d\d?,? \d{4}"
    r"|^\d{8}T\d{6}"
)
# How databases and spreadsheets export a missing number or time.
_NULL_MARKERS = ("null", "none", "na", "n/a", "#n/a", "nan", "nat", "\\n", "-")
_PARSE_ERRORS = (RowError, ValueError, pa.ArrowException)


class UnusedColumn:
    """A column without a role. Each interpretation [N] is None unless every cell parses."""

    def __init__(self, source: Source, position: int, column: pa.ChunkedArray) -> None:
        self.position = position
        self.name = source.names[position]
        self.words = split_words(self.name)
        self._source = source
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        encoded = column.combine_chunks().dictionary_encode(null_encoding="encode")
        self.codes = encoded.indices.to_numpy().astype(np.int64)
        self._values = pa.chunked_array([encoded.dictionary])
        texts, codes = cells.read_labels(self._values[:_MAX_FLAG_SPELLINGS])
        self._texts: list[str] = [text.decode() for text in texts.take(codes).to_pylist()]
        non_null_texts = (text for text in self._texts if text.lower() not in _NULL_MARKERS)
        self._first_text = max(non_null_texts, key=bool, default="")

    @property
    def distinct_count(self) -> int:
        return len(self._values)

    def encode_labels(self, labels: pa.Array) -> np.ndarray:
        """Return each cell's index [N] in `labels`, or `MISSING`."""
        with contextlib.suppress(*_PARSE_ERRORS):
            texts, codes = cells.read_labels(self._values)
            indices = pc.index_in(texts.cast(labels.type), labels).fill_null(MISSING)
            return np.asarray(indices.to_numpy()[codes][self.codes])
        return np.full(len(self.codes), MISSING)

    def match_values(self, pattern: str) -> np.ndarray | None:
        """Return the cells [N] that match `pattern`, or None if there are many values."""
        if self.distinct_count > _MAX_FLAG_SPELLINGS:
            return None
        matches = [bool(re.fullmatch(pattern, split_words(text))) for text in self._texts]
        return np.asarray(np.array(matches)[self.codes])

    @functools.cached_property
    def flags(self) -> np.ndarray | None:
        """The cells as booleans [N]."""
        if self.distinct_count <= _MAX_FLAG_SPELLINGS:
            with contextlib.suppress(*_PARSE_ERRORS):
                return np.asarray(cells.read_flags(self._values, self.name)[self.codes])
        return None

    @functools.cached_property
    def numbers(self) -> np.ndarray | None:
        """The cells as floats [N]. Percent signs are removed."""
        with contextlib.suppress(*_PARSE_ERRORS):
            if re.fullmatch(_NUMBER, self._first_text) and not re.search(_DATE, self._first_text):
                values = _replace_null_markers(self._values)
                if self._first_text.endswith("%"):
                    values = pc.replace_substring(values, "%", "")
                decimal = self._source.infer_number_format([self.position]).decimal
                numbers = cells.read_numbers(values, self.name, cells.NumberFormat(decimal))
                return np.asarray(numbers[self.codes])
        return None

    @functools.cached_property
    def dates(self) -> list[np.ndarray]:
        """The times [N] under each date convention that fits; empty for any other column."""
        with contextlib.suppress(*_PARSE_ERRORS):
            if re.search(_DATE, self._first_text) and len(self._first_text) < 40:
                values = _replace_null_markers(self._values)
                return [times[self.codes] for times in _parse_dates(values)]
        return []

    def has_true_value(self) -> bool:
        """Return whether the flag is set anywhere in the log, including outside the sample."""
        with contextlib.suppress(*_PARSE_ERRORS):
            for parse in self._source.iterate_chunks([self.position]):
                table = parse(False).table
                if len(table) and cells.read_flags(table.column(0), self.name).any():
                    return True
        return False


def _replace_null_markers(values: pa.ChunkedArray) -> pa.ChunkedArray:
    if not (pa.types.is_string(values.type) or pa.types.is_large_string(values.type)):
        return values
    words = pc.ascii_lower(pc.ascii_trim_whitespace(values))
    return pc.if_else(pc.is_in(words, pa.array(_NULL_MARKERS, values.type)), None, values)


def _parse_dates(values: pa.ChunkedArray) -> Iterator[np.ndarray]:
    """Also accept formats that `order` rejects, as they can still contradict the row order."""
    with contextlib.suppress(RowError):
        yield cells.read_order(values, "", cells.NumberFormat())
        return
    import pandas as pd

    texts, codes = cells.read_labels(values)
    for is_day_first in (False, True):
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
            strings = texts.view(pa.string()).to_pylist()
            times = pd.to_datetime(strings, dayfirst=is_day_first, utc=True)
            yield np.asarray((times - times.min()).total_seconds())[codes]


class Sample:
    """Up to `SAMPLE_ROWS` rows of a batch. Whole episodes are preferred, even if interleaved.

    Attributes:
        rows: The columns [N] that have a role.
        indices: Each row's index [N] in the batch.
        episodes: The episode codes [N]; all 0 without an episode column.
        is_flagged: The rows [N] that are done or truncated.
    """

    def __init__(self, encoder: LogEncoder, batch: Rows) -> None:
        self.columns = encoder.columns
        self.state_labels = encoder.codebooks["state"].vocabularies[0].values
        self._source = encoder.source
        self.indices = np.arange(min(len(batch["state"]), SAMPLE_ROWS))
        if "episode" in batch and len(batch["state"]) > SAMPLE_ROWS:
            episode_count = np.bincount(batch["episode"]).cumsum().searchsorted(SAMPLE_ROWS)
            is_selected = batch["episode"] < max(episode_count, _MIN_EPISODES)
            self.indices = np.flatnonzero(is_selected)[:SAMPLE_ROWS]
        self.rows = {role: column[self.indices] for role, column in batch.items()}
        self.size = len(self.indices)
        self.episodes = self.rows.get("episode", np.zeros(self.size, np.int32))
        all_false = np.zeros(self.size, bool)
        self.is_flagged = self.rows.get("done", all_false) | self.rows.get("truncated", all_false)

    @functools.cached_property
    def unused(self) -> list[UnusedColumn]:
        """The columns that have no role and are not in `ignore`."""
        positions = self.columns.unused_positions
        if not positions:
            return []
        chunk_indices, rows = np.divmod(self.rows["location"], CHUNK_STRIDE)
        chunk_starts = chunk_indices.searchsorted(range(1, chunk_indices[-1] + 1))
        table = self._source.read_rows(positions, np.split(rows, chunk_starts))
        columns = []
        for position, column in zip(positions, table.columns, strict=True):
            with contextlib.suppress(*_PARSE_ERRORS):  # lists and binary data fit no role
                columns.append(UnusedColumn(self._source, position, column))
        return columns

    def link_rows(
        self, groups: np.ndarray, times: np.ndarray | None, is_ending: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the index [N] of each row's predecessor in its group, or -1 if it has none.

        Args:
            groups: The group [N] of each row.
            times: The sort key [N] within a group. None keeps the file order.
            is_ending: The rows [N] that no row may follow. Defaults to `is_flagged`.
        """
        order = groups.argsort(kind="stable") if times is None else np.lexsort((times, groups))
        is_ending = self.is_flagged if is_ending is None else is_ending
        is_linked = (groups[order[1:]] == groups[order[:-1]]) & ~is_ending[order[:-1]]
        predecessors = np.full(self.size, -1)
        predecessors[order[1:]] = np.where(is_linked, order[:-1], -1)
        return predecessors

    @functools.cached_property
    def predecessors(self) -> np.ndarray:
        """Each row's predecessor [N] under the current roles, or -1."""
        return self.link_rows(self.episodes, self.rows.get("order"))

    @functools.cached_property
    def pair_codes(self) -> np.ndarray:
        """A code [N] for each row's state and action."""
        return combine_codes(self.rows["state"], self.rows["action"])

    def match_successors(self, predecessors: np.ndarray) -> np.ndarray:
        """Return the transitions [N] that begin in their predecessor's next state."""
        return np.asarray(
            (predecessors >= 0) & (self.rows["next_state"][predecessors] == self.rows["state"])
        )

    def score_links(self, predecessors: np.ndarray) -> np.ndarray:
        """Score how well each row's predecessor predicts its state [N], from 0 to 1."""
        if "next_state" in self.rows:
            return self.match_successors(predecessors).astype(float)
        return score_prediction(
            np.where(predecessors >= 0, self.pair_codes[predecessors] + 1, 0), self.rows["state"]
        )

    def compare_links(self, predecessors: np.ndarray, baseline: np.ndarray) -> int:
        """Return 1 if `predecessors` predicts states significantly better, -1 if worse, else 0."""
        gains = self.score_links(predecessors) - self.score_links(baseline)
        threshold = max(_MIN_SCORE_GAIN, _MIN_Z_SCORE * gains.std() / np.sqrt(self.size))
        return int(np.sign(gains.mean())) if abs(gains.mean()) > threshold else 0

    def compare_with_starts(self, predecessors: np.ndarray, is_tested: np.ndarray) -> int:
        """Return 1 if the tested rows resemble episode starts, -1 if they cannot be, else 0."""
        states = self.rows["state"]
        start_counts = np.bincount(states[predecessors < 0], minlength=states.max() + 1)
        is_start = start_counts[states] > 0
        # The Good-Turing estimate of the unseen start probability, padded for few episodes.
        unseen_fraction = ((start_counts == 1).sum() + 2) / (start_counts.sum() + 1)
        tested_fraction = is_start[is_tested].mean()
        if 1 - tested_fraction > unseen_fraction + 0.3:
            return -1
        is_other_start = is_start[(predecessors >= 0) & ~is_tested]
        other_fraction = (is_other_start.sum() + 1) / (len(is_other_start) + 2)
        is_significant = other_fraction ** is_tested.sum() < MAX_P_VALUE
        return int(
            tested_fraction > 0.9 and tested_fraction - other_fraction > 0.3 and is_significant
        )

    def estimate_match_rate(self, is_source: np.ndarray, is_target: np.ndarray) -> float:
        """Estimate how often a random source row's next state is a random target row's state."""
        successors = self.rows["next_state"][is_source]
        counts = np.bincount(
            self.rows["state"][is_target],
            minlength=max(successors.max(), self.rows["state"].max()) + 2,
        )
        return float(counts[successors].mean() / is_target.sum())  # MISSING indexes an extra 0

    def is_counter(self, values: np.ndarray) -> bool:
        """Return whether `values` [N] are consecutive within each episode, in some order."""
        strides = compute_strides(values, self.link_rows(self.episodes, values))
        return bool(len(strides) and (strides == 1).mean() > 0.9 and strides.all())

    def is_contiguous(self, groups: np.ndarray) -> bool:
        """Return whether the rows of each group [N] are adjacent in the log, up to an ending."""
        return bool((compute_strides(self.indices, self.link_rows(groups, None)) == 1).all())


def combine_codes(*columns: np.ndarray) -> np.ndarray:
    """Return consecutive codes [N] for the distinct rows of these integer columns [N]."""
    codes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        codes = np.unique((codes << 32) + column, return_inverse=True)[1]
    return codes


def score_prediction(keys: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the fraction [N] of the other rows with a row's key that also have its target."""
    joint_codes = combine_codes(keys, targets)
    return np.asarray(
        (np.bincount(joint_codes)[joint_codes] - 1) / np.maximum(np.bincount(keys)[keys] - 1, 1)
    )


def compute_strides(values: np.ndarray, predecessors: np.ndarray) -> np.ndarray:
    """Return each linked row's value minus its predecessor's [L], omitting NaN."""
    differences = (values - values[predecessors])[predecessors >= 0]
    return np.asarray(differences[~np.isnan(differences)])
