"""Checks of the `done` and `truncated` roles: an ending is the last row of its episode."""

import re
from typing import NoReturn

import numpy as np

from jaxrl.offline.logs.columns import normalize_column_name
from jaxrl.offline.logs.encoding import MISSING
from jaxrl.offline.logs.sample import MAX_P_VALUE, Sample, UnusedColumn, combine_codes

_TRUNCATION = r"trunc\w*|timed? ?outs?|time ?limit\w*|cut ?off|censored|(max|step) (steps|limit)"
_TERMINATION = r"termin\w*|dones?|end(ed|s)?|finished|final|absorbing|(game|episode) ?over"
# These names have other common meanings, so they need support from the data.
_AMBIGUOUS_NAMES = ("terminal", "ended", "timeout", "cutoff")


def check_inferred_flags(sample: Sample) -> None:
    """Raise if a flag that was matched by name is set on rows whose episode continues."""
    columns = sample.columns
    for role, other_role in (("done", "truncated"), ("truncated", "done")):
        if not columns.is_inferred(role) or not sample.rows[role].any():
            continue
        flags = sample.rows[role]
        is_ending = sample.rows.get(other_role, flags) & ~flags
        support = _classify_flag(sample, flags, _link_steps(sample, is_ending))
        name = columns.get_name(role)
        has_boundaries = bool({"episode", "next_state"} & columns.roles.keys())
        needs_support = (
            normalize_column_name(name) in _AMBIGUOUS_NAMES or columns.has_explicit_episodes
        )
        if support < 0 or (support == 0 and has_boundaries and needs_support):
            raise ValueError(
                f"The column {name!r} was matched to {role} by its name, but episodes continue "
                f"after rows where it is set. If it does not end an episode, set {role}=False. "
                f"If it does, confirm it with {role}={name!r}."
            )


def check_unused_flags(sample: Sample) -> None:
    """Raise if an unused column marks the last rows of episodes, and its role is empty."""
    columns = sample.columns
    for column in sample.unused:
        if _refines_done(sample, column):
            name = columns.get_name("done")
            raise ValueError(
                f"The unused column {column.name!r} is set on only some rows where {name!r} is, so "
                f"{name!r} may include time limits. Name it with done={column.name!r} and "
                f"truncated={name!r}, or set ignore=[{column.name!r}]."
            )
        for role, pattern in (("truncated", _TRUNCATION), ("done", _TERMINATION)):
            is_unassigned = role not in columns.roles and role not in columns.explicit_roles
            if is_unassigned and _matches_role(sample, column, role, pattern):
                _raise_flag_error(column, role)


def _raise_flag_error(column: UnusedColumn, role: str) -> NoReturn:
    meaning = "true where the episode was truncated"
    if role == "done":
        meaning = "true where the episode terminated; all other episodes then count as truncated"
    remedy = f"Name it with {role}={column.name!r} ({meaning})"
    if column.flags is None:
        remedy = f"Replace it with a boolean column named {role!r} ({meaning})"
    raise ValueError(
        f"The unused column {column.name!r} seems to mark the last rows of episodes. {remedy}, or "
        f"set ignore=[{column.name!r}]."
    )


def _refines_done(sample: Sample, column: UnusedColumn) -> bool:
    """Return whether `column` marks the terminations among the rows that are done."""
    columns = sample.columns
    if "truncated" in sample.rows or "done" in columns.explicit_roles or column.flags is None:
        return False
    if not (columns.done_includes_truncation and re.search(r"\bterminat", column.words)):
        return False
    is_done = sample.rows["done"]
    return bool(is_done[column.flags].all() and (is_done != column.flags).any())


def _matches_role(sample: Sample, column: UnusedColumn, role: str, pattern: str) -> bool:
    is_status = column.flags is None
    flags = column.match_values(pattern) if column.flags is None else column.flags
    if flags is None:
        return False
    is_named = is_status or bool(re.search(rf"\b({pattern})\b", column.words))
    if not flags.any():
        return is_named and not is_status and column.has_true_value()
    predecessors = _link_steps(sample, sample.is_flagged)
    is_last = _find_last_rows(sample, predecessors)
    if role == "truncated":
        if is_named:
            return _matches_named_flag(sample, flags, predecessors)
        return _marks_time_limit(sample, flags, predecessors, is_last)
    if re.search(rf"\b({_TRUNCATION})\b", column.words):
        return False
    # A mask, such as dm_env's discount, is false on the last row.
    for candidate_flags in (flags,) if is_status else (flags, ~flags):
        if not candidate_flags.any() or _is_redundant(sample, candidate_flags):
            continue
        if (
            is_named
            and candidate_flags is flags
            and _matches_named_flag(sample, flags, predecessors)
        ):
            return True
        if _marks_last_rows(sample, candidate_flags, predecessors, is_last):
            return True
    return False


def _marks_last_rows(
    sample: Sample, flags: np.ndarray, predecessors: np.ndarray, is_last: np.ndarray
) -> bool:
    """Return whether `flags` [N] are set only on last rows, with statistical significance."""
    flag_count = flags.sum()
    last_count = is_last[flags].sum()
    if last_count == flag_count:
        return bool(is_last.mean() ** flag_count < MAX_P_VALUE)
    if "episode" in sample.rows or "next_state" not in sample.rows:
        return False
    import scipy.special  # slow to import, and rarely needed

    # Without ids, a boundary is invisible where an episode starts in the state that ended another.
    match_rate = sample.estimate_match_rate(flags, predecessors < 0)
    return bool(
        scipy.special.bdtr(last_count, flag_count, 1 - match_rate) > MAX_P_VALUE / 10
        and scipy.special.bdtrc(last_count - 1, flag_count, is_last.mean()) < MAX_P_VALUE**3
        and last_count > 3 * is_last.mean() * flag_count
    )


def _matches_named_flag(sample: Sample, flags: np.ndarray, predecessors: np.ndarray) -> bool:
    """A name that suggests an ending is sufficient, unless the episode boundaries refute it."""
    support = _classify_flag(sample, flags, predecessors)
    has_boundaries = "episode" in sample.rows or "next_state" in sample.rows
    return support > 0 or (support == 0 and not has_boundaries)


def _link_steps(sample: Sample, is_ending: np.ndarray) -> np.ndarray:
    """Return each row's predecessor [N], or -1. Transitions link only if the states match."""
    predecessors = sample.link_rows(sample.episodes, sample.rows.get("order"), is_ending)
    if "next_state" in sample.rows:
        return np.where(sample.match_successors(predecessors), predecessors, -1)
    return predecessors


def _find_last_rows(sample: Sample, predecessors: np.ndarray) -> np.ndarray:
    """Return the rows [N] that no step follows. A row without an action is not a step."""
    is_last = np.ones(sample.size, bool)
    is_last[predecessors[(predecessors >= 0) & (sample.rows["action"] != MISSING)]] = False
    return is_last


def _classify_flag(sample: Sample, flags: np.ndarray, predecessors: np.ndarray) -> int:
    """Return 1 if the data show that `flags` [N] end episodes, -1 if they refute it, and else 0."""
    is_step = (predecessors >= 0) & (sample.rows["action"] != MISSING)
    follows_flag = is_step & flags[predecessors]
    if not follows_flag.any():
        return 1
    is_last = _find_last_rows(sample, predecessors)
    similarity = sample.compare_with_starts(predecessors, follows_flag)
    if "episode" in sample.rows:
        is_constant = (flags == flags[predecessors])[is_step].all()
        if similarity < 0 or is_constant:
            return -1
    if "next_state" in sample.rows:
        if flags.all():
            return 1
        continued_fraction = 1 - is_last[~flags].mean()
        match_rate = sample.estimate_match_rate(~flags, np.ones(sample.size, bool))
        is_sequential = continued_fraction > (1 + match_rate) / 2
        standard_error = np.sqrt(continued_fraction * (1 - continued_fraction) / flags.sum())
        margin = np.clip(4 * standard_error, 0.1, 0.4)
        if not is_sequential or 1 - is_last[flags].mean() < continued_fraction - margin:
            return 1
    if similarity:
        return similarity
    # One id may hold several whole episodes: then the flag is set wherever its rows stop.
    is_adjacent = sample.indices == sample.indices[predecessors] + 1
    is_contiguous = is_adjacent[is_step & ~follows_flag].all()
    stops_at_flags = is_contiguous and not is_adjacent[follows_flag].any()
    is_complete = flags[is_last].all() and flags.mean() ** is_last.sum() < MAX_P_VALUE
    return int(stops_at_flags or (is_complete and not sample.columns.has_explicit_episodes))


def _is_redundant(sample: Sample, flags: np.ndarray) -> bool:
    """Return whether `flags` [N] mark exactly the arrivals in states that are terminal anyway."""
    if "next_state" not in sample.rows:
        return False
    successors = sample.rows["next_state"]
    other_states = np.concatenate([sample.rows["state"], successors[~flags]])
    return not np.isin(successors[flags], other_states).any()


def _marks_time_limit(
    sample: Sample, flags: np.ndarray, predecessors: np.ndarray, is_last: np.ndarray
) -> bool:
    """Return whether `flags` [N] select the longest of the episodes that are done."""
    if not sample.columns.done_includes_truncation or not is_last[flags].all():
        return False
    first_rows = np.where(predecessors >= 0, predecessors, np.arange(sample.size))
    for _ in range(sample.size.bit_length()):  # pointer jumping, to each episode's first row
        first_rows = first_rows[first_rows]
    episodes = combine_codes(first_rows)
    lengths = np.bincount(episodes)[episodes]
    is_longest = is_last & (lengths == lengths.max())
    is_equal = (flags == is_longest).all() or (
        is_longest[flags].all() and flags[is_longest].mean() > 0.8 and not is_longest[is_last].all()
    )
    return bool(is_equal and lengths.max() > 1 and (flags & sample.rows["done"]).sum() > 1)
