"""Warnings about solves that stopped before they converged."""

import warnings
from typing import Protocol

import numpy as np

from jaxrl.planning.stopping_rule import SolverOptions, StopReason

# The clause that a printed summary shows for each value of `stopped_by`.
STOP_REASONS = {reason.value: reason.cause for reason in StopReason}


class ConvergenceWarning(RuntimeWarning):
    """A solve stopped before its error bound reached the tolerance."""


class _BoundedResult(Protocol):
    @property
    def stopped_by(self) -> str | None: ...

    @property
    def error_bound(self) -> float: ...


def warn_if_stopped(
    result: _BoundedResult, options: SolverOptions, *, include_remedy: bool = False
) -> None:
    """Warn the caller of the calling entry point if `result` did not converge.

    Args:
        result: A solver's output or a solution.
        options: The options with which it was computed.
        include_remedy: Whether to name the argument of `solve` that would help.
    """
    if result.stopped_by:
        reason = StopReason(result.stopped_by)
        message = (
            f"Not converged: {reason.cause}. The error bound is "
            f"{result.error_bound:.2g}, against a tolerance of {options.tolerance:.2g}."
        )
        if include_remedy:
            message += f" {reason.remedy}"
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


def warn_if_any_stopped(stopped_by: np.ndarray) -> None:
    """Warn likewise about a sweep, given each setting's stop reason or None."""
    if len(reasons := stopped_by[stopped_by.astype(bool)]):
        first_reason = StopReason(reasons[0])
        message = (
            f"{len(reasons):,} of {stopped_by.size:,} settings did not converge. "
            f"For the first, {first_reason.cause}. {first_reason.remedy}"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
