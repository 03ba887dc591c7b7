"""Reads delimited text files, plain or compressed, in blocks of whole rows."""

import codecs
import contextlib
import csv
import functools
import io
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from jaxrl.formats.files import PathLike, decode_text
from jaxrl.offline.logs.cells import NumberFormat, ParsedChunk, RowError, infer_number_format
from jaxrl.offline.logs.columns import RoleSpecs, score_header

BLOCK_BYTES = 2**22
MAX_ROW_BYTES = 2**20
_DELIMITERS = ",;\t|"
_MAX_HEADER_SEARCH_LINES = 100
# The decimal mark is inferred from this many lines.
_SAMPLE_LINES = 2000
# The search for the header stops at a line with this many recognised names.
_SUFFICIENT_HEADER_SCORE = 4

# Parses one chunk. Its argument says whether it may deduplicate the rows.
type ChunkParser = Callable[[bool], ParsedChunk]


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    line_count: int  # including the lines above it


class DelimitedSource:
    """A CSV or similar file. Its bytes are not decoded until they have been reduced to labels.

    Attributes:
        names: The names of the columns.
    """

    def __init__(self, path: PathLike, compression: str | None, role_specs: RoleSpecs) -> None:
        self._path = path
        self._compression = compression
        lines = next(self._iterate_raw_blocks(), b"")[:MAX_ROW_BYTES].splitlines(keepends=True)
        if not any(line.strip() for line in lines):
            raise ValueError("The file is empty.")
        if b"\0" in lines[0]:
            raise ValueError("This is not text in UTF-8, Windows-1252 or UTF-16 with a BOM.")
        self.names, self._delimiter, self._header_lines = _find_header(lines, role_specs)
        self._header_bytes = sum(map(len, lines[: self._header_lines]))
        self._has_repeated_lines = True
        texts = (line.decode("latin_1") for line in lines[self._header_lines :][:_SAMPLE_LINES])
        self._sample_rows = []
        with contextlib.suppress(csv.Error):  # reported later, with its line number
            for row in csv.reader(texts, delimiter=self._delimiter):
                if "".join(row).strip():
                    self._sample_rows.append(row)
        self._column_count = len(self.names)
        if self._sample_rows:
            # A trailing delimiter may be on every row but not on the header, or the reverse.
            first_row = self._sample_rows[0]
            has_extra_cells = "".join(first_row[len(self.names) :]).strip()
            if not has_extra_cells and not any(self.names[len(first_row) :]):
                self._column_count = len(first_row)

    def infer_number_format(self, positions: list[int]) -> NumberFormat:
        """Infer the decimal mark of the columns at `positions`."""
        cells = {
            row[position].strip()
            for row in self._sample_rows
            for position in positions
            if position < len(row)
        }
        return infer_number_format(cells, self._delimiter)

    def iterate_chunks(self, positions: list[int]) -> Iterator[ChunkParser]:
        """Yield, for each chunk, a function that parses its columns at `positions`."""
        blocks = self._iterate_row_blocks()
        return (functools.partial(self._parse_chunk, block, positions) for block in blocks)

    def read_rows(self, positions: list[int], rows_by_chunk: list[np.ndarray]) -> pa.Table:
        """Read the columns at `positions`, for some rows of each of the first chunks."""
        pairs = zip(rows_by_chunk, self._iterate_row_blocks(), strict=False)
        return pa.concat_tables(
            self._parse_table(block, positions).take(rows) for rows, block in pairs if len(rows)
        )

    def describe_location(self, chunk_index: int, row: int) -> str:
        """Return the line on which a row of a chunk begins, as in "line 12"."""
        blocks = self._iterate_row_blocks()
        line = self._header_lines
        for block in itertools.islice(blocks, chunk_index):
            line += block.count(b"\n") + block.count(b"\r") - block.count(b"\r\n")
        records = itertools.islice(self._iterate_records(next(blocks)), row, None)
        offset, _ = next(records, (0, None))
        return f"line {line + offset + 1:,}"

    def _iterate_raw_blocks(self) -> Iterator[bytes]:
        with pa.input_stream(self._path, self._compression) as stream:
            is_utf16 = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with pa.input_stream(self._path, self._compression) as raw:
            stream = pa.transcoding_input_stream(raw, "utf-16", "utf-8") if is_utf16 else raw
            yield from iter(lambda: stream.read(BLOCK_BYTES), b"")

    def _iterate_row_blocks(self) -> Iterator[bytes]:
        """Yield the data below the header, in blocks that end at row boundaries."""
        remainder = b""
        skipped_bytes = self._header_bytes
        for block in self._iterate_raw_blocks():
            block = block[skipped_bytes:]
            skipped_bytes = 0
            end = _find_last_row_end(block, remainder.count(b'"'))
            partial_row_bytes = len(block) - end if end else len(remainder) + len(block)
            if partial_row_bytes > MAX_ROW_BYTES:
                raise ValueError(f"A row is longer than the limit of {MAX_ROW_BYTES:,} bytes.")
            if end:
                yield b"".join((remainder, memoryview(block)[:end]))
            remainder = block[end:] if end else remainder + block
        if remainder:
            yield remainder

    def _iterate_records(self, block: bytes) -> Iterator[tuple[int, list[str]]]:
        """Yield the line offset and the cells of each row that Arrow does not skip."""
        text = io.StringIO(block.decode("latin_1"), newline="")
        reader = csv.reader(text, delimiter=self._delimiter)
        line = 0
        try:
            for cells in reader:
                if len(cells) == self._column_count or any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num
        except csv.Error:  # a cell exceeds the field size limit
            yield line, ["\n"]

    def _parse_chunk(self, block: bytes, positions: list[int], deduplicate: bool) -> ParsedChunk:
        """Parse repeated lines only once. Most logs with few distinct rewards have many."""
        if deduplicate and self._has_repeated_lines and block.endswith(b"\n") and b'"' not in block:
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1
            buffers = [None, pa.py_buffer(np.append(0, ends).astype(np.int32)), pa.py_buffer(block)]
            lines = pa.Array.from_buffers(pa.binary(), len(ends), buffers).dictionary_encode()
            self._has_repeated_lines = len(lines.dictionary) < len(lines) / 3
            if self._has_repeated_lines:
                table = self._parse_table(_join_lines(lines.dictionary), positions)
                if len(table) == len(lines.dictionary):
                    return ParsedChunk(table, lines.indices.to_numpy())
        return ParsedChunk(self._parse_table(block, positions))

    def _parse_table(self, block: bytes, positions: list[int]) -> pa.Table:
        has_quotes = b'"' in block
        if has_quotes and block.count(b'"') % 2:
            self._validate_records(block)
        try:
            table = self._read_with_arrow(block, positions, has_quotes)
            if has_quotes and len(table) < block.count(b"\n"):
                self._validate_records(block)
            return table
        except pa.ArrowInvalid:
            self._validate_records(block)
        # Arrow also rejects blank rows with a different number of cells, so remove those.
        text = io.StringIO(newline="")
        writer = csv.writer(text, delimiter=self._delimiter)
        writer.writerows(cells for _, cells in self._iterate_records(block))
        block = text.getvalue().encode("latin_1") or b"\n"
        return self._read_with_arrow(block, positions, has_quotes)

    def _read_with_arrow(self, block: bytes, positions: list[int], has_quotes: bool) -> pa.Table:
        column_names = [str(position) for position in range(self._column_count)]
        column_types = {str(position): pa.string() for position in positions}
        return pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                column_names=column_names, use_threads=False, block_size=MAX_ROW_BYTES
            ),
            pyarrow.csv.ParseOptions(delimiter=self._delimiter, newlines_in_values=has_quotes),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=column_types, include_columns=list(column_types)
            ),
        )

    def _validate_records(self, block: bytes) -> None:
        """Raise a `RowError` for an unclosed quotation mark or a wrong number of cells."""
        for row, (_, cells) in enumerate(self._iterate_records(block)):
            # Unlike a multi-line note, a cell with an unclosed quotation mark contains whole rows.
            contains_rows = any(
                line.count(self._delimiter) == self._column_count - 1
                for cell in cells
                for line in cell.splitlines()[1:]
            )
            if contains_rows or cells == ["\n"]:
                raise RowError(row, "a quotation mark is not closed")
            if len(cells) != self._column_count:
                message = f"the row has {len(cells)} cells, and the header {self._column_count}"
                raise RowError(row, message)


def _find_header(lines: list[bytes], role_specs: RoleSpecs) -> _Header:
    """Find the first line and delimiter with the most recognised names, and then most cells."""
    best_header = _Header([], "", 0)
    best_score = -1
    best_cell_count = 0
    for line_count, text in enumerate(map(decode_text, lines[:_MAX_HEADER_SEARCH_LINES]), 1):
        for delimiter in _DELIMITERS:
            names = _split_line(text, delimiter)
            cell_count = min(sum(map(bool, names)), 3)
            score = score_header(names, role_specs) if cell_count > 1 else 0
            if (score, cell_count) > (best_score, best_cell_count):
                best_header = _Header(names, delimiter, line_count)
                best_score = score
                best_cell_count = cell_count
        if best_score >= _SUFFICIENT_HEADER_SCORE:
            break
    return best_header


def _join_lines(lines: pa.Array) -> bytes:
    _, offsets, data = lines.buffers()
    return bytes(data[: np.frombuffer(offsets, np.int32)[len(lines)]])


def _split_line(line: str, delimiter: str) -> list[str]:
    line = line.rstrip("\r\n")[: csv.field_size_limit()].replace("\r", " ").replace("\n", " ")
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]


def _find_last_row_end(block: bytes, quote_count: int) -> int:
    """Return the offset after the last unquoted line break. `quote_count` precede the block."""
    newline = b"\n" if b"\n" in block else b"\r"
    last_line_end = block.rfind(newline, 0, len(block) - (newline == b"\r")) + 1
    end = last_line_end
    quote_count += block.count(b'"', 0, end) if b'"' in block else 0
    while quote_count % 2 and end and len(block) - end < MAX_ROW_BYTES // 2:
        line_start = block.rfind(newline, 0, end - 1) + 1
        quote_count -= block.count(b'"', line_start, end)
        end = line_start
    # An unpaired quotation mark, as in 5", does not open a quoted cell.
    return last_line_end if quote_count % 2 else end
