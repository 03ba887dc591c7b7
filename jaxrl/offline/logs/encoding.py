"""Converts a log's rows to batches of numeric arrays, with an integer code for each label."""

import collections
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl.offline.logs import cells
from jaxrl.offline.logs.cells import Labels, NumberFormat, RowError
from jaxrl.offline.logs.codebook import Codebook
from jaxrl.offline.logs.columns import Columns
from jaxrl.offline.logs.delimited import ChunkParser
from jaxrl.offline.logs.sources import Source
from jaxrl.runtime.resources import get_core_count
from jaxrl.runtime.validation import require_memory

# The columns [N] by role, and "location": `chunk_index * CHUNK_STRIDE + row`.
type Rows = dict[str, np.ndarray]
# A mask [N], or a scalar False, which avoids an allocation in the common case.
type _Mask = np.ndarray | np.bool_

CHUNK_STRIDE = 2**32
# The code of an empty cell.
MISSING = -1

_LABEL_ROLES = ("state", "next_state", "action", "episode")
_FLAG_ROLES = ("done", "truncated")
_OPTIONAL_ROLES = ("done", "truncated", "count", "episode", "order")
_MAX_THREADS = 8
_MAX_COUNT = 2**40
# The peak memory for one row of a batch, including copies and sorting.
_BYTES_PER_ROW = 160
# Smaller batches skip the check of free memory.
_MAX_UNCHECKED_ROWS = 2**21


class LogError(ValueError):
    """An error at a line or row of a log."""

    def __init__(self, location: str, message: str) -> None:
        super().__init__(f"{location}: {message}.")


class _LabelColumns(NamedTuple):
    """The columns of one role, and the rows in which any of them is empty."""

    fields: list[Labels]
    is_empty: _Mask


class _Chunk(NamedTuple):
    """Parsed cells by role. The codes of `labels` are local to the chunk."""

    locations: np.ndarray
    labels: dict[str, _LabelColumns]
    values: dict[str, np.ndarray]


class LogEncoder:
    """Parses a source's chunks in parallel, and assigns label codes in row order.

    Attributes:
        codebooks: The codes of each role that has labels. States and next states share one.
    """

    def __init__(self, source: Source, columns: Columns, decimal: str | None) -> None:
        self.source = source
        self.columns = columns
        roles = columns.roles
        self.codebooks = {role: Codebook(len(roles.get(role, ()))) for role in _LABEL_ROLES}
        self.codebooks["next_state"] = self.codebooks["state"]
        self._positions = sorted(set().union(*roles.values()))
        numeric_positions = roles.get("reward", []) + roles.get("count", [])
        self._number_format = (
            NumberFormat(decimal) if decimal else source.infer_number_format(numeric_positions)
        )

    def raise_row_error(self, location: int, message: str) -> NoReturn:
        """Raise a `LogError` that names the line or row at `location`."""
        chunk_index, row = divmod(int(location), CHUNK_STRIDE)
        raise LogError(self.source.describe_location(chunk_index, row), message) from None

    def iterate_batches(self, get_min_rows: Callable[[], float]) -> Iterator[Rows]:
        """Yield batches in file order. All but the last have at least `get_min_rows()` rows."""
        pending = []
        row_count = 0
        for chunk in filter(None, self._iterate_chunks()):
            pending.append(chunk)
            row_count += len(chunk.locations)
            if row_count > _MAX_UNCHECKED_ROWS:
                purpose = f"Holding {row_count:,} rows"
                require_memory(_BYTES_PER_ROW * row_count, purpose, "Sort the log by time.")
            if row_count >= get_min_rows():
                yield self._merge_chunks(pending)
                pending = []
                row_count = 0
        if pending:
            yield self._merge_chunks(pending)

    def _iterate_chunks(self) -> Iterator[_Chunk | None]:
        thread_count = min(get_core_count(), _MAX_THREADS)
        with ThreadPoolExecutor(thread_count) as pool:
            futures: collections.deque[Future[_Chunk | None]] = collections.deque()
            for index, parse in enumerate(self.source.iterate_chunks(self._positions)):
                futures.append(pool.submit(self._read_chunk, index, parse))
                if len(futures) > 2 * thread_count + 2:
                    yield futures.popleft().result()
            while futures:
                yield futures.popleft().result()

    def _merge_chunks(self, chunks: list[_Chunk]) -> Rows:
        """Concatenate `chunks`, and replace their local label codes with global ones."""
        rows: Rows = {}
        for roles in (["state", "next_state"], ["action"], ["episode"]):
            present_roles = [role for role in roles if role in chunks[0].labels]
            fields = [chunk.labels[role].fields for role in present_roles for chunk in chunks]
            codes = iter(self.codebooks[roles[0]].encode_chunks(fields))
            for role in present_roles:
                rows[role] = np.concatenate(
                    [_mark_missing(next(codes), chunk.labels[role].is_empty) for chunk in chunks]
                )
        for role in chunks[0].values:
            rows[role] = np.concatenate([chunk.values[role] for chunk in chunks])
        rows["location"] = np.concatenate([chunk.locations for chunk in chunks])
        rows.setdefault("action", np.zeros(len(rows["state"]), np.int32))
        return rows

    def _read_chunk(
        self, index: int, parse: ChunkParser, deduplicate: bool = True
    ) -> _Chunk | None:
        """Parse and validate one chunk. Return None if all of its rows are blank."""
        offset = index * CHUNK_STRIDE
        try:
            table, row_indices = parse(deduplicate)
            row_count = len(table if row_indices is None else row_indices)
            locations = np.arange(offset, offset + row_count)
            chunk = self._read_cells(table, locations[: len(table)])
        except RowError as error:
            if deduplicate:  # the row index may refer to the deduplicated table
                return self._read_chunk(index, parse, deduplicate=False)
            self.raise_row_error(offset + error.row, error.message)
        if row_indices is None:
            return chunk
        if chunk is None or len(chunk.locations) < len(table):  # some rows are blank
            return self._read_chunk(index, parse, deduplicate=False)
        return _expand_rows(chunk, row_indices.astype(np.intp), locations)

    def _read_cells(self, table: pa.Table, locations: np.ndarray) -> _Chunk | None:
        if not len(table):
            return None
        chunk = _Chunk(locations, {}, {})
        empty_masks: dict[str, _Mask] = {}
        columns_by_role = {
            role: [table.column(self._positions.index(position)) for position in positions]
            for role, positions in self.columns.roles.items()
        }
        state_columns = columns_by_role.pop("state")
        for role, columns in {"state": state_columns, **columns_by_role}.items():
            if role not in _LABEL_ROLES:
                chunk.values[role] = self._read_values(role, columns[0])
                if role not in _FLAG_ROLES:
                    empty_masks[role] = np.isnan(chunk.values[role])
                continue
            if any(pa.types.is_nested(column.type) for column in columns):
                raise ValueError(f"The {role} column contains lists. Give each element a column.")
            if role == "next_state":
                state_fields = chunk.labels["state"].fields
                fields = list(map(cells.read_successors, columns, state_columns, state_fields))
            else:
                fields = list(map(cells.read_labels, columns))
            empty_masks[role] = np.False_
            for field in fields:
                empty_masks[role] = empty_masks[role] | field.find_empty_cells()
            chunk.labels[role] = _LabelColumns(fields, empty_masks[role])
        if empty_masks["state"].any() and (is_blank := _find_blank_rows(table)).any():
            rows = np.flatnonzero(~is_blank)
            try:
                return self._read_cells(table.take(rows), locations[rows])
            except RowError as error:
                raise RowError(rows[error.row], error.message) from None
        is_final = _find_final_rows(chunk)
        self._validate_chunk(chunk, empty_masks, is_final)
        if "reward" in chunk.values and (is_final.any() or self.columns.is_cost):
            sign = -1 if self.columns.is_cost else 1
            chunk.values["reward"] = np.nan_to_num(chunk.values["reward"]) * sign
        return chunk

    def _read_values(self, role: str, column: pa.ChunkedArray) -> np.ndarray:
        try:
            if role in _FLAG_ROLES:
                return cells.read_flags(column, role)
            read_column = cells.read_order if role == "order" else cells.read_numbers
            return read_column(column, f"the {role}", self._number_format)
        except RowError as error:
            raise RowError(error.row, error.message + self._describe_match(role)) from None

    def _describe_match(self, role: str) -> str:
        """For an error in an optional role that was inferred, name its column and the remedy."""
        if role not in _OPTIONAL_ROLES or not self.columns.is_inferred(role):
            return ""
        name = self.columns.get_name(role)
        return (
            f". The column {name!r} was matched to {role} by its name; if that is wrong, set "
            f"ignore=[{name!r}]"
        )

    def _validate_chunk(
        self, chunk: _Chunk, empty_masks: dict[str, _Mask], is_final: _Mask
    ) -> None:
        """Raise the `RowError` of the first invalid row, if there is one."""
        # Only the end of an episode may have empty cells.
        may_be_empty = {
            "next_state": chunk.values.get("done", np.False_),
            "action": is_final,
            "reward": is_final,
        }
        errors = []
        for role, is_empty in empty_masks.items():
            if (
                is_empty.any()
                and (is_invalid := is_empty & ~may_be_empty.get(role, np.False_)).any()
            ):
                message = f"the {role.replace('_', ' ')} is missing{self._describe_match(role)}"
                errors.append(RowError(is_invalid.argmax(), message))
        if "count" in chunk.values:
            errors += self._find_count_errors(np.nan_to_num(chunk.values["count"]))
        elif "reward" not in chunk.values:  # no numeric column would fail on a second header
            texts, codes = chunk.labels["state"].fields[0]
            name = self.columns.names[self.columns.roles["state"][0]]
            if len(name) > 2 and (code := pc.index(texts, name.encode()).as_py()) >= 0:
                errors.append(RowError((codes == code).argmax(), "the header is repeated"))
        if errors:
            raise min(errors, key=lambda error: error.row)

    def _find_count_errors(self, counts: np.ndarray) -> Iterator[RowError]:
        if (is_invalid := (counts < 0) | (counts > _MAX_COUNT) | (counts % 1 != 0)).any():
            row = is_invalid.argmax()
            message = f"the count is {counts[row]:g}, and not an integer from 0 to {_MAX_COUNT:.0e}"
            yield RowError(row, message + self._describe_match("count"))
        name = self.columns.get_name("count")
        is_ambiguous = name in ("n", "N") and self.columns.is_inferred("count")
        if is_ambiguous and len(counts) > 3 and (np.diff(counts) == 1).all():
            yield RowError(
                0, f"{name} numbers the rows, so set count=False, or name it with count="
            )


def _find_blank_rows(table: pa.Table) -> np.ndarray:
    is_blank = np.ones(len(table), bool)
    for column in table.columns:
        is_blank &= cells.read_labels(column).find_empty_cells()
    return is_blank


def _find_final_rows(chunk: _Chunk) -> _Mask:
    """In a log of steps, find the rows without an action, which give an episode's final state."""
    if "next_state" in chunk.labels or "action" not in chunk.labels:
        return np.False_
    fields, is_final = chunk.labels["action"]
    if is_final.any():
        for field in fields:
            is_final = is_final & field.find_empty_cells()
    return is_final


def _mark_missing(codes: np.ndarray, is_empty: _Mask) -> np.ndarray:
    return np.where(is_empty, MISSING, codes) if is_empty.any() else codes


def _expand_rows(chunk: _Chunk, row_indices: np.ndarray, locations: np.ndarray) -> _Chunk:
    """Undo the deduplication of a chunk's rows."""

    def expand_array(array: np.ndarray) -> np.ndarray:
        return array.take(row_indices, mode="clip")

    labels = {
        role: _LabelColumns(
            [Labels(field.texts, expand_array(field.codes)) for field in fields],
            expand_array(is_empty) if is_empty.any() else is_empty,
        )
        for role, (fields, is_empty) in chunk.labels.items()
    }
    values = {role: expand_array(column) for role, column in chunk.values.items()}
    return _Chunk(locations, labels, values)
