"""The result of `estimate`: a model that retains the statistics of its log."""

import dataclasses
import functools
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from jaxrl.core.policy import TablePolicy
from jaxrl.core.struct import static
from jaxrl.exact.dispatch import SolveRequest, solve_objective
from jaxrl.formats.archive import Arrays, Header
from jaxrl.formats.files import PathLike
from jaxrl.formats.tables import escape_control_characters
from jaxrl.models import inputs, labelled_inputs
from jaxrl.models.build import AxisLabels
from jaxrl.models.cache import use_float64
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import (
    SUMMARY_DISCOUNT,
    Objective,
    compute_surrogate_discount,
    resolve_objective,
)
from jaxrl.models.saving import read_saved_model, serialize_model
from jaxrl.offline.cross_validation import cross_validate
from jaxrl.offline.pessimism import compute_penalties
from jaxrl.offline.policy_evaluation import BEHAVIOR_ACTION, BehaviorPolicy
from jaxrl.offline.transition_statistics import TransitionStatistics, build_maximum_likelihood_model
from jaxrl.planning.stopping_rule import SolverOptions
from jaxrl.results.base import save_result
from jaxrl.results.formatting import build_state_columns, format_summary, get_action_labels
from jaxrl.results.held_out import HeldOut
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_positive

if TYPE_CHECKING:
    import pandas as pd


class _PenalisedModel(NamedTuple):
    objective: Objective
    mdp: MDP


# The fields that a model keeps when it is rebuilt from other statistics.
_RETAINED_FIELDS = ("start", "discount", "horizon", "average", "max_steps")
# The most recent result of `apply_pessimism` for each model.
_PENALISED_MODELS: weakref.WeakKeyDictionary[MDP, _PenalisedModel] = weakref.WeakKeyDictionary()


class EstimatedMDP(MDP):
    """The maximum-likelihood model of a log. Only `solve` applies its `pessimism`.

    Attributes:
        evidence: The counts and rewards of the logged transitions.
        pessimism: The scale of the reward penalty for actions with few samples. 0 disables it.
        notes: The assumptions, as pairs of a topic and a description.
    """

    evidence: TransitionStatistics
    pessimism: float = 1.0
    notes: tuple[tuple[str, str], ...] = static(())

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self.pessimism, "pessimism", allow_zero=True)

    @property
    def assumptions(self) -> dict[str, str]:
        """The assumptions under which the log was interpreted, by topic."""
        return dict(self.notes)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How often each action was taken in each state [S, A]."""
        return self.evidence.count_pairs(self._axis_labels.shape)

    @property
    def behaviour(self) -> TablePolicy:
        """The logged policy, restricted to the legal actions."""
        return TablePolicy(table=self.fallback, states=self.states, action_space=self.actions)

    @property
    def fallback(self) -> np.ndarray:
        counts = self.counts * self.legal
        counts = np.where(counts.any(1, keepdims=True), counts, self.legal)
        return np.asarray(counts / counts.sum(1, keepdims=True))

    @property
    def _axis_labels(self) -> AxisLabels:
        return AxisLabels(self.states, self.actions)

    def _rebuild_model(self, statistics: TransitionStatistics, legal: np.ndarray) -> MDP:
        options = {name: getattr(self, name) for name in _RETAINED_FIELDS}
        return build_maximum_likelihood_model(statistics, self._axis_labels, legal, **options)

    def replace(self, **changes: PyTree) -> Self:
        """Return a modified copy, as `MDP.replace` does.

        Args:
            **changes: The arguments of `MDP.replace`, and `pessimism`. `rewards` may also be a
                reward rule of `estimate`, and `start` may be "uniform".

        Returns:
            The new model.

        Raises:
            ValueError: If a name or a value is invalid.
        """
        fields = {"pessimism": changes.pop("pessimism", self.pessimism)}
        if "start" in changes:
            if isinstance(changes["start"], str) and changes["start"] == "uniform":
                changes["start"] = None
            fields["notes"] = tuple((self.assumptions | {"start": "as given"}).items())
            fields["evidence"] = self.evidence._replace(start_counts=0 * self.evidence.start_counts)
        model = dataclasses.replace(self, **fields)
        if "rewards" in changes:
            model = model._replace_logged_rewards(changes.pop("rewards"))
        return MDP.replace(model, **changes)

    def _replace_logged_rewards(self, rewards: PyTree) -> Self:
        """Replace the rewards of both the model and its statistics, from a rule or an array."""
        statistics = self.evidence
        legal = self.legal
        if callable(rewards) or isinstance(rewards, Mapping) or np.isscalar(rewards):
            statistics = statistics.apply_reward_rule(rewards, self._axis_labels)
        else:
            rewards = labelled_inputs.align_rewards(rewards, self._axis_labels, self.axes)
            updated = MDP.replace(self, rewards=rewards)
            table = inputs.read_rewards(rewards, self._axis_labels.shape, self.axes)
            is_legal = updated.legal.ravel()[statistics.rows]
            if updated.outcome_rewards is None:  # only means were given, so keep the logged noise
                rows = np.where(is_legal, statistics.rows, updated.legal.argmax())
                shifts = (updated.rewards.ravel()[rows] - self.rewards.ravel()[rows]) * is_legal
                means = statistics.half_mean_rewards + shifts
                statistics = statistics._replace(half_mean_rewards=means)
                return dataclasses.replace(updated, evidence=statistics)
            indices = (*np.divmod(statistics.rows, self.num_actions), statistics.successors)
            new_rewards = table(*indices) if callable(table) else table[indices]
            statistics = statistics.replace_rewards(np.where(is_legal, new_rewards, np.nan))
            legal = updated.legal
        mdp = self._rebuild_model(statistics, legal & ~self.terminal[:, None])
        return type(self)(
            **get_mdp_fields(mdp), evidence=statistics, pessimism=self.pessimism, notes=self.notes
        )

    def table(self) -> "pd.DataFrame":
        """Tabulate the distinct transitions, with their `count`, `probability` and mean `reward`.

        Returns:
            A row for each transition. The next state is None where the log has no successor.
        """
        import pandas as pd

        statistics = self.evidence
        states, actions = np.divmod(statistics.rows, self.num_actions)
        value_columns = {
            "terminated": statistics.ends_episode,
            "count": statistics.counts,
            "probability": statistics.counts / self.counts.ravel()[statistics.rows],
            "reward": statistics.mean_rewards,
        }
        reserved_names = (*value_columns, "action")
        successor_columns = build_state_columns(self.states, statistics.successors, reserved_names)
        columns = {"action": get_action_labels(self.actions, actions)}
        for name, labels in successor_columns.items():
            if statistics.lacks_successor.any():
                labels = np.array(labels, object)
                labels = np.where(statistics.lacks_successor, np.array(None), labels)
            columns[f"next_{name}"] = labels
        state_columns = build_state_columns(self.states, states, (*reserved_names, *columns))
        return pd.DataFrame(state_columns | columns | value_columns)

    def _build_behavior_policy(self, statistics: TransitionStatistics) -> BehaviorPolicy:
        terminal_rewards = np.where(self.terminal, self.rewards[:, 0], 0)
        return BehaviorPolicy(statistics, self.num_actions, terminal_rewards)

    def apply_pessimism(self, objective: Objective) -> MDP:
        """Return the model that `solve` optimises, with penalties for actions with few samples."""
        cached = _PENALISED_MODELS.get(self)
        if cached is None or cached.objective != objective:
            mdp = self._penalise_model(MDP(**get_mdp_fields(self)), self.evidence, objective)
            cached = _PenalisedModel(objective, mdp)
            _PENALISED_MODELS[self] = cached
        return cached.mdp

    def remove_pessimism(self) -> Self:
        return self.replace(pessimism=0)

    def _penalise_model(
        self, mdp: MDP, statistics: TransitionStatistics, objective: Objective
    ) -> MDP:
        """Subtract the penalties from `mdp`, the maximum-likelihood model of `statistics`."""
        behavior = self._build_behavior_policy(statistics)
        discount = compute_surrogate_discount(objective)
        needs_continuation = objective.average and behavior.is_unexplored.any()
        if not (self.pessimism or needs_continuation):
            return mdp
        values = behavior.compute_values(discount)
        penalties = self.pessimism * compute_penalties(behavior, values, discount)
        # An unexplored state is terminal only because data is missing. Valuing it as the worst
        # logged state keeps a policy from entering it to avoid negative rewards.
        worst_state = int(np.where(behavior.counts > 0, values, np.inf).argmin())
        if not needs_continuation:
            probabilities = mdp.transitions.to_scipy() @ behavior.is_unexplored.astype(float)
            worst_value = min(values[worst_state], 0)
            penalties -= min(self.pessimism, 1) * discount * probabilities * worst_value
        penalties = penalties.reshape(mdp.rewards.shape) * ~mdp.terminal[:, None]
        if needs_continuation:
            legal = mdp.legal & ~mdp.terminal[:, None]
            legal[behavior.is_unexplored, 0] = True
            rows = np.flatnonzero(behavior.is_unexplored) * self.num_actions
            mdp = self._rebuild_model(statistics.insert_transitions(rows, worst_state), legal)
        return mdp.replace(rewards=mdp.rewards - penalties)

    def held_out(
        self,
        *,
        discount: float | None = None,
        horizon: int | None = None,
        average: bool | None = None,
    ) -> HeldOut:
        """Cross-validate the policy that `solve` computes for an objective.

        Args:
            discount: The discount. Defaults to the model's.
            horizon: The number of steps. Defaults to the model's.
            average: Whether to use the average reward. Defaults to the model's setting.

        Returns:
            The held-out and in-sample values, and whether the log supports the policy.

        Raises:
            ValueError: If the objective is missing or invalid, or has no optimum.
        """
        objective = resolve_objective(self, discount, horizon, average)
        actions = _compute_optimal_actions(self.apply_pessimism(objective), objective)
        return self.evaluate_held_out(objective, actions)

    def evaluate_held_out(self, objective: Objective, actions: np.ndarray) -> HeldOut:
        """Return `held_out`, given the policy's action indices [S] or [T, S]."""
        fit_objective = objective
        if not objective.horizon:
            # The model of one half may never terminate, or may be disconnected.
            fit_objective = Objective(compute_surrogate_discount(objective), None)

        def fit_policy(half: TransitionStatistics) -> np.ndarray:
            legal = self.legal & (half.count_pairs(self._axis_labels.shape) > 0)
            if not legal.any():
                return np.full(self.num_states, BEHAVIOR_ACTION)
            mdp = self._penalise_model(self._rebuild_model(half, legal), half, objective)
            best_actions = _compute_optimal_actions(mdp, fit_objective)
            return np.where(legal.any(1), best_actions, BEHAVIOR_ACTION)

        actions = np.where(self.terminal, BEHAVIOR_ACTION, actions)
        behavior = self._build_behavior_policy(self.evidence)
        return cross_validate(behavior, self.start, objective, actions, fit_policy)

    def save(self, path: PathLike) -> None:
        """Save the model as `MDP.save` does or, to a `.csv` path, its table.

        Args:
            path: The output file.
        """
        save_result(path, self.table, super().save)

    def to_saved(self) -> tuple[str, Header, Arrays]:
        header, arrays = serialize_model(self)
        header |= {"pessimism": float(self.pessimism), "assumptions": self.assumptions}
        return "estimate", header, arrays | self.evidence.to_arrays()

    @classmethod
    def from_saved(cls, header: Header, arrays: Arrays) -> Self:
        """Restore the model that `save` wrote."""
        return cls(
            **get_mdp_fields(read_saved_model(MDP, header, arrays)),
            evidence=TransitionStatistics.from_arrays(arrays),
            pessimism=header["pessimism"],
            notes=tuple(header["assumptions"].items()),
        )

    @functools.cached_property
    def support(self) -> HeldOut:
        """The result of `held_out` for the model's objective or, without one, at discount 0.99."""
        has_objective = self.average or (self.discount, self.horizon) != (None, None)
        return self.held_out(discount=None if has_objective else SUMMARY_DISCOUNT)

    def __repr__(self) -> str:
        title = (
            f"Model from {self.counts.sum():,} transitions: {self.num_states:,} states, "
            f"{self.num_actions:,} actions"
        )
        lines = {topic: escape_control_characters(text) for topic, text in self.notes}
        lines["pessimism"] = f"{self.pessimism:g}"
        try:
            return self.support.summary(title, lines | {"judged at": str(self.support.objective)})
        except ValueError as error:  # printing must not fail for an objective that has no optimum
            return format_summary(
                title, lines | {"not judged": escape_control_characters(str(error))}
            )


def get_mdp_fields(mdp: MDP) -> dict[str, PyTree]:
    """Return the fields of `mdp` that `MDP` declares, as constructor arguments."""
    return {field.name: getattr(mdp, field.name) for field in dataclasses.fields(MDP)}


def _compute_optimal_actions(mdp: MDP, objective: Objective) -> np.ndarray:
    tolerance = float(1e-6 * abs(mdp.rewards[mdp.legal]).max() + 1e-300)
    request = SolveRequest(
        SolverOptions(tolerance),
        method="auto",
        temperature=None,
        final_values=None,
        matrix_free=None,
    )
    with use_float64():
        solution = solve_objective(mdp, objective, request)
    if solution.stopped_by == "interrupt":
        raise KeyboardInterrupt
    return np.asarray(solution.best_actions)
