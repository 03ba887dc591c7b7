"""`jaxrl solve`."""

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxrl
from jaxrl.cli.hosts import is_primary_host
from jaxrl.cli.parser import (
    EXIT_INTERRUPTED,
    MAX_PRINTED_ROWS,
    OBJECTIVE_OPTIONS,
    Parser,
    add_checkpoint_flag,
    add_device_flag,
    add_objective_flags,
    check_output,
    get_given_options,
    parse_count,
    print_json,
    print_output_paths,
    print_table,
)
from jaxrl.cli.problems import open_problem, parse_with_problem
from jaxrl.cli.variations import run_variations

if TYPE_CHECKING:
    import numpy as np

    from jaxrl.evaluation.results import SampledEvaluation
    from jaxrl.results.belief_solution import BeliefSolution

    type _Solution = jaxrl.Solution | BeliefSolution

SUMMARY = "solve a built-in problem, a map, or an .npz, .pomdp or .mdp model"
_SETTINGS = (
    "tolerance",
    "time_limit",
    "method",
    "max_iterations",
    "temperature",
    "matrix_free",
    "dtype",
    "shard",
    "device",
)
_IMAGE_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_DEFAULT_EPISODES = 4096
_MIN_EPISODES = 100
# A POMDP's simulation is limited to about this many multiplications, which take 1 to 2 seconds.
_MAX_BELIEF_OPERATIONS = 3e10


def run_command(arguments: list[str]) -> int:
    """Solve, check the solution by simulation, and print. Return 1 if it did not converge."""
    parser = _build_parser()
    options, params = parse_with_problem(parser, arguments)
    if options.problem is None:
        parser.error("name a problem: a built-in one, a map or an .npz model")
    if options.episodes is not None and (options.episodes < 0 or options.episodes == 1):
        parser.error("--episodes must be 0, or at least 2")
    if options.plot == "":
        options.plot = f"{Path(options.problem).stem}.png"
    inputs = (options.problem, *params.values())
    # `jaxrl.solve` checks the kind of a solution's file.
    result = "sweep" if options.sweep else "what_if" if options.what_if else None
    check_output(options.out, (".npz", ".csv", ".alpha"), *inputs, result=result)
    check_output(options.plot, _IMAGE_SUFFIXES, *inputs, result="image")

    problem = open_problem(options.problem, params)
    is_pomdp = isinstance(problem, jaxrl.POMDP)
    if is_pomdp and (options.what_if or options.gradient is not None):
        raise ValueError("--what-if and --gradient do not apply to a POMDP.")
    if not is_pomdp and (options.out or "").lower().endswith(".alpha"):
        raise ValueError("Only the solution of a POMDP can be saved as .alpha.")
    settings = get_given_options(options, (*OBJECTIVE_OPTIONS, *_SETTINGS))
    if options.sweep or options.what_if:
        return run_variations(problem, settings, options)
    solution = jaxrl.solve(
        problem, **settings, **get_given_options(options, ("out", "checkpoint_every"))
    )
    if not options.json:
        _print_solution(solution)
    gradients = {}
    if options.gradient is not None and solution.stopped_by != "interrupt":
        gradients = solution.gradient(*(name.replace("-", "_") for name in options.gradient))
    simulation = _simulate_policy(problem, solution, options)
    if options.json:
        print_json(
            _build_json_fields(solution, simulation)
            | ({"gradient": gradients} if gradients else {})
        )
    else:
        if gradients:
            print(_format_gradients(gradients, solution))
        if simulation:
            print(simulation)
    if options.plot and is_primary_host():
        solution.plot(options.plot)
    if not options.json:
        print_output_paths(options.out, options.plot)
    if is_pomdp and options.time_limit and solution.stopped_by == "time_limit":
        return 0  # the user requested the best bounds within that time
    return {None: 0, "interrupt": EXIT_INTERRUPTED}.get(solution.stopped_by, 1)


def _build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="jaxrl solve",
        description=f"{SUMMARY.capitalize()}.",
        add_help=False,
    )
    add = parser.add_argument
    add("problem", nargs="?", help="a finite problem from `jaxrl envs`, a map or an .npz model")
    add_objective_flags(parser)
    add("--tolerance", type=float, help="the error bound to reach (default: 1e-6; POMDP: 1e-3)")
    add(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="stop iterating after this long (POMDP: 60)",
    )
    add("--max-iterations", type=parse_count, metavar="N", help="stop after this many iterations")
    methods = "value_iteration, policy_iteration, modified_policy_iteration or gauss_seidel"
    add("--method", help=f"auto (default), {methods}; for a POMDP, qmdp or fast_informed")
    add("--temperature", type=float, help="solve the soft equation, which rewards entropy")
    matrix_free_help = (
        "compute transitions in each sweep, and store none (default: when they are large)"
    )
    add("--matrix-free", action=argparse.BooleanOptionalAction, help=matrix_free_help)
    add("--dtype", choices=("float64", "float32"), help="default: the device's best")
    shard_help = (
        "split the states over all devices (default: for a large dense or matrix-free model)"
    )
    add("--shard", action=argparse.BooleanOptionalAction, help=shard_help)
    add_device_flag(parser)
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    sweep_help = "solve for each value of a parameter, the discount or the horizon; may be repeated"
    add_exclusive("--sweep", action="append", metavar="NAME=A,B,...", help=sweep_help)
    what_if_help = "show what this change does to the best actions; may be repeated"
    add_exclusive("--what-if", action="append", metavar="NAME=VALUE", help=what_if_help)
    gradient_help = "differentiate the start value (default: by every real parameter)"
    add_exclusive("--gradient", nargs="*", metavar="NAME", help=gradient_help)
    episodes_default = f"default: {_DEFAULT_EPISODES}, or 0 for an .npz model"
    add(
        "--episodes",
        type=parse_count,
        metavar="N",
        help=f"episodes to simulate ({episodes_default})",
    )
    add("--seed", type=int, default=0, help="seed of the simulation")
    add(
        "--plot",
        nargs="?",
        const="",
        metavar="FILE",
        help="draw the solution (default: PROBLEM.png)",
    )
    add("--out", metavar="FILE", help="save the solution (.npz, .alpha) or its table (.csv)")
    add_checkpoint_flag(parser, "ITERATIONS")
    add("--json", action="store_true", help="print one JSON object")
    return parser


def _choose_episode_count(problem: "jaxrl.Env", solution: "_Solution") -> int:
    """Return the default number of simulated episodes, which is 0 to skip the simulation."""
    if not isinstance(solution, jaxrl.Solution):
        vectors, _ = solution.policy.stage(0)
        step_cost = vectors.size + 500 * len(solution.states)
        affordable = _MAX_BELIEF_OPERATIONS / step_cost / solution.objective.effective_horizon
        episodes = int(min(affordable, _DEFAULT_EPISODES))
        return episodes if episodes >= _MIN_EPISODES else 0
    has_value = solution.converged and math.isfinite(solution.start_value)
    is_expected_return = not (solution.objective.average or solution.temperature)
    if has_value and is_expected_return and not isinstance(problem, jaxrl.MDP):
        return _DEFAULT_EPISODES
    return 0


def _simulate_policy(
    problem: "jaxrl.Env", solution: "_Solution", options: argparse.Namespace
) -> "SampledEvaluation | None":
    episodes = options.episodes
    if episodes is None:
        episodes = _choose_episode_count(problem, solution)
    if episodes == 0 or solution.stopped_by == "interrupt":
        return None
    objective = solution.objective.arguments
    return jaxrl.evaluate(
        problem, solution.policy, episodes=episodes, seed=options.seed, **objective
    )


def _print_solution(solution: "_Solution") -> None:
    print(solution, flush=True)
    if isinstance(solution, jaxrl.Solution) and len(solution.states) <= MAX_PRINTED_ROWS:
        print_table(solution.table())


def _format_gradients(gradients: "dict[str, float | np.ndarray]", solution: "_Solution") -> str:
    import numpy as np

    from jaxrl.results.formatting import format_summary

    texts = {
        name: np.array2string(
            np.asarray(gradient), precision=6, threshold=100, prefix=" " * (len(name) + 4)
        )
        for name, gradient in gradients.items()
    }
    return format_summary(
        f"Gradient of the {'gain' if solution.objective.average else 'value'} from the start", texts
    )


def _build_json_fields(
    solution: "_Solution", simulation: "SampledEvaluation | None"
) -> dict[str, Any]:
    names = ("start_value", "error_bound", "converged", "stopped_by", "method", "iterations")
    result = {name: getattr(solution, name) for name in (*names, "discount", "horizon")}
    result |= {"dtype": getattr(solution, "dtype", "float64")}
    result |= {"device": getattr(solution, "device", "cpu")}
    if solution.objective.average:
        result["gain"] = solution.start_value
    result |= {"num_states": len(solution.states), "num_actions": solution.policy.action_space.size}
    if not isinstance(solution, jaxrl.Solution):
        result |= {"lower": solution.lower, "upper": solution.upper}
    elif solution.stopped_by != "interrupt" and solution.held_out:
        result["held_out"] = solution.held_out.to_saved()
    result["simulation"] = simulation and {
        "episodes": len(simulation.returns),
        "mean": simulation.mean,
        "interval": simulation.interval,
        "termination_probability": simulation.termination_probability,
    }
    return result
