"""Reads an experiment's TOML file into validated training requests."""

import contextlib
import dataclasses
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxrl.agents.registry import get_agent_class
from jaxrl.core.env import Env
from jaxrl.core.struct import Struct
from jaxrl.envs.registry import GYMNAX, REGISTRY, get_env_class, make
from jaxrl.formats.files import PathLike, read_text
from jaxrl.formats.toml_files import parse_toml
from jaxrl.loading import load
from jaxrl.runtime.validation import convert_to_count, require_known
from jaxrl.training.request import TrainingRequest

_MAX_FILE_BYTES = 1_000_000
_MAX_RUNS = 10_000
_LIST_KEYS = ("environments", "agents")
# The arguments of `TrainingRequest`, which determine the results.
_REQUEST_KEYS = ("steps", "seeds", "target", "eval_every", "eval_episodes")
# These do not change the results.
_OPTION_KEYS = ("out", "checkpoint_every", "wave", "vectorize", "device", "tensorboard")

type _Table = dict[str, Any]


class Cell(NamedTuple):
    """One run of an experiment: the labels of its environment and agent, and its request."""

    environment: str
    agent: str
    request: TrainingRequest

    @property
    def label(self) -> tuple[str, str]:
        """The key of this run in `Experiment.runs`."""
        return self.environment, self.agent

    def __str__(self) -> str:
        return f"{self.agent} on {self.environment}"


class ExperimentConfig(NamedTuple):
    """The `cells` of an experiment, and the `options` that do not change its results."""

    cells: list[Cell]
    options: _Table


class _Variant(NamedTuple):
    """An environment or agent whose settings can run in one compiled program."""

    label: str
    instance: Any
    sweep: dict[str, list[float]]
    request_arguments: _Table


class _Parameters(NamedTuple):
    """An entry's `fixed` values, its `sweep`, and the `choices` that need separate runs."""

    fixed: _Table
    sweep: dict[str, list[float]]
    choices: dict[str, list[Any]]


def read_experiment(path: PathLike) -> ExperimentConfig:
    """Build and trace every run in an experiment file, without training.

    Raises:
        ValueError: The file is invalid. The message names the file and the entry.
    """
    base_directory = Path(path).resolve().parent
    text = read_text(path, _MAX_FILE_BYTES)
    if str(base_directory) not in sys.path:  # for `module:Class`
        sys.path.append(str(base_directory))
    with _prefix_errors(str(path)):
        document = parse_toml(text)
        for key in document:
            require_known(key, (*_LIST_KEYS, *_REQUEST_KEYS, *_OPTION_KEYS), "key")
        options = _read_options(document, base_directory)
        envs = list(_read_variants(document, "environments", base_directory))
        agents = list(_read_variants(document, "agents", base_directory))
        if len(envs) * len(agents) > _MAX_RUNS:
            raise ValueError(
                f"The file has over the limit of {_MAX_RUNS:,} separate runs. Split the file."
            )
        defaults = {key: document[key] for key in _REQUEST_KEYS if key in document}
        cells = [_create_cell(env, agent, defaults) for env in envs for agent in agents]
    _set_common_objectives(cells)
    return ExperimentConfig(cells, options)


@contextlib.contextmanager
def _prefix_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, NameError, SyntaxError) as error:
        raise ValueError(f"{location}: {error}") from error


def _create_cell(env: _Variant, agent: _Variant, defaults: _Table) -> Cell:
    arguments = defaults | env.request_arguments | agent.request_arguments
    ambiguous_names = env.instance.__dataclass_fields__.keys() & agent.instance.__dataclass_fields__
    sweep = {
        f"{owner}.{name}" if name in ambiguous_names else name: values
        for owner, variant in (("agent", agent), ("env", env))
        for name, values in variant.sweep.items()
    }
    with _prefix_errors(f"{agent.label} on {env.label}"):
        request = TrainingRequest(env.instance, agent.instance, sweep=sweep, **arguments)
        request.validate_by_tracing()
    return Cell(env.label, agent.label, request)


def _set_common_objectives(cells: list[Cell]) -> None:
    """Score all agents of each environment on one objective."""
    for _, environment_cells in itertools.groupby(cells, lambda cell: cell.environment):
        setups = [cell.request.setup for cell in environment_cells]
        discounts = {float(discount) for setup in setups for discount in setup.discounts}
        for setup in setups:
            setup.set_objective(discounts)


def _read_options(document: _Table, base_directory: Path) -> _Table:
    options = {key: document[key] for key in _OPTION_KEYS if key in document}
    for key, value in options.items():
        if key in ("checkpoint_every", "wave"):
            options[key] = convert_to_count(value, key)
        elif key in ("out", "device"):
            if not isinstance(value, str):
                raise ValueError(f"{key} must be a string; got {value!r}.")
        elif not isinstance(value, bool):
            raise ValueError(f"{key} must be true or false; got {value!r}.")
    if options.get("tensorboard") and not importlib.util.find_spec("tensorboardX"):
        raise ValueError("tensorboard=true needs the package tensorboardX. Install it.")
    if "out" in options:
        options["out"] = base_directory / options["out"]
    return options


def _read_variants(document: _Table, key: str, base_directory: Path) -> Iterator[_Variant]:
    entries = document.get(key)
    if not (isinstance(entries, list) and entries):
        raise ValueError(f"List one or more {key}: as names, or as [[{key}]] tables.")
    labels = set()
    for number, entry in enumerate(entries, 1):
        entry = dict(entry) if isinstance(entry, dict) else {"name": entry}
        with _prefix_errors(f"entry {number} of {key}"):
            for variant in _expand_entry(entry, key == "agents", base_directory):
                if variant.label in labels:
                    raise ValueError(f"{variant.label!r} is listed twice. Give each its own label.")
                labels.add(variant.label)
                yield variant


def _expand_entry(entry: _Table, is_agent: bool, base_directory: Path) -> Iterator[_Variant]:
    """Yield a variant for each combination of the entry's choices. This consumes `entry`."""
    if not isinstance(name := entry.pop("name", None), str):
        raise ValueError(f"name must be a string; got {name!r}.")
    label = str(entry.pop("label", name))
    request_arguments = {key: entry.pop(key) for key in _REQUEST_KEYS if key in entry}
    uses_beliefs = not is_agent and entry.pop("beliefs", False)
    is_file = not is_agent and name not in REGISTRY and (base_directory / name).is_file()
    struct_class: type[Struct] | None = None
    if is_agent:
        struct_class = get_agent_class(name)
    elif not (is_file or name.startswith(GYMNAX)):
        struct_class = get_env_class(name)
    fixed, sweep, choices = _classify_parameters(entry, struct_class, is_agent)
    for values in itertools.islice(itertools.product(*choices.values()), _MAX_RUNS + 1):
        choice = dict(zip(choices, values, strict=True))
        instance: Any
        if is_agent and struct_class:
            instance = struct_class(**fixed | choice)
        else:
            instance = _create_env(name, fixed | choice, base_directory / name if is_file else None)
        if uses_beliefs:
            if not hasattr(instance, "beliefs"):
                raise ValueError(f"beliefs applies only to a POMDP, which {name} is not.")
            instance = instance.beliefs()
        variant_label = " ".join([label, *(f"{key}={value}" for key, value in choice.items())])
        yield _Variant(variant_label, instance, sweep, request_arguments)


def _classify_parameters(
    entry: _Table, struct_class: type[Struct] | None, is_agent: bool
) -> _Parameters:
    """A list of real numbers is swept in one program, and any other list makes separate runs."""
    fields = (
        {field.name: field for field in dataclasses.fields(struct_class)} if struct_class else {}
    )
    parameters = _Parameters(dict(entry), {}, {})
    for key, value in entry.items():
        if isinstance(value, dict):
            raise ValueError(f"{key} must be a value or a list, not a table.")
        if not isinstance(value, list):
            continue
        is_sequence = key in fields and _is_sequence_field(fields[key])
        if not value and not is_sequence:
            raise ValueError(f"{key} lists no values. Give at least one.")
        if is_sequence and not (value and isinstance(value[0], list)):
            parameters.fixed[key] = tuple(value)
            continue
        is_numeric = all(type(item) in (int, float) for item in value)
        is_objective = key == "discount" and not is_agent
        is_dynamic = struct_class is not None and key not in struct_class.get_static_names()
        if is_numeric and is_dynamic and not is_objective:
            parameters.sweep[key] = value
            parameters.fixed[key] = value[0]
        else:
            parameters.choices[key] = [
                tuple(item) if isinstance(item, list) else item for item in value
            ]
    return parameters


def _is_sequence_field(field: dataclasses.Field[Any]) -> bool:
    return type(field.default) in (tuple, list) or str(field.type).startswith("tuple")


def _create_env(name: str, parameters: _Table, path: Path | None) -> Env:
    env = make(name, **parameters) if path is None else load(path, **parameters)
    if not isinstance(env, Env):
        raise ValueError(f"{name} does not hold a problem. Name a model's or a map's file.")
    return env
