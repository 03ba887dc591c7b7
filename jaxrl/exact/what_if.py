"""`what_if`: the effect of a change to a problem on its optimal policy and values."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.core.env import Env
from jaxrl.core.sweep import apply_env_changes
from jaxrl.evaluation.evaluate import evaluate
from jaxrl.evaluation.results import ExactEvaluation
from jaxrl.exact.solve import solve
from jaxrl.formats.files import PathLike
from jaxrl.models.objective import Objective, resolve_objective
from jaxrl.results.base import save_result
from jaxrl.results.formatting import (
    build_action_columns,
    format_summary,
    format_value,
    get_action_labels,
)
from jaxrl.results.solution import Solution
from jaxrl.runtime.array_types import ArrayLike

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WhatIf:
    """The solutions before and after a change to a problem.

    Attributes:
        before: The solution of the original problem.
        after: The solution of the changed problem.
        kept: The exact evaluation of the old policy on the changed problem. Where that policy has
            no action, or its action has become illegal, the new optimal action replaces it.
        old_actions: The old policy's action indices in the changed problem, shape [S] or [T, S];
            -1 where it has none.
    """

    before: Solution
    after: Solution
    kept: ExactEvaluation
    old_actions: np.ndarray

    @property
    def loss(self) -> float:
        """The new optimal value minus the old policy's value, from the start distribution."""
        return float(self._compute_loss(self.after.start_value, self.kept.mean))

    def _compute_loss(self, optimal_values: ArrayLike, old_values: ArrayLike) -> np.ndarray:
        """Return `optimal_values - old_values`, or 0 where that is within the error bound."""
        with np.errstate(invalid="ignore"):
            difference = np.subtract(optimal_values, old_values)
        return np.where(difference > self.after.error_bound + 1e-9, difference, 0)

    def table(self, time: int = 0) -> "pd.DataFrame":
        """Build a table with a row for each state whose old action is no longer optimal.

        Args:
            time: The time step, for a problem with a horizon.

        Returns:
            The state's fields, `old_action`, the new optimal `action`, and the `loss` in value from
            following the old policy from that state.

        Raises:
            ValueError: `time` is outside the horizon, or is not 0 without one.
        """
        after = self.after
        old_actions = after._select_time_step(self.old_actions, time)
        new_actions = after._select_time_step(after.best_actions, time)
        is_optimal = after.best_mask(time)[np.arange(len(old_actions)), old_actions]
        is_optimal &= old_actions >= 0
        optimal_values, old_values = (
            result._select_time_step(result.values, time) if result.gains is None else result.gains
            for result in (after, self.kept)
        )
        losses = self._compute_loss(optimal_values, old_values)
        if after.objective == Objective(1.0, None):
            # A zero-reward cycle has the optimal Q, but a policy that stays in it returns 0.
            can_terminate = self.kept.termination > 1e-9
            is_optimal &= (old_actions == new_actions) | (losses == 0) | can_terminate
        rows = np.flatnonzero(~is_optimal & ~after.terminal)
        space = after.policy.action_space
        columns = {
            "old_action": get_action_labels(space, old_actions[rows]),
            **build_action_columns(space, new_actions[rows]),
            "loss": losses[rows],
        }
        return after._build_state_table(columns, rows)

    def save(self, path: PathLike) -> None:
        """Write `table()` to a file.

        Args:
            path: The output path, which must end in `.csv`.

        Raises:
            ValueError: `path` has another suffix.
        """
        save_result(path, self.table)

    def __repr__(self) -> str:
        changed_count = self.table().old_action.count()
        lines = {
            "before": format_value(self.before.start_value),
            "after": format_value(self.after.start_value),
            "old policy": f"{format_value(self.kept.mean)}, a loss of {format_value(self.loss)}",
            "actions": f"change in {changed_count:,} of {len(self.after.states):,} states",
        }
        is_replaced = self.kept.policy.table != self.old_actions
        if count := is_replaced.reshape(-1, len(self.kept.states)).any(0).sum():
            lines["note"] = (
                f"in {count:,} states the old policy has no legal action, and takes the best"
            )
        objectives = dict.fromkeys(map(str, (self.before.objective, self.after.objective)))
        return format_summary(f"What if: {', then '.join(objectives)}", lines)


def what_if(
    problem: Env,
    changes: Mapping[str, Any] | Env,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    average: bool | None = None,
    **options: Any,
) -> WhatIf:
    """Solve a problem before and after a change, and evaluate the old policy on the new problem.

    Args:
        problem: An `MDP` or `FiniteEnv`.
        changes: Keyword arguments for `problem.replace`, or the changed problem itself.
        discount: As for `solve`. A "discount" in `changes` overrides it after the change.
        horizon: As for `solve`. A "horizon" in `changes` overrides it after the change.
        average: As for `solve`.
        **options: The other arguments of `solve`, except `temperature` and `sweep`.

    Returns:
        Both solutions, and the old policy's values on the changed problem.

    Raises:
        TypeError: `changes` is neither a mapping nor a problem.
        ValueError: `options` has a `temperature` or a `sweep`, the change alters a finite horizon,
            or the old policy cannot read the changed problem's states.
    """
    if not isinstance(changes, Mapping | Env):
        raise TypeError(
            "changes must be a dict, such as {'cost': 2.0}, or the changed problem; "
            f"got {type(changes).__name__}."
        )
    for name in ("temperature", "sweep"):
        if options.get(name) is not None:
            raise ValueError(f"what_if does not support {name}; remove {name}={options[name]!r}.")
    old_objective = resolve_objective(problem, discount, horizon, average)
    if isinstance(changes, Mapping):
        discount = changes.get("discount", discount)
        horizon = changes.get("horizon", horizon)
    new_problem = changes if isinstance(changes, Env) else apply_env_changes(problem, changes)
    new_objective = resolve_objective(new_problem, discount, horizon, average)
    if old_objective.horizon not in (None, new_objective.horizon):
        raise ValueError(
            "The old policy depends on the time step, so the horizon must stay "
            f"{old_objective.horizon}; got {new_objective.horizon}."
        )
    before = solve(problem, **old_objective.arguments, **options)
    after = solve(new_problem, **new_objective.arguments, **options)
    old_actions = _map_old_actions(before, after)
    is_legal = (old_actions >= 0) & after._model.legal[np.arange(len(after.states)), old_actions]
    policy = after.policy.replace(table=np.where(is_legal, old_actions, after.policy.table))
    forwarded = {name: options[name] for name in ("final_values", "progress") if name in options}
    evaluation = evaluate(after._model, policy, **new_objective.arguments, **forwarded)
    return WhatIf(before=before, after=after, kept=evaluation, old_actions=old_actions)


def _map_old_actions(before: Solution, after: Solution) -> np.ndarray:
    """Return the old policy's actions as indices of the new problem; -1 where it has none."""
    before.policy.require_observations(after.states.space)
    old_labels, new_labels = (
        get_action_labels(space, np.arange(space.size))
        for space in (before.policy.action_space, after.policy.action_space)
    )
    index_by_label = {label: index for index, label in enumerate(new_labels)}
    new_indices = np.array([index_by_label.get(label, -1) for label in old_labels])
    old_states = before.states.find(after.states.elements())
    actions = np.where(old_states >= 0, new_indices[before.policy.table[..., old_states]], -1)
    return np.broadcast_to(actions, after.policy.table.shape)
