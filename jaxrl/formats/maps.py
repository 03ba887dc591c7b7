"""Racetrack and maze maps, as grids of cell codes."""

import re
import statistics
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np
import numpy.typing as npt

from jaxrl.formats.files import PathLike, read_text

FREE, WALL, START, GOAL, DEAD_END = range(5)
MAX_MAP_BYTES = 32_000_000

# The cell code of each character, by format.
_PLAIN_LEGEND = {".": FREE, "#": WALL, "S": START, "F": GOAL}
_BARTO_LEGEND = {" ": FREE, "X": WALL, "S": START, "G": GOAL}
_ZMDP_LEGEND = {" ": FREE, "@": WALL, "S": START, "F": GOAL}
_MAZE_LEGEND = {".": FREE, " ": FREE, "#": WALL, "S": START, "E": GOAL, "X": DEAD_END}
_MATRIX_LEGEND = {"0": FREE, "1": WALL, "2": START, "3": GOAL}
_MATRIX_HINT = "0 (free) or 1 (wall). A matrix may also have both 2 (start) and 3 (exit)"
_ZMDP_SETTINGS = {"discount": "discount", "errorprobability": "slip", "useerroriswind": "wind"}
# Other tools' model formats, some of which are rows of numbers, as a maze matrix is.
_UNSUPPORTED_SUFFIXES = (".tra", ".lab", ".sta", ".rew", ".srew", ".trew", ".drn", ".dpomdp")

_SIZE = re.compile(r"\s*(\d+)\s*[,;\sx]\s*(\d+)[\s,;]*")
_NUMBER = re.compile(r"\s*\d+\s*")
_DASHES = re.compile(r"\s*-+\s*")
_MATRIX_ROW = re.compile(r"[-+\d.eE,;\s]*\d[-+\d.eE,;\s]*")
_MAX_HEADER_LINES = 50


class Track(NamedTuple):
    """A racetrack file: its `cells` [rows, columns], and the `settings` that it implies."""

    cells: np.ndarray
    settings: dict[str, object]


class _Line(NamedTuple):
    number: int  # from 1
    text: str


def read_map_lines(path: PathLike) -> list[str]:
    """Read the lines of a map file."""
    if Path(path).suffix.lower() in _UNSUPPORTED_SUFFIXES:
        _raise_unsupported_format(str(path))
    return read_text(path, MAX_MAP_BYTES).splitlines()


def is_track(lines: list[str]) -> bool:
    """Return whether `lines` contain a finish line (a racetrack) instead of an exit (a maze)."""
    track_characters = {*_PLAIN_LEGEND, *_BARTO_LEGEND, *_ZMDP_LEGEND}
    rows = (set(line.upper().strip()) for line in lines)
    return any(row & set("FG") and row <= track_characters for row in rows)


def parse_track(text_lines: list[str], source: str) -> Track:
    """Parse a racetrack in the plain, Barto or ZMDP format, which its header identifies.

    Args:
        text_lines: The lines of the map.
        source: The name of the map in error messages.
    """
    lines = _number_lines(text_lines)
    nonblank = [line for line in lines if line.text.strip(" \t,;")]
    header = nonblank[:_MAX_HEADER_LINES]
    for index, (number, text) in enumerate(header):
        if _DASHES.fullmatch(text) and any("@" in line.text for line in nonblank[index:]):
            cells = _parse_cells(_select_map_rows(lines[number:]), _ZMDP_LEGEND, source)
            return Track(cells, _parse_zmdp_settings(header[:index], source))
        next_line = header[index + 1] if index + 1 < len(header) else None
        if _NUMBER.fullmatch(text) and next_line and _NUMBER.fullmatch(next_line.text):
            rows = lines[next_line.number :]
            return Track(_parse_barto_cells(rows, int(next_line.text), int(text), source), {})
        if size := _SIZE.fullmatch(text):
            cells = _parse_cells(_strip_lines(nonblank[index + 1 :]), _PLAIN_LEGEND, source)
            if cells.shape != (int(size[1]), int(size[2])):
                raise ValueError(
                    f"{source}, line {number}: the header says {size[1]} rows and {size[2]} "
                    f"columns, but the map has {cells.shape[0]} and {cells.shape[1]}."
                )
            return Track(cells, {})
    return Track(_parse_cells(_strip_lines(nonblank), _PLAIN_LEGEND, source), {})


def parse_maze(text_lines: list[str], source: str) -> np.ndarray:
    """Parse a maze that is drawn in characters or written as a matrix of 0 to 3.

    Args:
        text_lines: The lines of the map.
        source: The name of the map in error messages.

    Returns:
        The cell codes [rows, columns].
    """
    lines = _number_lines(text_lines)
    unquoted = [
        _Line(number, row)
        for number, text in lines
        if (row := re.sub(r'[]["]', "", text).strip(" \t,;"))
    ]
    if unquoted and _MATRIX_ROW.fullmatch(unquoted[-1].text):
        rows = [_parse_matrix_row(line, source) for line in unquoted]
        cells = _parse_cells(rows, _MATRIX_LEGEND, source)
        if (invalid := _find_invalid_code(cells)) is not None:
            line_number = rows[invalid[0]].number
            raise ValueError(
                f"{source}, line {line_number}: '{cells[invalid]}' is not {_MATRIX_HINT}."
            )
        return parse_matrix_maze(cells)
    text = "".join("".join(text_lines).upper().split())
    # A file in which under half of the characters are cells is not a maze with a typo.
    if 2 * sum(map(text.count, _MAZE_LEGEND)) < len(text) - sum(map(text.count, ",;")):
        _raise_unsupported_format(source)
    return _parse_cells(_select_map_rows(lines), _MAZE_LEGEND, source)


def parse_matrix_maze(matrix: npt.ArrayLike) -> np.ndarray:
    """Convert a matrix of 0 (free), 1 (wall), 2 (start) and 3 (exit) to cell codes.

    With no 2 or 3, the first free cell is the start and the last is the exit.
    """
    matrix = np.asarray(matrix)
    if matrix.ndim != 2:
        raise ValueError(f"A maze matrix needs 2 axes, not shape {list(matrix.shape)}.")
    if (invalid := _find_invalid_code(matrix)) is not None:
        raise ValueError(
            f"The maze has {matrix[invalid]} at row {invalid[0]}, column {invalid[1]}, "
            f"which is not {_MATRIX_HINT}."
        )
    cells = matrix.astype(np.int8)
    if START not in cells and len(free_indices := np.flatnonzero(cells == FREE)):
        cells.flat[free_indices[0]] = START
        cells.flat[free_indices[-1]] = GOAL
    return cells


def _raise_unsupported_format(source: str) -> NoReturn:
    raise ValueError(
        f"{source} is in an unsupported format. A model is an .npz, .pomdp or .mdp file; a maze is "
        "drawn in the characters '#.SEX' or is a matrix of 0 and 1; a track is drawn in '#.SF'."
    )


def _number_lines(text_lines: list[str]) -> list[_Line]:
    return [_Line(number, text) for number, text in enumerate(text_lines, start=1)]


def _strip_lines(lines: list[_Line]) -> list[_Line]:
    return [_Line(number, text.strip()) for number, text in lines]


def _select_map_rows(lines: list[_Line]) -> list[_Line]:
    """Drop blank lines, but keep a full-width row of spaces, as spaces are cells."""
    nonblank = [_Line(number, text.rstrip()) for number, text in lines if text.strip()]
    width = max((len(line.text) for line in nonblank), default=1)
    has_spaces = any(" " in line.text for line in nonblank)

    def is_row_of_spaces(line: _Line) -> bool:
        if nonblank and nonblank[0].number < line.number < nonblank[-1].number:
            return len(line.text) >= width
        return has_spaces and len(line.text) == width

    return [line for line in lines if line.text.strip() or is_row_of_spaces(line)]


def _find_invalid_code(matrix: np.ndarray) -> tuple[int, ...] | None:
    """Return the first invalid index. A 2 without a 3 is invalid: it could be start or exit."""
    has_endpoints = START in matrix and GOAL in matrix
    valid_codes = (FREE, WALL, START, GOAL) if has_endpoints else (FREE, WALL)
    indices = np.argwhere(~np.isin(matrix, valid_codes))
    return tuple(indices[0].tolist()) if len(indices) else None


def _parse_matrix_row(line: _Line, source: str) -> _Line:
    """Convert a row of delimited numbers to one digit per cell."""
    entries = re.split(r"\s*[,;]\s*|\s+", line.text)
    if len(entries) == 1 and entries[0].isdigit():
        return line
    digits = {}
    for entry in dict.fromkeys(entries):
        match = re.fullmatch(r"([0-3])(\.0*)?([eE][-+]?0+)?", entry)
        if not match:
            raise ValueError(f"{source}, line {line.number}: {entry!r} is not {_MATRIX_HINT}.")
        digits[entry] = match[1]
    return _Line(line.number, "".join(map(digits.__getitem__, entries)))


def _parse_barto_cells(lines: list[_Line], height: int, width: int, source: str) -> np.ndarray:
    """Pad the rows to `width`, as editors strip trailing spaces, which are free cells here."""
    if height * width > MAX_MAP_BYTES:
        raise ValueError(f"{source}: {height} x {width} is over {MAX_MAP_BYTES:,} cells.")
    nonblank = [line for line in lines if line.text.strip()]
    rows = nonblank if len(nonblank) == height else lines[:height]
    if len(rows) != height or (nonblank and (not rows or nonblank[-1].number > rows[-1].number)):
        raise ValueError(
            f"{source}: the header says {height} rows, but the map has {len(nonblank)}."
        )
    padded = [_Line(number, text.rstrip().ljust(width)) for number, text in rows]
    return _parse_cells(padded, _BARTO_LEGEND, source, width)


def _parse_zmdp_settings(lines: list[_Line], source: str) -> dict[str, object]:
    settings: dict[str, object] = {"crash": "restart", "max_speed": MAX_MAP_BYTES}
    for index, (number, text) in enumerate(lines):
        tokens = text.split("#")[0].lower().split()
        if not tokens or tokens[0] in ("maxcost", "usemaxcost"):
            continue
        key, *values = tokens
        if key in _ZMDP_SETTINGS:
            try:
                settings[_ZMDP_SETTINGS[key]] = float(" ".join(values).replace(",", "."))
            except ValueError:
                raise ValueError(f"{source}, line {number}: {key} needs one number.") from None
        # The first line may be a title. With one number after it, it is a misspelt setting.
        elif index > 0 or (len(values) == 1 and re.fullmatch(r"[\d.,]+", values[0])):
            raise ValueError(f"{source}, line {number}: unknown setting {text.split()[0]!r}.")
    if settings.pop("wind", 0):
        raise ValueError(f"{source}: useErrorIsWind is not supported; a slip ignores the action.")
    return settings


def _parse_cells(
    lines: list[_Line], legend: dict[str, int], source: str, width: int | None = None
) -> np.ndarray:
    if not lines:
        raise ValueError(f"{source} holds no map.")
    if width is None:
        # Spaces can be cells, so only those beyond the drawn width are dropped.
        widths = [len(line.text.rstrip()) for line in lines]
        width = max(widths) if " " in legend else statistics.mode(widths)
    invalid_character = re.compile(f"[^{re.escape(''.join(legend))}]", re.IGNORECASE | re.ASCII)
    rows = []
    for number, text in lines:
        row = text[:width] + text[width:].rstrip()
        if match := invalid_character.search(row):
            kind = "a maze" if legend in (_MAZE_LEGEND, _MATRIX_LEGEND) else "a track"
            raise ValueError(
                f"{source}, line {number}, column {match.start() + 1}: unexpected {match[0]!r}. "
                f"It was read as {kind}, which uses {', '.join(map(repr, legend))}."
            )
        if len(row) != width:
            raise ValueError(f"{source}, line {number}: {len(row)} cells, not {width}.")
        rows.append(row)
    translation = str.maketrans({character: chr(code) for character, code in legend.items()})
    codes = "".join(rows).upper().translate(translation)
    return np.frombuffer(codes.encode(), np.int8).reshape(len(rows), width)
