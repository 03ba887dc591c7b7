"""Checks of the row sequence that the `episode` and `order` roles imply."""

import numpy as np

from jaxrl.offline.logs.encoding import MISSING
from jaxrl.offline.logs.episode_checks import (
    check_inferred_episode,
    check_unused_identifiers,
    raise_identifier_error,
    select_identifiers,
)
from jaxrl.offline.logs.order_checks import (
    check_inferred_order,
    check_unused_times,
    raise_order_error,
    raise_time_error,
    read_times,
)
from jaxrl.offline.logs.sample import MIN_LINKS, Sample, combine_codes, compute_strides


class ConstantOrderError(Exception):
    """The date that was matched to `order` is an attribute of the episode, such as a birthday."""


def check_steps(sample: Sample) -> None:
    """Check the roles that determine each step's successor, in a log without next states."""
    columns = sample.columns
    times = sample.rows.get("order")
    if times is not None:
        strides = compute_strides(times, sample.predecessors)
        if columns.has_inferred_date and len(strides) and not strides.any():
            raise ConstantOrderError
        if not strides.all():
            return  # `EpisodeLinker` reports the tie, with its line
    if "episode" not in columns.explicit_roles:
        check_unused_identifiers(sample)
    if columns.is_inferred("episode"):
        check_inferred_episode(sample)
    if columns.is_inferred("order"):
        check_inferred_order(sample)
    elif "order" not in columns.explicit_roles:
        check_unused_times(sample)
    if "next_state" not in columns.explicit_roles:
        _check_unused_successors(sample)


def check_transitions(sample: Sample) -> None:
    """Check the roles that determine where episodes start, against the logged next states."""
    columns = sample.columns
    is_matched = sample.match_successors(sample.predecessors)
    gap_count = (sample.predecessors >= 0).sum() - is_matched.sum()
    if not gap_count:
        return
    identifiers = [] if "episode" in columns.explicit_roles else select_identifiers(sample)
    has_order = "order" in columns.explicit_roles

    def improves_links(groups: np.ndarray, times: np.ndarray | None) -> bool:
        predecessors = sample.link_rows(groups, times)
        match_count = sample.match_successors(predecessors).sum()
        # Without ids, every episode boundary is a gap.
        min_fraction = 0.9 if groups.any() else 0.5
        is_sequential = match_count >= min_fraction * (predecessors >= 0).sum()
        return is_sequential and sample.compare_links(predecessors, sample.predecessors) > 0

    time_columns = [
        (column, times)
        for column in ([] if has_order else sample.unused)
        for times in read_times(sample, column)
    ]
    for column, times in time_columns:
        strides = compute_strides(times, sample.predecessors)
        is_descending = column.dates and (strides < 0).sum() > 0.75 * len(strides)
        match_count = sample.match_successors(sample.link_rows(sample.episodes, times)).sum()
        if improves_links(sample.episodes, times) or (
            is_descending and match_count > is_matched.sum()
        ):
            raise_time_error(column)
    for column in identifiers:
        combined = combine_codes(sample.episodes, column.codes)
        for times in (sample.rows.get("order"), *(times for _, times in time_columns)):
            if improves_links(column.codes, times):
                raise_identifier_error(sample, column, is_combined=False)
        if "episode" in sample.rows:
            predecessors = sample.link_rows(combined, sample.rows.get("order"))
            match_count = sample.match_successors(predecessors).sum()
            explains_gaps = (predecessors >= 0).sum() - match_count <= gap_count / 10
            if explains_gaps and gap_count > 1 and match_count > is_matched.sum() / 2:
                raise_identifier_error(sample, column)
    if columns.is_inferred("order") and improves_links(sample.episodes, None):
        raise_order_error(sample)
    times = sample.rows.get("order", sample.indices)
    if not has_order and _is_reversed(sample, times):
        source = repr(columns.get_name("order")) if "order" in sample.rows else "the file"
        raise ValueError(
            f"The rows are newest first: in the order of {source}, each state is "
            "the next state of the row after it. Reverse the rows, or name a column that "
            "increases with time, with order=. If the order is irrelevant, set order=False."
        )
    # With an order, gaps may be steps that were not logged.
    max_matches = 0 if "order" in sample.rows else gap_count
    if (
        columns.is_inferred("episode")
        and gap_count >= MIN_LINKS
        and is_matched.sum() <= max_matches
    ):
        name = columns.get_name("episode")
        raise ValueError(
            f"The column {name!r} was matched to episode by its name, but within its values most "
            f"rows do not begin in the previous row's {columns.get_name('next_state')!r}. If it "
            f"does not identify episodes, set episode=False. Otherwise name their order with "
            f"order=, or confirm it with episode={name!r}."
        )


def _is_reversed(sample: Sample, times: np.ndarray) -> bool:
    """Flags are disregarded, as they would split a reversed episode at the wrong end."""
    all_false = np.zeros(sample.size, bool)
    forward = sample.link_rows(sample.episodes, times, all_false)
    backward = sample.link_rows(sample.episodes, -times, all_false)
    match_count = sample.match_successors(backward).sum()
    is_sequential = match_count >= 0.5 * (backward >= 0).sum()
    return bool(is_sequential and sample.compare_links(backward, forward) > 0)


def _check_unused_successors(sample: Sample) -> None:
    """Raise if a column repeats the next row's state, as it then includes the final states."""
    predecessors = sample.predecessors
    is_linked = predecessors >= 0
    states = sample.rows["state"][is_linked]
    if (sample.rows["action"] == MISSING).any() or len(states) < MIN_LINKS:
        return
    is_constant = (sample.rows["state"][predecessors[is_linked]] == states).all()
    if is_constant or len(sample.columns.roles["state"]) > 1:
        return
    for column in sample.unused:
        if not 1 < column.distinct_count <= len(sample.state_labels) + sample.size - len(states):
            continue
        if (column.encode_labels(sample.state_labels)[predecessors[is_linked]] == states).all():
            raise ValueError(
                f"The unused column {column.name!r} contains the state of each following row. Name "
                f"it with next_state={column.name!r}, or set next_state=False."
            )
