"""The result of `solve` for a POMDP."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxrl.core.states import States
from jaxrl.formats.archive import Arrays, Header, write_archive
from jaxrl.formats.files import PathLike
from jaxrl.models.objective import Objective
from jaxrl.planning.pomdp.policy import BeliefPolicy
from jaxrl.results.base import SolverResult, save_result
from jaxrl.results.formatting import (
    build_state_columns,
    format_summary,
    format_value,
    get_action_labels,
)

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_HEADER_FIELDS = ("lower", "upper", "start_value", "method", "stopped_by")


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BeliefSolution(SolverResult):
    """Proven bounds on a POMDP's optimal value at the start belief, and a policy over beliefs.

    Attributes:
        lower: A lower bound on the optimal value.
        upper: An upper bound on the optimal value.
        start_value: The value of the policy's alpha vectors at the start belief. It equals
            `lower`, except for the methods that compute only an upper bound.
        policy: The policy that is greedy for the alpha vectors.
        states: The hidden states.
        objective: The objective that was solved.
        method: The method that ran.
        history: Seconds, lower bound and upper bound after each round [N, 3].
        stopped_by: None if converged; else a key of `STOP_REASONS`.
    """

    lower: float
    upper: float
    start_value: float
    policy: BeliefPolicy
    states: States
    objective: Objective
    method: str
    history: np.ndarray
    stopped_by: str | None

    @property
    def error_bound(self) -> float:
        """The gap between the bounds."""
        return self.upper - self.lower

    @property
    def iterations(self) -> int:
        """The number of search rounds."""
        return len(self.history) - 1

    def table(self, time: int = 0) -> "pd.DataFrame":
        """Return a table with one row per alpha vector: its `action` and its value in each state.

        Args:
            time: The time step, if there is a horizon.
        """
        import pandas as pd

        vectors, actions = self.policy.get_distinct_vectors(time)
        fields = build_state_columns(self.states, slice(None), ())
        names = ["|".join(map(str, labels)) for labels in zip(*fields.values(), strict=True)]
        table = pd.DataFrame(vectors, columns=[f"value_{name}" for name in names])
        table.insert(0, "action", get_action_labels(self.policy.action_space, actions))
        return table

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Plot both bounds against the elapsed time.

        Args:
            path: If given, the image file to write.
        """
        from jaxrl.plot.bounds import plot_bounds

        return plot_bounds(self.history, str(self.objective), path)

    def save(self, path: PathLike) -> None:
        """Write an `.npz` file for `jaxrl.load`, or the first step as `.alpha` or `.csv`.

        Raises:
            ValueError: `path` names an unsupported format, or holds another kind of file.
        """
        is_alpha = Path(path).suffix.lower() == ".alpha"
        save_result(path, self.table, self.policy.save if is_alpha else self._write_archive)

    def _write_archive(self, path: PathLike) -> None:
        header, arrays = self.policy.to_saved()
        state_header, state_arrays = self.states.to_saved()
        header |= state_header
        header |= {name: getattr(self, name) for name in _HEADER_FIELDS} | self.objective._asdict()
        arrays = arrays | state_arrays | {"history": self.history}
        write_archive(path, "belief_solution", header, arrays)

    @staticmethod
    def from_saved(header: Header, arrays: Arrays) -> "BeliefSolution":
        """Rebuild the solution that `save` wrote."""
        return BeliefSolution(
            policy=BeliefPolicy.from_saved(header, arrays),
            states=States.from_saved(header, arrays),
            objective=Objective(header["discount"], header["horizon"]),
            history=arrays["history"],
            **{name: header[name] for name in _HEADER_FIELDS},
        )

    def __repr__(self) -> str:
        lines = {
            "lower": format_value(self.lower),
            "upper": format_value(self.upper),
            "error_bound": format_value(self.error_bound),
            "converged": self._format_convergence(),
            "method": f"{self.method}, {self.iterations:,} rounds, "
            f"{self.policy.actions.shape[-1]:,} vectors",
        }
        return format_summary(
            f"Solution: POMDP of {len(self.states):,} states, {self.objective}", lines
        )
