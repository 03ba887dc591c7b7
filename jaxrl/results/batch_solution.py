"""The result of `solve` with a `sweep`."""

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.states import States
from jaxrl.core.sweep import Sweep
from jaxrl.formats.files import PathLike
from jaxrl.results.base import save_result
from jaxrl.results.formatting import (
    build_action_columns,
    build_state_columns,
    format_summary,
    format_value,
)
from jaxrl.results.solution import Solution

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchSolution:
    """The optimal values of each setting of a sweep. Arrays have a leading axis per swept name.

    Attributes:
        sweep: The swept names and their values.
        objective: A description of the objective.
        start_value: The optimal value from the start, for each setting.
        error_bound: The bound on the error of the values, for each setting.
        stopped_by: None where a setting converged, and otherwise as for a `Solution`.
        states: The states that any setting can reach; None if the sweep changes the spaces.
        action_space: The space that `actions` indexes.
        values: V [..., S], at the first step of any horizon; NaN in a state that was not solved.
        actions: The optimal action indices [..., S]; -1 in an unsolved or terminal state.
        solve_one: Solves the setting with a given flat index.
    """

    sweep: Sweep
    objective: str
    start_value: np.ndarray
    error_bound: np.ndarray
    stopped_by: np.ndarray
    states: States | None
    action_space: FiniteSpace
    values: np.ndarray | None
    actions: np.ndarray | None
    solve_one: Callable[[int], Solution]

    @property
    def converged(self) -> np.ndarray:
        """Whether each setting's `error_bound` is within the tolerance."""
        return ~self.stopped_by.astype(bool)

    def __len__(self) -> int:
        return len(self.start_value)

    def __getitem__(self, index: int | tuple[int, ...]) -> Solution:
        """Solve the setting at `index` again, and return its full `Solution`."""
        shape = self.start_value.shape
        flat_index = np.arange(math.prod(shape)).reshape(shape)[index]
        if np.ndim(flat_index):
            raise ValueError(
                f"Give one index for each of {', '.join(self.sweep.values)}; got {index!r}."
            )
        return self.solve_one(int(flat_index))

    def table(self, *, by_state: bool = False) -> "pd.DataFrame":
        """Return a table with one row per setting.

        Args:
            by_state: Whether to return one row per setting and state, with its action and value.

        Raises:
            ValueError: `by_state` is set, and the settings differ in their states or actions.
        """
        import pandas as pd

        settings = pd.DataFrame(self.sweep.list_settings())
        if not by_state:
            names = ("start_value", "error_bound", "converged")
            return settings.assign(**{name: getattr(self, name).ravel() for name in names})
        if self.states is None or self.values is None or self.actions is None:
            raise ValueError(
                "by_state=True needs one state space, but the settings have different states or "
                "actions. Index one of them."
            )
        values = self.values.reshape(len(settings), -1)
        setting_indices, state_indices = np.nonzero(~np.isnan(values))
        actions = self.actions.reshape(values.shape)[setting_indices, state_indices]
        columns = build_action_columns(self.action_space, actions)
        columns["value"] = values[setting_indices, state_indices]
        labels = build_state_columns(self.states, state_indices, [*settings, *columns])
        return settings.iloc[setting_indices].reset_index(drop=True).assign(**labels, **columns)

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Plot `start_value` against the swept name that has the most values.

        Args:
            path: If given, the image file to write.
        """
        from jaxrl.plot.sweep import plot_sweep

        title = f"Optimal values ({self.objective})"
        return plot_sweep(self.sweep, self.start_value, self.error_bound, title, path)

    def save(self, path: PathLike) -> None:
        """Write the table to `path`.

        Raises:
            ValueError: `path` does not end in `.csv`, or holds another kind of file.
        """
        save_result(path, self.table)

    def __repr__(self) -> str:
        value_range = (np.nanmin(self.start_value), np.nanmax(self.start_value))
        lines = {
            "sweep": ", ".join(
                f"{len(values):,} of {name}" for name, values in self.sweep.values.items()
            ),
            "start_value": " to ".join(map(format_value, value_range)),
            "error_bound": f"{self.error_bound.max() * 1.05:.1e} at most",
            "converged": f"{self.converged.sum():,} of {self.converged.size:,}",
        }
        return format_summary(
            f"Solutions: {self.converged.size:,} settings, {self.objective}", lines
        )
