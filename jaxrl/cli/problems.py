"""Resolving the problem and policies that a command names, and the problem's flags."""

import argparse
import dataclasses
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import jaxrl
from jaxrl.cli.parser import OBJECTIVE_OPTIONS, add_field_flags, get_given_fields, get_given_options
from jaxrl.runtime.validation import import_object, require_known

_OBJECTIVE_FIELDS = ("discount", "horizon", "max_steps")


def parse_with_problem(
    parser: argparse.ArgumentParser,
    arguments: list[str],
    add_flags: Callable[[argparse.Namespace], None] = lambda options: None,
) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Parse `arguments`, with a flag for each parameter of the problem that they name.

    Args:
        parser: The command's parser, with a `problem` argument and no `--help`.
        arguments: The command line after the command's name.
        add_flags: Adds further flags, given the options from a first parsing pass.

    Returns:
        The options, and the problem parameters that the user set.
    """
    known = parser.parse_known_args(arguments)[0]
    parser.add_argument(
        "-h", "--help", action="help", help="show this; after a problem, its flags too"
    )
    add_flags(known)
    if known.problem:
        _add_problem_flags(parser, known.problem)
    options, unknown_arguments = parser.parse_known_args(arguments)
    if unknown_arguments:
        flags = (flag for flag in parser._option_string_actions if flag.startswith("--"))
        require_known(unknown_arguments[0].split("=")[0], flags, "argument")
    return options, get_given_fields(options, "env")


def _add_problem_flags(parser: argparse.ArgumentParser, problem: str) -> None:
    """Add a flag for each parameter of the problem."""
    from jaxrl.envs.registry import GYMNAX, get_env_class
    from jaxrl.loading import detect_map_kind

    if problem.startswith(GYMNAX):
        return
    is_file = not _is_env_name(problem) and (
        os.path.exists(problem) or bool({*problem} & {*"./\\"})
    )
    name = detect_map_kind(problem) if is_file else problem
    if name is None:
        add = parser.add_argument_group("model").add_argument
        add("--axes", dest="env.axes", choices=("sas", "ass"), help="order of dense transitions")
        add("--pessimism", dest="env.pessimism", type=float, metavar="X", help="for a log's model")
        return
    env_class = get_env_class(name)
    fields = [
        field
        for field in dataclasses.fields(env_class)
        if field.init
        and field.name not in _OBJECTIVE_FIELDS
        and not (is_file and field.type is Any)  # the map itself
    ]
    add_field_flags(parser, env_class, fields, "env")


def _is_env_name(problem: str) -> bool:
    """Return whether `problem` is a registry name or a `module:Class`, and not a path."""
    from jaxrl.envs.registry import GYMNAX, REGISTRY

    if is_class := bool(re.fullmatch(r"[\w.]+:\w+", problem)) and not os.path.exists(problem):
        # The module may be in the working directory.
        sys.path.extend({os.getcwd()} - {*sys.path})
    return is_class or problem in REGISTRY or problem.startswith(GYMNAX)


def add_beliefs_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--beliefs`, which `apply_beliefs_flag` reads."""
    help_text = "show the agent a POMDP's beliefs, in place of its observations"
    parser.add_argument("--beliefs", action="store_true", help=help_text)


def apply_beliefs_flag(problem: "jaxrl.Env", options: argparse.Namespace) -> "jaxrl.Env":
    """Return the problem's belief environment if `--beliefs` is set, and otherwise `problem`."""
    if not options.beliefs:
        return problem
    if not isinstance(problem, jaxrl.POMDP):
        raise ValueError("--beliefs applies only to a POMDP.")
    return problem.beliefs()


def open_policy(name: str, problem: "jaxrl.Env", options: argparse.Namespace) -> Any:
    """Resolve a file, a `module:function`, "optimal", "mcts" or "random" (which is None)."""
    if os.path.exists(name) or not (name in ("random", "optimal", "mcts") or _is_env_name(name)):
        return jaxrl.load(name)
    if name == "mcts":
        simulated = problem.replace(**get_given_options(options, ("discount", "horizon")))
        return jaxrl.MCTS(simulated, **get_given_options(options, ["simulations"]))
    if name == "optimal":
        return jaxrl.solve(problem, **get_given_options(options, OBJECTIVE_OPTIONS))
    return None if name == "random" else import_object(name)


def open_problem(problem: str, params: dict[str, Any]) -> "jaxrl.Env":
    """Create the environment that `problem` names, or load the model or map at that path."""
    loaded = (jaxrl.make if _is_env_name(problem) else jaxrl.load)(problem, **params)
    if not isinstance(loaded, jaxrl.Env):
        kind = "policy" if isinstance(loaded, jaxrl.Policy) else type(loaded).__name__.lower()
        raise ValueError(f"{problem} holds a {kind}, not a model.")
    return loaded
