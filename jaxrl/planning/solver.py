"""The infinite-horizon solver: iterate, certify the error bound, and refine it if necessary."""

import math
import zlib

import numpy as np

from jaxrl.core.states import States
from jaxrl.planning.bellman import require_finite
from jaxrl.planning.certificates import Certificate, certify_discounted, certify_undiscounted
from jaxrl.planning.checkpointer import SolverCheckpoint
from jaxrl.planning.host_loop import Convergence, Solver, SolverOutput, run_solver
from jaxrl.planning.iterative_solver import POLICY_ITERATION, IterativeSolver, create_solver
from jaxrl.planning.precise import bracket_values, choose_budget
from jaxrl.planning.stopping_rule import SolverOptions, StopReason
from jaxrl.planning.tasks import Task
from jaxrl.planning.undiscounted import reduce_undiscounted_task

# The number of failed certifications allowed once the residual is at the rounding floor.
_MAX_ATTEMPTS_AT_FLOOR = 8
# Exact policy iteration never repeats a policy. More repeats than this, with no new best residual,
# are a cycle that rounding causes.
_MAX_POLICY_REPEATS = 50


def solve_task(
    task: Task,
    discount: float,
    states: States,
    method: str,
    options: SolverOptions,
    is_normalised: bool = False,
) -> SolverOutput:
    """Solve V = max_a (r + discount * P V) to a certified tolerance. Requires a float64 scope.

    Args:
        task: The transitions and rewards.
        discount: From 0 to 1.
        states: Describes states in error messages.
        method: One of `iterative_solver.METHODS`.
        options: The stopping criteria and callbacks.
        is_normalised: See `precise.bracket_values`.

    Returns:
        The optimal values [S] and actions [S], with their error bound.
    """
    reduction = reduce_undiscounted_task(task, states) if discount == 1 else None
    iterative_solver = create_solver(reduction.task if reduction else task, discount, method)
    solver = InfiniteHorizonSolver(iterative_solver, options, is_normalised)
    stopped_by = run_solver(solver, options)
    certificate = solver.get_certificate()
    values = np.asarray(certificate.values, float)
    actions = certificate.actions
    require_finite(values)
    if reduction:
        values, actions = reduction.restore(values, actions)
    return SolverOutput(
        values=values,
        actions=actions,
        error_bound=certificate.error_bound,
        residuals=np.array(iterative_solver.residuals),
        method=iterative_solver.method,
        stopped_by=stopped_by,
    )


class InfiniteHorizonSolver(Solver):
    """Lowers an `IterativeSolver`'s residual target until the certified bound has converged."""

    def __init__(
        self, iterative_solver: IterativeSolver, options: SolverOptions, is_normalised: bool
    ) -> None:
        self._iterative_solver = iterative_solver
        self._options = options
        self._is_normalised = is_normalised
        discount = float(iterative_solver.model.discount)
        # The estimated ratio of the error bound to the residual.
        self._amplification = discount / (1 - discount) if discount < 1 else 1000
        self._residual_target = 0.9 * options.tolerance / max(self._amplification, 1e-9)
        self._attempts_at_floor = 0
        self._best_residual = math.inf
        self._best_iteration = 0
        self._fallback_method: str | None = None
        self._policy_hashes: list[int] = []
        self._certificate: Certificate | None = None

    @property
    def iteration_count(self) -> int:
        return len(self._iterative_solver.residuals)

    def run_step(self) -> float:
        self._certificate = None
        remaining_count = self._options.max_iterations - self.iteration_count
        self._iterative_solver.run_chunk(
            self._residual_target, remaining_count, self._fallback_method
        )
        return self._iterative_solver.residuals[-1]

    def check_convergence(self) -> Convergence:
        """Certify the iterate if its residual has reached the target or cannot fall further."""
        iterative_solver = self._iterative_solver
        options = self._options
        residual = iterative_solver.residuals[-1]
        max_abs_value = iterative_solver.summary.max_abs_value
        rounding_error = iterative_solver.task.compute_rounding_error(max_abs_value)
        is_stalled = (
            self._update_stall_state(residual, rounding_error) or iterative_solver.is_singular
        )
        is_at_floor = residual <= rounding_error or is_stalled
        is_last_step = options.get_exceeded_limit(self.iteration_count) is not None
        if not (residual <= self._residual_target or is_at_floor or is_last_step):
            return Convergence.IN_PROGRESS

        certificate = self._certificate = self._certify_iterate(is_quick=is_last_step)
        if options.is_converged(certificate.error_bound, certificate.floor, certificate.scale):
            return Convergence.CONVERGED
        # A stop at a limit leaves the state unchanged, so that it can be resumed.
        if options.get_exceeded_limit(self.iteration_count):
            return Convergence.IN_PROGRESS
        self._attempts_at_floor += is_at_floor
        is_unreachable = certificate.error_bound == math.inf or (
            options.strict and certificate.floor > options.tolerance
        )
        is_exhausted = self._attempts_at_floor > _MAX_ATTEMPTS_AT_FLOOR
        if is_at_floor and (is_unreachable or is_stalled or is_exhausted):
            return Convergence.STALLED
        if certificate.error_bound < math.inf:
            max_residual = max(options.tolerance - certificate.floor, 0) / certificate.amplification
            self._residual_target = min(residual / 2, 0.9 * max_residual)
        else:
            self._residual_target = residual / 1000
        return Convergence.IN_PROGRESS

    def export_state(self) -> SolverCheckpoint:
        loop_state = [
            self._residual_target,
            self._attempts_at_floor,
            self._best_residual,
            self._best_iteration,
            bool(self._fallback_method),
        ]
        return self._iterative_solver.export_state() | {
            "loop": np.array(loop_state),
            "policy_hashes": np.array(self._policy_hashes, int),
        }

    def restore_state(self, checkpoint: SolverCheckpoint) -> None:
        self._iterative_solver.restore_state(checkpoint)
        (
            self._residual_target,
            self._attempts_at_floor,
            self._best_residual,
            self._best_iteration,
            has_fallback,
        ) = checkpoint["loop"].tolist()
        self._fallback_method = POLICY_ITERATION if has_fallback else None
        self._policy_hashes = checkpoint.get("policy_hashes", np.zeros(0, int)).tolist()

    def finalize_result(self, stopped_by: StopReason | None) -> StopReason | None:
        """Tighten a bound that float64 rounding left wide, if the model is small enough."""
        options = self._options
        certificate = self.get_certificate()
        budget = choose_budget(options, certificate.error_bound, certificate.scale, stopped_by)
        if budget is None:
            return stopped_by
        task = self._iterative_solver.task
        discount = self._iterative_solver.discount
        bracket = bracket_values(task, discount, certificate.actions, budget, self._is_normalised)
        if bracket is None:
            return stopped_by and (options.get_exceeded_limit(0) or stopped_by)
        errors = np.maximum(bracket.high - bracket.values, bracket.values - bracket.low)
        bound = errors.max() * (1 + 2.0**-51)
        if bound > certificate.error_bound:
            return stopped_by
        self._certificate = Certificate(bracket.values, bracket.actions, bound, bound, 1.0)
        return None if options.is_converged(bound, bound, self._certificate.scale) else stopped_by

    def get_certificate(self) -> Certificate:
        """Return the latest iterate's certificate, computing a quick one if it has none."""
        if self._certificate is None:
            self._certificate = self._certify_iterate(is_quick=True)
        return self._certificate

    def _certify_iterate(self, is_quick: bool) -> Certificate:
        if self._iterative_solver.discount < 1:
            return certify_discounted(self._iterative_solver)
        return certify_undiscounted(
            self._iterative_solver, self._options.tolerance, is_quick, self._options.deadline
        )

    def _update_stall_state(self, residual: float, rounding_error: float) -> bool:
        """Switch to policy iteration at the first stall, and return whether that has stalled."""
        if residual < self._best_residual:
            self._best_residual = residual
            self._best_iteration = self.iteration_count
            self._policy_hashes.clear()
        elif (self._fallback_method or self._iterative_solver.method) == POLICY_ITERATION:
            actions = np.asarray(self._iterative_solver.state.actions)
            self._policy_hashes.append(zlib.crc32(actions.tobytes()))
        # On a periodic chain, rounding can keep the sweeps in a cycle well above the floor.
        is_near_floor = self._best_residual <= rounding_error * max(1000, 4 * self._amplification)
        last_allowed_iteration = self._best_iteration + max(20, self._best_iteration // 4)
        is_stalled = is_near_floor and self.iteration_count > last_allowed_iteration
        if is_stalled and not self._fallback_method:
            self._fallback_method = POLICY_ITERATION
            self._best_iteration = self.iteration_count
            is_stalled = False
        repeat_count = len(self._policy_hashes) - len(set(self._policy_hashes))
        return is_stalled or repeat_count > _MAX_POLICY_REPEATS
