"""The host's side of the training loop: groups of trials that advance one chunk at a time.

A trial is one setting with one seed. G is the number of trials in a group.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.keys import is_key
from jaxrl.runtime import distributed
from jaxrl.runtime.array_types import Array, PyTree
from jaxrl.training import records
from jaxrl.training.layouts import Layout
from jaxrl.training.loop import Job, LoopState, MetricSums, UpdateRange
from jaxrl.training.programs import Programs
from jaxrl.training.records import SCORE_DISCOUNT_COLUMN, TRIAL_COLUMN, Columns, Records
from jaxrl.training.schedule import Schedule

# The first word of a trial's random key. `evaluate` uses 0, and scoring uses higher values.
TRAINING_STREAM = 1
# The device's float32 sums are flushed to the host after at most this many steps of an instance.
_BLOCK_STEPS = 2**20
_CHUNK_SECONDS = 0.25
_CHECKPOINT_MISMATCH = (
    "The checkpoint does not fit this agent: another version of jaxrl wrote it. "
    "Finish the run with that version, or choose another output directory."
)


class Scorer(NamedTuple):
    """How the trials of a run are scored.

    Attributes:
        compute_scores: Returns the scores [G] of a group's latest snapshots.
        episode_count: The episodes in the compiled scoring program, or 0 for no such program.
        discount: The discount of the objective.
        legacy_discounts: For each trial, the discount of its scores in a checkpoint of release
            0.1.0, which does not record it.
    """

    compute_scores: Callable[["Group"], np.ndarray]
    episode_count: int
    discount: float
    legacy_discounts: np.ndarray


class _HostSums(NamedTuple):
    """`MetricSums` since the last report, in float64: `episodes` [G, 3] and `metrics` [G, 2, M]."""

    episodes: np.ndarray
    metrics: np.ndarray


def create_training_keys(seeds: np.ndarray) -> np.ndarray:
    """Return the raw data [G, 2] of the random keys of `seeds` [G]."""
    return np.stack([np.full_like(seeds, TRAINING_STREAM), seeds], axis=1).astype(np.uint32)


class Group:
    """The trials that one compiled call advances: a single trial, or several under `vmap`.

    Attributes:
        trials: The trials' indices in the run [G].
        done: The number of completed updates.
        status: "running", and then "finished", "target", "diverged" or "interrupted" [G].
        snapshots: On the host, the last reported snapshots that were finite, with leaves [G, ...].
        device_snapshots: The snapshots after the last chunk, as the programs returned them.
        score_inputs: Columns that the score function appends, each with a `TRIAL_COLUMN`.
    """

    def __init__(
        self,
        job: Job,
        trials: np.ndarray,
        seeds: np.ndarray,
        layout: Layout,
        schedule: Schedule,
        programs: Programs,
        scorer: Scorer,
    ) -> None:
        self.job = job
        self.trials = trials
        self.seeds = seeds
        self.schedule = schedule
        self.programs = programs
        self.done = 0
        self.status = np.full(len(trials), "running", "U11")
        self.snapshots: PyTree = None
        self.device_snapshots: PyTree = None
        self.score_inputs: list[Columns] = []
        self._layout = layout
        self._scorer = scorer
        self._steps = np.zeros(len(trials), np.int64)
        # For each report, the metrics of the trials that were still running.
        self._reports: list[Columns] = []
        self._last_report_update = 0
        self._chunk_size = 1
        self._state: LoopState | None = None
        self._saved_state: Columns = {}
        self._device_sums: MetricSums | None = None
        self._host_sums = self._create_zero_sums()
        self._are_sums_flushed = True

    @property
    def is_running(self) -> np.ndarray:
        """The mask [G] of the trials that have not ended."""
        return np.asarray(self.status == "running")

    @property
    def returns(self) -> np.ndarray:
        """The mean training returns at the last report or, before the first report, so far."""
        if self._reports:
            return self._reports[-1]["train_return"]
        if self._device_sums is None:
            return np.zeros(0)
        counts, returns, _ = self.convert_for_host(self._device_sums.episodes).sum(-1).T
        return np.asarray(returns[counts > 0] / counts[counts > 0])

    def convert_for_device(self, array: np.ndarray) -> np.ndarray:
        """Convert an array [G, ...] to a program's input: unbatched, or padded to the width."""
        width = self._layout.width
        return array[0] if width is None else np.resize(array, (width, *array.shape[1:]))

    def convert_for_host(self, array: Array) -> np.ndarray:
        """Convert a program's output to an array [G, ...]."""
        return np.asarray(array)[None if self._layout.width is None else slice(len(self.trials))]

    def run_chunk(self, update_limit: float = math.inf) -> None:
        """Train for about `_CHUNK_SECONDS`, but not past the next report or `update_limit`."""
        if self._state is None:
            self._initialize_state()
        block_size = max(1, _BLOCK_STEPS // self.job.agent.num_steps)
        block_start = self.done // block_size * block_size
        block_end = block_start + block_size
        next_report = self.schedule.get_next_report(self.done)
        stop = int(min(next_report, block_end, self.done + self._chunk_size, update_limit))
        start_time = time.perf_counter()
        self._run_updates(block_start, stop)
        seconds = time.perf_counter() - start_time
        self._chunk_size = max(1, int((stop - self.done) * _CHUNK_SECONDS / seconds))
        if self._layout.is_data_parallel:  # every host must make the same calls
            self._chunk_size = min(distributed.gather_values(self._chunk_size))
        self.done = stop
        if stop in (next_report, block_end):
            self._flush_sums()
        if stop == next_report:
            self._record_report(self.schedule.is_scored(stop))
        if not self.is_running.any():
            self._release_device_memory()

    def interrupt_trials(self) -> None:
        """End the running trials with their current snapshots, which are reported and scored."""
        if not self.is_running.any():
            return
        if self._state is None:
            self._initialize_state()
        if self.done > self._last_report_update or not self._reports:
            self._flush_sums()
            self._record_report(bool(self.schedule.score_interval))
        elif self.schedule.score_interval and not self.schedule.is_scored(self.done):
            report = self._reports[-1]
            is_reported = np.isin(self.trials, report[TRIAL_COLUMN])
            report["score"] = self._scorer.compute_scores(self)[is_reported]
            report[SCORE_DISCOUNT_COLUMN] = np.full(is_reported.sum(), self._scorer.discount)
        self.status[self.is_running] = "interrupted"
        self._release_device_memory()

    def export_records(self) -> Records:
        """Return all that `restore_records` needs, which is nothing if training has not started."""
        if self.snapshots is None:
            return {}
        trial_columns = {
            TRIAL_COLUMN: self.trials,
            "steps": self._steps,
            "done": np.full(len(self.trials), self.done),
            "status": np.array(list(map(records.STATUSES.index, self.status))),
            **records.flatten_to_columns("policy", self.snapshots),
        }
        parts = [records.prefix_columns(records.TRIALS_TABLE, trial_columns)]
        parts += [records.prefix_columns(records.METRICS_TABLE, part) for part in self._reports]
        parts += [
            records.prefix_columns(records.SCORE_INPUTS_TABLE, part) for part in self.score_inputs
        ]
        if self._state is not None:
            state = jax.tree.map(self.convert_for_host, _make_readable(self._state, self._layout))
            counters = [self._last_report_update, self._are_sums_flushed]
            state_columns = {
                TRIAL_COLUMN: self.trials,
                "marks": np.tile(counters, (len(self.trials), 1)),
                **records.flatten_to_columns("sums", self._host_sums),
                **records.flatten_to_columns("state", state),
            }
            states = records.prefix_columns(records.STATES_TABLE, state_columns)
            parts.append(records.select_trials(states, self.trials[self.is_running]))
        parts.append(records.prefix_columns(records.STATES_TABLE, self._saved_state))
        return records.merge_records(parts)

    def restore_records(self, saved: Records) -> None:
        """Resume from these trials' records. The state goes to the device at the first chunk.

        Raises:
            ValueError: The saved snapshots do not have the shapes of this agent's.
        """
        trials = records.select_table(saved, records.TRIALS_TABLE)
        if not len(trials[TRIAL_COLUMN]):
            return
        self.status[:] = np.array(records.STATUSES)[trials["status"]]
        self._steps[:] = trials["steps"]
        template = self.programs.snapshot_shapes
        batch_rank = 0 if self._layout.width is None else 1
        expected_shapes = [leaf.shape[batch_rank:] for leaf in jax.tree.leaves(template)]
        saved_shapes = [
            leaf.shape[1:] for name, leaf in trials.items() if name.startswith("policy")
        ]
        if sorted(saved_shapes) != sorted(expected_shapes):
            raise ValueError(_CHECKPOINT_MISMATCH)
        self.snapshots = records.unflatten_columns("policy", trials, template)
        self.done = int(trials["done"][self.is_running.argmax()])
        if score_inputs := records.select_table(saved, records.SCORE_INPUTS_TABLE):
            self.score_inputs = [score_inputs]
        if rows := records.select_table(saved, records.METRICS_TABLE):
            is_last = rows["step"] == rows["step"].max(initial=0)
            self._reports = [
                records.select_rows(rows, mask) for mask in (~is_last, is_last) if mask.any()
            ]
        if self.is_running.any():
            self._saved_state = records.select_table(saved, records.STATES_TABLE)

    def _initialize_state(self) -> None:
        if self._saved_state:
            self._restore_state()
        else:
            keys = self.convert_for_device(create_training_keys(self.seeds))
            self._state = self.programs.initialize(self.job, keys)
        self._run_updates(self.done, self.done)  # an empty range only reports the snapshots
        if self.snapshots is None:
            self.snapshots = jax.tree.map(self.convert_for_host, self.device_snapshots)

    def _restore_state(self) -> None:
        # The results of a trial that has ended are discarded, so it can take any other's state.
        saved_trials = self._saved_state[TRIAL_COLUMN]
        indices = saved_trials.searchsorted(self.trials).clip(max=len(saved_trials) - 1)
        columns = records.select_rows(self._saved_state, indices)
        self._saved_state = {}
        self._last_report_update, self._are_sums_flushed = columns["marks"][0].tolist()
        self._host_sums = records.unflatten_columns("sums", columns, self._host_sums)
        state = records.unflatten_columns("state", columns, self.programs.state_shapes)
        state = jax.tree.map(self.convert_for_device, state)
        self._state = jax.tree.map(_copy_to_device, state, self.programs.state_shapes)

    def _release_device_memory(self) -> None:
        self._state = None
        self.device_snapshots = None

    def _run_updates(self, origin: int, stop: int) -> None:
        update_range = UpdateRange(
            origin=np.float32(origin),
            first=np.int32(self.done - origin),
            stop=np.int32(stop - origin),
            total=np.float32(self.schedule.total),
            reset_sums=np.bool_(self._are_sums_flushed),
        )
        self._state, report = self.programs.run_updates(self.job, self._state, update_range)
        self.device_snapshots = report.snapshot
        self._device_sums = report.sums
        self._are_sums_flushed = False
        if self._layout.is_data_parallel:  # each host computes scores independently
            self.device_snapshots = jax.device_get(self.device_snapshots)
        self._is_finite = self.convert_for_host(report.is_finite)

    def _create_zero_sums(self) -> _HostSums:
        trial_count = len(self.trials)
        metric_count = len(self.job.agent.metrics)
        return _HostSums(np.zeros((trial_count, 3)), np.zeros((trial_count, 2, metric_count)))

    def _flush_sums(self) -> None:
        """Add the device's sums to the host's. The next chunk resets them on the device."""
        if self._are_sums_flushed or self._device_sums is None:
            return
        episodes = self.convert_for_host(self._device_sums.episodes).astype(np.float64)
        metrics = self.convert_for_host(self._device_sums.metrics).astype(np.float64)
        with np.errstate(invalid="ignore"):
            self._host_sums = _HostSums(
                self._host_sums.episodes + episodes.sum(-1), self._host_sums.metrics + metrics
            )
        self._are_sums_flushed = True

    def _record_report(self, is_scored: bool) -> None:
        self.status[self.is_running & ~self._is_finite] = "diverged"
        is_running = self.is_running
        sums = self._host_sums
        self._host_sums = self._create_zero_sums()
        self._last_report_update = self.done
        if not is_running.any():
            return
        self._steps[is_running] = self.done * self.schedule.stride
        self._update_snapshots(is_running)
        trial_count = len(self.trials)
        scores = self._scorer.compute_scores(self) if is_scored else np.full(trial_count, np.nan)
        episode_counts, return_sums, length_sums = sums.episodes.T
        metric_counts, metric_sums = sums.metrics.transpose(1, 2, 0)
        with np.errstate(invalid="ignore"):  # the mean of no values is NaN
            report = {
                TRIAL_COLUMN: self.trials,
                "step": self._steps,
                "score": scores,
                SCORE_DISCOUNT_COLUMN: np.full(trial_count, self._scorer.discount),
                "train_return": return_sums / episode_counts,
                "episode_length": length_sums / episode_counts,
                "episodes": episode_counts.astype(int),
                **dict(zip(self.job.agent.metrics, metric_sums / metric_counts, strict=True)),
            }
        self._reports.append(records.select_rows(report, is_running))
        if self.schedule.target is not None:
            self.status[is_running & (scores >= self.schedule.target)] = "target"
        if self.done == self.schedule.total:
            self.status[self.is_running] = "finished"

    def _update_snapshots(self, mask: np.ndarray) -> None:
        def select_leaf(device_leaf: Array, old_leaf: np.ndarray) -> np.ndarray:
            new_leaf = self.convert_for_host(device_leaf)
            if mask.all():
                return new_leaf
            return np.where(mask.reshape(-1, *[1] * (old_leaf.ndim - 1)), new_leaf, old_leaf)

        self.snapshots = jax.tree.map(select_leaf, self.device_snapshots, self.snapshots)


def _make_readable(state: LoopState, layout: Layout) -> LoopState:
    """Replace random keys by their raw data, and replicate a state that is split across hosts."""
    state = jax.tree.map(lambda leaf: jax.random.key_data(leaf) if is_key(leaf) else leaf, state)
    if layout.mesh is None or not layout.is_data_parallel:
        return state
    return jax.jit(_return_unchanged, out_shardings=jax.NamedSharding(layout.mesh, jax.P()))(state)


def _return_unchanged(state: LoopState) -> LoopState:
    return state


def _copy_to_device(array: np.ndarray, template: jax.ShapeDtypeStruct) -> jax.Array:
    """Copy with the sharding and key type of `template`, as the programs overwrite their state."""
    result = jnp.array(array)
    if is_key(template):
        result = jax.random.wrap_key_data(result, dtype=template.dtype)
    if result.shape != template.shape or result.dtype != template.dtype:
        raise ValueError(_CHECKPOINT_MISMATCH)
    sharding = template.sharding
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.empty:
        return result
    return jax.make_array_from_callback(template.shape, sharding, lambda index: result[index])
