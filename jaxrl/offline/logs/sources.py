"""Opens a log's file or table as a sequence of chunks."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from jaxrl.formats.files import PathLike
from jaxrl.offline.logs.cells import NumberFormat, ParsedChunk, format_float_label
from jaxrl.offline.logs.columns import RoleSpecs
from jaxrl.offline.logs.delimited import ChunkParser, DelimitedSource

if TYPE_CHECKING:
    import pandas as pd

CHUNK_ROWS = 2**18
_ARCHIVE_MAGIC = (b"PK\3\4", b"\xd0\xcf\x11\xe0")
_PARQUET_MAGIC = b"PAR1"
_GZIP_MAGIC = b"\x1f\x8b"

# A path, a dict of columns, a list of records, or a table with the Arrow stream interface.
type LogInput = PathLike | Mapping[str, Any] | list[Any] | pd.DataFrame | pa.Table
type _Batch = pd.DataFrame | pa.Table | pa.RecordBatch


class ArrowSource:
    """A table in memory, or a Parquet file. It has the interface of `DelimitedSource`.

    Args:
        names: The names of the columns.
        read_batches: Yields the columns at some positions, in batches of rows.
        first_row_number: The number that errors give to the first row.
        row_labels: A DataFrame's index, which errors use in place of row numbers.
    """

    def __init__(
        self,
        names: Iterable[object],
        read_batches: Callable[[list[int]], Iterator[_Batch]],
        first_row_number: int = 0,
        row_labels: Sequence[object] | None = None,
    ) -> None:
        self.names = [str(name).strip() for name in names]
        self._read_batches = read_batches
        self._first_row_number = first_row_number
        self._row_labels = row_labels
        self._chunk_offsets = {0: 0}

    def infer_number_format(self, positions: list[int]) -> NumberFormat:
        return NumberFormat(".", is_certain=False)

    def iterate_chunks(self, positions: list[int]) -> Iterator[ChunkParser]:
        for index, batch in enumerate(self._read_batches(positions)):
            self._chunk_offsets[index + 1] = self._chunk_offsets[index] + len(batch)
            yield functools.partial(_parse_batch, batch)

    def read_rows(self, positions: list[int], rows_by_chunk: list[np.ndarray]) -> pa.Table:
        pairs = zip(rows_by_chunk, self._read_batches(positions), strict=False)
        tables = [_take_rows(batch, rows) for rows, batch in pairs if len(rows)]
        return pa.concat_tables(tables, promote_options="permissive")

    def describe_location(self, chunk_index: int, row: int) -> str:
        row += self._chunk_offsets[chunk_index]
        if self._row_labels is None:
            return f"row {row + self._first_row_number:,}"
        return f"row {self._row_labels[row]}"


type Source = DelimitedSource | ArrowSource


def describe_log(log: LogInput) -> str:
    """Return the name by which errors refer to `log`."""
    return os.fspath(log) if isinstance(log, str | os.PathLike) else "The log"


def open_log(log: LogInput, role_specs: RoleSpecs) -> Source:
    """Open `log`. The names in `role_specs` help to find the header of a text file."""
    if isinstance(log, str | os.PathLike):
        return _open_file(log, role_specs)
    if isinstance(log, Mapping | list):
        import pandas as pd

        return _open_table(pd.DataFrame(log))
    if not hasattr(log, "__arrow_c_stream__"):
        raise TypeError(
            f"log must be a path, a DataFrame or a Transition, not {type(log).__name__}."
        )
    return _open_table(log)


def _open_table(log: "pd.DataFrame | pa.Table") -> ArrowSource:
    offsets = range(0, len(log), CHUNK_ROWS)
    if hasattr(log, "iloc"):
        levels = [name for name in log.index.names if name and name not in log.columns]
        frame = log.reset_index(levels) if levels else log
        return ArrowSource(
            frame.columns,
            lambda positions: (frame.iloc[row : row + CHUNK_ROWS, positions] for row in offsets),
            row_labels=log.index,
        )
    table = pa.table(log)
    return ArrowSource(
        table.column_names,
        lambda positions: (table.select(positions).slice(row, CHUNK_ROWS) for row in offsets),
    )


def _open_file(path: PathLike, role_specs: RoleSpecs) -> Source:
    if Path(path).exists() and not (Path(path).is_file() or Path(path).is_dir()):
        raise ValueError("A log may be read twice, so it must be a file, and not a pipe.")
    with open(path, "rb") as file:
        magic = file.read(4)
    if magic in _ARCHIVE_MAGIC:
        raise ValueError("This is a workbook or an archive. Save the log as CSV or Parquet.")
    if magic != _PARQUET_MAGIC:
        compression = "gzip" if magic.startswith(_GZIP_MAGIC) else "detect"
        return DelimitedSource(path, compression, role_specs)
    import pyarrow.parquet

    names = pyarrow.parquet.read_schema(path).names

    def read_batches(positions: list[int]) -> Iterator[pa.RecordBatch]:
        columns = [names[position] for position in positions]
        with pyarrow.parquet.ParquetFile(path, pre_buffer=False) as parquet:
            yield from parquet.iter_batches(CHUNK_ROWS, columns=columns)

    return ArrowSource(names, read_batches, first_row_number=1)


def _take_rows(batch: _Batch, rows: np.ndarray) -> pa.Table:
    """Take rows of unused columns. A column that Arrow cannot convert or index becomes nulls."""
    columns = []
    for position in range(batch.shape[1]):
        try:
            if hasattr(batch, "iloc"):
                column = _convert_series(batch.iloc[rows, position])
            else:
                column = batch.column(position)
                is_view = pa.types.is_string_view(column.type)
                column = (column.cast(pa.string()) if is_view else column).take(rows)
        except (ValueError, pa.ArrowException):
            column = pa.nulls(len(rows))
        columns.append(column)
    return _build_table(columns)


def _parse_batch(batch: _Batch, deduplicate: bool) -> ParsedChunk:
    if not hasattr(batch, "iloc"):
        return ParsedChunk(pa.table(batch))
    return ParsedChunk(_build_table([_convert_series(series) for _, series in batch.items()]))


def _build_table(columns: list[pa.Array]) -> pa.Table:
    return pa.table(columns, names=list(map(str, range(len(columns)))))


def _convert_series(series: "pd.Series") -> pa.Array:
    """Convert to Arrow. Types that it cannot read, such as objects and intervals, become text."""
    if (categories := getattr(series.dtype, "categories", None)) is not None:
        return pa.array(series.cat.rename_categories(list(map(_format_object, categories))))
    series = series.sparse.to_dense() if hasattr(series, "sparse") else series
    if series.dtype.kind in "biufMm" or str(series.dtype).startswith(("str", "large_str")):
        return pa.array(series)
    return pa.array(series.astype(object).map(_format_object, na_action="ignore"))


def _format_object(cell: object) -> str:
    return format_float_label(float(cell)) if isinstance(cell, float) else str(cell)
