"""Training checkpoints. Each process saves its trials, and any later layout can resume them.

A trial's results do not depend on where it was paused, so every checkpoint of it is valid, and the
one with the most updates is used.
"""

import contextlib
from pathlib import Path

import numpy as np

from jaxrl.agents.agent import STATE_VERSION
from jaxrl.checkpoints import store
from jaxrl.checkpoints.timer import CheckpointTimer
from jaxrl.runtime import distributed
from jaxrl.runtime.signals import SignalHandler
from jaxrl.training import records
from jaxrl.training.layouts import Layout
from jaxrl.training.records import Records


class TrainingCheckpointer:
    """Saves and restores the trials of a run in a locked output directory.

    Attributes:
        interval: The number of updates between checkpoints, or None if `timer` schedules them.
        was_vectorized: Whether the existing checkpoints were made under `vmap`; None without any.
        state_version: The layout of the agents' states, which a resumed run retains.
    """

    def __init__(self, output_directory: Path, interval: int | None) -> None:
        self.interval = interval
        self.timer = CheckpointTimer(interval is None)
        self._output_directory = output_directory
        self._checkpoint_directory = output_directory / store.CHECKPOINT_DIRECTORY
        self._existing_entries = store.list_checkpoints(output_directory)
        self._saved_paths: list[Path] = []
        metadata = [entry.metadata for entry in self._existing_entries]
        self.was_vectorized: bool | None = metadata[0]["together"] if metadata else None
        # Release 0.1.0 did not record the version.
        self.state_version: int = metadata[0].get("state_version", 1) if metadata else STATE_VERSION
        launch_numbers = [fields["launch"] for fields in metadata]
        launch_numbers += [int(flag.stem) for flag in self._checkpoint_directory.glob("*.stop")]
        self._launch_number = max(distributed.gather_values(max(launch_numbers, default=0))) + 1

    def restore_checkpoint(self, trials: np.ndarray, legacy_discounts: np.ndarray) -> Records:
        """Return the latest undamaged records of each of `trials` that has any.

        Args:
            trials: The indices of the trials to restore.
            legacy_discounts: As in `Scorer`.
        """
        parts = []
        unread_metadata = dict(self._existing_entries)
        missing_trials = set(trials.tolist())
        while missing_trials:
            # The update count and the path of each trial's latest checkpoint.
            latest: dict[int, tuple[int, Path]] = {}
            for path, metadata in unread_metadata.items():
                for trial, update_count in zip(metadata["members"], metadata["done"], strict=True):
                    if trial in missing_trials:
                        candidate = (update_count, path)
                        latest[trial] = max(latest.get(trial, candidate), candidate)
            if not latest:
                break
            _, path = max(latest.values())
            del unread_metadata[path]
            if (saved := store.restore_checkpoint(path)) is not None:
                _add_missing_score_discounts(saved, legacy_discounts)
                restored_trials = [trial for trial, (_, source) in latest.items() if source == path]
                parts.append(records.select_trials(saved, np.array(restored_trials)))
                missing_trials -= set(restored_trials)
        return records.merge_records(parts)

    def save_checkpoint(self, local_records: Records, layout: Layout) -> None:
        """Write this process's records, and delete the checkpoints that they supersede."""
        metadata = {
            "launch": self._launch_number,
            "together": layout.width is not None,
            "state_version": self.state_version,
            "members": local_records["members/member"].tolist(),
            "done": local_records["members/done"].tolist(),
        }
        prefix = str(self._launch_number)
        if path := store.save_checkpoint(self._output_directory, prefix, local_records, metadata):
            self._saved_paths = store.prune_checkpoints([path, *self._saved_paths])
            self._remove_earlier_launches(layout.writer_count)

    def propagate_signals(self, signals: SignalHandler) -> None:
        """Exchange stop requests through flag files, so that a signal to one host stops all."""
        for name in ("is_terminated", "stop"):
            flag_path = self._checkpoint_directory / f"{self._launch_number}.{name}"
            if getattr(signals, name):
                with contextlib.suppress(OSError):
                    self._checkpoint_directory.mkdir(exist_ok=True)
                    flag_path.touch()
            elif flag_path.exists():
                setattr(signals, name, True)

    def _remove_earlier_launches(self, writer_count: int) -> None:
        """Delete earlier launches' checkpoints once every process has a full set of new ones."""
        prefix = f"{self._launch_number}-"
        index_paths = list(self._checkpoint_directory.glob(f"{prefix}*/{store.INDEX_FILE}"))
        if len(index_paths) >= store.RETAINED_CHECKPOINT_COUNT * writer_count:
            for path in self._checkpoint_directory.glob("*-*"):
                if not path.name.startswith(prefix):
                    store.remove_checkpoint(path)


def _add_missing_score_discounts(saved: Records, legacy_discounts: np.ndarray) -> None:
    rows = records.select_table(saved, records.METRICS_TABLE)
    if rows and records.SCORE_DISCOUNT_COLUMN not in rows:
        column = {records.SCORE_DISCOUNT_COLUMN: legacy_discounts[rows[records.TRIAL_COLUMN]]}
        saved |= records.prefix_columns(records.METRICS_TABLE, column)
