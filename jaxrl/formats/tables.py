"""Writing tables as CSV or to a terminal, with users' labels escaped."""

from pathlib import Path
from typing import TYPE_CHECKING

from jaxrl.formats.files import PathLike, write_atomically

if TYPE_CHECKING:
    import pandas as pd


def escape_control_characters(text: str) -> str:
    """Replace control characters by escape sequences, so that a terminal does not execute them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_cell(cell: object) -> str:
    """Format a cell as text. A list is joined by `|`, and None or NaN is empty."""
    if isinstance(cell, list):
        return " | ".join(map(str, cell))
    return "" if cell is None or cell != cell else str(cell)


def is_csv(path: PathLike) -> bool:
    """Return whether `path` ends in `.csv`, in any letter case."""
    return Path(path).suffix.lower() == ".csv"


def write_csv(table: "pd.DataFrame", path: PathLike) -> None:
    """Write `table`, with a leading `'` on any text that a spreadsheet would run as a formula.

    Raises:
        ValueError: `path` does not end in `.csv`, or holds another kind of file.
    """
    if not is_csv(path):
        raise ValueError(f"This is a table, so it is saved as .csv, not as {path}.")
    labels = table.select_dtypes(exclude="number")
    escaped = table.assign(**{name: _escape_column(column) for name, column in labels.items()})
    with write_atomically(path) as file:
        escaped.to_csv(file, index=False, header=list(map(_escape_formula, table.columns)))


def _escape_formula(cell: object) -> object:
    if not isinstance(cell, str | list):
        return cell
    text = format_cell(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escape_column(column: "pd.Series") -> "pd.Series":
    cells = column.to_numpy(object, copy=True)
    for row, cell in enumerate(cells.tolist()):
        # For speed, skip text that begins with a letter or digit, as most cells do.
        if type(cell) is list or (isinstance(cell, str) and not cell[:1].isalnum()):
            cells[row] = _escape_formula(cell) if cell else ""
    return type(column)(cells, column.index, dtype=object)
