"""The results of `evaluate`."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.formats.files import PathLike
from jaxrl.models.objective import Objective
from jaxrl.results.base import save_result
from jaxrl.results.formatting import (
    build_action_columns,
    format_score,
    format_summary,
    format_value,
)
from jaxrl.results.policy_values import PolicyValues

if TYPE_CHECKING:
    import pandas as pd

# The attributes that a `BatchEvaluation` stacks along the batch axes.
_STACKED_ATTRIBUTES = (
    *("values", "q", "returns", "gain", "gains", "bias", "occupancy", "stationary"),
    *("termination", "termination_probability", "episode_length", "episode_lengths"),
)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evaluation:
    """A policy's score.

    Attributes:
        mean: The expected return, or the gain, from the start distribution.
        interval: Bounds on the numerical error of an exact mean, or a 95% confidence interval
            for a sampled one.
        objective: The objective that was scored.
    """

    mean: float
    interval: tuple[float, float]
    objective: Objective


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ExactEvaluation(Evaluation, PolicyValues):
    """An `Evaluation` with the `values` and `q` of every state, and the `policy` as a table.

    Attributes:
        unknown_states: The states in which the policy had no usable action. They arise only
            between a log's model and another model.
    """

    unknown_states: list[Any]

    @property
    def gain(self) -> float:
        """The average reward per step, from the start distribution."""
        self._require_average("gain")
        return self.mean

    def table(self, time: int = 0) -> "pd.DataFrame":
        """Return a table with one row per state: its fields, `action` and `value`.

        A stochastic policy has no `action` column.

        Args:
            time: The time step, if there is a horizon.

        Raises:
            ValueError: `time` is outside the horizon.
        """
        columns = self._build_value_columns(time, slice(None))
        if not self.policy.stochastic:
            actions = self.policy.table[time] if self.policy.timed else self.policy.table
            actions = np.where(self._model.terminal, -1, actions)
            columns = build_action_columns(self.policy.action_space, actions) | columns
        return self._build_state_table(columns, slice(None))

    def save(self, path: PathLike) -> None:
        """Write the table, with each state's `occupancy` and `episode_length`, as `.csv`.

        Raises:
            ValueError: `path` does not end in `.csv`, or holds another kind of file.
        """
        save_result(path, self._build_csv_table)

    def _build_csv_table(self) -> "pd.DataFrame":
        columns = {"occupancy": self.occupancy, "episode_length": self.episode_lengths}
        table = self.table().rename(columns={name: f"state_{name}" for name in columns})
        return table.assign(**columns)

    def __repr__(self) -> str:
        lines = self._format_value_lines(self.mean, "mean")
        if self.gains is None:
            lines["termination_probability"] = f"{self.termination_probability:.6g}"
        if self.unknown_states:
            examples = ", ".join(map(repr, self.unknown_states[:3]))
            lines["unknown_states"] = f"{len(self.unknown_states):,}, such as {examples}"
        return format_summary(
            f"Evaluation: exact, {len(self.states):,} states, {self.objective}", lines
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SampledEvaluation(Evaluation):
    """An `Evaluation` from complete sampled episodes.

    Attributes:
        returns: The discounted return [N] of each episode.
        termination_probability: The fraction of the episodes that terminated.
    """

    returns: np.ndarray
    termination_probability: float

    def __repr__(self) -> str:
        lines = {
            "mean": format_value(self.mean),
            "interval": f"{' to '.join(map(format_value, self.interval))} (95%)",
        }
        return format_summary(
            f"Evaluation: {len(self.returns):,} episodes, {self.objective}", lines
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BatchEvaluation(Evaluation):
    """The scores of a batch of policies. Index it for one policy's `Evaluation`.

    `mean`, both ends of `interval`, and the other numeric attributes of the `evaluations` are
    arrays whose leading axes are the batch axes.
    """

    mean: np.ndarray
    interval: tuple[np.ndarray, np.ndarray]
    evaluations: np.ndarray

    @staticmethod
    def stack(evaluations: np.ndarray) -> "BatchEvaluation":
        """Combine an object array of evaluations."""
        interval = _stack_attribute(evaluations, "interval")
        return BatchEvaluation(
            mean=_stack_attribute(evaluations, "mean"),
            interval=(interval[..., 0], interval[..., 1]),
            objective=evaluations.flat[0].objective,
            evaluations=evaluations,
        )

    def __getattr__(self, name: str) -> Any:
        if name in _STACKED_ATTRIBUTES:
            return _stack_attribute(self.evaluations, name)
        if name in ("states", "discount", "horizon"):
            return getattr(self.evaluations.flat[0], name)
        raise AttributeError(f"A batch of evaluations has no {name!r}. Index it for one of them.")

    def __len__(self) -> int:
        return len(self.evaluations)

    def __getitem__(self, index: int | slice | np.ndarray | tuple[int | slice, ...]) -> Evaluation:
        selected = self.evaluations[index]
        return BatchEvaluation.stack(selected) if isinstance(selected, np.ndarray) else selected

    def __repr__(self) -> str:
        first = self.evaluations.flat[0]
        method = "exact" if hasattr(first, "values") else f"{len(first.returns):,} episodes each"
        means = np.array2string(self.mean, 88, prefix=" " * 10, formatter={"float": format_score})
        lines = {"mean": means, "median": format_score(float(np.median(self.mean)))}
        return format_summary(
            f"Evaluation: {self.mean.size:,} policies, {method}, {self.objective}", lines
        )


def _stack_attribute(evaluations: np.ndarray, name: str) -> np.ndarray:
    values = np.array([getattr(evaluation, name) for evaluation in evaluations.flat])
    return values.reshape(evaluations.shape + values.shape[1:])
