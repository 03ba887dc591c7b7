"""`jaxrl envs`."""

import inspect
import json
import textwrap
from typing import Any

import jaxrl
from jaxrl.cli.parser import Parser, check_output
from jaxrl.cli.problems import open_problem, parse_with_problem
from jaxrl.formats.tables import escape_control_characters

SUMMARY = "list the built-in environments, or describe or animate one"
_NAME_WIDTH = 13
_VALUE_WIDTH = 87


def run_command(arguments: list[str]) -> int:
    """Print the list of environments or one entry, and record an episode if `--plot` is set."""
    parser = Parser(prog="jaxrl envs", description=f"{SUMMARY.capitalize()}.", add_help=False)
    parser.add_argument("problem", nargs="?", help="the environment to describe")
    parser.add_argument(
        "--plot",
        metavar="FILE",
        help="an episode as a .gif or a strip of frames: optimal if finite, else at random",
    )
    parser.add_argument("--seed", type=int, default=0, help="seed of that episode")
    parser.add_argument("--json", action="store_true", help="print JSON")
    options, params = parse_with_problem(parser, arguments)
    if options.problem is None:
        if options.plot:
            parser.error("--plot needs the name of an environment")
        _print_registry(options.json)
        return 0
    check_output(options.plot, (".gif", ".png"), options.problem, *params.values(), result="image")
    env = open_problem(options.problem, params)
    entry = _describe_env(options.problem, env)
    if options.json:
        print(json.dumps(entry))
    else:
        print(f"{inspect.getdoc(type(env))}\n")
        for name, value in entry.items():
            if name != "summary" and value is not None:
                lines = textwrap.wrap(escape_control_characters(str(value)), _VALUE_WIDTH)
                print(name.ljust(_NAME_WIDTH) + ("\n" + " " * _NAME_WIDTH).join(lines))
    if options.plot:
        policy = jaxrl.solve(env).policy if entry["finite"] else None
        jaxrl.animate(env, policy, options.plot, seed=options.seed)
    return 0


def _describe_env(name: str, env: "jaxrl.Env") -> dict[str, Any]:
    return {
        "name": name,
        "summary": (inspect.getdoc(type(env)) or "").splitlines()[0],
        "finite": isinstance(env, jaxrl.FiniteEnv | jaxrl.MDP),
        "observations": repr(env.observation_space),
        "actions": repr(env.action_space),
        "discount": env.discount,
        "max_steps": env.max_steps,
        "parameters": repr(env),
    }


def _print_registry(as_json: bool) -> None:
    from jaxrl.envs.registry import REGISTRY

    entries = [_describe_env(name, jaxrl.make(name)) for name in REGISTRY]
    if as_json:
        print(json.dumps(entries))
        return
    for is_finite, title in ((True, "Finite, so also exactly solvable"), (False, "Sampled only")):
        print(f"{title}:")
        for entry in entries:
            if entry["finite"] == is_finite:
                print(f"  {entry['name']:<26}{entry['summary']}")
        print()
    print("`jaxrl envs NAME` describes one, and with `--plot FILE.gif` shows an episode.")
