"""Solves a POMDP to within a lower and an upper bound."""

import functools
import math
import time
from typing import NamedTuple

import numpy as np
import threadpoolctl

from jaxrl.models.objective import Objective
from jaxrl.models.pomdp import POMDP
from jaxrl.planning.checkpointer import SolverCheckpoint
from jaxrl.planning.host_loop import Convergence, Solver, run_solver
from jaxrl.planning.pomdp.dynamics import Dynamics
from jaxrl.planning.pomdp.informed import BoundInterrupt, compute_q_bound
from jaxrl.planning.pomdp.policy import BeliefPolicy
from jaxrl.planning.pomdp.search import AlphaVectors, PointBasedSolver
from jaxrl.planning.stopping_rule import SolverOptions, StopReason
from jaxrl.results.belief_solution import BeliefSolution
from jaxrl.results.formatting import format_value
from jaxrl.runtime.validation import require_memory

METHODS = ("auto", "point_based", "qmdp", "fast_informed")
DEFAULT_TOLERANCE = 1e-3
# The gap of a hard problem never closes, so a search always has a time limit.
DEFAULT_TIME_LIMIT = 60.0


class _HistoryRow(NamedTuple):
    """The bounds at the start belief after `seconds`, without their rounding error."""

    seconds: float
    lower: float
    upper: float


def solve_pomdp(
    pomdp: POMDP, objective: Objective, method: str, options: SolverOptions
) -> BeliefSolution:
    """Bound the optimal value at the start belief. Requires a float64 scope.

    Args:
        pomdp: The problem.
        objective: A discount below 1, or a horizon.
        method: One of `METHODS`.
        options: The stopping criteria and callbacks.

    Returns:
        The solution, whether or not it has converged.

    Raises:
        ValueError: If `objective` is the average reward or an infinite undiscounted sum.
    """
    start_time = time.monotonic()
    discount, horizon, average = objective
    if average or (discount == 1 and horizon is None):
        raise ValueError(f"A POMDP cannot be solved for {objective}: give a horizon or a discount.")
    method = "point_based" if method == "auto" else method
    is_search = method == "point_based"
    dynamics = Dynamics(pomdp, discount)
    blind_q, informed_q, stopped_by = _compute_initial_bounds(
        dynamics, horizon, method, options, start_time
    )
    # Each backup rounds sums of S and O terms, and the errors of all later steps accumulate.
    effective_horizon = min(horizon or math.inf, 1 / max(1 - discount, 1e-300))
    term_count = pomdp.num_states + pomdp.num_observations + 8
    max_abs_value = max(abs(blind_q).max(), abs(informed_q).max())
    rounding_error = 2.0**-52 * term_count * effective_horizon * max_abs_value
    start_bounds = ((pomdp.start @ q[0]).max() for q in (blind_q, informed_q))
    history = [_HistoryRow(time.monotonic() - start_time, *start_bounds)]
    actions = np.arange(pomdp.num_actions)
    stages = [AlphaVectors(q.T, actions) for q in (blind_q if is_search else informed_q)]
    if not is_search:
        stopped_by = stopped_by or options.get_exceeded_limit(0)
    elif not stopped_by:
        # Also past the deadline, because `run_solver` restores the progress in a checkpoint.
        tolerance = max(options.tolerance, 4 * rounding_error)
        search = PointBasedSolver(dynamics, blind_q, informed_q, tolerance)
        solver = _SearchSolver(search, options, 2 * rounding_error, history, start_time)
        # The products are small, and BLAS threads slow them tenfold when a core is busy.
        with threadpoolctl.threadpool_limits(1, "blas"):
            stopped_by = run_solver(solver, options)
        stages = search.alpha_vectors
    lower = float(history[-1].lower - rounding_error)
    upper = float(history[-1].upper + rounding_error)
    return BeliefSolution(
        lower=lower,
        upper=upper,
        start_value=lower if is_search else upper,
        policy=_build_policy(pomdp, stages, horizon),
        states=pomdp.states,
        objective=objective,
        method=method,
        history=np.array(history),
        stopped_by=stopped_by.value if stopped_by else None,
    )


def _compute_initial_bounds(
    dynamics: Dynamics, horizon: int | None, method: str, options: SolverOptions, start_time: float
) -> tuple[np.ndarray, np.ndarray, StopReason | None]:
    """Return the lower and upper bounds on Q [stages, S, A], and whether they were interrupted."""
    is_search = method == "point_based"
    accuracy = options.tolerance / 10 if is_search else min(options.tolerance, 1e-6)
    upper_backup = (
        dynamics.apply_qmdp_backup if method == "qmdp" else dynamics.apply_informed_backup
    )
    report = functools.partial(options.report, 0, "first bounds")
    bounds = []
    stopped_by = None
    for backup, is_upper, time_fraction in (
        (dynamics.apply_blind_backup, False, 0.1),
        (upper_backup, True, 0.4 if is_search else 1),
    ):
        seconds = 0 if stopped_by else time_fraction * (options.deadline - start_time)
        deadline = start_time + seconds
        try:
            bound = compute_q_bound(backup, dynamics, horizon, is_upper, accuracy, deadline, report)
        except BoundInterrupt as interrupt:
            bound = interrupt.bound
            stopped_by = StopReason.INTERRUPT
        bounds.append(bound)
    lower_q, upper_q = bounds
    return lower_q, upper_q, stopped_by


class _SearchSolver(Solver):
    """Runs one round of a `PointBasedSolver` in each step, and appends its bounds to `history`."""

    def __init__(
        self,
        search: PointBasedSolver,
        options: SolverOptions,
        gap_rounding_error: float,
        history: list[_HistoryRow],
        start_time: float,
    ) -> None:
        self._search = search
        self._options = options
        self._gap_rounding_error = gap_rounding_error
        self._history = history
        self._start_time = start_time

    @property
    def iteration_count(self) -> int:
        return self._search.round_count

    @property
    def has_result(self) -> bool:
        return True

    @property
    def needs_first_step(self) -> bool:
        return False

    def run_step(self) -> str:
        deadline = self._options.deadline
        status = self._format_bounds()
        # A round can take long, so progress and the deadline are also handled within it.
        for _ in self._search.run_round(deadline):
            self._options.report(self.iteration_count, status)
            if time.monotonic() > deadline:
                self._search.update_start_bounds()
                break
        self._record_bounds()
        return self._format_bounds()

    def check_convergence(self) -> Convergence:
        gap = self._search.upper - self._search.lower
        if gap + self._gap_rounding_error <= self._options.tolerance:
            return Convergence.CONVERGED
        is_stalled = gap <= 2 * self._gap_rounding_error or math.isnan(gap)
        return Convergence.STALLED if is_stalled else Convergence.IN_PROGRESS

    def export_state(self) -> SolverCheckpoint:
        return self._search.export_state()

    def restore_state(self, checkpoint: SolverCheckpoint) -> None:
        self._search.restore_state(checkpoint)
        self._record_bounds()

    def _record_bounds(self) -> None:
        seconds = time.monotonic() - self._start_time
        self._history.append(_HistoryRow(seconds, self._search.lower, self._search.upper))

    def _format_bounds(self) -> str:
        return f"lower {format_value(self._search.lower)}, upper {format_value(self._search.upper)}"


def _build_policy(pomdp: POMDP, stages: list[AlphaVectors], horizon: int | None) -> BeliefPolicy:
    """Stack the stages' vectors, padded by repetition to a common count."""
    vector_count = max(len(stage.actions) for stage in stages)
    require_memory(16 * len(stages) * vector_count * pomdp.num_states, "The policy")
    shape = (vector_count, pomdp.num_states)
    vectors = np.array([np.resize(stage.vectors, shape) for stage in stages[:horizon]])
    actions = np.array([np.resize(stage.actions, vector_count) for stage in stages[:horizon]])
    return BeliefPolicy(
        vectors=vectors if horizon else vectors[0],
        actions=(actions if horizon else actions[0]).astype(np.int32),
        action_space=pomdp.action_space,
    )
