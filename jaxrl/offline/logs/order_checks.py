"""Checks of the `order` role, and of unused columns that contain times."""

import enum
import operator
import re
from typing import NoReturn

import numpy as np

from jaxrl.offline.logs.columns import split_words
from jaxrl.offline.logs.sample import (
    MIN_LINKS,
    Sample,
    UnusedColumn,
    compute_strides,
)

TIME_PATTERN = (
    r"\b(\w*time|timestamp|ts|t|\w*date|datum|at|year|quarter|month|week|day|hour|minute|second"
    r"|step|tick|frame|turn|round|period|epoch|iteration|seq|sequence|elapsed)s?\b"
)
_SERIAL = r"\b(id|index|idx|number|num|no|nr)$"
_COUNTDOWN = r"\b(left|remaining|countdown|until|to go|ttl)\b"
# Unix times from 2001 to 2065, in seconds. Smaller units multiply them by powers of 1000.
_MIN_UNIX_TIME = 1e9
_MAX_UNIX_TIME = 3e9
# Spreadsheet serial dates from 2000 to 2099. Other quantities are common in this range too.
_MIN_SERIAL_DATE = 36526
_MAX_SERIAL_DATE = 73051


class _TimeRank(enum.IntEnum):
    """The strength of the evidence that a column is a time."""

    UNNAMED = 0  # a serial number or a counter
    NAMED = 1  # numbers, with a name such as "week"
    ABSOLUTE = 2  # dates or Unix times


def check_inferred_order(sample: Sample) -> None:
    """Raise if the order is a countdown, or is not monotonic and the states do not support it."""
    times = sample.rows["order"]
    file_links = sample.link_rows(sample.episodes, None)
    strides = compute_strides(times, file_links)
    if (strides > 0).all():
        return
    words = split_words(sample.columns.get_name("order"))
    # Parsed dates are in microseconds, and other numbers that large are unlikely to be durations.
    is_timestamp = abs(times).max() > _MIN_UNIX_TIME or _is_absolute_time(times) or "step" in words
    if (strides < 0).all():
        if not is_timestamp and _is_countdown(sample, times, file_links):
            raise_order_error(sample)
        return
    is_plausible = (
        is_timestamp or sample.is_counter(times) or not sample.is_contiguous(sample.episodes)
    )
    if sample.compare_links(sample.predecessors, file_links) < (0 if is_plausible else 1):
        raise_order_error(sample)


def check_unused_times(sample: Sample) -> None:
    """Raise if a time-like column contradicts the file order, and no other one confirms that."""

    def count_descents(times: np.ndarray) -> int:
        return int((compute_strides(times, sample.predecessors) < 0).sum())

    conflicts = []
    confirmed_rank = -1
    for column in sample.unused:
        if not (interpretations := read_times(sample, column)):
            continue
        times = min(interpretations, key=count_descents)
        strides = compute_strides(times, sample.predecessors)
        is_absolute = bool(column.dates) or _is_absolute_time(times)
        is_named = bool(re.search(TIME_PATTERN, column.words))
        rank = _TimeRank.ABSOLUTE if is_absolute else _TimeRank(is_named)
        if len(strides) and (strides > 0).all():
            if rank != _TimeRank.UNNAMED:  # a row number confirms nothing
                confirmed_rank = max(confirmed_rank, rank)
        elif (strides < 0).any() and _contradicts_order(sample, times, strides, rank):
            if rank == _TimeRank.ABSOLUTE and not (strides > 0).any():
                # An ascending time does not refute this one, as it may be the time of the export.
                raise_time_error(column)
            conflicts.append((rank, column))
    for rank, column in sorted(conflicts, key=operator.itemgetter(0), reverse=True):
        if rank > confirmed_rank:
            raise_time_error(column)


def read_times(sample: Sample, column: UnusedColumn) -> list[np.ndarray]:
    """Return the column's interpretations [N] as a time; none if it is not time-like."""
    numbers = column.numbers
    if numbers is None or column.distinct_count < 2 or re.search(_COUNTDOWN, column.words):
        return column.dates
    is_named = re.search(f"{TIME_PATTERN}|{_SERIAL}", column.words)
    is_serial_date = (
        np.nanmin(numbers) >= _MIN_SERIAL_DATE and np.nanmax(numbers) < _MAX_SERIAL_DATE
    )
    is_time = is_named or is_serial_date or _is_absolute_time(numbers) or sample.is_counter(numbers)
    return [numbers] if is_time else []


def _is_absolute_time(values: np.ndarray) -> bool:
    """Return whether `values` [N] are Unix times in some unit, or YYYYMMDD[hhmm[ss]]."""
    minimum = np.nanmin(values)
    maximum = np.nanmax(values)
    ranges = [
        *((19000101 * scale, 21001232 * scale - 1) for scale in (1, 10**4, 10**6)),
        *((_MIN_UNIX_TIME * unit, _MAX_UNIX_TIME * unit) for unit in (1, 1e3, 1e6, 1e9)),
    ]
    return any(start <= minimum and maximum <= stop for start, stop in ranges)


def _contradicts_order(
    sample: Sample, times: np.ndarray, strides: np.ndarray, rank: _TimeRank
) -> bool:
    """Return whether `times` [N], which descend somewhere, refute the order of the file."""
    if not (strides > 0).any():
        if rank == _TimeRank.UNNAMED and _is_countdown(sample, times, sample.predecessors):
            return False
        descent_count = (strides < 0).sum()
        min_descents = 2 if rank == _TimeRank.NAMED else max(MIN_LINKS, len(strides))
        return bool(rank == _TimeRank.ABSOLUTE or descent_count >= min_descents)
    predecessors = sample.link_rows(sample.episodes, times)
    support = sample.compare_links(predecessors, sample.predecessors)
    if rank == _TimeRank.ABSOLUTE or (len(strides) >= MIN_LINKS and sample.is_counter(times)):
        return support >= 0
    return support > 0 and bool((compute_strides(times, predecessors) > 0).mean() > 0.9)


def _is_countdown(sample: Sample, values: np.ndarray, file_links: np.ndarray) -> bool:
    """Return whether descending `values` [N] count down from one initial value.

    A step number in a reversed log has the opposite shape: its episodes end on one value.
    """
    is_last = np.ones(sample.size, bool)
    is_last[file_links[file_links >= 0]] = False
    if not (np.ptp(values[file_links < 0]) == 0 and np.ptp(values[is_last]) > 0):
        return False
    return sample.compare_links(sample.link_rows(sample.episodes, values), file_links) <= 0


def raise_order_error(sample: Sample) -> NoReturn:
    """Report that the data contradict the inferred order column."""
    name = sample.columns.get_name("order")
    raise ValueError(
        f"The column {name!r} was matched to order by its name, but it does not increase within "
        "episodes, and the states do not support sorting by it. If the rows are oldest first, set "
        f"order=False. To sort by it, confirm it with order={name!r}."
    )


def raise_time_error(column: UnusedColumn) -> NoReturn:
    """Report that the rows are not in the order of an unused time column."""
    raise ValueError(
        f"The unused column {column.name!r} seems to be a time or a step number, and the rows are "
        f"not in its order. Sort by it with order={column.name!r} or, if the rows are oldest "
        "first, set order=False."
    )
