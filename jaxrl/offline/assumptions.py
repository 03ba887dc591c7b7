"""Converts transition counts to statistics, and describes each assumption that this requires."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from jaxrl.core.states import States
from jaxrl.models import inputs
from jaxrl.models.build import AxisLabels
from jaxrl.offline.labels import build_label_space, find_similar_labels
from jaxrl.offline.logs.counter import Totals
from jaxrl.offline.logs.episodes import MIN_EPISODES, Ending
from jaxrl.offline.logs.transition_counts import TransitionCounts
from jaxrl.offline.transition_statistics import (
    RewardRule,
    TransitionStatistics,
    list_action_labels,
    list_state_labels,
)
from jaxrl.runtime.array_types import PyTree

type TerminalSpec = Collection[PyTree] | Callable[[PyTree], bool]
type StartSpec = PyTree | Mapping[PyTree, float] | str
type LegalSpec = str | Callable[[PyTree, PyTree], bool]

# Stopping counts as independent of the state and action up to this ratio of stop rates.
_MAX_STOP_RATE_RATIO = 1.3
# Short episodes count as absent if at least this many were expected.
_MIN_EXPECTED_SHORT_EPISODES = 10


class Overrides(NamedTuple):
    """The arguments of `estimate` that replace an assumption. None keeps the assumption."""

    reward_rule: RewardRule | None
    terminal: TerminalSpec | None
    breaks: str | None
    start: StartSpec | None
    legal: LegalSpec | None
    min_count: int


class InterpretedLog(NamedTuple):
    """The inputs of a log's model.

    Attributes:
        legal: The legal actions [S, A].
        start: The start distribution [S].
        assumptions: A description of each assumption, by topic.
    """

    statistics: TransitionStatistics
    labels: AxisLabels
    legal: np.ndarray
    start: np.ndarray
    assumptions: dict[str, str]


def interpret_log(log: TransitionCounts, overrides: Overrides) -> InterpretedLog:
    """Determine the endings, terminal states, start distribution and legal actions of a log.

    Raises:
        ValueError: If there are no rewards, no transition remains, or an override is invalid.
    """
    roles = log.columns.roles
    assumptions = {"columns": str(log.columns)}
    log, labels = _renumber_labels(log)
    if pairs := find_similar_labels(labels.states.space) + find_similar_labels(labels.actions):
        assumptions["labels"] = f"kept apart, though alike: {'; '.join(pairs[:3])}"
    log, last_step_note = _resolve_unknown_endings(log, overrides.breaks)
    is_terminal, terminal_reason = _find_terminal_states(log, overrides.terminal, labels)
    leaves_terminal = is_terminal[log.state]
    lacks_outcome = (log.ending == Ending.TRUNCATED_NO_SUCCESSOR) & ~leaves_terminal
    statistics = _build_statistics(log, ~(lacks_outcome | leaves_terminal), labels, is_terminal)
    if overrides.reward_rule is not None:
        statistics = statistics.apply_reward_rule(overrides.reward_rule, labels)
    elif "reward" not in roles:
        raise ValueError(
            "There is no reward column. Name it with reward=, or give a rule in its place."
        )
    pair_counts = statistics.count_pairs(labels.shape)
    has_action = pair_counts.sum(1) > 0
    if not has_action.any():
        raise ValueError("No transition remains after removing terminal and truncated steps.")

    if "count" not in roles:
        assumptions["episodes"] = _describe_episodes(log, statistics, lacks_outcome, last_step_note)
    if log.skip_count:
        assumptions["order"] = (
            f"skips {log.skip_count:,} times; the steps on either side are taken as adjacent"
        )
    assumptions["terminal"] = "no state"
    if is_terminal.any():
        assumptions["terminal"] = f"{_describe_states(is_terminal, labels)}, {terminal_reason}"
    if dropped_count := log.totals.counts[leaves_terminal].sum():
        assumptions["terminal"] += (
            f"; the {dropped_count:,.0f} steps taken from them are not counted"
        )
    if (is_unexplored := ~(has_action | is_terminal)).any():
        assumptions["unexplored"] = (
            f"{_describe_states(is_unexplored, labels)}, where the log stops without an ending"
        )
    start_counts = log.start_counts * has_action * (overrides.start is None)
    start, assumptions["start"] = _resolve_start(start_counts, overrides.start, has_action, labels)
    legal, assumptions["legal"] = _resolve_legal_actions(pair_counts, overrides, labels)
    assumptions["halves"] = _describe_halves(log)
    return InterpretedLog(
        statistics=statistics._replace(start_counts=start_counts),
        labels=labels._replace(states=labels.states.replace(acting=has_action)),
        legal=legal,
        start=start,
        assumptions=assumptions,
    )


def _renumber_labels(log: TransitionCounts) -> tuple[TransitionCounts, AxisLabels]:
    """Drop transitions with a count of 0, and convert codes to indices in the label spaces."""
    observed = slice(None) if log.totals.counts.all() else log.totals.counts > 0
    is_used = np.zeros(len(log.state_codebook), bool)
    is_used[log.state] = True
    is_used[log.successor] = True
    state_codes = np.flatnonzero(is_used)
    state_space, state_elements = build_label_space(
        log.state_codebook, state_codes, log.columns.get_field_names("state")
    )
    order = np.lexsort(state_elements.reshape(len(state_codes), -1).T[::-1])
    state_codes = state_codes[order]
    state_indices = np.zeros(len(is_used), np.int64)
    state_indices[state_codes] = np.arange(len(state_codes))

    actions = log.action[observed]
    action_codes = np.flatnonzero(np.bincount(actions))
    action_space, action_elements = build_label_space(
        log.action_codebook, action_codes, log.columns.get_field_names("action")
    )
    inputs.require_size(len(state_codes), action_space.size)
    action_indices = np.zeros(action_codes[-1] + 1, np.int64)
    action_indices[action_codes] = action_space.number(action_elements)

    renumbered = log._replace(
        state=state_indices[log.state[observed]],
        action=action_indices[actions],
        successor=state_indices[log.successor[observed]],
        ending=log.ending[observed],
        half=log.half[observed],
        totals=Totals._make(sums[observed] for sums in log.totals),
        start_counts=log.start_counts[state_codes],
        stop_counts=log.stop_counts[state_codes],
    )
    subset = None if len(state_codes) == state_space.size else state_elements[order]
    return renumbered, AxisLabels(States(space=state_space, subset=subset), action_space)


def _resolve_unknown_endings(
    log: TransitionCounts, breaks: str | None
) -> tuple[TransitionCounts, str]:
    """Treat unflagged last steps as done, unless a time limit seems to have truncated them."""
    is_unknown = log.ending == Ending.UNKNOWN
    if not is_unknown.any():
        return log, ""
    is_ordinary_state = np.isin(log.state[is_unknown], log.state[~is_unknown])
    reason = ""
    if np.average(is_ordinary_state, weights=log.totals.counts[is_unknown]) > 0.5:
        if log.min_last_step == log.max_last_step > 0:
            reason = ", as all have one length"
        elif _is_censored(log, is_unknown):
            reason = ", as they stop after any state and action alike, but never early"
    ending = Ending.TRUNCATED_NO_SUCCESSOR if breaks or reason else Ending.DONE_NO_SUCCESSOR
    reason = reason or "; a last step is taken as an ending, or else set breaks to 'cut'"
    return log._replace(ending=np.where(is_unknown, ending, log.ending)), "" if breaks else reason


def _is_censored(log: TransitionCounts, is_last: np.ndarray) -> bool:
    """Return whether episodes stop independently of the state and action, yet are never short.

    If termination were equally likely after every step, some episodes would be short.
    """
    _, pairs = np.unique(log.state * (log.action.max() + 1) + log.action, return_inverse=True)
    step_counts = np.bincount(pairs, log.totals.counts)
    stop_counts = np.bincount(pairs, log.totals.counts * is_last)
    stop_rate = stop_counts.sum() / step_counts.sum()
    # The stop rate among the other steps that have a last step's state and action.
    pair_stop_rates = np.where(
        step_counts > 1, (stop_counts - 1) / np.maximum(step_counts - 1, 1), 1
    )
    conditional_stop_rate = np.average(pair_stop_rates, weights=stop_counts)
    expected_short_episodes = stop_counts.sum() * stop_rate * log.min_last_step
    return bool(
        conditional_stop_rate <= _MAX_STOP_RATE_RATIO * stop_rate
        and expected_short_episodes >= _MIN_EXPECTED_SHORT_EPISODES
    )


def _find_terminal_states(
    log: TransitionCounts, terminal: TerminalSpec | None, labels: AxisLabels
) -> tuple[np.ndarray, str]:
    """Return the terminal states [S], and the reason for choosing them."""

    def build_mask(states: np.ndarray) -> np.ndarray:
        return np.bincount(states, minlength=len(labels.states)) > 0

    is_never_left = ~build_mask(log.state)
    if terminal is None and "done" not in log.columns.roles:
        is_terminal = is_never_left & ~build_mask(log.successor[log.ending == Ending.TRUNCATED])
        return is_terminal, "seen only as successors, as there is no done column"
    is_done = np.isin(log.ending, (Ending.DONE, Ending.DONE_NO_SUCCESSOR))
    is_terminal = is_never_left & ~build_mask(log.successor[~is_done])
    if terminal is None:
        return is_terminal, "reached only by steps that are done"
    if callable(terminal):
        is_terminal |= np.array([bool(terminal(state)) for state in list_state_labels(labels)])
    else:
        is_terminal |= inputs.read_terminal(terminal, labels.states)
    return is_terminal, "as given"


def _build_statistics(
    log: TransitionCounts, is_included: np.ndarray, labels: AxisLabels, is_terminal: np.ndarray
) -> TransitionStatistics:
    """Merge the included transitions that differ only in their half or their truncation."""
    num_states = len(is_terminal)
    rows = log.state * labels.actions.size + log.action
    # Bit 0 of a key is `is_done`, and bit 1 is `lacks_successor`.
    keys = (rows * num_states + log.successor) * 4 + (log.ending == Ending.DONE)
    keys += 3 * (log.ending == Ending.DONE_NO_SUCCESSOR)
    included = slice(None) if is_included.all() else is_included
    keys, indices = np.unique(keys[included], return_inverse=True)
    indices += log.half[included] * np.int64(len(keys))
    counts, reward_sums, squared_sums = (
        np.bincount(indices, sums[included], 2 * len(keys)).reshape(2, -1) for sums in log.totals
    )
    squared_deviations = squared_sums.sum(0) - reward_sums.sum(0) ** 2 / counts.sum(0)
    squared_deviations[squared_deviations < 1e-12 * squared_sums.sum(0)] = 0  # rounding error
    rows, successors = np.divmod(keys >> 2, num_states)
    return TransitionStatistics(
        rows=rows,
        successors=successors.astype(np.int32),
        is_done=keys % 2 == 1,
        half_counts=counts.astype(np.int64),
        half_mean_rewards=reward_sums / np.maximum(counts, 1),
        squared_deviations=squared_deviations,
        lacks_successor=keys & 2 > 0,
        start_counts=log.start_counts,
        is_terminal=is_terminal,
    )


def _resolve_start(
    start_counts: np.ndarray, start: StartSpec | None, has_action: np.ndarray, labels: AxisLabels
) -> tuple[np.ndarray, str]:
    """Return the start distribution [S] and its description."""
    if episode_count := start_counts.sum():
        states = _describe_states(start_counts > 0, labels)
        return start_counts / episode_count, f"as in the log's {episode_count:,} episodes: {states}"
    if start is None or (isinstance(start, str) and start == "uniform"):
        return has_action / has_action.sum(), "uniform over the states in which the log acts"
    return inputs.read_start(start, ~has_action, labels.states), "as given"


def _resolve_legal_actions(
    pair_counts: np.ndarray, overrides: Overrides, labels: AxisLabels
) -> tuple[np.ndarray, str]:
    """Return the legal actions [S, A] and their description."""
    rule = overrides.legal
    has_action = pair_counts.sum(1) > 0
    legal = pair_counts > 0
    description = "actions seen in the state"
    if isinstance(rule, str) and rule == "all":
        legal |= has_action[:, None]
        description = "every action"
    elif callable(rule):
        states = list_state_labels(labels)
        actions = list_action_labels(labels)
        for index in np.flatnonzero(has_action):
            legal[index] = [bool(rule(states[index], action)) for action in actions]
        description = "as given"
    elif rule is not None:
        raise ValueError(
            f"legal must be 'all' or a function of a state and an action, not {rule!r}."
        )
    if (lacks_legal_action := has_action & ~legal.any(1)).any():
        state = labels.states.describe(int(lacks_legal_action.argmax()))
        raise ValueError(f"legal allows no action in the state {state}.")
    if overrides.min_count > 1:
        max_counts = (pair_counts * legal).max(1, keepdims=True)
        legal &= pair_counts >= np.minimum(overrides.min_count, max_counts)
        description += f", if seen {overrides.min_count:,} times or most often"
    description += f": {legal.sum():,} of {legal[has_action].size:,} pairs"
    if unobserved_count := (legal & (pair_counts == 0)).sum():
        description += f"; the {unobserved_count:,} never seen act as their state's average"
    return legal, description


def _describe_episodes(
    log: TransitionCounts,
    statistics: TransitionStatistics,
    lacks_outcome: np.ndarray,
    last_step_note: str,
) -> str:
    is_terminal = statistics.is_terminal
    is_truncated = log.ending == Ending.TRUNCATED
    is_truncated &= ~is_terminal[log.state] & ~is_terminal[log.successor]
    dropped_count = log.totals.counts[lacks_outcome].sum()
    truncated_count = log.stop_counts[~is_terminal].sum() + dropped_count
    truncated_count += log.totals.counts[is_truncated].sum()
    ended_count = statistics.counts[statistics.ends_episode].sum()
    description = (
        f"{ended_count:,.0f} ended and {truncated_count:,.0f} were cut off{last_step_note}"
    )
    if dropped_count:
        description += f"; {dropped_count:,.0f} last steps have no successor, and are not counted"
    return description


def _describe_halves(log: TransitionCounts) -> str:
    if "count" in log.columns.roles:
        return "each count is split at random"
    if log.splits_episodes:
        return f"stretches of rows, as there are under {MIN_EPISODES} episodes"
    return "whole episodes"


def _describe_states(mask: np.ndarray, labels: AxisLabels) -> str:
    """Give the number of states in `mask` [S], and the first three."""
    count = int(mask.sum())
    examples = ", ".join(map(labels.states.describe, np.flatnonzero(mask)[:3]))
    return f"{count:,} state{'s' * (count != 1)} ({examples}{', ...' * (count > 3)})"
