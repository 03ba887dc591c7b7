"""Parses a log's cells as labels, numbers, flags and times. Types are never inferred from text."""

import re
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxrl.formats.files import decode_text

_TRUE = ("1", "1.0", "1,0", "true", "t", "yes", "y", "wahr", "vrai", "verdadero", "ja", "oui")
_FALSE = ("0", "0.0", "0,0", "false", "f", "no", "n", "falsch", "faux", "falso", "nein", "non", "")
_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_CURRENCY = r"(\$|\xe2\x82\xac|\xc2\xa3)"
# In 1.234, the separator may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec"
# Substitutions that convert dates to ISO 8601. Dates with points always begin with the day. Dates
# with slashes are unambiguous only if they begin with the year.
_DATE_SUBSTITUTIONS = (
    *(
        (rf"(?i)^(\d\d?)[ -]{month}[a-z]*[ -](\d{{4}})", rf"\2-{number}-\1")
        for number, month in enumerate(_MONTHS.split(), 1)
    ),
    (r"^(\d\d?)\.(\d\d?)\.(\d{4})", r"\3-\2-\1"),
    (r"^(\d{4})(\d\d)(\d\d)T(\d\d)(\d\d)(\d\d)", r"\1-\2-\3T\4:\5:\6"),
    (r"^(\d{4})/(\d\d?)/", r"\1-\2-"),
    *[(r"^(\d{4}(?:-\d\d)?)-(\d)\b", r"\1-0\2")] * 2,
)
# Line separators, direction marks and zero-width spaces.
_INVISIBLE = "\x85\u2028\u2029\u200e\u200f\u200b\u2060\ufeff"
# Typographic spaces, Latin ligatures, and full-width and half-width forms.
_VARIANT_FORMS = re.compile(r"[\xa0\u2000-\u200a\u202f\u205f\u3000\ufb00-\ufb06\uff01-\uffee]")
# Sums of squares must not overflow.
_MAX_MAGNITUDE = 1e100


class RowError(Exception):
    """An error in one row of a chunk. The source converts `row` to a line number."""

    def __init__(self, row: int, message: str) -> None:
        self.row = int(row)
        self.message = message


class ParsedChunk(NamedTuple):
    """The rows of one chunk of a log.

    Attributes:
        table: All rows or, if the chunk was deduplicated, the distinct rows.
        row_indices: For a deduplicated chunk, each row's index [N] in `table`.
    """

    table: pa.Table
    row_indices: np.ndarray | None = None


class Labels(NamedTuple):
    """A dictionary-encoded column: `codes` [N] index `texts`."""

    texts: pa.Array
    codes: np.ndarray

    def find_empty_cells(self) -> np.ndarray | np.bool_:
        """Return a mask [N], or a scalar False if no cell is empty."""
        is_empty = pc.binary_length(self.texts).to_numpy() == 0
        return is_empty[self.codes] if is_empty.any() else np.False_


class NumberFormat(NamedTuple):
    """The `decimal` mark, and whether it is known or is only the more likely one."""

    decimal: str = "."
    is_certain: bool = True


def infer_number_format(samples: Iterable[str], delimiter: str) -> NumberFormat:
    """Infer the decimal mark from sample cells or, if they are ambiguous, from `delimiter`."""
    marks = {
        match[1]
        for text in (re.sub(r"^\D+|\D+$", "", sample) for sample in samples)
        if (match := re.fullmatch(r"[\d.,\s]*([.,])\d+(e[-+]?\d+)?", text.lower()))
        and not re.fullmatch(_AMBIGUOUS_NUMBER, text)
        and text.count(match[1]) == 1
    }
    if len(marks) == 1:
        return NumberFormat(marks.pop())
    return NumberFormat("," if delimiter == ";" else ".", is_certain=False)


def read_labels(column: pa.ChunkedArray) -> Labels:
    """Read each cell as trimmed, normalised UTF-8. A null becomes the empty label."""
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_string(column.type) and (characters := _read_single_bytes(column)) is not None:
        minimum = characters.min()
        texts = [bytes([character]) for character in range(minimum, int(characters.max()) + 1)]
        # A narrow range of ASCII characters, such as digits, needs no hashing.
        if len(texts) <= 10 and b" " < min(texts) <= max(texts) < b"\x80":
            return Labels(pa.array(texts), characters - minimum)
    encoded = column.dictionary_encode(null_encoding="encode")
    texts = encoded.chunks[-1].dictionary
    if pa.types.is_boolean(texts.type):
        texts = pc.if_else(texts, "True", "False")
    elif pa.types.is_floating(texts.type):  # pandas stores integers with missing values as floats
        texts = pa.array([format_float_label(number) for number in texts.to_pylist()], pa.string())
    texts = pc.ascii_trim_whitespace(texts.cast(pa.string()).fill_null(""))
    codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
    return Labels(_normalise_texts(texts).view(pa.binary()), codes)


def decode_labels(labels: list[bytes]) -> list[str]:
    """Decode all labels in one call, so that they share one detected encoding."""
    strings = decode_text(b"\0".join([b"", *labels])).split("\0")[1:]
    if len(strings) != len(labels):
        raise ValueError("A label contains a NUL character.") from None
    return strings


def _normalise_texts(texts: pa.Array) -> pa.Array:
    """Apply Unicode NFC, and NFKC to `_VARIANT_FORMS` only: full NFKC would merge x² with x2."""
    if np.frombuffer(texts.buffers()[2] or b"", np.uint8).max(initial=0) < 0x80:
        return texts
    try:
        strings = texts.to_pylist()
    except UnicodeDecodeError:
        strings = decode_labels(texts.view(pa.binary()).to_pylist())
    strings = [
        _VARIANT_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), string)
        for string in strings
    ]
    texts = pa.array([unicodedata.normalize("NFC", string) for string in strings], pa.string())
    return pc.replace_substring_regex(texts, rf"^[\s{_INVISIBLE}]+|[\s{_INVISIBLE}]+$", "")


def read_successors(
    column: pa.ChunkedArray, state_column: pa.ChunkedArray, state_labels: Labels
) -> Labels:
    """Read next states as `read_labels` does, reusing the labels of the state column.

    pandas writes integers with ".0" if their column has missing values. That suffix is removed
    if all states are integers.
    """
    labels = _read_shifted_labels(column, state_column, state_labels)
    has_suffix = re.fullmatch(rb"(-?\d+\.0)?", labels.texts[int(labels.codes[0])].as_py())
    if has_suffix and pc.all(pc.match_substring_regex(state_labels.texts, r"^(-?\d+)?$")).as_py():
        texts = pc.replace_substring_regex(labels.texts, r"^(-?\d+)\.0$", r"\1")
        return Labels(texts, labels.codes)
    return labels


def _read_shifted_labels(
    column: pa.ChunkedArray, state_column: pa.ChunkedArray, state_labels: Labels
) -> Labels:
    """Hash only the cells that differ from the next row's state, as comparing is faster."""
    is_comparable = pa.types.is_string(column.type) and column.type == state_column.type
    if not is_comparable or len(column) < 2:
        return read_labels(column)
    differs = pc.not_equal(column[:-1], state_column[1:]).fill_null(True).combine_chunks()
    rows = np.append(pc.indices_nonzero(differs).to_numpy().astype(int), len(column) - 1)
    if len(rows) > len(column) // 4:
        return read_labels(column)
    other_labels = read_labels(_take_sorted_rows(column, rows))
    codes = np.roll(state_labels.codes, -1).astype(np.int32)
    codes[rows] = other_labels.codes.astype(np.int32) + len(state_labels.texts)
    return Labels(pa.concat_arrays([state_labels.texts, other_labels.texts]), codes)


def _take_sorted_rows(column: pa.ChunkedArray, rows: np.ndarray) -> pa.ChunkedArray:
    """Take ascending `rows` from each chunk, as Arrow's `take` first copies the whole column."""
    offsets = np.cumsum([0, *map(len, column.chunks)])
    rows_by_chunk = np.split(rows, rows.searchsorted(offsets[1:-1]))
    parts = zip(column.chunks, rows_by_chunk, offsets, strict=False)
    return pa.chunked_array([chunk.take(indices - offset) for chunk, indices, offset in parts])


def _read_single_bytes(column: pa.ChunkedArray) -> np.ndarray | None:
    """Return the cells as bytes [N], or None unless each cell is exactly one byte long."""
    parts = []
    for chunk in column.chunks:
        _, offset_buffer, data = chunk.buffers()
        offsets = np.frombuffer(offset_buffer, np.int32, len(chunk) + 1, 4 * chunk.offset)
        has_byte_per_cell = offsets[-1] - offsets[0] == len(chunk) and not chunk.null_count
        if not (has_byte_per_cell and (offsets[1:] > offsets[:-1]).all()):
            return None
        parts.append(np.frombuffer(data, np.uint8, len(chunk), offsets[0]))
    return np.concatenate(parts)


def format_float_label(number: float | None) -> str:
    """Format a float as a label: an integer has no fraction, and None or NaN is empty."""
    if number is None or number != number:
        return ""
    return str(int(number)) if number.is_integer() else repr(number)


def read_flags(column: pa.ChunkedArray, name: str) -> np.ndarray:
    """Read booleans [N]. An empty cell is false. Errors call the column `name`."""
    texts, codes = read_labels(column)
    words = pc.ascii_lower(texts.view(pa.string()))
    is_known = pc.is_in(words, pa.array(_TRUE + _FALSE)).to_numpy(zero_copy_only=False)
    _validate_cells(is_known[codes], column, name, "which is neither true nor false")
    return np.asarray(pc.is_in(words, pa.array(_TRUE)).to_numpy(zero_copy_only=False)[codes])


def read_numbers(column: pa.ChunkedArray, name: str, number_format: NumberFormat) -> np.ndarray:
    """Read finite floats [N]. An empty cell is NaN. Errors call the column `name`."""
    if pa.types.is_temporal(column.type):
        raise RowError(0, f"{name} is a time, not a number")
    is_text = not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type))
    if is_text and number_format.decimal != ".":
        return _read_formatted_numbers(column, name, number_format)
    try:
        numbers = column.cast(pa.float64(), safe=False).to_numpy()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return _read_formatted_numbers(column, name, number_format)
    if not (numbers.min() >= -_MAX_MAGNITUDE and numbers.max() <= _MAX_MAGNITUDE):
        is_valid = (abs(numbers) <= _MAX_MAGNITUDE) | (np.isnan(numbers) & (not is_text))
        _validate_cells(is_valid, column, name, f"and not a number up to {_MAX_MAGNITUDE:g}")
    return np.asarray(numbers)


def _read_formatted_numbers(
    column: pa.ChunkedArray, name: str, number_format: NumberFormat
) -> np.ndarray:
    """Read numbers that have decimal commas, digit groups, currency signs or padding."""
    texts, codes = read_labels(column)
    texts = pc.replace_substring_regex(texts, r"[ '](\d{3})", r"\1")
    # A spreadsheet's accounting format writes 0 as a dash beside the currency.
    texts = pc.replace_substring_regex(texts, rf"^(- *{_CURRENCY}|{_CURRENCY} *-)$", "0")
    texts = pc.replace_substring_regex(texts, rf" ?{_CURRENCY} ?", "")
    texts = pc.replace_substring(texts, "\u2212".encode(), "-")
    texts = pc.replace_substring_regex(texts, r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$", r"-\1\2")

    def match_texts(pattern: str) -> np.ndarray:
        return np.asarray(pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False))

    decimal = number_format.decimal
    separator = ".,".replace(decimal, "")
    is_grouped = match_texts(rf"^[-+]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+([{decimal}]\d*)?$")
    if number_format.is_certain:
        is_invalid = match_texts(rf"^[-+]?\d*[{separator}]\d+$") & ~is_grouped
        reason = f"but the decimal mark is {decimal!r}"
    else:
        is_invalid = is_grouped & match_texts(f"^{_AMBIGUOUS_NUMBER}$")
        reason = "which could be thousands or a fraction: give decimal='.' or ','"
    _validate_cells(~is_invalid[codes], column, name, reason)
    texts = pc.if_else(is_grouped, pc.replace_substring(texts, separator, ""), texts)
    texts = pc.replace_substring(texts, ",", ".")
    is_empty = match_texts("^$")
    reason = "not a number"
    if not number_format.is_certain and match_texts(r"^[-+]?\d+(\.\d+){2,}$").any():
        reason += f". If {separator!r} is the decimal mark, give decimal={separator!r}"
    _validate_cells((match_texts(_NUMBER) | is_empty)[codes], column, name, reason)
    numbers = pc.if_else(is_empty, b"nan", texts).view(pa.string()).cast(pa.float64()).to_numpy()
    reason = f"and not a number up to {_MAX_MAGNITUDE:g}"
    _validate_cells(~(abs(numbers) > _MAX_MAGNITUDE)[codes], column, name, reason)
    return np.asarray(numbers[codes])


def read_order(column: pa.ChunkedArray, name: str, number_format: NumberFormat) -> np.ndarray:
    """Read sort keys [N] from numbers or times. Times are in microseconds; an empty cell is NaN."""
    if pa.types.is_date(column.type) or pa.types.is_timestamp(column.type):
        return _convert_to_microseconds(column.cast(pa.timestamp("us"), safe=False))
    if pa.types.is_temporal(column.type):
        return _convert_to_microseconds(
            column.cast(pa.time64("us")) if pa.types.is_time(column.type) else column
        )
    try:
        return read_numbers(column, name, number_format)
    except RowError as error:
        row = error.row
    texts, codes = read_labels(column)
    for pattern, replacement in _DATE_SUBSTITUTIONS:
        texts = pc.replace_substring_regex(texts, pattern, replacement)
    texts = pc.if_else(pc.equal(texts, b""), None, texts).view(pa.string())
    has_zones = pc.any(pc.match_substring_regex(texts.view(pa.binary()), r":.*[-+Z]")).as_py()
    timestamp_type = pa.timestamp("ns", "UTC" if has_zones else None)
    try:
        return np.asarray(_convert_to_microseconds(texts.cast(timestamp_type))[codes])
    except pa.ArrowInvalid as error:
        is_date = pc.match_substring_regex(texts.view(pa.binary()), r"^\d{4}-\d\d-\d\d")
        is_date = is_date.fill_null(True).to_numpy(zero_copy_only=False)[codes]
        if not is_date.all():
            row = is_date.argmin()
        elif quoted := re.search("'(.*?)'", str(error)):
            row = (codes == pc.index(texts, quoted[1]).as_py()).argmax() or row
    raise RowError(
        row,
        f"{name} is {_format_cell(column, row)}, and not a number or a time such as 2026-12-31 "
        "23:59 or 31.12.2026. Other dates could have the day or the month first. Only if the rows "
        "are oldest first, set order=False",
    )


def _convert_to_microseconds(times: pa.Array) -> np.ndarray:
    ticks = times.cast(pa.int64()).cast(pa.float64(), safe=False)
    ticks_per_microsecond = 1000 if times.type.unit == "ns" else 1
    return np.asarray(ticks.to_numpy(zero_copy_only=False) / ticks_per_microsecond)


def _validate_cells(is_valid: np.ndarray, column: pa.ChunkedArray, name: str, reason: str) -> None:
    """Raise a `RowError` that quotes the first cell where `is_valid` [N] is false."""
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise RowError(row, f"{name} is {_format_cell(column, row)}, {reason}")


def _format_cell(column: pa.ChunkedArray, row: int) -> str:
    return repr(decode_text(read_labels(column[row : row + 1]).texts[0].as_py())[:60])
