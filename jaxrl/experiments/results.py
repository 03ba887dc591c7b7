"""The result of `run`."""

import dataclasses
import math
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from jaxrl.checkpoints.store import read_json
from jaxrl.core.statistics import compute_iqm_interval
from jaxrl.core.sweep import describe_setting
from jaxrl.formats.output_directories import METRICS_FILE, REPORT_FILE, SETTINGS_FILE
from jaxrl.formats.tables import escape_control_characters, write_csv
from jaxrl.models.objective import Objective
from jaxrl.results.formatting import format_score
from jaxrl.training.results import Run

if TYPE_CHECKING:
    import pandas as pd

SUMMARY_FILE = "summary.csv"
SCORES_FILE = "scores.csv"


class _Setting(NamedTuple):
    """One setting of a run. The two labels include the swept values."""

    environment: str
    agent: str
    run: Run
    setting_index: int

    def select_seeds(self, array: np.ndarray) -> np.ndarray:
        """Return this setting's part [seeds] of an array that has the shape of the run."""
        return array.reshape(-1, len(self.run.seeds))[self.setting_index]


def get_run_directory(out: Path, label: tuple[str, str]) -> Path:
    """Return the directory in `out` for the run with this environment and agent `label`."""
    name = re.sub(r"[^A-Za-z0-9=_-]+", "-", "-".join(label))[:80].strip("-")
    return out / "runs" / f"{name}-{zlib.crc32(repr(label).encode()):08x}"


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Experiment:
    """The result of `run`.

    Attributes:
        runs: The runs, by the labels of their environment and agent.
        folder: The output directory.
    """

    runs: dict[tuple[str, str], Run]
    folder: Path

    @classmethod
    def from_directory(cls, directory: Path, load_run: Callable[[Path], Run]) -> Self:
        """Load the finished experiment in `directory`."""
        labels = map(tuple, read_json(directory / SETTINGS_FILE)["labels"])
        runs = {label: load_run(get_run_directory(directory, label)) for label in labels}
        return cls(runs=runs, folder=directory)

    @property
    def metrics(self) -> "pd.DataFrame":
        """The metrics of all runs, with columns for the `environment` and the `agent`."""
        return self._concatenate_tables(lambda run: run.metrics)

    def table(self) -> "pd.DataFrame":
        """Summarise the last scores of each setting's seeds.

        Returns:
            A data frame with a row for each setting: the interquartile mean `iqm`, its 95%
            bootstrap interval from `low` to `high`, the `mean`, and the numbers of `seeds` and of
            those that `diverged`.
        """
        import pandas as pd

        rows = []
        for setting in self._list_settings():
            scores = setting.select_seeds(setting.run.scores)
            diverged_count = int((setting.select_seeds(setting.run.status) == "diverged").sum())
            iqm, (low, high) = compute_iqm_interval([scores])
            statistics = (iqm, low, high, scores.mean(), len(scores), diverged_count)
            rows.append((setting.environment, setting.agent, *statistics))
        names = ["environment", "agent", "iqm", "low", "high", "mean", "seeds", "diverged"]
        return pd.DataFrame(rows, columns=names)

    def overall(self) -> "pd.DataFrame":
        """Aggregate each agent's scores over all environments.

        Each environment's scores are scaled so that its worst seed has 0 and its best has 1. The
        aggregate is the interquartile mean of Agarwal et al. (2021), "Deep Reinforcement Learning
        at the Edge of the Statistical Precipice".

        Returns:
            A data frame with a row for each `agent`: the `iqm`, and its 95% interval from `low` to
            `high`.

        Raises:
            ValueError: The runs on one environment were scored on different objectives.
        """
        import pandas as pd

        if mixed_environments := self._find_mixed_environments():
            raise ValueError(
                f"The runs on {mixed_environments[0]} were scored at different discounts. Run the "
                "experiment's file again, which scores them on one objective without training."
            )
        scores_by_agent: dict[str, dict[str, np.ndarray]] = {}
        for setting in self._list_settings():
            scores = scores_by_agent.setdefault(setting.agent, {})
            scores[setting.environment] = setting.select_seeds(setting.run.scores)
        for environment in next(iter(scores_by_agent.values())):
            pooled = np.concatenate([scores[environment] for scores in scores_by_agent.values()])
            for scores in scores_by_agent.values():
                scores[environment] = _normalize_scores(scores[environment], pooled)
        rows = []
        for agent, scores in scores_by_agent.items():
            iqm, (low, high) = compute_iqm_interval(list(scores.values()))
            rows.append((agent, iqm, low, high))
        return pd.DataFrame(rows, columns=["agent", "iqm", "low", "high"])

    def write_report(self) -> None:
        """Write `summary.csv`, `scores.csv`, `metrics.csv` and then `report.html`."""
        from jaxrl.plot.report import write_report

        table = self.table()
        write_csv(table, self.folder / SUMMARY_FILE)
        write_csv(self._concatenate_tables(Run.table), self.folder / SCORES_FILE)
        write_csv(self.metrics, self.folder / METRICS_FILE)
        curves: dict[str, dict[str, Any]] = {}
        for environment, agent, run, index in self._list_settings():
            mask = run._row_settings == index
            columns = {name: run._columns[name][mask] for name in ("step", "train_return", "score")}
            environment_curves = curves.setdefault(environment, {})
            environment_curves[agent] = columns | {"objective": run.objectives[index]}
        saved_settings = read_json(self.folder / SETTINGS_FILE)
        write_report(self.folder / REPORT_FILE, table, self.overall(), curves, saved_settings)

    def __repr__(self) -> str:
        formats: Any = dict.fromkeys(("iqm", "low", "high", "mean"), format_score)
        formats |= dict.fromkeys(("environment", "agent"), escape_control_characters)
        table = self.table().to_string(index=False, formatters=formats, max_rows=60)
        return f"Experiment: {escape_control_characters(str(self.folder / REPORT_FILE))}\n{table}"

    def _find_mixed_environments(self) -> list[str]:
        """Find the environments with scores on several objectives, as release 0.1.0 could save."""
        objectives: dict[str, set[Objective]] = {}
        for (environment, _), run in self.runs.items():
            objectives.setdefault(environment, set()).update(run.objectives)
        return [environment for environment, distinct in objectives.items() if len(distinct) > 1]

    def _list_settings(self) -> Iterator[_Setting]:
        mixed_environments = self._find_mixed_environments()
        for (environment, agent), run in self.runs.items():
            for index, values in enumerate(run._plan.list_settings()):
                env_values = {name: values[name] for name in values if name in run._env_fields}
                agent_values = {name: values[name] for name in values if name not in env_values}
                env_label = f"{environment} {describe_setting(env_values)}".strip()
                if environment in mixed_environments:
                    env_label += f" ({run.objectives[index]})"
                agent_label = f"{agent} {describe_setting(agent_values)}".strip()
                yield _Setting(env_label, agent_label, run, index)

    def _concatenate_tables(self, get_table: Callable[[Run], "pd.DataFrame"]) -> "pd.DataFrame":
        import pandas as pd

        renames = {"environment": "run_environment", "agent": "run_agent"}
        tables = {label: get_table(run).rename(columns=renames) for label, run in self.runs.items()}
        return pd.concat(tables, names=["environment", "agent"]).reset_index(level=[0, 1])


def _normalize_scores(scores: np.ndarray, pooled_scores: np.ndarray) -> np.ndarray:
    """Map the range of the finite `pooled_scores` to [0, 1], or to 1 if they are all equal."""
    finite_scores = pooled_scores[np.isfinite(pooled_scores)]
    if not len(finite_scores):
        return np.full(len(scores), math.nan)
    shifted = scores - finite_scores.min()
    score_range = np.ptp(finite_scores)
    return (shifted / score_range if score_range else shifted + 1).clip(0)
