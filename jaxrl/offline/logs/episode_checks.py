"""Checks of the `episode` role, and of unused columns that could identify episodes."""

import re
from typing import NoReturn

import numpy as np

from jaxrl.offline.logs.columns import ENTITY_PATTERN, split_words
from jaxrl.offline.logs.order_checks import TIME_PATTERN
from jaxrl.offline.logs.sample import (
    MIN_LINKS,
    Sample,
    UnusedColumn,
    combine_codes,
    compute_strides,
    score_prediction,
)


def check_inferred_episode(sample: Sample) -> None:
    """Raise if grouping by a column such as "item id" breaks up the sequence in the file."""
    name = sample.columns.get_name("episode")
    if sample.columns.has_explicit_episodes or re.fullmatch(ENTITY_PATTERN, split_words(name)):
        return
    if (sample.predecessors < 0).all() or sample.is_contiguous(sample.episodes):
        return
    ungrouped = sample.link_rows(np.zeros(sample.size, int), None)
    is_numbered = "order" in sample.rows and sample.is_counter(sample.rows["order"])
    if not is_numbered and sample.compare_links(ungrouped, sample.predecessors) > 0:
        raise ValueError(
            f"The column {name!r} was matched to episode by its name, but the states follow the "
            "previous row of the file, not the previous row with the same value. If it does not "
            f"identify episodes, set episode=False. Otherwise confirm it with episode={name!r}."
        )


def check_reused_episode_ids(sample: Sample) -> None:
    """Raise if an episode id recurs in separate blocks of rows that each begin an episode."""
    name = sample.columns.get_name("episode")
    times = sample.rows.get("order")
    if re.fullmatch(ENTITY_PATTERN, split_words(name)):
        return
    if times is not None and sample.is_counter(times):
        return
    predecessors = sample.predecessors
    is_linked = predecessors >= 0
    is_boundary = is_linked & (abs(sample.indices - sample.indices[predecessors]) > 1)
    # If most links skip rows, the episodes are interleaved and there are no blocks.
    if not MIN_LINKS <= is_boundary.sum() < is_linked.sum() / 2:
        return
    if sample.compare_with_starts(predecessors, is_boundary) <= 0:
        return
    for column in sample.unused:
        if ((is_linked & (column.codes != column.codes[predecessors])) == is_boundary).all():
            raise_identifier_error(sample, column)
    raise ValueError(
        f"The values of {name!r} recur in separate blocks of rows that each begin in a start "
        "state, so different episodes seem to share an id. Make the ids unique or, if each value "
        f"is one episode, confirm it with episode={name!r}."
    )


def check_unused_identifiers(sample: Sample) -> None:
    """Raise if an unused column identifies the episodes of a log of steps."""
    for column in select_identifiers(sample):
        if _splits_episodes(sample, column):
            raise_identifier_error(sample, column)
        if _replaces_episodes(sample, column):
            raise_identifier_error(sample, column, is_combined=False)


def select_identifiers(sample: Sample) -> list[UnusedColumn]:
    """Select the unused columns that could identify episodes: not times or state features."""
    identifiers = []
    states = sample.rows["state"]
    for column in sample.unused:
        if not 1 < column.distinct_count <= sample.size / 1.5:
            continue
        if re.search(TIME_PATTERN, column.words) or column.dates or _is_step_number(sample, column):
            continue
        if not re.fullmatch(ENTITY_PATTERN, column.words):
            baseline = score_prediction(np.zeros_like(states), states).mean()
            if score_prediction(column.codes, states).mean() > (1 + baseline) / 2:
                continue
            if score_prediction(sample.pair_codes, column.codes).mean() > 0.9:
                continue
        identifiers.append(column)
    return identifiers


def _is_step_number(sample: Sample, column: UnusedColumn) -> bool:
    if column.numbers is None or not sample.is_counter(column.numbers):
        return False
    sorted_links = sample.link_rows(sample.episodes, column.numbers)
    return sample.compare_links(sorted_links, sample.predecessors) > 0


def _splits_episodes(sample: Sample, column: UnusedColumn) -> bool:
    """Return whether the current episodes concatenate or interleave those of several values."""
    predecessors = sample.predecessors
    times = sample.rows.get("order")
    is_boundary = (predecessors >= 0) & (column.codes != column.codes[predecessors])
    if not is_boundary.any() or (times is not None and sample.is_counter(times)):
        return False
    groups = combine_codes(sample.episodes, column.codes)
    split_links = sample.link_rows(groups, times)
    if (split_links >= 0).sum() < sample.size / 4:
        return False
    if sample.compare_links(split_links, predecessors) > 0:
        return True
    is_interleaved = ((split_links != predecessors) & (split_links >= 0)).any()
    if is_interleaved:
        is_entity = bool(re.fullmatch(ENTITY_PATTERN, column.words))
        has_more_values = column.distinct_count > len(np.unique(sample.episodes))
        return (
            is_entity and has_more_values and sample.compare_links(split_links, predecessors) == 0
        )
    similarity = sample.compare_with_starts(predecessors, is_boundary)
    if re.fullmatch(ENTITY_PATTERN, column.words) or similarity > 0:
        return True
    # Many blocks with distinct labels are as likely episodes, unless they begin in no start state.
    is_label = column.words.endswith(" id") or column.numbers is None
    has_many_values = column.distinct_count >= max(MIN_LINKS, 1.5 * (predecessors < 0).sum())
    if is_label and has_many_values and similarity == 0:
        return True
    return sample.is_contiguous(groups) and not sample.is_contiguous(sample.episodes)


def _replaces_episodes(sample: Sample, column: UnusedColumn) -> bool:
    """Return whether the episode column only subdivides the episodes of `column`."""
    if "episode" not in sample.rows or sample.columns.has_explicit_episodes:
        return False
    times = sample.rows.get("order")
    predecessors = sample.link_rows(column.codes, times)
    is_boundary = (predecessors >= 0) & (sample.episodes != sample.episodes[predecessors])
    if not is_boundary.any() or (
        times is not None and not compute_strides(times, predecessors).all()
    ):
        return False
    if is_boundary[predecessors >= 0].all():
        support = sample.compare_links(predecessors, sample.predecessors)
        return support > 0 or (support == 0 and bool(re.fullmatch(ENTITY_PATTERN, column.words)))
    if times is None or sample.compare_with_starts(predecessors, is_boundary) > 0:
        return False
    # The step numbers continue across the episode column, and restart with this one.
    return bool(
        (compute_strides(times, predecessors) == 1).all() and np.ptp(times[predecessors < 0]) == 0
    )


def raise_identifier_error(
    sample: Sample, column: UnusedColumn, is_combined: bool = True
) -> NoReturn:
    """Report that `column` identifies episodes, with the episode column if `is_combined`."""
    argument = repr(column.name)
    message = f"The unused column {column.name!r} seems to identify episodes"
    alternative = "set episode=False"
    if "episode" in sample.rows:
        name = sample.columns.get_name("episode")
        argument = repr([column.name, name]) if is_combined else argument
        message += f", which {name!r} {'alone ' * is_combined}does not"
        alternative = f"keep {name!r} with episode={name!r}"
    raise ValueError(f"{message}. Name it with episode={argument}, or {alternative}.")
