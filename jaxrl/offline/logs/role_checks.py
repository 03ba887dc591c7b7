"""Validates the roles that were matched by name, and the unused columns, against a sample."""

import re

import numpy as np

from jaxrl.offline.logs.columns import normalize_column_name
from jaxrl.offline.logs.ending_checks import check_inferred_flags, check_unused_flags
from jaxrl.offline.logs.episode_checks import check_reused_episode_ids
from jaxrl.offline.logs.sample import Sample, UnusedColumn, combine_codes
from jaxrl.offline.logs.sequence_checks import check_steps, check_transitions

_PROBABILITY = r"(trans(ition)? ?)?(p|pr|probs?|proba|probabilit(y|ies)|chance|likelihood)( .*)?"
_PROPENSITY = r"\b(action|policy|behaviou?r|propensity)\b"
_COUNT = r"\b(n|num|number of|counts?|cnt|freq|frequency|occurrences|observed|total|weight)\b"
_SUM_TOLERANCE = 0.02
_MIN_EXPECTED_REPEATS = 5


def check_roles(sample: Sample, needs_sequence: bool) -> None:
    """Raise if an inferred role contradicts the data, or an unused column could fill an empty role.

    Args:
        sample: The first rows of the log.
        needs_sequence: Whether the model depends on the order of the transitions.

    Raises:
        ValueError: It names the column, and the argument of `estimate` that resolves it.
        ConstantOrderError: If the inferred order column is constant within episodes.
    """
    if "next_state" not in sample.rows:
        check_inferred_flags(sample)
        check_steps(sample)
    elif "count" in sample.rows:
        _check_inferred_count(sample)
    else:
        _check_unused_weights(sample)
        if needs_sequence:
            check_transitions(sample)
        check_inferred_flags(sample)
    check_unused_flags(sample)
    if "next_state" not in sample.rows and sample.columns.is_inferred("episode"):
        check_reused_episode_ids(sample)


def _encode_transitions(sample: Sample) -> np.ndarray:
    """Return a code [N] for each distinct outcome of a state and an action."""
    rewards = np.unique(sample.rows.get("reward", np.zeros(sample.size)), return_inverse=True)[1]
    return combine_codes(sample.pair_codes, sample.rows["next_state"], rewards, sample.is_flagged)


def _check_inferred_count(sample: Sample) -> None:
    """A table of counts is not a trajectory, and rarely lists a transition twice."""
    if not sample.columns.is_inferred("count"):
        return
    name = sample.columns.get_name("count")
    transitions = combine_codes(sample.pair_codes, sample.rows["next_state"])
    if transitions.max() + 1 > sample.size / 2 or (sample.rows["count"] == 1).all():
        return
    is_explicit = normalize_column_name(name) in ("count", "counts", "tally")
    shuffled = np.random.default_rng(0).permutation(sample.size)
    baseline = sample.link_rows(sample.episodes, shuffled)
    is_sequential = sample.match_successors(sample.predecessors).mean() > 0.5
    is_trajectory = is_sequential and sample.compare_links(sample.predecessors, baseline) > 0
    if is_trajectory or not is_explicit:
        raise ValueError(
            f"The column {name!r} was matched to count by its name, but transitions repeat, as "
            f"they do in a log of single events. If each row is one event, set count=False. "
            f"Otherwise confirm it with count={name!r}."
        )


def _check_unused_weights(sample: Sample) -> None:
    """Raise if rows that would each count once have a probability or a count."""
    if not sample.unused:
        return
    is_distinct = _encode_transitions(sample).max() + 1 == sample.size
    for column in sample.unused:
        if _is_probability(sample, column, is_distinct):
            raise ValueError(
                f"The column {column.name!r} contains transition probabilities, so this is a model "
                "and not a log: each row would count as one observation. Build an MDP from the "
                f"table or, if the rows are observations, set ignore=[{column.name!r}]."
            )
    for column in (
        sample.unused if is_distinct and "count" not in sample.columns.explicit_roles else ()
    ):
        if _is_count(sample, column):
            raise ValueError(
                f"No transition repeats, and the unused column {column.name!r} could be how often "
                f"each occurred. Name it with count={column.name!r}, or set count=False."
            )


def _is_probability(sample: Sample, column: UnusedColumn, is_distinct: bool) -> bool:
    if re.search(_PROPENSITY, column.words) and not re.fullmatch(_PROBABILITY, column.words):
        return False
    numbers = column.numbers
    if numbers is not None and np.nanmin(numbers) >= 0:
        sums = np.bincount(sample.pair_codes, np.nan_to_num(numbers))
        for total in (1, 100):
            is_fraction = (numbers > 0) & (numbers < total)
            is_normalised = abs(sums / total - 1) <= _SUM_TOLERANCE
            # A few sums may be mistyped, or truncated by the end of the sample.
            if is_normalised.mean() >= 0.75 and is_normalised[sample.pair_codes[is_fraction]].any():
                return True
        if re.fullmatch(_PROBABILITY, column.words) and (sums == 1).all():
            return True
    # Continuous rewards make the rows of a log distinct, but not its transitions.
    transition_count = combine_codes(sample.pair_codes, sample.rows["next_state"]).max() + 1
    is_table = is_distinct and transition_count > 0.75 * sample.size and not _is_trajectory(sample)
    return is_table and bool(re.fullmatch(_PROBABILITY, column.words))


def _is_trajectory(sample: Sample) -> bool:
    """Return whether too many rows are linked to their predecessors for a table of counts."""
    match_count = sample.match_successors(sample.predecessors).sum()
    return "episode" in sample.rows or bool(match_count > max(10, sample.size / 2))


def _is_count(sample: Sample, column: UnusedColumn) -> bool:
    numbers = column.numbers
    if numbers is None or _is_trajectory(sample) or (numbers % 1 != 0).any() or numbers.min() < 0:
        return False
    is_row_number = sample.size > 2 and (np.diff(np.sort(numbers)) == 1).all()
    if is_row_number or numbers.max() <= 1 or column.distinct_count == 1:
        return False
    transition_count = combine_codes(sample.pair_codes, sample.rows["next_state"]).max() + 1
    if re.search(_COUNT, column.words):
        return bool(transition_count >= 0.75 * sample.size)
    # Observations would repeat at least this often, even with uniformly random successors.
    row_counts = np.bincount(sample.pair_codes)
    repeat_count = row_counts @ (row_counts - 1) / 2 / len(np.unique(sample.rows["next_state"]))
    return bool(transition_count == sample.size and repeat_count >= _MIN_EXPECTED_REPEATS)
