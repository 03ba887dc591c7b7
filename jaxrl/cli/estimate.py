"""`jaxrl estimate`."""

import argparse
import re
from typing import Any

import jaxrl
from jaxrl.cli.parser import (
    MAX_PRINTED_ROWS,
    OBJECTIVE_OPTIONS,
    Parser,
    add_objective_flags,
    check_output,
    get_given_options,
    print_json,
    print_output_paths,
    print_table,
)
from jaxrl.offline.logs.columns import ROLES

SUMMARY = "estimate a model from a log, and say how far it can be trusted"
_SETTINGS = ("pessimism", "ignore", "decimal", "breaks", "legal", "min_count", *OBJECTIVE_OPTIONS)
_MULTI_COLUMN_ROLES = ("state", "action", "next_state", "episode")


def run_command(arguments: list[str]) -> int:
    """Estimate a model, save it if `--out` is set, and print its summary."""
    options = _build_parser().parse_args(arguments)
    check_output(options.out, (".npz", ".csv"), options.log, result="estimate")
    settings = get_given_options(options, (*ROLES, *_SETTINGS))
    settings |= dict.fromkeys(options.without, False)
    if options.rule:
        if options.reward:
            raise ValueError("Give --reward or --rule, not both.")
        settings["reward"] = _parse_state_values("--rule", options.rule)
    if options.terminal is not None:
        settings["terminal"] = options.terminal
    if options.start:
        is_single_state = len(options.start) == 1 and "=" not in options.start[0]
        settings["start"] = (
            options.start[0] if is_single_state else _parse_state_values("--start", options.start)
        )
    try:
        model = jaxrl.estimate(options.log, **settings)
    except ValueError as error:
        raise ValueError(_rewrite_keywords_as_flags(str(error))) from None
    if options.out:
        model.save(options.out)
    if options.json:
        names = ("num_states", "num_actions", "pessimism", "assumptions")
        fields = {name: getattr(model, name) for name in names}
        support = model.support.to_saved() | model.support.objective._asdict()
        print_json(fields | {"num_transitions": model.counts.sum(), "held_out": support})
        return 0
    print(model, flush=True)
    if len(model.evidence.rows) <= MAX_PRINTED_ROWS:
        print_table(model.table())
    print_output_paths(options.out)
    return 0


def _parse_state_values(flag: str, entries: list[str]) -> dict[str, float]:
    try:
        return {state: float(value) for state, value in (entry.rsplit("=", 1) for entry in entries)}
    except ValueError:
        raise ValueError(f"{flag} takes STATE=NUMBER ..., not {' '.join(entries)!r}.") from None


def _rewrite_keywords_as_flags(message: str) -> str:
    """Rewrite the keyword arguments in an error message of `estimate` as flags."""
    message = re.sub(r"set (\w+)=False", r"give --without \1", message)
    message = message.replace("set ignore=", "give ignore=")
    keywords = "|".join((*ROLES, "decimal", "ignore"))
    pattern = rf"(?<=with |give | and )({keywords})=(?:\[(.*?['\"])\]|(?=(['\"])))?"

    def format_flag(match: re.Match[str]) -> str:
        keyword, values, quote = match.groups()
        values = (values or "").replace("', '", "' '")
        separator = " " if values or quote else ""
        return f"--{keyword.replace('_', '-')}{separator}{values}"

    return re.sub(pattern, format_flag, message).replace("give a rule", "give --rule")


def _build_parser() -> argparse.ArgumentParser:
    parser = Parser(prog="jaxrl estimate", description=f"{SUMMARY.capitalize()}.")
    add = parser.add_argument
    add("log", help="a CSV, TSV or Parquet file of transitions, steps or counts; may be gzipped")
    add("--out", metavar="FILE", help="save the model (.npz) or its table of counts (.csv)")
    add(
        "--pessimism",
        type=float,
        help="weight of the penalty on rarely logged actions (default: 1)",
    )
    add_objective_flags(parser)
    add("--json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("columns", "Needed only for unusual names.").add_argument
    for role in ROLES:
        spec: dict[str, Any] = {"nargs": "+"} if role in _MULTI_COLUMN_ROLES else {}
        add(f"--{role.replace('_', '-')}", metavar="COLUMN", **spec)
    without_help = "use no column in these roles"
    add("--without", nargs="+", default=[], choices=ROLES[1:], metavar="ROLE", help=without_help)
    add("--ignore", nargs="+", metavar="COLUMN", help="give these columns no role")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ','")
    description = "Write a state of several columns as 'low|2'."
    add = parser.add_argument_group("assumptions", description).add_argument
    rule_help = "the reward for reaching each state, with '*' for all others"
    add("--rule", nargs="+", metavar="STATE=REWARD", help=rule_help)
    add("--terminal", nargs="*", metavar="STATE", help="the states that end an episode")
    add(
        "--breaks",
        choices=("end", "cut"),
        help="whether an episode that stops without a flag terminated (end) or was truncated (cut)",
    )
    add("--start", nargs="+", metavar="STATE[=PROBABILITY]", help="the start, or 'uniform'")
    add("--legal", choices=("all",), help="also allow actions never seen in a state")
    add("--min-count", type=int, metavar="N", help="forbid actions seen fewer times")
    return parser
