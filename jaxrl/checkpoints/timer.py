"""The time of the next checkpoint."""

import math
import time

_MIN_INTERVAL_SECONDS = 30.0
# The interval is at least this multiple of a checkpoint's duration, which bounds the overhead.
_INTERVAL_PER_SAVE_DURATION = 50


class CheckpointTimer:
    """Schedules checkpoints by the clock, unless `is_timed` is False.

    Attributes:
        due: The `time.monotonic` value at which the next checkpoint is due; infinite if untimed.
    """

    def __init__(self, is_timed: bool) -> None:
        self._is_timed = is_timed
        self.record_save(time.monotonic())

    def record_save(self, start_time: float) -> None:
        """Schedule the next checkpoint, after one that began at `start_time` and has just ended."""
        now = time.monotonic()
        interval = max(_MIN_INTERVAL_SECONDS, _INTERVAL_PER_SAVE_DURATION * (now - start_time))
        self.due = now + interval if self._is_timed else math.inf
