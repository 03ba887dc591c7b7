"""`jaxrl compare`."""

import argparse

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
)
from jaxrl.cli.problems import open_policy, open_problem, parse_with_problem
from jaxrl.formats.tables import escape_control_characters, write_csv

SUMMARY = "score several policies on a problem, in one table"


def run_command(arguments: list[str]) -> int:
    """Score the policies, print the table, and save it if `--out` is set."""
    parser = _build_parser()
    options, params = parse_with_problem(parser, arguments)
    if not options.policies:
        parser.error("name a problem and then its policies")
    inputs = (options.problem, *options.policies, *params.values())
    check_output(options.out, (".csv",), *inputs, result="comparison")
    problem = open_problem(options.problem, params)
    objective = get_given_options(options, OBJECTIVE_OPTIONS)
    policies = {name: open_policy(name, problem, options) for name in options.policies}
    table = jaxrl.compare(
        problem, policies, episodes=options.episodes, seed=options.seed, **objective
    )
    if options.out:
        write_csv(table.reset_index(), options.out)
    if options.json:
        print_json(table.to_dict("index"))
    else:
        print(f"Comparison: {table.attrs['objective']}")
        print(
            table.rename_axis(columns=None)
            .rename(index=escape_control_characters)
            .to_string(float_format="{:.6g}".format)
        )
    return 0


def _build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="jaxrl compare", description=f"{SUMMARY.capitalize()}.", add_help=False)
    add = parser.add_argument
    add("problem", nargs="?", help=PROBLEM_HELP)
    add(
        "policies",
        nargs="*",
        help="saved policies, solutions or runs; module:function; optimal, random or mcts",
    )
    add_objective_flags(parser)
    add_sampling_flags(parser)
    add("--out", metavar="FILE", help="save the table (.csv)")
    add("--json", action="store_true", help="print one JSON object")
    return parser
