"""The result of `solve`."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.core.policy import TablePolicy
from jaxrl.formats.archive import Arrays, Header, write_archive
from jaxrl.formats.files import PathLike
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import Objective
from jaxrl.results.base import SolverResult, save_result
from jaxrl.results.formatting import build_action_columns, format_summary, get_action_labels
from jaxrl.results.held_out import HeldOut
from jaxrl.results.policy_values import PolicyValues

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

# A file holds Q for every step of a horizon only if it has at most this many entries.
_MAX_SAVED_Q_SIZE = 2**25
_HEADER_FIELDS = ("start_value", "error_bound", "method", "stopped_by")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Solution(PolicyValues, SolverResult):
    """Optimal values and a policy, with a proof of their accuracy.

    Attributes:
        policy: The greedy policy for the values. With a horizon it depends on the time step.
        start_value: The mean value, or gain, over the start distribution.
        error_bound: A proven bound on max |values - V*|, or on the gains' error, rounding included.
        method: The method that finished the solve.
        residuals: The Bellman residual after each iteration.
        stopped_by: None if converged; else a key of `STOP_REASONS`.
        terminal: The states [S] in which no action is taken.
        temperature: If given, the values are soft and the policy is their softmax.
        dtype: The precision of the solve, whose rounding error `error_bound` includes.
        device: The kind of device that ran the sweeps, such as "cpu"; None if a file omits it.
        counts: For a model from a log, the sample count of each state-action pair [S, A].
        problem: The problem that was solved, or None for a loaded solution.
    """

    start_value: float
    error_bound: float
    method: str
    residuals: np.ndarray
    stopped_by: str | None
    terminal: np.ndarray
    temperature: float | None = None
    dtype: str = "float64"
    device: str | None = "cpu"
    counts: np.ndarray | None = None

    @functools.cached_property
    def held_out(self) -> HeldOut | None:
        """For a model from a log, the cross-validation of the policy; otherwise None."""
        if not isinstance(self.problem, MDP) or self.temperature:
            return None
        if self.horizon and self.values[-1].any():  # a log has no data on final values
            return None
        return self.problem.evaluate_held_out(self.objective, self.best_actions)

    @property
    def iterations(self) -> int:
        """The number of iterations that the solver ran."""
        return len(self.residuals)

    @property
    def gain(self) -> float:
        """The optimal average reward per step, from the start distribution."""
        self._require_average("gain")
        return self.start_value

    @property
    def best_actions(self) -> np.ndarray:
        """The index [S] or [T, S] of the policy's action, or of its most probable action."""
        table = np.asarray(self.policy.table)
        return table.argmax(-1) if self.policy.stochastic else table

    def best_mask(self, time: int = 0, rows: slice = slice(None)) -> np.ndarray:
        """Return a mask [S, A] of the actions that are optimal to within `error_bound`."""
        best_actions = self._select_time_step(self.best_actions, time)[rows]
        q = self._compute_step_q(time)[rows]
        max_q = q.max(1, keepdims=True)
        mask = (q >= max_q - 2 * self.error_bound - 1e-15 * abs(max_q)) & (q > -np.inf)
        mask[np.arange(len(best_actions)), best_actions] = True
        return np.asarray(mask)

    def table(self, time: int = 0, *, rows: slice = slice(None)) -> "pd.DataFrame":
        """Return a table with one row per state: its fields, `action`, `ties` and `value`.

        `ties` lists the other actions that `error_bound` cannot distinguish from the optimal one.

        Args:
            time: The time step, if there is a horizon.
            rows: The range of state indices to include.

        Raises:
            ValueError: `time` is outside the horizon.
        """
        actions = np.where(self.terminal, -1, self._select_time_step(self.best_actions, time))[rows]
        columns = build_action_columns(self.policy.action_space, actions)
        if self.model is not None or "q" in vars(self):
            columns["ties"] = self._list_ties(actions, time, rows)
        columns |= self._build_value_columns(time, rows)
        if self.counts is not None:
            counts = self.counts[rows][np.arange(len(actions)), actions]
            columns["count"] = np.where(actions < 0, 0, counts)
        return self._build_state_table(columns, rows)

    def _list_ties(self, actions: np.ndarray, time: int, rows: slice) -> list[list[object]]:
        is_tied = self.best_mask(time, rows) & (actions >= 0)[:, None]
        is_tied[np.arange(len(actions)), actions] = False
        row_indices, tied_actions = np.nonzero(is_tied)
        labels = get_action_labels(self.policy.action_space, tied_actions)
        ties: list[list[object]] = [[] for _ in actions]
        for row, label in zip(row_indices.tolist(), labels, strict=True):
            ties[row].append(label)
        return ties

    def _build_csv_table(self) -> "pd.DataFrame":
        import pandas as pd

        if self.horizon is None:
            return self.table()
        tables = {time: self.table(time) for time in range(self.horizon)}
        name = "time_step" if "time" in tables[0] else "time"
        table = pd.concat(tables, names=[name]).reset_index(level=0)
        if self.model is None and "q" not in vars(self):
            # Ties are unknown without Q, but `detect_kind` identifies the file by this column.
            table = table.rename(columns={"ties": "state_ties"})
            table.insert(table.columns.get_loc("value"), "ties", "")
        return table

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Plot the values and the policy, on the problem's map if it has one.

        Args:
            path: If given, the image file to write.
        """
        from jaxrl.plot.solution import plot_solution

        values = self._select_time_step(self.values, 0)
        policy = self.policy.replace(table=self.best_actions)
        return plot_solution(
            self.problem, policy, values, self.terminal, self.residuals, str(self.objective), path
        )

    def save(self, path: PathLike) -> None:
        """Write an `.npz` file for `jaxrl.load`, without the model, or the table as `.csv`.

        Raises:
            ValueError: `path` names an unsupported format, or holds another kind of file.
        """
        save_result(path, self._build_csv_table, self._write_archive)

    def _write_archive(self, path: PathLike) -> None:
        header, arrays = self.policy.to_saved()
        header |= {name: getattr(self, name) for name in _HEADER_FIELDS} | self.objective._asdict()
        header |= {"temperature": self.temperature, "dtype": self.dtype, "device": self.device}
        header["held_out"] = self.held_out and self.held_out.to_saved()
        is_small = self.values.size * self.policy.action_space.size <= _MAX_SAVED_Q_SIZE
        arrays |= {
            "values": self.values,
            "q": self.q if is_small or self.horizon is None else None,
            "gains": self.gains,
            "bias": None if self.gains is None else self.bias,
            "residuals": self.residuals,
            "terminal": self.terminal,
            "counts": self.counts,
        }
        write_archive(path, "solution", header, arrays)

    @staticmethod
    def from_saved(header: Header, arrays: Arrays) -> "Solution":
        """Rebuild the solution that `save` wrote."""
        policy = TablePolicy.from_saved(header, arrays)
        solution = Solution(
            values=arrays["values"],
            residuals=arrays["residuals"],
            terminal=arrays["terminal"],
            states=policy.states,
            policy=policy,
            objective=Objective(
                header["discount"], header["horizon"], header.get("average", False)
            ),
            gains=arrays.get("gains"),
            temperature=header.get("temperature"),
            counts=arrays.get("counts"),
            dtype=header.get("dtype", "float64"),
            device=header.get("device"),
            model=None,
            problem=None,
            **{name: header[name] for name in _HEADER_FIELDS},
        )
        # Fill the cached properties that need the model.
        vars(solution).update({name: arrays[name] for name in ("q", "bias") if name in arrays})
        if header.get("held_out"):
            vars(solution)["held_out"] = HeldOut.from_saved(header["held_out"], solution.objective)
        return solution

    def __repr__(self) -> str:
        size = f"{len(self.states):,} states, {self.policy.action_space.size:,} actions"
        lines = {
            **self._format_value_lines(self.start_value, "start_value"),
            "error_bound": f"{self.error_bound * 1.05:.1e}",  # never rounded down
            "converged": self._format_convergence(),
            "method": f"{self.method}, {self.iterations:,} iterations",
        }
        if self.dtype != "float64":
            lines["error_bound"] += f", in {self.dtype}"
        if self.device not in ("cpu", None):
            lines["method"] += f", on {self.device}"
        if self.model and self.model.is_matrix_free:
            size += ", matrix-free"
        title = f"Solution: {size}, {self.objective}"
        if self.temperature is not None:
            title += f", temperature {self.temperature:g}"
        if self.stopped_by == "interrupt" or not self.held_out:
            return format_summary(title, lines)
        is_penalised = self.start_value < self.held_out.claimed - 1e-5 * abs(self.start_value)
        if "start_value" in lines and is_penalised:
            lines["start_value"] += ", after pessimism"
        return self.held_out.summary(title, lines)
