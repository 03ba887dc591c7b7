"""The solver for the long-run average reward, including periodic and multichain models."""

import dataclasses

import numpy as np

from jaxrl.core.states import States
from jaxrl.models.matrix_free_graph import build_graph
from jaxrl.planning.checkpointer import SolverCheckpoint, SolverCheckpointer
from jaxrl.planning.end_components import collapse_end_components
from jaxrl.planning.host_loop import Convergence, Solver, SolverOutput, run_solver
from jaxrl.planning.iterative_solver import GAUSS_SEIDEL, POLICY_ITERATION
from jaxrl.planning.precise import choose_budget
from jaxrl.planning.relative_values import RelativeValueSolver
from jaxrl.planning.solver import solve_task
from jaxrl.planning.stopping_rule import SolverOptions, StopReason
from jaxrl.planning.tasks import Task

# If one bracket over all states converges within this many iterations of sweeps, the gain is
# uniform and no graph analysis is needed.
_MAX_PROBE_ITERATIONS = 20


def solve_average(task: Task, states: States, method: str, options: SolverOptions) -> SolverOutput:
    """Solve g + h = max_a (r + P h) (Puterman, 1994, chapters 8 and 9). Requires a float64 scope.

    Args:
        task: The transitions and rewards.
        states: Describes states in error messages.
        method: One of `iterative_solver.METHODS`, other than "gauss_seidel".
        options: The stopping criteria and callbacks.

    Returns:
        The optimal gains g [S], with relative values h [S] and actions [S] that attain them.

    Raises:
        ValueError: If `method` is "gauss_seidel", or an episode can end.
    """
    if method == GAUSS_SEIDEL:
        raise ValueError(
            "method='gauss_seidel' does not solve for the average reward. Use method='auto'."
        )
    if task.exits is not None and (exits := task.exits & (task.rewards > -np.inf)).any():
        raise ValueError(
            "The average reward is for tasks that never end, but an episode can end in state "
            f"{states.describe(exits.any(1).argmax())}. Give a discount or a horizon."
        )
    solver = RelativeValueSolver(task, method)
    probe = AverageRewardSolver(solver, options, is_probe=True)
    stopped_by = run_solver(probe, options)
    if stopped_by is StopReason.ROUNDING and probe.is_inconclusive:
        graph = build_graph(task.transitions)
        end_components, labels = graph.find_end_components(task.rewards > -np.inf)
        if np.ptp(labels[end_components.any(1)]):
            return _solve_multichain(task, end_components, labels, states, method, options)
        stopped_by = run_solver(AverageRewardSolver(solver, options), options)
    residuals = np.array(solver.residuals)
    return SolverOutput(
        values=solver.values,
        actions=solver.actions,
        error_bound=residuals[-1],
        residuals=residuals,
        method=solver.method,
        stopped_by=stopped_by,
        gains=np.full(len(solver.values), solver.estimate_gains()[0]),
    )


class AverageRewardSolver(Solver):
    """Runs a `RelativeValueSolver` until its brackets on the gains have converged.

    With `is_probe`, it also reports a stall as soon as convergence is slow, because the model may
    be multichain.
    """

    def __init__(
        self, solver: RelativeValueSolver, options: SolverOptions, is_probe: bool = False
    ) -> None:
        self._solver = solver
        self._options = options
        self._is_probe = is_probe

    @property
    def iteration_count(self) -> int:
        return len(self._solver.residuals)

    @property
    def has_result(self) -> bool:
        return self._solver.has_brackets

    @property
    def is_inconclusive(self) -> bool:
        """Whether this is a probe that has used its iterations without converging."""
        is_slow = (
            self.iteration_count >= _MAX_PROBE_ITERATIONS or self._solver.method == POLICY_ITERATION
        )
        return self._is_probe and is_slow and not self._is_converged()

    def run_step(self) -> float:
        self._solver.run_step(self._options.tolerance)
        return self._solver.residuals[-1]

    def check_convergence(self) -> Convergence:
        if self._is_converged():
            return Convergence.CONVERGED
        is_stalled = self.is_inconclusive or self._solver.is_stalled
        return Convergence.STALLED if is_stalled else Convergence.IN_PROGRESS

    def export_state(self) -> SolverCheckpoint:
        return self._solver.export_state()

    def restore_state(self, checkpoint: SolverCheckpoint) -> None:
        self._solver.restore_state(checkpoint)

    def finalize_result(self, stopped_by: StopReason | None) -> StopReason | None:
        """Narrow brackets that float64 rounding left wide, if the model is small enough."""
        solver = self._solver
        budget = choose_budget(self._options, solver.residuals[-1], solver.scale, stopped_by)
        if budget and not self.is_inconclusive:
            solver.refine_brackets(budget)
        if self._is_converged():
            return None
        return self._options.get_exceeded_limit(self.iteration_count) or stopped_by

    def _is_converged(self) -> bool:
        solver = self._solver
        return self._options.is_converged(solver.residuals[-1], solver.rounding_error, solver.scale)


def _solve_multichain(
    task: Task,
    end_components: np.ndarray,
    labels: np.ndarray,
    states: States,
    method: str,
    options: SolverOptions,
) -> SolverOutput:
    """Compute each end component's gain, then the best reachable gains, then the best routes."""
    solver = RelativeValueSolver.for_end_components(task, end_components, labels, method)
    component_options = options._replace(tolerance=options.tolerance / 4)
    stop_reasons = [run_solver(AverageRewardSolver(solver, component_options), component_options)]
    component_gains = np.append(solver.estimate_gains(), -np.inf)[solver.groups]
    finite_gains = component_gains[component_gains > -np.inf]

    def solve_total_reward(subtask: Task, suboptions: SolverOptions) -> SolverOutput:
        return solve_task(subtask, 1.0, states, "auto", suboptions, is_normalised=True)

    # Gains are measured from their minimum, so that rounding errors scale with their differences.
    min_gain = finite_gains.min()
    legal = task.rewards > -np.inf
    zero_reward_task = dataclasses.replace(
        task, rewards=np.where(legal, 0.0, -np.inf), reward_error=0.0
    )
    collapsed_task, reduction = collapse_end_components(
        zero_reward_task, end_components, labels, component_gains - min_gain
    )
    tight_options = options._replace(tolerance=min(options.tolerance / 4, 1e-10), strict=False)
    if _find_early_stop(stop_reasons):
        # A resumed solve must continue the first loop, not one that depends on its interim gains.
        tight_options = tight_options._replace(checkpointer=SolverCheckpointer())
    reachable = solve_total_reward(collapsed_task, tight_options)
    stop_reasons.append(reachable.stopped_by)
    excess_gains, actions = reduction.restore(reachable.values, reachable.actions)
    error_bound = solver.residuals[-1] + reachable.error_bound + 2.0**-52 * abs(finite_gains).max()
    gains = min_gain + excess_gains
    slack = 2 * reachable.error_bound + 2 * task.compute_rounding_error(excess_gains.max())
    # The states in which it is optimal to stay in the end component.
    is_destination = component_gains >= gains - 2 * error_bound
    values = solver.values

    def solve_route(is_allowed: np.ndarray) -> SolverOutput:
        rewards = np.where(is_allowed, task.rewards - gains[:, None], -np.inf)
        route_task = dataclasses.replace(task, rewards=rewards)
        route_task = route_task.with_terminal_states(is_destination, solver.values)
        return solve_total_reward(route_task, options._replace(strict=False))

    if not _find_early_stop(stop_reasons) and error_bound < np.inf and not is_destination.all():
        next_gains = zero_reward_task.compute_q_values(1.0, excess_gains)
        route = solve_route(next_gains >= (excess_gains - slack)[:, None])
        if (route.actions != actions)[~is_destination].any():
            # Losses of gain below `slack` in each step can accumulate over a long route.
            chain = zero_reward_task.restrict_to_table(route.actions)
            chain = chain.with_terminal_states(is_destination, excess_gains)
            attained = solve_total_reward(chain, tight_options)
            if (excess_gains - attained.values).max() > max(2 * error_bound, options.tolerance / 4):
                route = solve_route(actions[:, None] == np.arange(legal.shape[1]))
        values = route.values
        actions = route.actions
        stop_reasons.append(route.stopped_by)
    stopped_by = _find_early_stop(stop_reasons)
    if not (stopped_by or options.is_converged(error_bound, error_bound, solver.scale)):
        stopped_by = StopReason.ROUNDING
    return SolverOutput(
        values=values,
        actions=np.where(is_destination, solver.actions, actions),
        error_bound=error_bound,
        residuals=np.array(solver.residuals),
        method=solver.method,
        stopped_by=stopped_by,
        gains=gains,
    )


def _find_early_stop(stop_reasons: list[StopReason | None]) -> StopReason | None:
    """Return the first reason that is a limit or an interrupt."""
    return next(
        (reason for reason in stop_reasons if reason not in (None, StopReason.ROUNDING)), None
    )
