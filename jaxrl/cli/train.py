"""`jaxrl train`."""

import argparse
import dataclasses
from pathlib import Path

import jaxrl
from jaxrl.agents.registry import AGENTS, get_agent_class
from jaxrl.cli.hosts import is_primary_host
from jaxrl.cli.parser import (
    EXIT_INTERRUPTED,
    PROBLEM_HELP,
    Parser,
    add_checkpoint_flag,
    add_device_flag,
    add_field_flags,
    get_given_fields,
    get_given_options,
    parse_count,
    parse_value_lists,
    print_json,
    print_output_paths,
)
from jaxrl.cli.problems import (
    add_beliefs_flag,
    apply_beliefs_flag,
    open_problem,
    parse_with_problem,
)
from jaxrl.formats.files import detect_existing_kind

SUMMARY = "train an agent on a problem, over seeds and sweeps"
_SETTINGS = (
    "steps",
    "target",
    "eval_every",
    "eval_episodes",
    "wave",
    "device",
    "out",
    "checkpoint_every",
)
_PYTHON_ONLY_FIELDS = ("network", "optimizer", "target_policy")


def run_command(arguments: list[str]) -> int:
    """Train, save and print. Return 1 if a seed diverged or missed the target."""
    parser = _build_parser()
    options, params = parse_with_problem(
        parser, arguments, lambda options: _add_agent_flags(parser, options.agent)
    )
    if options.agent is None:
        parser.error(f"name a problem and then an agent: {', '.join(AGENTS)}")
    agent_class = get_agent_class(options.agent)
    settings = get_given_fields(options, "agent")
    agent = (
        agent_class.preset(options.problem, **settings)
        if options.preset
        else agent_class(**settings)
    )
    problem = apply_beliefs_flag(open_problem(options.problem, params), options)
    if episode_limits := get_given_options(options, ("horizon", "max_steps")):
        problem = problem.replace(**episode_limits)
    sweep = parse_value_lists("--sweep", options.sweep)
    seeds = options.seed_list or options.seeds
    run = jaxrl.train(
        problem, agent, seeds=seeds, sweep=sweep, **get_given_options(options, _SETTINGS)
    )
    if options.json:
        names = ("seeds", "sweep", "status", "steps", "scores", "seconds", "device")
        print_json({name: getattr(run, name) for name in names})
    else:
        print(run, flush=True)
    if options.out and is_primary_host():
        _plot_curves(run, Path(options.out))
        if not options.json:
            print_output_paths(options.out)
    if (run.status == "interrupted").any():
        return EXIT_INTERRUPTED
    expected_status = "finished" if options.target is None else "target"
    return int((run.status != expected_status).any())


def _add_agent_flags(parser: argparse.ArgumentParser, agent_name: str | None) -> None:
    if not agent_name:
        return
    agent_class = get_agent_class(agent_name)
    excluded = set(_PYTHON_ONLY_FIELDS)
    if hasattr(agent_class, "is_control"):  # a tabular agent takes one step of one instance
        excluded |= {"num_envs", "num_steps"}
    fields = [field for field in dataclasses.fields(agent_class) if field.name not in excluded]
    add_field_flags(parser, agent_class, fields, "agent")


def _plot_curves(run: "jaxrl.Run", output_directory: Path) -> None:
    """Plot the curves, unless the file is newer than the run or is not a PNG image."""
    from jaxrl.formats.output_directories import RUN_FILE
    from jaxrl.training.request import CURVES_FILE

    path = output_directory / CURVES_FILE
    if not path.exists() or (
        detect_existing_kind(path) == ".png file"
        and path.stat().st_mtime < (output_directory / RUN_FILE).stat().st_mtime
    ):
        run.plot(path)


def _build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="jaxrl train", description=f"{SUMMARY.capitalize()}.", add_help=False)
    add = parser.add_argument
    add("problem", nargs="?", help=PROBLEM_HELP)
    add("agent", nargs="?", help=", ".join(AGENTS))
    add("--steps", type=parse_count, metavar="N", help="for each seed (default: 500000)")
    add_exclusive = parser.add_mutually_exclusive_group().add_argument
    add_exclusive(
        "--seeds", type=int, default=1, metavar="N", help="train seeds 0 to N - 1 (default: 1)"
    )
    add_exclusive("--seed-list", type=int, nargs="+", metavar="SEED", help="train these seeds")
    sweep_help = "try each value of a parameter of the agent or problem; may be repeated"
    add("--sweep", action="append", default=[], metavar="NAME=A,B,...", help=sweep_help)
    add_beliefs_flag(parser)
    add("--preset", action="store_true", help="start from the settings tuned for this problem")
    add("--target", type=float, metavar="SCORE", help="stop each seed once it scores this")
    add("--eval-every", type=parse_count, metavar="STEPS", help="score the policy this often")
    add("--eval-episodes", type=parse_count, metavar="N", help="episodes in a score (default: 16)")
    add("--horizon", type=parse_count, metavar="STEPS", help="end and score episodes at this step")
    add(
        "--max-steps", type=parse_count, metavar="STEPS", help="the time limit of training episodes"
    )
    add("--out", metavar="DIRECTORY", help="save the run here; the same command again resumes it")
    add_checkpoint_flag(parser, "STEPS")
    add("--wave", type=int, metavar="N", help="train this many at a time (default: all that fit)")
    add_device_flag(parser)
    add("--json", action="store_true", help="print one JSON object")
    return parser
