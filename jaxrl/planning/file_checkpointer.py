"""The checkpoints of a long solve, in a temporary directory beside its output file."""

import contextlib
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.checkpoints import store
from jaxrl.checkpoints.output_directory import lock_output_directory
from jaxrl.checkpoints.timer import CheckpointTimer
from jaxrl.formats.files import PathLike
from jaxrl.planning.checkpointer import SolverCheckpoint, SolverCheckpointer
from jaxrl.planning.stopping_rule import StopReason
from jaxrl.runtime import distributed
from jaxrl.runtime.signals import SignalHandler


class FileCheckpointer(SolverCheckpointer):
    """Saves to `{output_path}.checkpoint`, which is not created until a checkpoint is due.

    Args:
        output_path: The file that the solution will be saved in.
        iteration_interval: The iterations between checkpoints, or None to space them by time.
        compute_settings: Returns the fingerprint that identifies the solve.
        exit_stack: Owns the directory's lock and the signal handlers.
    """

    def __init__(
        self,
        output_path: PathLike,
        iteration_interval: int | None,
        compute_settings: Callable[[], dict[str, Any]],
        exit_stack: contextlib.ExitStack,
    ) -> None:
        self.directory = Path(f"{output_path}.checkpoint")
        self._iteration_interval = iteration_interval
        self._compute_settings = compute_settings
        self._exit_stack = exit_stack
        self._timer = CheckpointTimer(iteration_interval is None)
        self._signals = exit_stack.enter_context(SignalHandler())
        self._is_locked = False
        self._loop_number = 0
        self._saved_iteration_count = 0
        self._iteration_count = 0
        self._export_state: Callable[[], SolverCheckpoint] | None = None
        self._restored_loop_number = 0
        self._restored_state: SolverCheckpoint = {}
        if distributed.run_on_primary(self.directory.exists):
            self._lock_directory()
            self._read_latest_checkpoint()

    def restore_checkpoint(self) -> SolverCheckpoint:
        self._signals.install(terminate=True)
        self._loop_number += 1
        return self._restored_state if self._restored_loop_number == self._loop_number else {}

    def save_if_due(
        self, iteration_count: int, export_state: Callable[[], SolverCheckpoint]
    ) -> None:
        """Save if a checkpoint is due. After a signal, save and raise its exception."""
        if interval := self._iteration_interval:
            is_due = iteration_count // interval != self._saved_iteration_count // interval
        else:
            is_due = time.monotonic() > self._timer.due
        flags = [is_due, self._signals.stop, self._signals.is_terminated]
        is_due, must_stop, must_exit = np.any(distributed.gather_values(flags), 0)
        self._iteration_count = iteration_count
        self._export_state = export_state
        if is_due or must_stop:
            self._save_checkpoint()
        if must_stop:
            raise SystemExit(128 + signal.SIGTERM) if must_exit else KeyboardInterrupt

    def close(self, stopped_by: str | None) -> None:
        """Delete the checkpoints once the solution is saved, unless the solve can be continued."""
        if not self._is_locked:
            return
        if stopped_by in (StopReason.TIME_LIMIT, StopReason.MAX_ITERATIONS) and self._loop_number:
            # A step has run since the last `save_if_due`, so this checkpoint must sort later.
            self._iteration_count += 1
            self._save_checkpoint()
        elif stopped_by != StopReason.INTERRUPT and distributed.is_primary_process():
            store.remove_directory(self.directory)

    def _lock_directory(self) -> None:
        if not self._is_locked:
            output_names = [store.CHECKPOINT_DIRECTORY]
            lock = lock_output_directory(self.directory, self._compute_settings, output_names)
            self._exit_stack.enter_context(lock)
            self._is_locked = True

    def _list_checkpoints(self) -> list[store.CheckpointEntry]:
        """Return the checkpoints, latest first."""
        return sorted(
            store.list_checkpoints(self.directory),
            key=lambda entry: (entry.metadata["loop"], entry.metadata["iterations"]),
            reverse=True,
        )

    def _read_latest_checkpoint(self) -> None:
        for path, metadata in self._list_checkpoints():
            if state := store.restore_checkpoint(path):
                self._restored_state = state
                self._restored_loop_number = metadata["loop"]
                self._saved_iteration_count = metadata["iterations"]
                return

    def _save_checkpoint(self) -> None:
        # The loops before the restored one are run again, and must not replace its checkpoint.
        if self._export_state is None or self._loop_number < self._restored_loop_number:
            return
        start_time = time.monotonic()
        self._lock_directory()
        self._saved_iteration_count = self._iteration_count
        metadata = {"loop": self._loop_number, "iterations": self._iteration_count}
        if distributed.is_primary_process() and store.save_checkpoint(
            self.directory, "solve", self._export_state(), metadata
        ):
            store.prune_checkpoints([entry.path for entry in self._list_checkpoints()])
        self._timer.record_save(start_time)
