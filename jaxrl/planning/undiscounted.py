"""Reduction of a task at discount 1 to a stochastic shortest path problem.

In the result, every state can terminate and every policy that does not has infinite cost, so the
Bellman equation has a unique solution (Bertsekas and Tsitsiklis, 1991).
"""

import dataclasses
import weakref
from typing import NamedTuple

import numpy as np

from jaxrl.core.states import States
from jaxrl.models.graph import Graph
from jaxrl.models.matrix_free_graph import build_graph
from jaxrl.models.storage import copy_aligned
from jaxrl.planning.end_components import CollapseMapping, collapse_end_components
from jaxrl.planning.precise import Budget
from jaxrl.planning.relative_values import RelativeValueSolver
from jaxrl.planning.tasks import Task

_REMEDY = "Give a discount below 1, a horizon, or average=True."
_MAX_GAIN_ITERATIONS = 2000
_MAX_LISTED_STATES = 5


class Reduction(NamedTuple):
    """A reduced task and the mapping back to the original one.

    Attributes:
        task: The reduced task.
        has_infinite_cost: The mask [S] of states with value -inf, which are terminal in `task`.
        fallback_actions: A legal action [S] for those states, or None if there are none.
        collapse: The mapping for the collapsed zero-reward end components, if there are any.
    """

    task: Task
    has_infinite_cost: np.ndarray
    fallback_actions: np.ndarray | None
    collapse: CollapseMapping | None = None

    def restore(self, values: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map the reduced task's values [S] and actions [S] to the original task's."""
        if self.fallback_actions is not None:
            values = np.where(self.has_infinite_cost, -np.inf, values)
            actions = np.where(self.has_infinite_cost, self.fallback_actions, actions)
            actions = actions.astype(np.int32)
        return self.collapse.restore(values, actions) if self.collapse else (values, actions)


_REDUCTION_CACHE: weakref.WeakKeyDictionary[Task, Reduction] = weakref.WeakKeyDictionary()


def reduce_undiscounted_task(task: Task, states: States) -> Reduction:
    """Collapse zero-reward end components and make the states with infinite cost terminal.

    Args:
        task: The original task. The result is cached for its lifetime.
        states: The task's states, for error messages.

    Raises:
        ValueError: An end component with a nonzero reward has an optimal gain of 0 or more, so the
            total reward is unbounded or has no limit.
    """
    if task not in _REDUCTION_CACHE:
        _REDUCTION_CACHE[task] = _build_reduction(task, states)
    return _REDUCTION_CACHE[task]


def _build_reduction(task: Task, states: States) -> Reduction:
    graph = build_graph(task.transitions)
    rewards = task.rewards
    legal = rewards > -np.inf
    exits = np.zeros(rewards.shape, bool) if task.exits is None else task.exits
    has_reward = np.zeros(len(rewards), bool)
    has_reward[np.flatnonzero(legal & (rewards != 0)) // rewards.shape[1]] = True
    # A state that cannot reach a nonzero reward is equivalent to a terminal state.
    is_reward_free = legal.any(1) & ~has_reward
    if is_reward_free.any():
        is_reward_free &= ~graph.find_reaching_states(np.flatnonzero(has_reward), legal)
    can_terminate = exits | is_reward_free[:, None]
    is_internal, labels = graph.find_end_components(~can_terminate & (rewards >= 0))
    if (is_positive := is_internal & (rewards > 0)).any():
        raise _build_unbounded_error(labels == labels[is_positive.any(1).argmax()], states)
    if is_internal.any():
        # Without negative rewards, staying is never better than leaving, so it is made illegal.
        has_exit = np.isin(labels, labels[(legal & ~is_internal).any(1)])
        can_stay = (legal & (rewards < 0)).any() | ~has_exit
        collapsed_task, mapping = collapse_end_components(
            task, is_internal, labels, np.where(can_stay, 0, -np.inf)
        )
        del graph
        return _build_reduction(collapsed_task, states)._replace(collapse=mapping)
    _require_negative_gains(task, graph, legal & ~can_terminate, states)
    is_proper = graph.find_proper_actions(legal, can_terminate)
    has_infinite_cost = np.asarray(~is_proper.any(1))
    del graph, is_internal, labels
    fallback_actions = None
    if has_infinite_cost.any():
        fallback_actions = rewards.argmax(1)
        rewards = copy_aligned(rewards)
        rewards[~is_proper] = -np.inf
        rewards[has_infinite_cost] = 0
    is_terminal = has_infinite_cost | is_reward_free
    transitions = task.transitions
    if has_infinite_cost.any() or not exits[is_reward_free].all():
        transitions = transitions.clear_rows(is_terminal)
    exits = exits | is_terminal[:, None]
    task = dataclasses.replace(task, transitions=transitions, rewards=rewards, exits=exits)
    return Reduction(task, has_infinite_cost, fallback_actions)


def _require_negative_gains(
    task: Task, graph: Graph, is_nonterminal: np.ndarray, states: States
) -> None:
    """Raise ValueError unless each end component with a positive reward has a negative gain."""
    if not (is_nonterminal & (task.rewards > 0)).any():
        return
    is_internal, labels = graph.find_end_components(is_nonterminal)
    is_internal &= np.isin(labels, labels[(is_internal & (task.rewards > 0)).any(1)])[:, None]
    if not is_internal.any():
        return
    solver = RelativeValueSolver.for_end_components(task, is_internal, labels)
    while True:
        solver.run_step(0)
        if is_final := solver.is_stalled or len(solver.residuals) > _MAX_GAIN_ITERATIONS:
            solver.refine_brackets(Budget())
        if (solver.high < 0).all():
            return
        if solver.low.max() > 0:
            raise _build_unbounded_error(solver.groups == solver.low.argmax(), states)
        if is_final:
            labels_text = _format_states(solver.groups == solver.high.argmax(), states)
            raise ValueError(
                f"At discount 1 the total has no limit: the loop through states {labels_text} can "
                f"mix positive and negative rewards forever at no net cost. {_REMEDY}"
            )


def _build_unbounded_error(mask: np.ndarray, states: States) -> ValueError:
    return ValueError(
        "At discount 1 the value is unbounded: the loop through states "
        f"{_format_states(mask, states)} can give a positive reward forever. {_REMEDY}"
    )


def _format_states(mask: np.ndarray, states: States) -> str:
    indices = np.flatnonzero(mask)
    text = ", ".join(map(states.describe, indices[:_MAX_LISTED_STATES]))
    omitted_count = len(indices) - _MAX_LISTED_STATES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
