"""Applies a setting of a sweep to the agent and the environment."""

import dataclasses
import numbers
import typing
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxrl.agents.agent import Agent
from jaxrl.core.env import Env
from jaxrl.core.struct import Struct
from jaxrl.core.sweep import apply_env_changes
from jaxrl.runtime.validation import require_known
from jaxrl.training.loop import Job


class _Parameter(NamedTuple):
    owner: str  # "agent" or "env"
    field: str


def create_job(agent: Agent, env: Env, setting: Mapping[str, float]) -> Job:
    """Return the agent and the environment with the values of `setting`, which each validates.

    Raises:
        ValueError: A name in `setting` is unknown, ambiguous, repeated or not sweepable.
    """
    changes: dict[str, dict[str, float]] = {"agent": {}, "env": {}}
    for name, value in setting.items():
        owner, field = _resolve_parameter(name, agent, env)
        if field in changes[owner]:
            raise ValueError(f"sweep names {owner}.{field} twice. Remove one of the entries.")
        changes[owner][field] = value
    return Job(agent.replace(**changes["agent"]), apply_env_changes(env, changes["env"]))


def find_swept_env_parameters(agent: Agent, env: Env, names: Iterable[str]) -> dict[str, str]:
    """Map each swept name that refers to the environment to the environment's field."""
    parameters = {name: _resolve_parameter(name, agent, env) for name in names}
    return {name: field for name, (owner, field) in parameters.items() if owner == "env"}


def _resolve_parameter(name: str, agent: Agent, env: Env) -> _Parameter:
    structs: dict[str, Struct] = {"agent": agent, "env": env}
    parameters = [
        _Parameter(owner, field.name)
        for owner, struct in structs.items()
        for field in dataclasses.fields(struct)
    ]
    # The environment's discount is the objective, which all settings must have in common.
    parameters.remove(_Parameter("env", "discount"))
    matches = [entry for entry in parameters if name in (entry.field, ".".join(entry))]
    if not matches:
        sweepable = (field for owner, field in parameters if _is_sweepable(structs[owner], field))
        require_known(name, sweepable, "name to sweep")
    if len(matches) > 1:
        raise ValueError(f"{name} is ambiguous: sweep 'agent.{name}' or 'env.{name}'.")
    [parameter] = matches
    if parameter.field in structs[parameter.owner].get_static_names():
        raise ValueError(
            f"{name} cannot be swept, as the compiled program depends on it. "
            "Train once for each value."
        )
    if not _is_sweepable(structs[parameter.owner], parameter.field):
        raise ValueError(
            f"{name} cannot be swept, as it is not a scalar. Train once for each value."
        )
    return parameter


def _is_sweepable(struct: Struct, field: str) -> bool:
    value = getattr(struct, field)
    annotation = struct.__dataclass_fields__[field].type
    is_scalar = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    accepts_float = isinstance(struct, Agent) and float in (
        annotation,
        *typing.get_args(annotation),
    )
    return (is_scalar or accepts_float) and field not in struct.get_static_names()
