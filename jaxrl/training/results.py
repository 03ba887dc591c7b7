"""The result of `train`."""

import dataclasses
import functools
import math
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from jaxrl.core.env import Env
from jaxrl.core.policy import Policy, serialize_policy
from jaxrl.core.statistics import compute_mean_interval
from jaxrl.core.sweep import Sweep, apply_env_changes, describe_setting
from jaxrl.evaluation.evaluate import evaluate
from jaxrl.formats.archive import (
    Arrays,
    Header,
    require_archive_suffix,
    select_by_prefix,
    write_archive,
)
from jaxrl.formats.files import DamagedFileError, PathLike
from jaxrl.formats.output_directories import METRICS_FILE, RUN_FILE, require_run_directory
from jaxrl.formats.tables import escape_control_characters, write_csv
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import Objective
from jaxrl.results.base import save_result
from jaxrl.results.formatting import format_score, format_summary
from jaxrl.results.readers import POLICY_READERS
from jaxrl.runtime.validation import require_known
from jaxrl.training.best import Best
from jaxrl.training.records import METRIC_COLUMNS, TRIAL_COLUMN, Columns
from jaxrl.training.score_objectives import get_score_objective

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

_MAX_PRINTED_SETTINGS = 20
# The parts of an environment's `repr` that may differ between training and evaluation.
_IGNORED_ENV_TEXT = r"\b(discount|horizon|max_steps)=[^,)]*(, )?| at 0x\w+"
# Settings are compared on a seed that `best` is unlikely to be given, so its episodes are new.
_SELECTION_SEED = 2**32 - 1


class Candidate(NamedTuple):
    """One setting of a run, with its environment, its batch of policies and its objective."""

    setting: dict[str, float]
    env: Env
    policy: Policy
    objective: Objective


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Run:
    """The result of `train`. Its arrays have an axis for each swept name, and then one for seeds.

    Attributes:
        policy: The final policies, as a batch. Without a sweep, `policy[i]` is that of seed `i`.
        status: "finished", "target", "diverged" or "interrupted".
        steps: The environment steps for which each policy was trained.
        seconds: The wall time of training, including compilation.
        objectives: What each setting's scores measure.
        about: The environment, the agent and the device, as text.
        env: The environment, or None in a loaded run.
    """

    policy: Policy
    status: np.ndarray
    steps: np.ndarray
    seconds: float
    objectives: list[Objective]
    about: dict[str, str]
    env: Env | None
    _plan: Sweep
    # The environment's field for each swept name that refers to one.
    _env_fields: dict[str, str]
    _rows: Columns

    saved_kind: ClassVar[str] = "run"

    @property
    def seeds(self) -> tuple[int, ...]:
        """The seeds, in the order of the last axis."""
        return self._plan.seeds

    @property
    def device(self) -> str | None:
        """The kind of device that trained the run, such as "cpu"; None if a saved run omits it."""
        return self.about.get("device")

    @property
    def swept_parameters(self) -> list[str]:
        """The environment's parameters that were swept."""
        return list(self._env_fields.values())

    @property
    def sweep(self) -> dict[str, tuple[float, ...]]:
        """The values of each swept name, in the order of the axes."""
        return self._plan.values

    @functools.cached_property
    def metrics(self) -> "pd.DataFrame":
        """A row for each report of each seed and setting. A value that was not measured is NaN."""
        columns = dict(self._columns)
        return self._build_table(columns.pop(TRIAL_COLUMN), columns)

    @functools.cached_property
    def scores(self) -> np.ndarray:
        """Each seed's last score, or NaN if it has none."""
        is_scored = ~np.isnan(self._rows["score"])
        trials = self._rows[TRIAL_COLUMN][is_scored]
        last_scores = dict(zip(trials, self._rows["score"][is_scored], strict=True))
        scores = np.full(self.status.size, np.nan)
        scores[list(last_scores)] = list(last_scores.values())
        return scores.reshape(self.status.shape)

    def table(self) -> "pd.DataFrame":
        """Tabulate the final `status`, `steps` and `score` of each seed and setting.

        Returns:
            A data frame whose first columns are the swept values and the `seed`. A tabular run
            also has the `regret`.
        """
        columns = {name: array.ravel() for name, array in self._get_final_columns().items()}
        return self._build_table(np.arange(self.status.size), columns)

    def best(self, env: Env | None = None, *, episodes: int | None = None, seed: int = 0) -> Best:
        """Select the setting with the highest mean score over seeds, and evaluate it again.

        A setting in which fewer seeds diverged always ranks higher.

        Args:
            env: The environment, which a loaded run requires. If it declares another objective
                than the run's, the settings are compared on that.
            episodes: As for `evaluate`.
            seed: As for `evaluate`.

        Returns:
            The setting, its policies and their evaluation.

        Raises:
            ValueError: The run was loaded and `env` is None.
        """
        setting, env, policy, objective = self.best_setting(env)
        evaluation = evaluate(env, policy, episodes=episodes, seed=seed, **objective.arguments)
        mean, interval = compute_mean_interval(evaluation.mean)
        if len(self.seeds) == 1:
            interval = evaluation[0].interval
        return Best(
            setting=setting, policy=policy, evaluation=evaluation, mean=mean, interval=interval
        )

    def best_setting(self, env: Env | None = None) -> Candidate:
        """Return the setting that `best` selects, without evaluating it again."""
        env = self._resolve_env(env)
        settings = self._plan.list_settings()
        objective = self.objectives[0]
        needs_rescoring = (
            env.discount not in (None, objective.discount)
            or env.horizon not in (None, objective.horizon)
            or len(set(self.objectives)) > 1
        )
        if needs_rescoring:
            objective = get_score_objective(env, [entry.discount for entry in self.objectives])

        def create_candidate(index: int) -> Candidate:
            changes = {field: settings[index][name] for name, field in self._env_fields.items()}
            policy = self.policy[np.unravel_index(index, self.status.shape[:-1])]
            return Candidate(settings[index], apply_env_changes(env, changes), policy, objective)

        if len(settings) == 1:
            return create_candidate(0)
        scores = self.scores
        if needs_rescoring or np.isnan(scores).all():
            candidates = map(create_candidate, range(len(settings)))
            scores = np.array(list(map(_evaluate_candidate, candidates)))
        shape = (len(settings), len(self.seeds))
        mean_scores = np.nan_to_num(scores.reshape(shape).mean(1), nan=-math.inf)
        diverged_counts = (self.status == "diverged").reshape(shape).sum(1)
        return create_candidate(int(np.lexsort((-mean_scores, diverged_counts))[0]))

    def plot(self, path: PathLike | None = None, *, metric: str | None = None) -> "Figure":
        """Plot learning curves: each setting's mean over seeds, with a 95% interval.

        Args:
            path: A file in which to save the figure.
            metric: A column of `metrics`. By default, the training returns and the scores.

        Returns:
            The Matplotlib figure.

        Raises:
            ValueError: `metric` is not a column of `metrics`.
        """
        from jaxrl.plot.curves import plot_curves

        if metric is not None:
            known_names = [name for name in self._columns if name not in (TRIAL_COLUMN, "step")]
            require_known(metric, known_names, "metric")
        names = [metric] if metric else self._get_default_curves()
        curves = {name: self._columns[name] for name in names}
        labels = [describe_setting(setting) for setting in self._plan.list_settings()]
        title = self._format_title()
        return plot_curves(self._rows["step"], self._row_settings, curves, labels, title, path)

    def save(self, path: PathLike) -> None:
        """Save the run as an `.npz` file or a directory for `jaxrl.load`, or its table as `.csv`.

        Args:
            path: The file or directory. A directory also receives `metrics.csv`.

        Raises:
            ValueError: The suffix is not supported, or saving would replace other data.
        """
        save_result(path, self.table, self._write_archive)

    def _write_archive(self, path: PathLike) -> None:
        policy_kind, policy_header, policy_arrays = serialize_policy(self.policy)
        is_directory = Path(path).suffix.lower() != ".npz"
        if is_directory:
            require_archive_suffix(path)
        extra_header, extra_arrays = self._serialize_extra_fields()
        header = {
            "policy": policy_header | {"kind": policy_kind},
            "sweep": self.sweep,
            "seeds": self.seeds,
            "env_names": self._env_fields,
            "seconds": self.seconds,
            "objectives": self.objectives,
            "about": self.about,
            **extra_header,
        }
        arrays = {
            **{f"policy/{name}": array for name, array in policy_arrays.items()},
            **{f"metrics/{name}": column for name, column in self._columns.items()},
            **extra_arrays,
            "status": self.status,
            "steps": self.steps,
        }
        if is_directory:  # the metrics come first, as the run file marks the run as saved
            require_run_directory(path, arrays)
            write_csv(self.metrics, Path(path, METRICS_FILE))
            path = Path(path, RUN_FILE)
        write_archive(path, self.saved_kind, header, arrays)

    @classmethod
    def from_saved(
        cls, header: Header, arrays: Arrays, network: Any = None, **extra_fields: Any
    ) -> Self:
        """Rebuild the run that `save` wrote. A subclass passes its fields as `extra_fields`."""
        swept_values = {name: tuple(values) for name, values in header["sweep"].items()}
        policy_kind = header["policy"]["kind"]
        require_known(policy_kind, POLICY_READERS, "kind of policy")
        policy_arrays = select_by_prefix("policy/", arrays)
        run = cls(
            policy=POLICY_READERS[policy_kind](header["policy"], policy_arrays, network),
            status=arrays["status"],
            steps=arrays["steps"],
            seconds=header["seconds"],
            objectives=[Objective(*objective) for objective in header["objectives"]],
            about=header["about"],
            env=None,
            _plan=Sweep(swept_values, tuple(header["seeds"])),
            _env_fields=header["env_names"],
            _rows=select_by_prefix("metrics/", arrays),
            **extra_fields,
        )
        shapes = {run.status.shape, run.steps.shape, run.policy.batch_shape, run._plan.shape}
        lengths = {run._rows[name].shape for name in (TRIAL_COLUMN, *METRIC_COLUMNS, *run._rows)}
        if len(shapes) > 1 or len(lengths) > 1:
            raise DamagedFileError("The run is damaged: its arrays differ in length.")
        return run

    def __repr__(self) -> str:
        scores = self.scores.reshape(-1, len(self.seeds))
        statuses = self.status.reshape(scores.shape)
        lines = {}
        for index, setting in enumerate(self._plan.list_settings()[:_MAX_PRINTED_SETTINGS]):
            label = f"score at {describe_setting(setting)}" if setting else "score"
            lines[escape_control_characters(label)] = _format_scores(scores[index], statuses[index])
        if len(scores) > _MAX_PRINTED_SETTINGS:
            lines["..."] = f"{len(scores) - _MAX_PRINTED_SETTINGS:,} more settings in table()"
        lines |= self._format_extra_lines()
        is_common = len(set(self.objectives)) == 1
        lines["objective"] = str(self.objectives[0]) if is_common else "each setting's own discount"
        lines["steps"] = f"{self.steps.max():,}" + (" a seed" if self.steps.size > 1 else "")
        lines["seconds"] = f"{self.seconds:.1f}, compilation included"
        if self.device is not None and self.device != "cpu":
            lines["seconds"] += f", on {escape_control_characters(self.device)}"
        return format_summary(f"Run: {self._format_title()}", lines)

    @property
    def _columns(self) -> Columns:
        """The metrics, including those that a subclass computes on demand."""
        return self._rows

    @property
    def _row_settings(self) -> np.ndarray:
        """The setting index of each row of the metrics."""
        return self._rows[TRIAL_COLUMN] // len(self.seeds)

    @property
    def _row_discounts(self) -> np.ndarray:
        """The discount at which each row of the metrics was scored."""
        return np.array([objective.discount for objective in self.objectives])[self._row_settings]

    @property
    def _is_final_row(self) -> np.ndarray:
        """The mask of the rows of the metrics that describe the final policies."""
        return self._rows["step"] == self.steps.ravel()[self._rows[TRIAL_COLUMN]]

    def _get_default_curves(self) -> list[str]:
        return ["train_return", "score"]

    def _get_final_columns(self) -> Columns:
        return {"status": self.status, "steps": self.steps, "score": self.scores}

    def _serialize_extra_fields(self) -> tuple[Header, Arrays]:
        return {}, {}

    def _format_extra_lines(self) -> dict[str, str]:
        return {}

    def _format_title(self) -> str:
        agent_name = self.about["agent"].split("(")[0]
        env_name = self.about["env"].split("(")[0]
        seeds = f"{len(self.seeds):,} seed{'s' * (len(self.seeds) > 1)}"
        return escape_control_characters(f"{agent_name} on {env_name}, {seeds}")

    def _build_table(self, trials: np.ndarray, columns: Columns) -> "pd.DataFrame":
        """Prepend the swept values and the seeds of `trials` [R] to `columns` [R]."""
        import pandas as pd

        *value_indices, seed_indices = np.unravel_index(trials, self._plan.shape)
        columns = {"seed": np.array(self.seeds)[seed_indices], **columns}
        swept_columns = {}
        for (name, values), indices in zip(self.sweep.items(), value_indices, strict=True):
            while name in columns or name in swept_columns:
                name = f"sweep_{name}"
            swept_columns[name] = np.array(values)[indices]
        return pd.DataFrame(swept_columns | columns)

    def _resolve_env(self, env: Env | None) -> Env:
        """Default to the run's environment, and warn if a loaded run is given a different one."""
        env = self.env if env is None else env
        if env is None:
            raise ValueError("A loaded run has no environment. Pass env, as in `run.best(env)`.")
        if self.env is None and not isinstance(env, MDP):
            trained_on = re.sub(_IGNORED_ENV_TEXT, "", self.about["env"])
            given = re.sub(_IGNORED_ENV_TEXT, "", repr(env))
            if trained_on != given:
                message = f"The run was trained on {trained_on}, not {given}."
                warnings.warn(message, RuntimeWarning, stacklevel=4)
        return env


def _evaluate_candidate(candidate: Candidate) -> np.ndarray:
    arguments = candidate.objective.arguments
    return evaluate(candidate.env, candidate.policy, seed=_SELECTION_SEED, **arguments).mean


def _format_scores(scores: np.ndarray, statuses: np.ndarray) -> str:
    """Summarise the seeds of one setting."""
    scores = scores[~np.isnan(scores)]
    text = format_score(scores.mean()) if len(scores) else "none"
    if len(scores) > 1:
        text += f" (seeds from {format_score(scores.min())} to {format_score(scores.max())})"
    names, counts = np.unique(statuses[statuses != "finished"], return_counts=True)
    for status, count in zip(names, counts, strict=True):
        text += f", {count} {'reached the target' if status == 'target' else status}"
    return text
