"""Progress reports and the time limit, for the work that precedes a solver's first iteration."""

import contextlib
import contextvars
import math
import time
from collections.abc import Callable, Iterator

from jaxrl.runtime import distributed

# A build shorter than this ignores the deadline, so that the solve has a result to return.
_GRACE_SECONDS = 1.0
# A longer interval between two reports is mostly compilation, which the grace period excludes.
_MAX_INTERVAL_SECONDS = 0.1


class BuildMonitor:
    """The receiver of `report_build_progress` calls. `deadline` is a value of `time.monotonic`."""

    def __init__(self, report: Callable[[str], None], deadline: float) -> None:
        self.report = report
        self.deadline = deadline
        self.is_active = True
        self._grace_seconds = _GRACE_SECONDS
        self._last_report = time.monotonic()

    def update(self, status: str) -> None:
        """Report `status`, and raise a `TimeoutError` if the deadline has passed."""
        now = time.monotonic()
        self._grace_seconds -= min(now - self._last_report, _MAX_INTERVAL_SECONDS)
        self._last_report = now
        self.report(status)
        if distributed.is_past_deadline(max(self.deadline, now + self._grace_seconds)):
            raise TimeoutError(
                f"time_limit passed while building the model ({status}), so there is no solution "
                "to return. Raise time_limit, or use smaller ranges or fewer fields."
            )


_monitor = contextvars.ContextVar[BuildMonitor | None]("build_monitor", default=None)


@contextlib.contextmanager
def monitor_build(
    report: Callable[[str], None], deadline: float = math.inf
) -> Iterator[BuildMonitor]:
    """Pass the progress of any model built in this scope to `report`, until `deadline`."""
    monitor = BuildMonitor(report, deadline)
    token = _monitor.set(monitor)
    try:
        yield monitor
    finally:
        _monitor.reset(token)


def report_build_progress(status: str) -> None:
    """Report `status`. Call it after each block of work, from the thread of `monitor_build`."""
    monitor = _monitor.get()
    if monitor is not None and monitor.is_active:
        monitor.update(status)
