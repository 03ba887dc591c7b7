"""The base classes of results, and `save_result`."""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.core.states import States
from jaxrl.formats.files import PathLike
from jaxrl.formats.tables import is_csv, write_csv
from jaxrl.models.cache import use_float64
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import Objective
from jaxrl.planning.tasks import get_task
from jaxrl.results.convergence import STOP_REASONS
from jaxrl.results.formatting import Columns, build_state_columns, format_value
from jaxrl.runtime.validation import require_memory

if TYPE_CHECKING:
    import pandas as pd


def save_result(
    path: PathLike,
    build_table: Callable[[], "pd.DataFrame"],
    write_file: Callable[[PathLike], None] | None = None,
) -> None:
    """Save a result in the format that the suffix of `path` selects.

    Args:
        path: The output path.
        build_table: Returns the table to write if `path` ends in `.csv`.
        write_file: Writes the result to any other path, usually as an `.npz` archive. It is None
            for a result that is only a table.

    Raises:
        ValueError: `path` does not end in `.csv` and `write_file` is None, or the write would
            replace a file of another kind.
    """
    if write_file is None or is_csv(path):
        write_csv(build_table(), path)
    else:
        write_file(path)


class ObjectiveResult:
    """A result that was computed for one `objective`."""

    objective: Objective

    @property
    def discount(self) -> float:
        """The discount factor of the objective."""
        return self.objective.discount

    @property
    def horizon(self) -> int | None:
        """The number of steps in the objective, or None if it is infinite."""
        return self.objective.horizon


class SolverResult(ObjectiveResult, abc.ABC):
    """The result of one run of an iterative solver."""

    stopped_by: str | None

    @property
    def converged(self) -> bool:
        """Whether `error_bound` is within the tolerance."""
        return self.stopped_by is None

    @property
    @abc.abstractmethod
    def iterations(self) -> int:
        """The number of iterations that the solver ran."""

    def _format_convergence(self) -> str:
        return f"no: {STOP_REASONS[self.stopped_by]}" if self.stopped_by else "yes"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StateValues(ObjectiveResult):
    """The values of a problem's states under one objective.

    Attributes:
        values: V [S]; with a horizon, [T + 1, S], where `values[t]` has T - t steps remaining.
            For the average reward, the relative values.
        states: The mapping between states and their indices.
        objective: The objective that the values measure.
        model: The problem's model, or None for a loaded result.
        gains: For the average reward, the gain of each state [S].
    """

    values: np.ndarray
    states: States
    objective: Objective
    model: MDP | None
    gains: np.ndarray | None = None

    @property
    def _model(self) -> MDP:
        if self.model is None:
            raise ValueError(
                "A loaded solution has no model to compute this from. "
                "Use jaxrl.evaluate(problem, solution.policy)."
            )
        return self.model

    def _require_average(self, name: str) -> None:
        if self.gains is None:
            raise AttributeError(
                f"{name} needs average=True, and this result is for {self.objective}."
            )

    @functools.cached_property
    def q(self) -> np.ndarray:
        """Q [S, A], or [T, S, A] with a horizon; -inf where illegal. Computed on first use."""
        if self.horizon is None:
            return self._compute_step_q(0)
        rewards = self._model.rewards
        require_memory(self.horizon * rewards.nbytes, "Q for every step of the horizon")
        q = np.empty((self.horizon, *rewards.shape))
        for time in range(self.horizon):
            q[time] = self._compute_step_q(time)
        return q

    def _compute_step_q(self, time: int) -> np.ndarray:
        """Return Q [S, A] at one time step, from the cached `q` if there is one."""
        if "q" in vars(self):
            return self.q if self.horizon is None else self.q[time]
        task = get_task(self._model)
        next_values = self.values if self.horizon is None else self.values[time + 1]
        with use_float64(self._model):
            if self.gains is None:
                return task.compute_q_values(self.discount, next_values)
            return task.compute_relative_q_values(self.gains, next_values)

    def _select_time_step(self, array: np.ndarray, time: int) -> np.ndarray:
        """Return `array[time]` with a horizon, and otherwise `array`, which has no time axis."""
        if time and self.horizon is None:
            raise ValueError(f"time applies only with a horizon; got time={time}.")
        if not 0 <= time < (self.horizon or 1):
            raise ValueError(f"time must be from 0 to {(self.horizon or 1) - 1}, not {time}.")
        return array if self.horizon is None else array[time]

    def _build_state_table(self, columns: Columns, rows: slice | np.ndarray) -> "pd.DataFrame":
        """Build a table of the fields of the states at `rows`, followed by `columns`."""
        import pandas as pd

        return pd.DataFrame(build_state_columns(self.states, rows, columns) | columns)

    def _format_value_lines(self, value: float, name: str) -> dict[str, str]:
        if self.gains is None:
            return {name: format_value(value)}
        lines = {"gain": format_value(value)}
        minimum = format_value(self.gains.min())
        maximum = format_value(self.gains.max())
        if minimum != maximum:
            lines["gains"] = f"{minimum} to {maximum}, by state: the chain is multichain"
        return lines

    def _build_value_columns(self, time: int, rows: slice) -> Columns:
        columns: Columns = {"value": self._select_time_step(self.values, time)[rows]}
        if self.gains is not None:
            columns["gain"] = self.gains[rows]
        return columns


def compute_start_value(start: np.ndarray, values: np.ndarray) -> float:
    """Return the mean of `values` [S], or of step 0 of [T, S], under the distribution `start` [S].

    A state with probability 0 is ignored even if its value is infinite.
    """
    values = values if values.ndim == 1 else values[0]
    return float(np.multiply(start, values, out=np.zeros(len(start)), where=start > 0).sum())
