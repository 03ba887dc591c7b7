"""Moves a run's scores to another objective without discarding the earlier ones.

The objective changes when an experiment gains or loses an agent with another discount. On one
environment, the discount identifies the objective.
"""

from collections.abc import Iterable

import numpy as np

from jaxrl.training.records import Columns


def switch_score_columns(
    rows: Columns, names: Iterable[str], row_discounts: np.ndarray, discount: float
) -> Columns:
    """Make the columns `names` hold only values that were measured at `discount`.

    A value at another discount D moves to the column `NAME_at_discount_D`, from which it returns
    when the objective does. Rows that were never scored at `discount` have NaN.

    Args:
        rows: The metrics [R].
        names: The columns that depend on the objective.
        row_discounts: The discount at which each row's columns `names` were measured [R].
        discount: The discount of the current objective.
    """
    rows = dict(rows)
    is_stale = row_discounts != discount
    for name in names:
        values = rows[name]
        rows[name] = np.where(is_stale, rows.pop(_format_name(name, discount), np.nan), values)
        for old_discount in np.unique(row_discounts[is_stale & ~np.isnan(values)]):
            old_name = _format_name(name, old_discount)
            is_moved = row_discounts == old_discount
            rows[old_name] = np.where(is_moved, values, rows.get(old_name, np.nan))
    return rows


def _format_name(name: str, discount: float) -> str:
    return f"{name}_at_discount_{discount:.12g}"
