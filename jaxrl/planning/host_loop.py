"""The host loop that runs every exact solver, and the interface that the solvers implement."""

import abc
import enum
from typing import NamedTuple

import numpy as np

from jaxrl.planning.checkpointer import SolverCheckpoint
from jaxrl.planning.stopping_rule import SolverOptions, StopReason


class Convergence(enum.Enum):
    """The result of a convergence check. STALLED means that further steps would not help."""

    CONVERGED = "converged"
    IN_PROGRESS = "in_progress"
    STALLED = "stalled"


class SolverOutput(NamedTuple):
    """The result of an MDP solver.

    Attributes:
        values: V, shape [S], or [T + 1, S] with a horizon.
        actions: Action indices, shape [S] or [T, S]; with a temperature, probabilities [S, A].
        error_bound: A proven bound on the error of `values`.
        residuals: The residual after each iteration.
        method: The name of the method that the solver used last.
        stopped_by: None if the solver converged.
        gains: For the average reward, each state's gain [S], to which `error_bound` then applies.
    """

    values: np.ndarray
    actions: np.ndarray
    error_bound: float
    residuals: np.ndarray
    method: str
    stopped_by: StopReason | None
    gains: np.ndarray | None = None


class Solver(abc.ABC):
    """An iterative algorithm that `run_solver` can run, checkpoint and resume."""

    @property
    @abc.abstractmethod
    def iteration_count(self) -> int:
        """The number of iterations so far, including those restored from a checkpoint."""

    @property
    def has_result(self) -> bool:
        """Whether the solver could return a result if it were interrupted now."""
        return self.iteration_count > 0

    @property
    def needs_first_step(self) -> bool:
        """Whether a step must precede the first convergence check, even after resuming."""
        return True

    @abc.abstractmethod
    def run_step(self) -> float | str:
        """Run one or more iterations, and return the latest residual, error bound or status."""

    @abc.abstractmethod
    def check_convergence(self) -> Convergence:
        """Apply the stopping rule to the latest step. It is called once after each step."""

    @abc.abstractmethod
    def export_state(self) -> SolverCheckpoint:
        """Return all that `restore_state` needs. It is called between steps."""

    @abc.abstractmethod
    def restore_state(self, checkpoint: SolverCheckpoint) -> None:
        """Continue from the state that `export_state` returned."""

    def finalize_result(self, stopped_by: StopReason | None) -> StopReason | None:
        """Post-process the last step, unless interrupted, and return the final stop reason."""
        return stopped_by


def run_solver(solver: Solver, options: SolverOptions) -> StopReason | None:
    """Run a solver, from its checkpoint if it has one, until it converges or has to stop.

    Args:
        solver: The solver, which holds the result afterwards.
        options: The limits, the checkpointer and the progress callback.

    Returns:
        None if the solver converged, and otherwise the reason why it stopped.

    Raises:
        KeyboardInterrupt: If the interrupt arrives before the solver has a result.
    """
    if checkpoint := options.checkpointer.restore_checkpoint():
        solver.restore_state(checkpoint)
    try:
        return solver.finalize_result(_run_until_stopped(solver, options))
    except KeyboardInterrupt:
        if not solver.has_result:
            raise
        return StopReason.INTERRUPT


def _run_until_stopped(solver: Solver, options: SolverOptions) -> StopReason | None:
    if solver.needs_first_step:
        _run_step(solver, options)
    while (convergence := Convergence(solver.check_convergence())) is not Convergence.CONVERGED:
        # The limits take precedence, because a deadline can cut the convergence check short.
        if exceeded_limit := options.get_exceeded_limit(solver.iteration_count):
            return exceeded_limit
        if convergence is Convergence.STALLED:
            return StopReason.ROUNDING
        _run_step(solver, options)
    return None


def _run_step(solver: Solver, options: SolverOptions) -> None:
    options.checkpointer.save_if_due(solver.iteration_count, solver.export_state)
    progress = solver.run_step()
    options.report(solver.iteration_count, progress)
