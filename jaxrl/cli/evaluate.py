"""`jaxrl evaluate`."""

import argparse
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import jaxrl
from jaxrl.cli.parser import (
    OBJECTIVE_OPTIONS,
    PROBLEM_HELP,
    Parser,
    add_objective_flags,
    add_sampling_flags,
    check_output,
    get_given_options,
    print_json,
    print_output_paths,
)
from jaxrl.cli.problems import (
    add_beliefs_flag,
    apply_beliefs_flag,
    open_policy,
    open_problem,
    parse_with_problem,
)
from jaxrl.formats.tables import escape_control_characters

if TYPE_CHECKING:
    from jaxrl.evaluation.results import ExactEvaluation

SUMMARY = "score a saved policy, solution or run on a problem"
_MAX_FRAMES = 200


class _Selection(NamedTuple):
    """The policy to score, with its problem, objective and, for a run, its best sweep setting."""

    problem: "jaxrl.Env"
    policy: Any
    objective: dict[str, Any]
    setting: dict[str, float] | None = None


def run_command(arguments: list[str]) -> int:
    """Score a policy, print the result, and plot an episode if `--plot` is set."""
    parser = _build_parser()
    options, params = parse_with_problem(parser, arguments)
    if options.policy is None:
        parser.error("name a problem and then a saved policy, solution or run")
    inputs = (options.problem, options.policy, *params.values())
    check_output(options.out, (".csv",), *inputs, result="evaluation")
    check_output(options.plot, (".gif", ".png"), *inputs, result="image")
    problem = apply_beliefs_flag(open_problem(options.problem, params), options)
    problem, policy, objective, setting = _select_policy(problem, params, options)
    if options.sample:
        if getattr(policy, "head", "q") == "q":
            raise ValueError("--sample applies to the policies of REINFORCE, A2C, PPO and SAC.")
        policy = policy.replace(sample=True)
    score = jaxrl.evaluate(
        problem, policy, episodes=options.episodes, seed=options.seed, **objective
    )
    if options.out:
        if not _is_exact(score):
            raise ValueError("--out needs the exact score of one policy.")
        score.save(options.out)
    if options.json:
        print_json(_build_json_fields(score) | ({"setting": setting} if setting else {}))
    else:
        _print_score(score, setting)
    if options.plot:
        _plot_episode(problem, policy, score, options)
    return 0


def _select_policy(
    problem: "jaxrl.Env", params: dict[str, Any], options: argparse.Namespace
) -> _Selection:
    saved = open_policy(options.policy, problem, options)
    if hasattr(saved, "runs"):  # an experiment
        from jaxrl.experiments.results import get_run_directory

        if len(saved.runs) > 1:
            paths = ", ".join(str(get_run_directory(saved.folder, label)) for label in saved.runs)
            raise ValueError(f"{options.policy} is an experiment. Name one of its runs: {paths}")
        (saved,) = saved.runs.values()
    objective = get_given_options(options, OBJECTIVE_OPTIONS)
    if isinstance(saved, jaxrl.Run):
        if swept := params.keys() & saved.swept_parameters:
            raise ValueError(f"The run swept {min(swept)}, so its best setting has its own value.")
        if "discount" in objective:
            problem = problem.replace(discount=options.discount)
        setting, problem, policy, run_objective = saved.best_setting(problem)
        if not options.average:
            objective = run_objective.arguments | objective
        return _Selection(problem, policy, objective, setting)
    if hasattr(saved, "start_value"):  # a solution
        return _Selection(problem, saved.policy, objective or saved.objective.arguments)
    if saved is None or callable(saved) or isinstance(saved, jaxrl.Policy):
        return _Selection(problem, saved, objective)
    raise ValueError(f"{options.policy} holds a problem, not a policy. Name the problem first.")


def _is_exact(score: "jaxrl.Evaluation") -> "TypeGuard[ExactEvaluation]":
    return hasattr(score, "model")


def _build_json_fields(score: "jaxrl.Evaluation") -> dict[str, Any]:
    fields = {"mean": score.mean, "interval": score.interval, **score.objective._asdict()}
    if _is_exact(score):
        name = "gain" if score.objective.average else "episode_length"
        fields[name] = getattr(score, name)
        if score.unknown_states:
            fields["unknown_states"] = score.unknown_states
    return fields


def _print_score(score: "jaxrl.Evaluation", setting: dict[str, float] | None) -> None:
    from jaxrl.core.sweep import describe_setting

    if setting:
        print(f"Best setting: {escape_control_characters(describe_setting(setting))}")
    print(score)
    if _is_exact(score) and not score.objective.average:
        print(f"  {'episode_length':<23}  {score.episode_length:.6g}")


def _plot_episode(
    problem: "jaxrl.Env", policy: Any, score: "jaxrl.Evaluation", options: argparse.Namespace
) -> None:
    """Plot one episode. A batch is represented by its median policy, to avoid selection bias."""
    import numpy as np

    if getattr(policy, "batch_shape", ()):
        order = np.argsort(score.mean, axis=None)
        policy = policy[np.unravel_index(order[len(order) // 2], policy.batch_shape)]
    jaxrl.animate(problem, policy, options.plot, seed=options.seed, max_steps=_MAX_FRAMES)
    if not options.json:
        print_output_paths(options.plot)


def _build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="jaxrl evaluate", description=f"{SUMMARY.capitalize()}.", add_help=False)
    add = parser.add_argument
    add("problem", nargs="?", help=PROBLEM_HELP)
    add(
        "policy",
        nargs="?",
        help="a saved policy, solution or run; module:function; optimal, random or mcts",
    )
    add_objective_flags(parser)
    add_sampling_flags(parser)
    add_beliefs_flag(parser)
    add("--sample", action="store_true", help="sample actions instead of taking the greedy ones")
    add("--plot", "--gif", metavar="FILE", help="save an episode as a .gif, or as a .png strip")
    add(
        "--out", metavar="FILE", help="save each state's value, occupancy and episode length (.csv)"
    )
    add("--json", action="store_true", help="print one JSON object")
    return parser
