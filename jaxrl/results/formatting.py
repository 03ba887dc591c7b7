"""Table columns and printed summaries."""

from collections.abc import Container
from typing import Any

import numpy as np

from jaxrl.core.finite_spaces import EnumLabel, FiniteSpace, get_fields, list_elements
from jaxrl.core.states import States

# Column name to cells, in any form that `pandas.DataFrame` accepts.
type Columns = dict[str, Any]


def build_state_columns(
    states: States, rows: slice | np.ndarray, reserved_names: Container[str]
) -> Columns:
    """Build a column for each field of the states.

    Args:
        states: All states of the problem.
        rows: The indices of the states to include.
        reserved_names: The table's other columns. A field with such a name gets the prefix
            `state_`.
    """
    columns = states.space.columns(states.elements()[rows], "state")
    return {
        f"state_{name}" if name in reserved_names else name: column
        for name, column in columns.items()
    }


def get_action_labels(space: FiniteSpace, indices: np.ndarray) -> np.ndarray | list[object]:
    """Return a table cell for each action index in `indices` [N], with None for -1."""
    labels = [space.label(element) for element in list_elements(space)]
    if space.shape:
        labels = [label[0] if len(label) == 1 else repr(label)[1:-1] for label in labels]
    labels = [label.name if isinstance(label, EnumLabel) else label for label in labels]
    cells = np.fromiter([*labels, None], object)[indices]
    return cells if (indices < 0).any() else cells.tolist()


def build_action_columns(space: FiniteSpace, indices: np.ndarray) -> Columns:
    """Build an `action` column for `indices` [N] and, with several fields, a column for each."""
    columns = {"action": get_action_labels(space, indices)}
    if space.shape > (1,):
        for axis, (name, field) in enumerate(get_fields(space).items()):
            field_indices = field.number(space.element(indices)[:, axis])
            field_indices = np.where(indices < 0, -1, field_indices)
            columns[f"action_{name}"] = get_action_labels(field, field_indices)
    return columns


def format_summary(title: str, lines: dict[str, str]) -> str:
    """Format `title` above the aligned names and values in `lines`."""
    width = max(map(len, lines))
    return "\n".join([title, *(f"  {name:<{width}}  {text}" for name, text in lines.items())])


def format_score(value: float | np.floating) -> str:
    """Format a learned policy's score with about 4 digits, as it is too noisy for more."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def format_value(value: float) -> str:
    """Format an exact value with 6 decimals, or 6 significant digits if it is tiny or huge."""
    return f"{value:.6f}" if value == 0 or 1e-3 <= abs(value) < 1e12 else f"{value:.6g}"
