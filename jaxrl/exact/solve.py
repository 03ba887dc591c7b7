"""The entry point `solve`."""

import math
import numbers
import time
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from jaxrl.backend.devices import use_device
from jaxrl.backend.precision import DTYPES, get_native_dtype
from jaxrl.core.env import Env
from jaxrl.exact import pomdp
from jaxrl.exact.dispatch import FinalValues, SolveRequest, solve_objective
from jaxrl.formats.archive import require_archive_suffix
from jaxrl.formats.files import PathLike, require_writable
from jaxrl.formats.output_directories import require_unreserved
from jaxrl.models.cache import use_float64
from jaxrl.models.objective import resolve_objective
from jaxrl.models.pomdp import POMDP
from jaxrl.planning.checkpointer import SolverCheckpointer
from jaxrl.planning.file_checkpointer import FileCheckpointer
from jaxrl.planning.iterative_solver import METHODS
from jaxrl.planning.stopping_rule import SolverOptions, StopReason
from jaxrl.results.convergence import warn_if_any_stopped, warn_if_stopped
from jaxrl.runtime import distributed
from jaxrl.runtime.progress import show_progress
from jaxrl.runtime.validation import convert_to_count, require_known

DEFAULT_TOLERANCE = 1e-6


def solve(
    problem: Env,
    *,
    discount: float | None = None,
    horizon: int | None = None,
    average: bool | None = None,
    tolerance: float | None = None,
    time_limit: float | None = None,
    method: str = "auto",
    max_iterations: int | None = None,
    final_values: FinalValues | None = None,
    temperature: float | None = None,
    matrix_free: bool | None = None,
    sweep: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    shard: bool | None = None,
    device: str | None = None,
    out: PathLike | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> Any:
    """Compute optimal values and an optimal policy, with a proven error bound.

    For a `POMDP`, the default tolerance is 1e-3, the default time limit is 60 seconds, and the
    methods are "point_based", "qmdp" and "fast_informed".

    A solve that stops early, even on Ctrl-C, warns and returns its current result, with
    `converged=False` and a bound that still holds.

    Args:
        problem: An `MDP`, a `FiniteEnv` or a `POMDP`.
        discount: From 0 to 1; by default the problem's discount.
        horizon: Optimise over this many steps, by backward induction.
        average: Whether to optimise the long-run average reward per step.
        tolerance: The error bound to reach. By default 1e-6, or 4 times the rounding floor if that
            is larger.
        time_limit: Seconds after which to stop iterating.
        method: "auto", "value_iteration", "policy_iteration", "modified_policy_iteration" or
            "gauss_seidel".
        max_iterations: Iterations after which to stop.
        final_values: With a horizon, the values at its end: [S], or a function of the state.
        temperature: Solve the soft Bellman equation, with this reward per nat of entropy.
        matrix_free: Whether to recompute an environment's transitions in each sweep, instead
            of storing them. By default, when they are large.
        sweep: Values for parameters, the discount or the horizon. The result is then a
            `BatchSolution` of every combination.
        dtype: "float64", or "float32" with its far wider bound. By default the device's best.
        shard: Whether to split a dense or matrix-free model's states over all devices. By
            default, when it is large.
        device: "cpu", "gpu" or "tpu". By default a large model goes to the accelerator, if there
            is one, and a small one stays on the CPU.
        out: A file to save the solution in. A long solve keeps checkpoints beside it, from which
            the same call resumes. SIGTERM saves one and exits.
        checkpoint_every: The iterations between checkpoints. By default they are at least 30
            seconds apart.
        progress: Whether a solve of over two seconds reports on standard error.

    Returns:
        A `Solution`, whose values have shape [S], or [T + 1, S] with a horizon. For a `POMDP`, a
        `BeliefSolution` with `lower` and `upper` bounds at the start belief. With `sweep`, a
        `BatchSolution`.

    Raises:
        ValueError: If an argument is invalid or incompatible with another, the problem is not
            finite, or the values are unbounded or overflow.
        TypeError: If `solve` is called under a JAX transformation.
        MemoryError: If the model or the solution would not fit in memory.
    """
    problem = getattr(problem, "pomdp", problem)
    if is_pomdp := isinstance(problem, POMDP):
        _reject_for_pomdp(
            final_values=final_values,
            temperature=temperature,
            sweep=sweep,
            matrix_free=matrix_free or None,
            dtype=dtype,
            shard=shard or None,
        )
        tolerance = pomdp.DEFAULT_TOLERANCE if tolerance is None else tolerance
        time_limit = pomdp.DEFAULT_TIME_LIMIT if time_limit is None else time_limit
    require_known(method, pomdp.METHODS if is_pomdp else METHODS, "method")
    _require_positive(tolerance=tolerance, time_limit=time_limit, temperature=temperature)
    if temperature is not None and not 1e-100 < temperature < 1e100:
        raise ValueError(f"temperature must be from 1e-100 to 1e100, not {temperature!r}.")
    if max_iterations is not None:
        max_iterations = convert_to_count(max_iterations, "max_iterations")
    if checkpoint_every is not None:
        checkpoint_every = convert_to_count(checkpoint_every, "checkpoint_every")
    if dtype is not None:
        require_known(dtype := getattr(dtype, "__name__", str(dtype)), DTYPES, "dtype")
    if sweep is not None and (out or dtype or shard):
        raise ValueError(
            f"A sweep takes no out, dtype or shard; got out={out!r}, dtype={dtype!r}, "
            f"shard={shard!r}."
        )
    if temperature and dtype == "float32":
        raise ValueError(f"temperature={temperature} needs float64, not dtype='float32'.")
    if out:
        require_writable(out, "belief_solution" if is_pomdp else "solution")
        require_unreserved(out)
        require_archive_suffix(str(out).lower().removesuffix(".csv"))
    if checkpoint_every and not out:
        raise ValueError(f"checkpoint_every={checkpoint_every} needs a file, given as out.")
    with use_device(device):
        dtype = dtype or ("float64" if sweep else get_native_dtype())
    objective_arguments: dict[str, Any] = {
        "discount": discount,
        "horizon": horizon,
        "average": average,
    }
    # A checkpoint is resumed only by a call with the same settings.
    settings = objective_arguments | {
        "tolerance": tolerance,
        "method": method,
        "dtype": dtype,
        "problem": problem,
        "final_values": final_values,
        "matrix_free": matrix_free,
        "temperature": temperature,
    }
    deadline = time.monotonic() + (time_limit or math.inf)
    with (
        use_device(device),
        use_float64(problem, discount),
        show_progress(progress and distributed.is_primary_process()) as report_progress,
        ExitStack() as exit_stack,
    ):
        checkpointer = None
        if out:
            checkpointer = FileCheckpointer(out, checkpoint_every, lambda: settings, exit_stack)
        options = SolverOptions(
            tolerance=float(tolerance or DEFAULT_TOLERANCE),
            strict=tolerance is not None,
            max_iterations=math.inf if max_iterations is None else max_iterations,
            deadline=deadline,
            checkpointer=checkpointer or SolverCheckpointer(),
            report=report_progress,
        )
        request = SolveRequest(
            options=options,
            method=method,
            temperature=temperature and float(temperature),
            final_values=final_values,
            matrix_free=matrix_free,
            dtype=dtype,
            shard=False if sweep else shard,
        )
        solution: Any
        if isinstance(problem, POMDP):
            objective = resolve_objective(problem, **objective_arguments)
            solution = pomdp.solve_pomdp(problem, objective, method, options)
        elif sweep is None:
            objective = resolve_objective(problem, **objective_arguments)
            solution = solve_objective(problem, objective, request)
        else:
            from jaxrl.exact.sweep import solve_sweep

            solution = solve_sweep(problem, sweep, objective_arguments, request)
        if checkpointer:
            distributed.run_on_primary(lambda: solution.save(out))
            # A POMDP search normally ends at a limit, so only an interrupt leaves it unfinished.
            is_finished = is_pomdp and solution.stopped_by != StopReason.INTERRUPT
            checkpointer.close(None if is_finished else solution.stopped_by)
    if sweep is not None:
        warn_if_any_stopped(solution.stopped_by)
    else:
        warn_if_stopped(solution, options, include_remedy=True)
    return solution


def _reject_for_pomdp(**arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} does not apply to a POMDP. Omit it.")


def _require_positive(**arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
            raise ValueError(f"{name} must be a positive number, not {value!r}.")
