"""A run as tables whose rows each belong to one trial, independent of how trials were grouped.

Records map "table/column" to an array. The names are the keys of checkpoints and saved runs, so
they must not change, and a pytree's columns are numbered in the order of its leaves.
"""

from collections.abc import Callable, Iterable

import jax
import numpy as np

from jaxrl.formats.archive import select_by_prefix
from jaxrl.runtime.array_types import PyTree

type Columns = dict[str, np.ndarray]
type Records = dict[str, np.ndarray]

# The status, step count, update count and snapshot of each trial.
TRIALS_TABLE = "members"
# The loop state of each trial that is still running.
STATES_TABLE = "states"
# The metrics of each report.
METRICS_TABLE = "rows"
# What a score function stores in order to compute scores later.
SCORE_INPUTS_TABLE = "notes"
# The trial index, which every table has.
TRIAL_COLUMN = "member"
METRIC_COLUMNS = ("step", "score", "train_return", "episode_length", "episodes")
# In a checkpoint's metrics, the discount of the objective on which each row was scored.
SCORE_DISCOUNT_COLUMN = "score/discount"
# A status is saved as its index in this tuple.
STATUSES = ("running", "finished", "target", "diverged", "interrupted")


def prefix_columns(table: str, columns: Columns) -> Records:
    """Return `columns` as the records of `table`."""
    return {f"{table}/{name}": column for name, column in columns.items()}


def select_table(records: Records, table: str) -> Columns:
    """Return the columns of `table`. This is the inverse of `prefix_columns`."""
    return select_by_prefix(f"{table}/", records)


def select_rows(columns: Columns, selection: np.ndarray) -> Columns:
    """Index every column with a mask or an array of indices."""
    return {name: column[selection] for name, column in columns.items()}


def flatten_to_columns(prefix: str, tree: PyTree) -> Columns:
    """Return the leaves of `tree` as columns named `prefix` followed by the leaf's index."""
    return {f"{prefix}{index}": leaf for index, leaf in enumerate(jax.tree.leaves(tree))}


def unflatten_columns(prefix: str, columns: Columns, template: PyTree) -> PyTree:
    """Rebuild a pytree with the structure of `template` from `flatten_to_columns`'s result."""
    leaves, structure = jax.tree.flatten(template)
    return jax.tree.unflatten(structure, [columns[f"{prefix}{i}"] for i in range(len(leaves))])


def merge_records(parts: Iterable[Records]) -> Records:
    """Concatenate `parts`, and sort each table's rows stably by trial."""
    chunks: dict[str, list[np.ndarray]] = {}
    for part in parts:
        for name, column in part.items():
            chunks.setdefault(name, []).append(column)
    merged = {name: np.concatenate(columns) for name, columns in chunks.items()}
    return _index_tables(merged, lambda row_trials: np.argsort(row_trials, kind="stable"))


def select_trials(records: Records, trials: np.ndarray) -> Records:
    """Return the rows of every table that belong to `trials`."""
    return _index_tables(records, lambda row_trials: np.flatnonzero(np.isin(row_trials, trials)))


def _index_tables(records: Records, get_indices: Callable[[np.ndarray], np.ndarray]) -> Records:
    """Index each table with `get_indices(its trial column)`, copying only if the rows change."""
    result: Records = {}
    for table in {key.split("/")[0] for key in records}:
        columns = select_table(records, table)
        indices = get_indices(columns[TRIAL_COLUMN])
        if not np.array_equal(indices, np.arange(len(columns[TRIAL_COLUMN]))):
            columns = select_rows(columns, indices)
        result |= prefix_columns(table, columns)
    return result
