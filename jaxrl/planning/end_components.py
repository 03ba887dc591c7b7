"""Collapsing each end component into one state, which can stay forever or take any of its exits.

An end component is a set of states and actions that is closed and strongly connected (de Alfaro,
1997). States keep their indices. Transitions into a component go to its first state, the root, and
two extra zero-reward actions descend a binary tree of its states. So no end component remains, and
no row gains successors.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxrl.models.matrix_free import MatrixFree
from jaxrl.models.matrix_free_graph import build_graph
from jaxrl.models.sparse import Sparse
from jaxrl.models.storage import Storage, copy_aligned
from jaxrl.planning.tasks import Task


class CollapseMapping(NamedTuple):
    """The mapping from a collapsed task to the original one.

    Attributes:
        transitions: The original transitions.
        is_internal: The mask [S, A] of actions that stay inside their end component.
        roots: The root [S] of each state's component, or the state itself if it is in none.
        children: The successors [S, 2] of the two extra actions; -1 where there is none.
    """

    transitions: Storage
    is_internal: np.ndarray
    roots: np.ndarray
    children: np.ndarray

    def restore(self, values: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map values [S] and actions [S] back, routing each component to its selected exit."""
        needs_route = np.asarray(self.is_internal.any(1))
        action_count = self.is_internal.shape[1]
        nodes = np.unique(self.roots[needs_route])
        exits_by_depth = []
        while len(nodes):
            is_exit = actions[nodes] < action_count
            exits_by_depth.append(nodes[is_exit])
            nodes = self.children[nodes[~is_exit], actions[nodes[~is_exit]] - action_count]
            nodes = nodes[nodes >= 0]
        exit_states = np.concatenate(exits_by_depth)
        needs_route[exit_states] = False
        progress: np.ndarray | int = 0
        if needs_route.any():
            graph = build_graph(self.transitions)
            progress = graph.compute_approach_probabilities(exit_states, self.is_internal)
        routes = np.where(self.is_internal, progress, -1).argmax(1)
        return values[self.roots], np.where(needs_route, routes, actions).astype(np.int32)


def collapse_end_components(
    task: Task, is_internal: np.ndarray, labels: np.ndarray, stay_rewards: np.ndarray
) -> tuple[Task, CollapseMapping]:
    """Remove the end components of a task.

    Args:
        task: The original task, with A actions.
        is_internal: The mask [S, A] of actions that stay inside their end component.
        labels: The component [S] of each state.
        stay_rewards: The total reward [S] for staying forever in each state's component.

    Returns:
        A task with A + 2 actions, and the mapping back to `task`.
    """
    state_count = len(is_internal)
    states = np.flatnonzero(is_internal.any(1))
    states = states[np.argsort(labels[states], kind="stable")]
    sorted_labels = labels[states]
    # Each component occupies states[start:stop], in the layout of a binary heap.
    start = sorted_labels.searchsorted(sorted_labels)[:, None]
    stop = sorted_labels.searchsorted(sorted_labels, "right")[:, None]
    child_indices = start + 2 * (np.arange(len(states))[:, None] - start) + [1, 2]
    roots = np.arange(state_count, dtype=np.int32)
    roots[states] = states[start[:, 0]]
    children = np.full((state_count, 2), -1, np.int32)
    clipped_indices = np.minimum(child_indices, len(states) - 1)
    children[states] = np.where(child_indices < stop, states[clipped_indices], -1)
    is_stay = np.zeros(children.shape, bool)
    is_stay[states[stop[:, 0] - 1], 0] = True
    extra_rewards = np.where(is_stay, stay_rewards[:, None], np.where(children >= 0, 0, -np.inf))
    rewards = copy_aligned(np.hstack([np.where(is_internal, -np.inf, task.rewards), extra_rewards]))
    exits = np.zeros_like(is_internal) if task.exits is None else task.exits
    collapsed_task = dataclasses.replace(
        task,
        transitions=_redirect_transitions(task.transitions, rewards > -np.inf, roots, children),
        rewards=rewards,
        exits=np.hstack([exits, is_stay]),
        mixing_error=task.mixing_error + task.transitions.sum_error,
    )
    return collapsed_task, CollapseMapping(task.transitions, is_internal, roots, children)


def _redirect_transitions(
    transitions: Storage, legal: np.ndarray, roots: np.ndarray, children: np.ndarray
) -> Storage:
    import scipy.sparse

    if isinstance(transitions, MatrixFree):
        return transitions.redirect_transitions(roots, children)
    entries = transitions.to_scipy().tocoo()
    state_count, action_count = legal.shape
    rows = entries.row + 2 * (entries.row // (action_count - 2))
    is_legal = legal.ravel()[rows]
    parents, sides = np.nonzero(children >= 0)
    rows = np.concatenate([rows[is_legal], (parents + 1) * action_count - 2 + sides])
    successors = np.concatenate([roots[entries.col[is_legal]], children[parents, sides]])
    weights = np.concatenate([entries.data[is_legal], np.ones(len(parents))])
    return Sparse.from_csr(
        scipy.sparse.csr_array((weights, (rows, successors)), (legal.size, state_count))
    )
