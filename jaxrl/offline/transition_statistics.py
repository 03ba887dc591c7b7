"""Sufficient statistics of a log's transitions, and their maximum-likelihood model."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import numpy as np

from jaxrl.core.finite_spaces import list_elements
from jaxrl.formats.archive import Arrays
from jaxrl.models.build import AxisLabels, build_sparse, create_csr_reader
from jaxrl.models.mdp import MDP
from jaxrl.runtime.array_types import PyTree

# A number, a dict by next state, or a function of a state, an action and a next state.
type RewardRule = float | Mapping[PyTree, float] | Callable[[PyTree, PyTree, PyTree], float]

# In a dict of rewards, the key that matches all other states.
_WILDCARD = "*"
# The archive key of each field. Saved files depend on these, so they must not change.
_SAVED_KEYS = {
    "rows": "evidence/rows",
    "successors": "evidence/successors",
    "is_done": "evidence/ended",
    "half_counts": "evidence/counts",
    "half_mean_rewards": "evidence/means",
    "squared_deviations": "evidence/scatter",
    "lacks_successor": "evidence/blank",
    "start_counts": "evidence/starts",
    "is_terminal": "evidence/terminal",
}
_PER_STATE_FIELDS = ("start_counts", "is_terminal")


class TransitionStatistics(NamedTuple):
    """Distinct transitions [E], sorted by row, with separate counts for the log's two halves.

    Attributes:
        rows: `state * A + action` [E].
        successors: The next states [E].
        is_done: Whether the transition [E] was flagged as ending the episode.
        half_counts: The number of occurrences in each half [2, E].
        half_mean_rewards: The mean reward in each half [2, E].
        squared_deviations: The sum [E] of the rewards' squared deviations from their mean.
        lacks_successor: Whether it [E] ended with no logged successor, which is then the state.
        start_counts: The number of episodes that began in each state [S]; 0 if `start` is assumed.
        is_terminal: The states [S] that are known to end the episode.
    """

    # Job fingerprints depend on the order of the fields.
    rows: np.ndarray
    successors: np.ndarray
    is_done: np.ndarray
    half_counts: np.ndarray
    half_mean_rewards: np.ndarray
    squared_deviations: np.ndarray
    lacks_successor: np.ndarray
    start_counts: np.ndarray
    is_terminal: np.ndarray

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Read the statistics from an archive's arrays."""
        return cls(**{field: arrays[key] for field, key in _SAVED_KEYS.items()})

    def to_arrays(self) -> Arrays:
        """Return the arrays to save, by archive key."""
        return {key: getattr(self, field) for field, key in _SAVED_KEYS.items()}

    @property
    def counts(self) -> np.ndarray:
        """The number of occurrences [E] in the whole log."""
        return np.asarray(self.half_counts[0] + self.half_counts[1])

    @property
    def mean_rewards(self) -> np.ndarray:
        """The mean reward [E] in the whole log."""
        first_means, second_means = self.half_mean_rewards
        combined = first_means + (second_means - first_means) * self.half_counts[1] / self.counts
        return np.where(self.half_counts[0] > 0, combined, second_means)

    @property
    def ends_episode(self) -> np.ndarray:
        """Whether the transition [E] is done or enters a terminal state."""
        return self.is_done | self.is_terminal[self.successors]

    def count_pairs(self, shape: tuple[int, int]) -> np.ndarray:
        """Return how often each action was taken in each state. `shape` is (S, A)."""
        num_states, num_actions = shape
        counts = np.bincount(self.rows, self.counts, num_states * num_actions)
        return counts.reshape(shape).astype(np.int64)

    def select_half(self, index: int) -> Self:
        """Return the statistics of half 0 or half 1 alone."""
        half_counts = self.half_counts * (np.arange(2) == index)[:, None]
        squared_deviations = self.squared_deviations * half_counts[index] / self.counts
        half = self._replace(half_counts=half_counts, squared_deviations=squared_deviations)
        observed = np.flatnonzero(half_counts[index])
        selected = {
            field: array[..., observed]
            for field, array in half._asdict().items()
            if field not in _PER_STATE_FIELDS
        }
        return half._replace(**selected)

    def insert_transitions(self, rows: np.ndarray, successor: int) -> Self:
        """Add a transition from each of the new `rows` to `successor`, with the minimum reward."""
        indices = self.rows.searchsorted(rows)
        new_values = {
            "rows": rows,
            "successors": successor,
            "is_done": False,
            "half_counts": [[1], [0]],
            "half_mean_rewards": self.mean_rewards.min(),
            "squared_deviations": 0,
            "lacks_successor": False,
        }
        extended = {
            field: np.insert(getattr(self, field), indices, values, -1)
            for field, values in new_values.items()
        }
        return self._replace(**extended)

    def apply_reward_rule(self, rule: RewardRule, labels: AxisLabels) -> Self:
        """Replace the rewards by those of `rule`. A missing successor is None to a function."""
        states, actions = np.divmod(self.rows, labels.actions.size)
        successors = np.where(self.lacks_successor, -1, self.successors)
        if isinstance(rule, Mapping):
            default = rule.get(_WILDCARD)
            default = np.nan if default is None else _validate_reward(default, "for '*'")
            state_rewards = np.full(len(labels.states) + 1, default)
            for state in rule.keys() - {_WILDCARD}:
                reward = _validate_reward(rule[state], f"for {state!r}")
                state_rewards[labels.states.index(state)] = reward
            return self.replace_rewards(state_rewards[successors])
        if not callable(rule):
            reward = _validate_reward(rule, "of every step")
            return self.replace_rewards(np.full(len(states), reward))
        state_labels = [*list_state_labels(labels), None]
        action_labels = list_action_labels(labels)
        indices = zip(states.tolist(), actions.tolist(), successors.tolist(), strict=True)
        transitions = (
            (state_labels[state], action_labels[action], state_labels[successor])
            for state, action, successor in indices
        )
        rewards = [_validate_reward(rule(*transition), transition) for transition in transitions]
        return self.replace_rewards(np.array(rewards))

    def replace_rewards(self, rewards: np.ndarray) -> Self:
        """Set deterministic `rewards` [E]. Where they are NaN, keep the logged ones."""
        is_unchanged = np.isnan(rewards)
        return self._replace(
            half_mean_rewards=np.where(is_unchanged, self.half_mean_rewards, rewards),
            squared_deviations=self.squared_deviations * is_unchanged,
        )


def list_state_labels(labels: AxisLabels) -> list[PyTree]:
    """Return the label of each state, in index order."""
    return list(map(labels.states.space.label, labels.states.elements()))


def list_action_labels(labels: AxisLabels) -> list[PyTree]:
    """Return the label of each action, in index order."""
    return list(map(labels.actions.label, list_elements(labels.actions)))


def _validate_reward(value: float, context: str | tuple[PyTree, ...]) -> float:
    """`context` is a phrase, or a transition's labels, which are formatted only for an error."""
    if np.ndim(value) or np.asarray(value).dtype.kind not in "biuf" or not np.isfinite(value):
        phrase = context if isinstance(context, str) else f"for {context!r}"
        raise ValueError(f"The reward {phrase} must be a finite number, not {value!r}.")
    return float(value)


def build_maximum_likelihood_model(
    statistics: TransitionStatistics, labels: AxisLabels, legal: np.ndarray, **options: object
) -> MDP:
    """Build the model with P(s' | s, a) = n(s, a, s') / n(s, a) and the mean logged rewards.

    A legal action that was never observed has the outcomes of its state, pooled over all actions.

    Args:
        statistics: The logged transitions.
        labels: The states and actions.
        legal: The legal actions [S, A]. A state without any is terminal.
        **options: Further arguments of `MDP.from_sparse`, such as `start` and `discount`.

    Returns:
        A sparse model.
    """
    shape = labels.shape
    num_states, num_actions = shape
    weights = statistics.counts.astype(np.float64)
    rows = statistics.rows
    entries = np.arange(len(weights))
    unobserved_rows = np.flatnonzero(legal & (statistics.count_pairs(shape) == 0))
    if len(unobserved_rows):
        state_offsets = np.searchsorted(rows, np.arange(num_states + 1) * num_actions)
        states = unobserved_rows // num_actions
        lengths = np.diff(state_offsets)[states]
        # The concatenated ranges of those states' entries.
        shifts = np.repeat(state_offsets[states] - lengths.cumsum() + lengths, lengths)
        entries = np.concatenate([entries, shifts + np.arange(lengths.sum())])
        rows = np.concatenate([rows, np.repeat(unobserved_rows, lengths)])
        order = np.argsort(rows, kind="stable")
        rows = rows[order]
        entries = entries[order]
    row_lengths = np.bincount(rows, minlength=legal.size)
    probabilities = weights[entries] / np.bincount(rows, weights[entries])[rows]
    is_done = statistics.is_done[entries] if statistics.is_done.any() else None
    rewards = statistics.mean_rewards[entries]
    columns = (statistics.successors[entries], probabilities, rewards, is_done)
    reader = create_csr_reader(np.concatenate([[0], row_lengths.cumsum()]), num_actions, columns)
    options |= {"legal": legal, "terminal": ~legal.any(1), **labels._asdict()}
    builder = (build_sparse, row_lengths.reshape(shape), reader)
    return MDP.assemble(shape, builder, None, "sas", options)
