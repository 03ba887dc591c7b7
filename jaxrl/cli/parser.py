"""Argument parsing and output that the commands share."""

import argparse
import dataclasses
import inspect
import json
import math
import os
import re
import typing
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NoReturn

from jaxrl.formats.files import require_writable
from jaxrl.formats.tables import escape_control_characters, format_cell

if typing.TYPE_CHECKING:
    import pandas as pd

OBJECTIVE_OPTIONS = ("discount", "horizon", "average")
MAX_PRINTED_ROWS = 30
EXIT_INTERRUPTED = 130
PROBLEM_HELP = "from `jaxrl envs`, a map, an .npz model, or gymnax:NAME"


class Parser(argparse.ArgumentParser):
    """A parser that raises `ValueError` on invalid input, and reads `-1e3` as a number."""

    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(allow_abbrev=False, formatter_class=formatter, **options)
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def get_given_options(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the options in `names` that the user set."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def parse_value_lists(
    flag: str, entries: list[str], parse: Callable[[str], Any] = float
) -> dict[str, list[Any]]:
    """Parse the `NAME=A,B,...` entries of `flag`, applying `parse` to each value."""
    lists = {}
    for entry in entries:
        name, _, values = entry.partition("=")
        name = name.replace("-", "_")
        if name in lists:
            raise ValueError(f"{flag} names {name} twice.")
        try:
            lists[name] = [parse(value) for value in values.split(",")]
        except ValueError:
            syntax = "NUMBER,NUMBER,..." if parse is float else "VALUE"
            raise ValueError(f"{flag} takes NAME={syntax}, not {entry!r}.") from None
    return lists


def add_objective_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags named in `OBJECTIVE_OPTIONS`."""
    add = parser.add_argument
    add("--discount", type=float, help="from 0 to 1 (default: the problem's own)")
    add("--horizon", type=parse_count, metavar="STEPS", help="count only this many steps")
    add("--average", action="store_const", const=True, help="the long-run average reward per step")


def parse_count(text: str) -> int:
    """Parse an integer, which may be in scientific notation, such as 1e6."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    """Add `--episodes`, `--seed` and `--simulations`, for a command that scores policies."""
    add = parser.add_argument
    episodes_help = "sample (default: exact if finite, else 4096)"
    add("--episodes", type=parse_count, metavar="N", help=episodes_help)
    add("--seed", type=int, default=0, help="seed of the episodes")
    simulations_help = "for each action of mcts (default: 256)"
    add("--simulations", type=parse_count, metavar="N", help=simulations_help)


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    """Add `--device`."""
    default = "default: the accelerator for large work, and otherwise the CPU"
    parser.add_argument("--device", metavar="{cpu,gpu,tpu}", help=default)


def add_checkpoint_flag(parser: argparse.ArgumentParser, unit: str) -> None:
    """Add `--checkpoint-every`, counted in `unit`."""
    help_text = "with --out, write a checkpoint this often (default: about every 30 seconds)"
    parser.add_argument("--checkpoint-every", type=parse_count, metavar=unit, help=help_text)


def add_field_flags(
    parser: argparse.ArgumentParser, cls: type, fields: list[dataclasses.Field[Any]], prefix: str
) -> None:
    """Add a flag for each of `fields` of `cls`: `--name` or, if that exists, `--prefix.name`."""
    group = parser.add_argument_group(cls.__name__, inspect.getdoc(cls))
    for field in fields:
        field_types = (field.type, *typing.get_args(field.type))
        value_type = float if float in field_types else int if int in field_types else str
        spec: dict[str, Any] = {"type": value_type, "metavar": field.name.upper()}
        if field.type is bool:
            spec = {"action": argparse.BooleanOptionalAction}
        elif type(field.default) is tuple:
            spec |= {"type": int if field.type == tuple[int, ...] else float, "nargs": "+"}
        help_text = None if field.default is None else f"default: {field.default}"
        flag = f"--{field.name.replace('_', '-')}"
        if flag in parser._option_string_actions:
            flag = flag.replace("--", f"--{prefix}.")
        group.add_argument(flag, dest=f"{prefix}.{field.name}", help=help_text, **spec)


def get_given_fields(options: argparse.Namespace, prefix: str) -> dict[str, Any]:
    """Return the values that the user set for the flags of `add_field_flags`, by field name."""
    names = (name for name in vars(options) if name.startswith(f"{prefix}."))
    given = get_given_options(options, names)
    return {name.removeprefix(f"{prefix}."): value for name, value in given.items()}


def print_table(table: "pd.DataFrame") -> None:
    """Print the first and last rows of `table`, with control characters escaped."""
    if len(table):
        labels = table.select_dtypes(exclude="number").map(
            lambda cell: escape_control_characters(format_cell(cell))
        )
        table = table.assign(**dict(labels.items())).rename(columns=escape_control_characters)
        print(f"\n{table.to_string(index=False, max_rows=MAX_PRINTED_ROWS)}\n", flush=True)


def print_output_paths(*paths: str | None) -> None:
    """Print a `Wrote` line for each path that is given."""
    for path in filter(None, paths):
        print(f"Wrote {escape_control_characters(path)}")


def print_json(fields: dict[str, Any]) -> None:
    """Print strict JSON: arrays as lists, NaN as null, and infinities as strings."""

    def convert_to_json(value: object) -> object:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, dict):
            return {name: convert_to_json(part) for name, part in value.items()}
        if isinstance(value, list | tuple):
            return list(map(convert_to_json, value))
        if isinstance(value, float) and not math.isfinite(value):
            return None if math.isnan(value) else str(value)
        return value

    print(json.dumps(convert_to_json(fields), allow_nan=False))


def check_output(
    path: str | None, suffixes: tuple[str, ...], *inputs: object, result: str | None = None
) -> None:
    """Check, before the computation, that an output path is valid and would lose no data.

    Args:
        path: The output path, or None if there is no output.
        suffixes: The allowed suffixes.
        inputs: The command's arguments. Those that name files must not be `path`.
        result: The type of result, as for `require_writable`.
    """
    if path is None:
        return
    if Path(path).suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in one of {', '.join(suffixes)}.")
    input_paths = [name for name in inputs if isinstance(name, str) and os.path.exists(name)]
    if os.path.exists(path) and any(os.path.samefile(path, name) for name in input_paths):
        raise ValueError(f"{path} is an input of this command. Choose another output path.")
    require_writable(path, result)
