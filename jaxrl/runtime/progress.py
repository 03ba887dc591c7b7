"""Progress of solves and training on standard error. Short runs print nothing."""

import contextlib
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal, Protocol

from jaxrl.runtime.build_monitor import monitor_build

if TYPE_CHECKING:
    import numpy as np
    from rich.progress import Progress
    from rich.status import Status

# The iteration count that is reported while the model is being built.
BUILDING = -1
_INITIAL_DELAY_SECONDS = 2.0
_LOG_INTERVAL_SECONDS = 10.0
_BAR_DELAY_SECONDS = 0.3


class TrialGroup(Protocol):
    """The attributes of a group of training trials that the progress display reads."""

    schedule: Any
    trials: Any
    done: int

    @property
    def returns(self) -> "np.ndarray": ...


@contextlib.contextmanager
def show_progress(enabled: bool) -> Iterator[Callable[[int, float | str], None]]:
    """Yield `report(iterations, residual)`, which updates a status line if possible, or logs."""
    start_time = time.monotonic()
    next_log_time = start_time + _INITIAL_DELAY_SECONDS
    status = None

    def report(iterations: int, residual: float | str) -> None:
        nonlocal next_log_time, status
        now = time.monotonic()
        if not enabled or now < next_log_time:
            return
        state = residual if isinstance(residual, str) else f"residual {residual:.2e}"
        stage = f"Solving: iteration {iterations:,}," if iterations >= 0 else "Building the model:"
        line = f"{stage} {state}, {now - start_time:.0f} s"
        status = status or _create_status_line(stack)
        if status:
            status.update(line)
        else:
            print(line, file=sys.stderr, flush=True)
            next_log_time = now + _LOG_INTERVAL_SECONDS

    with contextlib.ExitStack() as stack, monitor_build(functools.partial(report, BUILDING)):
        yield report


@contextlib.contextmanager
def show_training_progress(
    enabled: bool, groups: Sequence[TrialGroup]
) -> Iterator[Callable[[], None]]:
    """Yield `report()`, which updates a progress bar for `groups` if possible, or else logs."""
    start_time = time.monotonic()

    def count_steps(get_update_count: Callable[[TrialGroup], int]) -> int:
        return sum(
            get_update_count(group) * group.schedule.stride * len(group.trials) for group in groups
        )

    total_steps = count_steps(lambda group: group.schedule.total)
    resumed_steps = count_steps(lambda group: group.done)
    if enabled and resumed_steps:
        print(f"Resuming at {resumed_steps / total_steps:.0%}", file=sys.stderr, flush=True)
    next_log_time = start_time + _INITIAL_DELAY_SECONDS
    bar = None

    def report() -> None:
        nonlocal next_log_time, bar
        now = time.monotonic()
        if not enabled or now - start_time < _BAR_DELAY_SECONDS:
            return
        done = count_steps(lambda group: group.done)
        returns = [value for group in groups for value in group.returns if not math.isnan(value)]
        mean = f"{sum(returns) / len(returns):.4g}" if returns else "-"
        line = f"return {mean}, {(done - resumed_steps) / (now - start_time):,.0f} steps/s"
        bar = _create_progress_bar(stack, total_steps) if bar is None else bar
        if bar:
            bar.update(bar.task_ids[0], completed=done, description=line)
        elif now >= next_log_time:
            print(f"Training: {done / total_steps:.0%}, {line}", file=sys.stderr, flush=True)
            next_log_time = now + _LOG_INTERVAL_SECONDS

    with contextlib.ExitStack() as stack:
        yield report


def _create_progress_bar(stack: contextlib.ExitStack, total: int) -> "Progress | Literal[False]":
    """Return False if standard error cannot be redrawn."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not (console.is_terminal or (console.is_jupyter and find_spec("ipywidgets"))):
        return False
    columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(
        "Training", *columns, "{task.description}", console=console, transient=True
    )
    bar.add_task("", total=total)
    return stack.enter_context(bar)


def _create_status_line(stack: contextlib.ExitStack) -> "Status | None":
    from rich.console import Console

    console = Console(stderr=True)
    return stack.enter_context(console.status("")) if console.is_terminal else None
