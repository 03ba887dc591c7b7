"""Selects and runs the MDP solver for an objective."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy.typing as npt

from jaxrl.core.env import Env, FiniteEnv
from jaxrl.core.env_validation import require_no_reachable_faults
from jaxrl.core.policy import TablePolicy
from jaxrl.models.cache import get_model
from jaxrl.models.mdp import MDP
from jaxrl.models.objective import Objective, read_final_values
from jaxrl.models.placement import place_model
from jaxrl.planning.average import solve_average
from jaxrl.planning.horizon import run_backward_induction
from jaxrl.planning.host_loop import SolverOutput
from jaxrl.planning.solver import solve_task
from jaxrl.planning.stopping_rule import SolverOptions
from jaxrl.planning.tasks import get_task
from jaxrl.results.base import compute_start_value
from jaxrl.results.solution import Solution
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.build_monitor import monitor_build
from jaxrl.runtime.progress import BUILDING
from jaxrl.runtime.validation import require_memory

# The values at the end of a horizon: an array [S], or a function of the state.
type FinalValues = npt.ArrayLike | Callable[[PyTree], npt.ArrayLike]


class SolveRequest(NamedTuple):
    """The arguments of `solve`, other than the problem and its objective."""

    options: SolverOptions
    method: str
    temperature: float | None
    final_values: FinalValues | None
    matrix_free: bool | None
    dtype: str = "float64"
    shard: bool | None = False

    @property
    def allows_batching(self) -> bool:
        """Whether the request has no limits, and leaves the choice of algorithm to the solver."""
        is_unlimited = self.options.max_iterations == self.options.deadline == math.inf
        return is_unlimited and self.method == "auto" and not (self.temperature or self.matrix_free)

    def validate_objective(self, objective: Objective) -> None:
        """Raise ValueError if an argument is incompatible with `objective`."""
        if self.final_values is not None and objective.horizon is None:
            raise ValueError(f"final_values needs a horizon, but the objective is {objective}.")
        if objective.horizon is not None and self.method not in ("auto", "value_iteration"):
            raise ValueError(
                f"A horizon is solved by backward induction, not by method={self.method!r}. "
                "Use method='auto'."
            )
        if self.temperature is not None and (objective.horizon or objective.discount == 1):
            raise ValueError(
                f"temperature needs a discount below 1 and no horizon, not {objective}."
            )
        if self.temperature is not None and self.method not in ("auto", "policy_iteration"):
            raise ValueError(
                f"A temperature is solved by policy iteration, not by method={self.method!r}. "
                "Use method='auto'."
            )


def solve_objective(problem: Env, objective: Objective, request: SolveRequest) -> Solution:
    """Build the model of `problem` and solve it, converged or not. Requires a float64 scope."""
    request.validate_objective(objective)
    options = request.options
    with monitor_build(functools.partial(options.report, BUILDING), options.deadline) as monitor:

        def report_progress(iteration_count: int, progress: float | str) -> None:
            # Once the solver has a result, it handles the deadline itself.
            monitor.is_active = False
            options.report(iteration_count, progress)

        request = request._replace(options=options._replace(report=report_progress))
        return _build_and_solve(problem, objective, request)


def _build_and_solve(problem: Env, objective: Objective, request: SolveRequest) -> Solution:
    mdp = get_model(problem, request.matrix_free)
    terminal = mdp.terminal
    mdp = mdp.apply_pessimism(objective)
    require_memory(2 * mdp.rewards.nbytes + 64 * mdp.num_states, f"Solving {mdp!r}")
    # The soft equation's bound is proven for float64 alone.
    dtype = "float64" if request.temperature else request.dtype
    if dtype == "float32" and mdp.is_matrix_free and isinstance(problem, FiniteEnv):
        require_no_reachable_faults(problem, integer_bits=32)
    is_shardable = not request.temperature and request.method != "gauss_seidel"
    with place_model(mdp, dtype, is_shardable and request.shard) as placed_mdp:
        output = _dispatch_solver(placed_mdp, objective, request)
        device = placed_mdp.transitions.device
    return Solution(
        values=output.values,
        gains=output.gains,
        policy=TablePolicy(
            table=output.actions,
            states=mdp.states,
            action_space=mdp.actions,
            timed=objective.horizon is not None,
        ),
        start_value=compute_start_value(
            mdp.start, output.values if output.gains is None else output.gains
        ),
        error_bound=float(output.error_bound),
        method=output.method,
        residuals=output.residuals,
        stopped_by=output.stopped_by.value if output.stopped_by else None,
        temperature=request.temperature,
        dtype=dtype,
        device=device.device_kind,
        states=mdp.states,
        objective=objective,
        terminal=terminal,
        model=mdp,
        counts=getattr(problem, "counts", None) if isinstance(problem, MDP) else None,
        problem=problem,
    )


def _dispatch_solver(mdp: MDP, objective: Objective, request: SolveRequest) -> SolverOutput:
    task = get_task(mdp)
    discount, horizon, average = objective
    options = request.options
    if average:
        return solve_average(task, mdp.states, request.method, options)
    if horizon is not None:
        final_values = read_final_values(request.final_values, mdp, objective)
        return run_backward_induction(task.build_model(discount), horizon, final_values, options)
    if request.temperature is not None:
        from jaxrl.planning.soft import solve_soft

        return solve_soft(task, discount, request.temperature, mdp.terminal, options)
    return solve_task(task, discount, mdp.states, request.method, options)
