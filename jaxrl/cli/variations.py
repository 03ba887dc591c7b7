"""`jaxrl solve --sweep` and `--what-if`."""

import argparse
import contextlib
from typing import Any

import jaxrl
from jaxrl.cli.parser import parse_value_lists, print_json, print_output_paths, print_table
from jaxrl.formats.tables import is_csv


def run_variations(
    problem: "jaxrl.Env", settings: dict[str, Any], options: argparse.Namespace
) -> int:
    """Solve a sweep or a what-if, and print or save its table. Return 1 if not converged."""
    if options.episodes or not is_csv(options.out or "table.csv"):
        raise ValueError("--sweep and --what-if take no --episodes, and --out only as .csv.")
    if options.plot and options.what_if:
        raise ValueError("--what-if takes no --plot.")
    if options.sweep:
        result = jaxrl.solve(
            problem, sweep=parse_value_lists("--sweep", options.sweep, _parse_value), **settings
        )
        table = result.table()
        converged = result.converged.all()
        fields = {"settings": table.to_dict("records")}
    else:
        lists = parse_value_lists("--what-if", options.what_if, _parse_value)
        changes = {
            name: tuple(values) if len(values) > 1 else values[0] for name, values in lists.items()
        }
        result = jaxrl.what_if(problem, changes, **settings)
        table = result.table()
        converged = result.before.converged and result.after.converged
        fields = {
            "before": result.before.start_value,
            "after": result.after.start_value,
            "kept": result.kept.mean,
            "loss": result.loss,
            "changes": table.to_dict("records"),
        }
    if options.out:
        result.save(options.out)
    if options.plot:
        result.plot(options.plot)
    if options.json:
        print_json(fields)
    else:
        print(result)
        print_table(table)
        print_output_paths(options.out, options.plot)
    return int(not converged)


def _parse_value(text: str) -> int | float | str:
    if not text:
        raise ValueError(text)
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            return number_type(text)
    return {"true": True, "false": False}.get(text.lower(), text)
