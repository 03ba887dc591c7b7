"""Expected rewards from R(s), R(s, a) or R(s, a, s'), with -inf marking illegal actions."""

import functools

import numpy as np

from jaxrl.models.build import AxisLabels, TransitionTables
from jaxrl.models.storage import EntryFunction, Storage, allocate_aligned

# An array [S], [S, A] or [S, A, S], or a lookup of R(s, a, s').
type Rewards = np.ndarray | EntryFunction


def find_illegal_actions(rewards: Rewards | None) -> np.ndarray | np.bool_:
    """Return the mask [S, A] of the actions that `rewards` make illegal for any transitions."""
    if not isinstance(rewards, np.ndarray) or rewards.ndim == 1:
        return np.False_
    return (rewards if rewards.ndim == 2 else rewards.max(-1)) == -np.inf


def compute_expected_rewards(
    tables: TransitionTables,
    rewards: Rewards | None,
    legal: np.ndarray,
    terminal: np.ndarray,
    labels: AxisLabels,
    has_terminal_rewards: bool = False,
) -> tuple[np.ndarray, Storage | None]:
    """Average the rewards over the successors, and validate them.

    Args:
        tables: The transition probabilities.
        rewards: The rewards, or None for `tables.outcome_rewards`.
        legal: The mask [S, A] of the legal actions.
        terminal: The mask [S] of the terminal states, in which only R(s) gives a reward.
        labels: The states and actions, for error messages.
        has_terminal_rewards: Whether R(s, a) also gives a reward in terminal states.

    Returns:
        The read-only expected rewards [S, A], and each entry's reward if that depends on the
        successor.

    Raises:
        ValueError: If a reward is NaN or +inf, or if a state has no legal action.
    """
    expected = allocate_aligned(labels.shape)
    outcome_rewards = None
    if isinstance(rewards, np.ndarray) and rewards.ndim < 3:
        expected[...] = rewards.reshape(len(expected), -1)
    else:
        storages = [storage for storage in (tables.transitions, tables.endings) if storage]
        outcome_rewards = (
            tables.outcome_rewards if rewards is None else _gather_rewards(storages, rewards)
        )
        assert outcome_rewards is not None
        with np.errstate(invalid="ignore"):
            for storage in storages:
                expected += storage.compute_weighted_sums(outcome_rewards)
    is_terminal_paid = isinstance(rewards, np.ndarray) and rewards.ndim <= 1 + has_terminal_rewards
    terminal_rewards = expected[terminal].max(1, keepdims=True) if is_terminal_paid else 0
    expected[~legal] = -np.inf
    expected[terminal] = terminal_rewards
    if (is_invalid := ~(expected < np.inf)).any():
        row = int(is_invalid.argmax())
        description = "NaN" if np.isnan(expected.flat[row]) else "+inf"
        labels.raise_row_error(row, f"the reward is {description}")
    if expected.min() == -np.inf and (has_no_action := (expected == -np.inf).all(1)).any():
        raise ValueError(
            f"State {labels.states.describe(int(has_no_action.argmax()))} has no legal action. "
            "Allow one, or end the episode there."
        )
    expected.flags.writeable = False
    return expected, outcome_rewards


def _gather_rewards(storages: list[Storage], rewards: Rewards) -> Storage:
    """Return R(s, a, s') in the layout of `storages`."""
    lookup = (lambda *indices: rewards[indices]) if isinstance(rewards, np.ndarray) else rewards
    outcome_rewards = storages[0].map_entries(lookup)
    # Impossible entries are cleared: they may have an infinite reward, and 0 * inf is NaN.
    for name in ("weights", "overflow_weights"):
        if (values := getattr(outcome_rewards, name, None)) is not None:
            masks = (getattr(storage, name) > 0 for storage in storages)
            is_possible = functools.reduce(np.logical_or, masks)
            values[~(is_possible | np.isnan(values))] = 0
    return outcome_rewards
