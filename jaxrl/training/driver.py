"""The host loop that runs all trials of a run on all cores, and pauses for checkpoints."""

import collections
import concurrent.futures
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxrl.runtime import distributed
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.resources import get_core_count
from jaxrl.runtime.signals import SignalHandler
from jaxrl.runtime.thread_pool import JaxThreadPool
from jaxrl.training import records
from jaxrl.training.checkpointer import TrainingCheckpointer
from jaxrl.training.groups import Group, Scorer
from jaxrl.training.layouts import create_layout
from jaxrl.training.loop import Job, spaces_of
from jaxrl.training.programs import (
    ProgramSpec,
    compile_programs,
    estimate_trial_bytes,
    put_jobs_on_device,
    stack_jobs,
)
from jaxrl.training.records import METRIC_COLUMNS, TRIAL_COLUMN, Columns, Records
from jaxrl.training.schedule import Schedule

_POLL_SECONDS = 0.2


class TrainingOutput(NamedTuple):
    """The results of the M trials of a run.

    Attributes:
        snapshots: The agent's last finite snapshot, with leaves [M, ...].
        status: How each trial ended [M].
        steps: The environment steps behind each snapshot [M].
        rows: The metrics, with a row for each report of each trial.
        score_discounts: The discount at which each row was scored. Rows from a checkpoint may
            have another than the current objective's.
        score_inputs: The columns that the score function recorded.
    """

    snapshots: PyTree
    status: np.ndarray
    steps: np.ndarray
    rows: Columns
    score_discounts: np.ndarray
    score_inputs: Columns


class Driver:
    """Trains this process's trials of a run, where a trial is one job with one seed.

    Without vectorisation, each trial runs the same program alone, and each core takes trials from
    a queue: small networks gain nothing from a second core or from `vmap`. Accelerators need it.

    Args:
        jobs: The agent and environment of each setting.
        seeds: The seeds of every setting.
        schedule: When to report, score and stop.
        scorer: How to score.
        is_vectorized: Whether trials run under `vmap`.
        wave_size: The maximum number of concurrent trials; None for as many as fit in memory.
        checkpointer: Saves and restores the trials, if the run has an output directory.
    """

    def __init__(
        self,
        jobs: list[Job],
        seeds: tuple[int, ...],
        schedule: Schedule,
        scorer: Scorer,
        is_vectorized: bool,
        wave_size: int | None,
        checkpointer: TrainingCheckpointer | None,
    ) -> None:
        self._checkpointer = checkpointer
        self._metric_names = jobs[0].agent.metrics
        trial_jobs = [job for job in put_jobs_on_device(jobs) for _ in seeds]
        trial_seeds = np.tile(seeds, len(jobs))
        trial_count = len(trial_jobs)
        spec = ProgramSpec(spaces_of(jobs[0].env), scorer.episode_count)
        trial_bytes = estimate_trial_bytes(trial_jobs[0], spec, trial_count)
        layout = create_layout(trial_jobs[0], trial_count, trial_bytes, is_vectorized, wave_size)
        self.layout = layout
        get_job, job_axes = stack_jobs(trial_jobs, layout)
        spec = spec._replace(job_axes=job_axes, mesh=layout.mesh)
        self._programs = compile_programs(get_job(np.zeros(1, int)), spec, layout.width)
        self._has_independent_hosts = jax.process_count() > 1 and not layout.is_data_parallel
        local_trials = np.concatenate([np.zeros(0, int), *layout.batches])
        saved: Records = {}
        if checkpointer:
            saved = checkpointer.restore_checkpoint(local_trials, scorer.legacy_discounts)
        self.groups = [
            Group(
                get_job(trials),
                trials,
                trial_seeds[trials],
                layout,
                schedule,
                self._programs,
                scorer,
            )
            for batch in layout.batches
            for trials in _split_by_progress(batch, saved)
        ]
        if saved:
            for group in self.groups:
                group.restore_records(records.select_trials(saved, group.trials))

    def run(
        self, signals: SignalHandler, report_progress: Callable[[], None]
    ) -> TrainingOutput | None:
        """Train until all trials end or Ctrl-C is pressed. Return None after SIGTERM."""
        signals.install(terminate=self._checkpointer is not None)

        def poll_host() -> None:
            report_progress()
            self._propagate_signals(signals)

        while active_groups := [group for group in self.groups if group.is_running.any()]:
            self._run_until_pause(active_groups, signals, poll_host)
            must_stop = signals.stop
            if self.layout.is_data_parallel:
                must_stop, _ = signals.synchronize_flags()
            is_running = any(group.is_running.any() for group in active_groups)
            # Finished trials are saved at once if other hosts may still be training.
            if self._checkpointer and (must_stop or is_running or self._has_independent_hosts):
                self._save_checkpoint(self._checkpointer)
            if must_stop:
                break
        # Every host takes part, so none enters `_gather_output` while another exits. The wait is in
        # a thread, as the main thread must run the signal handlers and forward their flags.
        [(_, must_exit)] = _run_in_threads(signals.synchronize_flags, 1, signals, poll_host)
        if must_exit:
            return None
        for group in self.groups:
            group.interrupt_trials()
        return self._gather_output()

    def _run_until_pause(
        self, groups: list[Group], signals: SignalHandler, poll_host: Callable[[], None]
    ) -> None:
        """Advance `groups` until they end, a checkpoint is due, or a signal arrives."""
        interval = self._checkpointer.interval if self._checkpointer else None
        deadline = self._checkpointer.timer.due if self._checkpointer else math.inf
        # Groups that have started come first, and a pending group starts when another ends.
        groups.sort(key=lambda group: not group.done)
        active_queue = collections.deque(groups[: self.layout.max_active_groups])
        pending_queue = collections.deque(groups[self.layout.max_active_groups :])
        update_limit = math.inf
        if interval:
            update_limit = (min(group.done for group in active_queue) // interval + 1) * interval

        def must_pause() -> bool:
            is_requested = signals.stop or time.monotonic() > deadline
            if self.layout.is_data_parallel:
                return any(distributed.gather_values(is_requested))
            return is_requested

        def run_worker() -> None:
            while not must_pause() and (group := _pop_group(active_queue)):
                try:
                    if group.done < update_limit:
                        group.run_chunk(update_limit)
                except BaseException:
                    signals.stop = True
                    raise
                if group.is_running.any():
                    if group.done < update_limit:
                        active_queue.append(group)
                elif not interval and (next_group := _pop_group(pending_queue)):
                    active_queue.append(next_group)

        _run_in_threads(run_worker, min(get_core_count(), len(active_queue)), signals, poll_host)
        self._propagate_signals(signals)

    def _propagate_signals(self, signals: SignalHandler) -> None:
        if self._checkpointer and self._has_independent_hosts:
            self._checkpointer.propagate_signals(signals)

    def _export_records(self) -> Records:
        return records.merge_records(group.export_records() for group in self.groups)

    def _save_checkpoint(self, checkpointer: TrainingCheckpointer) -> None:
        start_time = time.monotonic()
        local_records = self._export_records()
        if local_records and (distributed.is_primary_process() or not self.layout.is_data_parallel):
            checkpointer.save_checkpoint(local_records, self.layout)
        checkpointer.timer.record_save(start_time)

    def _gather_output(self) -> TrainingOutput:
        all_records = self._export_records()
        if not self.layout.is_data_parallel:
            all_records = records.merge_records(distributed.gather_arrays(all_records))
        trials = records.select_table(all_records, records.TRIALS_TABLE)
        rows = records.select_table(all_records, records.METRICS_TABLE)
        column_names = (TRIAL_COLUMN, *METRIC_COLUMNS, *self._metric_names)
        return TrainingOutput(
            snapshots=records.unflatten_columns("policy", trials, self._programs.snapshot_shapes),
            status=np.array(records.STATUSES)[trials["status"]],
            steps=trials["steps"],
            rows={name: rows.get(name, np.zeros(0, int)) for name in column_names},
            score_discounts=rows.get(records.SCORE_DISCOUNT_COLUMN, np.zeros(0)),
            score_inputs=records.select_table(all_records, records.SCORE_INPUTS_TABLE),
        )


def _run_in_threads[T](
    function: Callable[[], T],
    thread_count: int,
    signals: SignalHandler,
    poll_host: Callable[[], None],
) -> list[T]:
    """Return each thread's result. This thread calls `poll_host` while it waits."""
    with JaxThreadPool() as pool:
        try:
            futures = [pool.submit(function) for _ in range(thread_count)]
            while concurrent.futures.wait(futures, _POLL_SECONDS).not_done:
                poll_host()
        except BaseException:
            signals.stop = True
            raise
    return [future.result() for future in futures]


def _pop_group(queue: collections.deque[Group]) -> Group | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


def _split_by_progress(batch: np.ndarray, saved: Records) -> list[np.ndarray]:
    """Split a batch that was saved under another layout into parts with equal update counts."""
    if not saved or len(batch) == 1:
        return [batch]
    trials = records.select_table(records.select_trials(saved, batch), records.TRIALS_TABLE)
    indices = batch.searchsorted(trials[TRIAL_COLUMN])
    # 0 marks a trial without a checkpoint. Trials that have ended join the most advanced part.
    progress = np.zeros(len(batch), np.int64)
    progress[indices] = trials["done"] + 1
    is_running = np.ones(len(batch), bool)
    is_running[indices] = trials["status"] == records.STATUSES.index("running")
    progress[~is_running] = progress.max(where=is_running, initial=0) or 1
    return [batch[progress == value] for value in np.unique(progress)]
