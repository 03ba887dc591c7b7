"""The solver for the soft (entropy-regularised) Bellman equation."""

import math

import jax
import numpy as np
import scipy.special

from jaxrl.planning.bellman import Model, require_finite
from jaxrl.planning.checkpointer import SolverCheckpoint
from jaxrl.planning.host_loop import Convergence, Solver, SolverOutput, run_solver
from jaxrl.planning.iterative_solver import POLICY_ITERATION
from jaxrl.planning.pure_iteration import iterate_to_tolerance
from jaxrl.planning.stopping_rule import FLOOR_MULTIPLE, SolverOptions
from jaxrl.planning.tasks import Task

_MAX_STALLED_ITERATIONS = 100

_iterate_to_tolerance = jax.jit(iterate_to_tolerance)


def solve_soft(
    task: Task, discount: float, temperature: float, terminal: np.ndarray, options: SolverOptions
) -> SolverOutput:
    """Solve V(s) = temperature * log sum_a exp(Q(s, a) / temperature). Requires a float64 scope.

    Args:
        task: The transitions and rewards.
        discount: From 0 to below 1.
        temperature: The reward for each nat of the policy's entropy.
        terminal: The mask of terminal states, shape [S].
        options: The stopping criteria and callbacks.

    Returns:
        The soft values [S] and, as `actions`, the softmax policy's probabilities [S, A].
    """
    # A terminal state has no choice of action, so it must earn no entropy.
    is_masked = terminal[:, None] & (np.arange(task.rewards.shape[1]) > 0)
    model = task.build_model(discount)._replace(rewards=np.where(is_masked, -np.inf, task.rewards))
    solver = SoftSolver(model, float(temperature), options)
    stopped_by = run_solver(solver, options)
    q = task.compute_q_values(discount, solver.values)
    return SolverOutput(
        values=solver.values,
        actions=scipy.special.softmax(q / temperature, axis=1),
        error_bound=solver.error_bounds[-1],
        residuals=np.array(solver.error_bounds) * (1 - discount),
        method=POLICY_ITERATION,
        stopped_by=stopped_by,
    )


class SoftSolver(Solver):
    """Soft policy iteration, with at most one Newton step in each compiled call.

    Attributes:
        values: The latest estimate of V, shape [S].
        error_bounds: The error bound after each iteration.
    """

    def __init__(self, model: Model, temperature: float, options: SolverOptions) -> None:
        self._model = model
        self._temperature = temperature
        self._options = options
        self._next_iterate = np.zeros(len(model.rewards))
        self._floor = math.inf
        self.values = self._next_iterate
        self.error_bounds: list[float] = []

    @property
    def iteration_count(self) -> int:
        return len(self.error_bounds)

    def run_step(self) -> float:
        estimate = _iterate_to_tolerance(
            self._model, self._temperature, self._next_iterate, self._options.tolerance, 1
        )
        values, error_bound, self._floor, self._next_iterate, _ = jax.device_get(estimate)
        require_finite(values)
        self.values = values
        self.error_bounds.append(float(error_bound))
        return self.error_bounds[-1]

    def check_convergence(self) -> Convergence:
        error_bound = self.error_bounds[-1]
        if self._options.is_converged(error_bound, self._floor, abs(self.values).max()):
            return Convergence.CONVERGED
        stalled_count = self.iteration_count - np.argmin([math.inf, *self.error_bounds])
        if error_bound <= FLOOR_MULTIPLE * self._floor or stalled_count >= _MAX_STALLED_ITERATIONS:
            return Convergence.STALLED
        return Convergence.IN_PROGRESS

    def export_state(self) -> SolverCheckpoint:
        return {
            "values": self.values,
            "next_iterate": self._next_iterate,
            "error_bounds": np.array(self.error_bounds),
        }

    def restore_state(self, checkpoint: SolverCheckpoint) -> None:
        self.values = checkpoint["values"]
        self._next_iterate = checkpoint["next_iterate"]
        self.error_bounds = checkpoint["error_bounds"].tolist()
