"""Reduces a log to counts of its distinct transitions, in memory proportional to their number."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jaxrl.offline.logs.codebook import Codebook
from jaxrl.offline.logs.columns import Columns, RoleSpecs, match_columns
from jaxrl.offline.logs.counter import Totals, TransitionCounter
from jaxrl.offline.logs.encoding import LogEncoder, LogError
from jaxrl.offline.logs.episodes import (
    EpisodeLinker,
    StepOrderError,
    TransitionBatch,
    split_counts,
)
from jaxrl.offline.logs.role_checks import check_roles
from jaxrl.offline.logs.sample import Sample
from jaxrl.offline.logs.sequence_checks import ConstantOrderError
from jaxrl.offline.logs.sources import LogInput, describe_log, open_log

BATCH_ROWS = 2**20


class TransitionCounts(NamedTuple):
    """The distinct transitions [E] of each half of a log, in the codes of its codebooks.

    Attributes:
        start_counts: The number of episodes that began in each state [S].
        stop_counts: The number of episodes that stopped in each state [S] without a flag.
        min_last_step: The minimum step index of an `Ending.UNKNOWN`.
        max_last_step: The maximum step index of an `Ending.UNKNOWN`.
        splits_episodes: Whether there were too few episodes to assign whole ones to the halves.
        skip_count: How often an order that usually increases by 1 increases by more.
    """

    state: np.ndarray
    action: np.ndarray
    successor: np.ndarray
    ending: np.ndarray
    half: np.ndarray
    totals: Totals
    start_counts: np.ndarray
    stop_counts: np.ndarray
    state_codebook: Codebook
    action_codebook: Codebook
    columns: Columns
    min_last_step: int
    max_last_step: int
    splits_episodes: bool
    skip_count: int


def read_log(
    log: LogInput,
    role_specs: RoleSpecs,
    ignore: Sequence[str],
    decimal: str | None,
    breaks_terminate: bool,
    has_start: bool,
) -> TransitionCounts:
    """Match and check the columns of a log, and count its transitions.

    Args:
        log: A path or a table.
        role_specs: The columns that the caller named.
        ignore: The names of the columns that must have no role.
        decimal: The decimal mark, or None to infer it.
        breaks_terminate: Whether an episode that stops without a flag has terminated.
        has_start: Whether the caller supplies the start distribution.

    Returns:
        The counts.

    Raises:
        ValueError: If the log is invalid or ambiguous. It names the file, and the line or row.
    """
    try:
        source = open_log(log, role_specs)
        batch_rows: float = BATCH_ROWS
        while True:
            columns = match_columns(source.names, role_specs, ignore)
            encoder = LogEncoder(source, columns, decimal)
            try:
                return _count_transitions(encoder, batch_rows, breaks_terminate, has_start)
            except StepOrderError:  # start again, and sort the whole log as one batch
                batch_rows = math.inf
            except ConstantOrderError:
                ignore = [*ignore, columns.get_name("order")]
    except LogError as error:
        raise ValueError(f"{describe_log(log)}, {error}") from None
    except (ValueError, OSError, pa.ArrowNotImplementedError) as error:
        if getattr(error, "filename", None):
            raise
        raise ValueError(f"{describe_log(log)}: {error}") from None


def _count_transitions(
    encoder: LogEncoder, batch_rows: float, breaks_terminate: bool, has_start: bool
) -> TransitionCounts:
    codebooks = encoder.codebooks
    linker = EpisodeLinker(encoder.raise_row_error, encoder.columns, breaks_terminate)
    counter = TransitionCounter()
    generator = np.random.default_rng(0)

    def get_min_rows() -> float:
        """Adding a batch is linear in the accumulated tables, so batches grow with them."""
        table_sizes = map(len, (counter.keys, codebooks["state"], codebooks["episode"]))
        return max(batch_rows, *table_sizes)

    def add_batch(batch: TransitionBatch) -> None:
        counter.add_batch(batch, len(codebooks["state"]), len(codebooks["action"]))

    for index, rows in enumerate(encoder.iterate_batches(get_min_rows)):
        if index == 0:
            check_roles(Sample(encoder, rows), needs_sequence=breaks_terminate or not has_start)
        add_batch(split_counts(rows, generator) if "count" in rows else linker.link_batch(rows))
    if linker.pending_rows:
        add_batch(linker.flush_pending_rows())
    if not counter.totals.counts.any():
        raise ValueError("It has no transitions.")
    min_last_step, max_last_step = linker.last_step_range
    return TransitionCounts(
        **counter.unpack_keys()._asdict(),
        totals=counter.totals,
        start_counts=counter.start_counts,
        stop_counts=counter.stop_counts,
        state_codebook=codebooks["state"],
        action_codebook=codebooks["action"],
        columns=encoder.columns,
        min_last_step=min_last_step,
        max_last_step=max_last_step,
        splits_episodes=linker.splits_episodes,
        skip_count=linker.skip_count,
    )
