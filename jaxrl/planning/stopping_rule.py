"""The stopping rule of the exact solvers: when a solve has converged, and when it stops early."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

from jaxrl.backend.precision import get_machine_epsilon
from jaxrl.planning.checkpointer import SolverCheckpointer
from jaxrl.runtime import distributed

# Unless the tolerance is strict, a bound within this multiple of the rounding floor is accepted.
FLOOR_MULTIPLE = 4


class StopReason(enum.StrEnum):
    """Why a solver stopped before it converged. The values are those of a result's `stopped_by`.

    Attributes:
        cause: A clause that states the reason.
        remedy: A sentence that tells the caller of `solve` how to obtain a converged result.
    """

    cause: str
    remedy: str

    def __new__(cls, value: str, cause: str = "", remedy: str = "") -> "StopReason":
        reason = str.__new__(cls, value)
        reason._value_ = value
        reason.cause = cause
        reason.remedy = remedy
        return reason

    MAX_ITERATIONS = "max_iterations", "it reached max_iterations", "Increase max_iterations."
    TIME_LIMIT = "time_limit", "it reached the time limit", "Increase time_limit."
    INTERRUPT = "interrupt", "it was interrupted", "Solve again without interrupting it."
    ROUNDING = (
        "rounding",
        "rounding allows no tighter bound",
        "Increase tolerance, lower the discount, or use dtype='float64'.",
    )


class SolverOptions(NamedTuple):
    """The stopping criteria and callbacks of a solve.

    Attributes:
        tolerance: The error bound to reach.
        strict: Whether `tolerance` applies even if it is below the rounding floor.
        max_iterations: The number of iterations after which to stop.
        deadline: The value of `time.monotonic` at which to stop.
        checkpointer: Saves and restores the solver's state.
        report: Called with the iteration count, and the latest residual or a status text.
    """

    tolerance: float = 1e-6
    strict: bool = False
    max_iterations: float = math.inf
    deadline: float = math.inf
    checkpointer: SolverCheckpointer = SolverCheckpointer()
    report: Callable[[int, float | str], None] = lambda iteration_count, progress: None

    def is_converged(self, error_bound: float, floor: float, scale: float = math.inf) -> bool:
        """Return whether an error bound is small enough to stop.

        It is if error_bound <= tolerance. Unless the tolerance is strict, it also is if
        error_bound <= min(FLOOR_MULTIPLE * floor, relative tolerance * scale).

        Args:
            error_bound: The proven bound on the error.
            floor: The bound that rounding alone would cause, with a residual of 0.
            scale: The largest absolute value.
        """
        max_bound = get_relative_tolerance(get_machine_epsilon()) * scale
        is_at_floor = error_bound <= min(FLOOR_MULTIPLE * floor, max_bound) < math.inf
        return error_bound <= self.tolerance or (is_at_floor and not self.strict)

    def get_exceeded_limit(self, iteration_count: int) -> StopReason | None:
        """Return the limit that has been reached, if any. All processes must call it together."""
        if iteration_count >= self.max_iterations:
            return StopReason.MAX_ITERATIONS
        return StopReason.TIME_LIMIT if distributed.is_past_deadline(self.deadline) else None


def get_relative_tolerance(epsilon: float) -> float:
    """Return the largest relative bound accepted at the rounding floor, for a machine epsilon."""
    return 1e-6 if epsilon < 1e-10 else 1e-3
