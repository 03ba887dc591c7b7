"""The result of training a tabular agent."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from jaxrl.core.policy import TablePolicy
from jaxrl.core.states import States
from jaxrl.core.sweep import describe_setting
from jaxrl.formats.archive import Arrays, Header
from jaxrl.formats.files import DamagedFileError, PathLike
from jaxrl.results.formatting import format_score
from jaxrl.training.records import Columns
from jaxrl.training.results import Run

if TYPE_CHECKING:
    import pandas as pd


class FinalScores(NamedTuple):
    """The exact `scores` of the final policies and the `optima`, in the shape of the run."""

    scores: np.ndarray
    optima: np.ndarray


class ExactMetrics(NamedTuple):
    """What exact evaluation adds to a run's history.

    Attributes:
        columns: The metrics, including the exact ones.
        true_values: The values that each setting should learn [settings, S].
        estimate_rows: The scored rows of the metrics for each setting's first seed [H].
        estimates: The learned values at those rows [H, S].
    """

    columns: Columns
    true_values: np.ndarray
    estimate_rows: np.ndarray
    estimates: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TabularRun(Run):
    """A `Run` with the learned tables and exact scores, which are computed on first use."""

    policy: TablePolicy
    # Q [..., S, A], or for prediction V [..., S, 1].
    _value_table: np.ndarray
    _visit_counts: np.ndarray
    # The return, length and value sum of each trial's first episodes [M, E, 3], padded with NaN.
    _episode_log: np.ndarray
    _is_control: bool
    _get_final_scores: Callable[[], FinalScores]
    _get_exact_metrics: Callable[[], ExactMetrics]

    saved_kind: ClassVar = "tabular_run"

    @property
    def states(self) -> States:
        """The numbering of the states."""
        return self.policy[(0,) * self.status.ndim].states

    @property
    def values(self) -> np.ndarray:
        """The learned V [..., S]."""
        return np.asarray(self._value_table.max(-1))

    @property
    def q(self) -> np.ndarray:
        """The learned Q [..., S, A], which is -inf for illegal actions."""
        if not self._is_control:
            raise ValueError("A prediction agent learns state values only. Use `values`, not `q`.")
        return self._value_table

    @property
    def visits(self) -> np.ndarray:
        """How often each action was taken in each state [..., S, A]; for prediction [..., S]."""
        return self._visit_counts if self._is_control else self._visit_counts[..., 0]

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """Each final policy's exact score."""
        return self._get_final_scores().scores

    @property
    def regret(self) -> np.ndarray:
        """The optimal score minus each final policy's score."""
        return np.asarray(np.maximum(self._get_final_scores().optima - self.scores, 0))

    @functools.cached_property
    def episodes(self) -> "pd.DataFrame":
        """A row for each of the first episodes: its `return`, `length` and final `value_sum`."""
        trials, episode_indices = np.nonzero(~np.isnan(self._episode_log[..., 0]))
        returns, lengths, value_sums = self._episode_log[trials, episode_indices].T
        columns = {
            "episode": episode_indices,
            "return": returns,
            "length": lengths.astype(int),
            "value_sum": value_sums,
        }
        return self._build_table(trials, columns)

    def animate(self, path: PathLike) -> None:
        """Save a `.gif` of the learned and the true values, for each setting's first seed.

        Args:
            path: The file to write.

        Raises:
            ValueError: The run has no scores, at which the learned values are recorded.
        """
        from jaxrl.plot.estimates import animate_estimates

        _, true_values, rows, estimates = self._get_exact_metrics()
        if not len(rows):
            raise ValueError(
                "The run recorded no estimates, as it had no scores. Train with eval_episodes >= 1."
            )
        settings = self._row_settings[rows]
        labels = [describe_setting(setting) or "estimate" for setting in self._plan.list_settings()]
        steps = self._rows["step"][rows]
        animate_estimates(steps, settings, estimates, true_values, labels, self.states, path)

    @classmethod
    def from_saved(
        cls, header: Header, arrays: Arrays, network: Any = None, **extra_fields: Any
    ) -> Self:
        final = arrays["final"]
        history = (arrays["truths"], arrays["shown"], arrays["estimates"])
        run: Self = super().from_saved(
            header,
            arrays,
            _value_table=arrays["table"],
            _visit_counts=arrays["visits"],
            _episode_log=arrays["log"],
            _is_control=header["controls"],
            _get_final_scores=lambda: FinalScores(*final),
            _get_exact_metrics=lambda: ExactMetrics(run._rows, *history),
        )
        shapes = {final.shape[1:], run._value_table.shape[:-2], run._visit_counts.shape[:-2]}
        if shapes != {run.status.shape}:
            raise DamagedFileError("The run is damaged: its tables do not fit its seeds.")
        return run

    def __getstate__(self) -> dict[str, Any]:
        """Compute the deferred results now, as their closures cannot be pickled."""
        return vars(self) | {
            name: functools.partial(copy.copy, getattr(self, name)())
            for name in ("_get_final_scores", "_get_exact_metrics")
        }

    @property
    def _columns(self) -> Columns:
        return self._get_exact_metrics().columns

    def _get_default_curves(self) -> list[str]:
        if "cumulative_regret" in self._columns:
            return ["cumulative_regret", "train_return"]
        return ["regret" if self._is_control else "value_sum", "value_error"]

    def _get_final_columns(self) -> Columns:
        return super()._get_final_columns() | {"regret": self.regret}

    def _serialize_extra_fields(self) -> tuple[Header, Arrays]:
        exact_metrics = self._get_exact_metrics()
        return {"controls": self._is_control}, {
            "table": self._value_table,
            "visits": self._visit_counts,
            "log": self._episode_log,
            "truths": exact_metrics.true_values,
            "shown": exact_metrics.estimate_rows,
            "estimates": exact_metrics.estimates,
            "final": np.stack(self._get_final_scores()),
        }

    def _format_extra_lines(self) -> dict[str, str]:
        if self._is_control:
            return {"regret": f"{format_score(np.median(self.regret))} (median, exact)"}
        errors = self._columns["value_error"]
        if np.isnan(errors).all():
            return {}
        median_error = np.median(errors[self._is_final_row])
        return {"value_error": f"{format_score(median_error)} (median of the RMS)"}
