"""Settings as JSON values that are equal in every process, which decide whether a job resumes.

Fingerprints are saved and compared with those of earlier releases, so their format is fixed.
"""

import dataclasses
import dis
import functools
import hashlib
import importlib.metadata
import platform
import re
import types
from collections.abc import Buffer, Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import Env
from jaxrl.core.introspection.definitions import refresh_definition
from jaxrl.core.introspection.snapshots import Snapshot, is_user_module
from jaxrl.core.keys import is_key
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.resources import get_core_count

_MAX_LISTED_ELEMENTS = 16
_INCLUDED_SPECIAL_METHODS = ("__call__", "__post_init__")
_WRAPPED_FUNCTION_ATTRIBUTES = ("__wrapped__", "__func__", "fget", "func")
_RECORDED_PACKAGES = ("jaxrl", "jax", "jaxlib", "flax", "optax", "numpy")

# Calls the methods of a setting's value that a job compiles.
type Probe = Callable[[Any], PyTree]


def compute_fingerprint(
    value: Any, is_legacy: bool = False, ancestor_ids: tuple[int, ...] = ()
) -> Any:
    """Convert any value to JSON values that identify it.

    Args:
        value: Scalars and small arrays are listed. Large arrays are hashed, as is users' code with
            the globals and closures that it reads.
        is_legacy: Whether to compute the fingerprint of release 0.1.0, which identified SciPy
            objects and namespaces by their `repr` alone.
        ancestor_ids: The ids of the objects that contain `value`, to detect cycles.
    """
    if isinstance(value, bool | int | float | str | None):
        return value
    if id(value) in ancestor_ids:
        return "itself"
    recurse = functools.partial(
        compute_fingerprint, is_legacy=is_legacy, ancestor_ids=(*ancestor_ids, id(value))
    )
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = _convert_to_host_array(value)
        if array.size <= _MAX_LISTED_ELEMENTS or array.dtype == object:
            return recurse(array.tolist())
        return f"array {list(array.shape)} {_hash_bytes(array.reshape(-1).view(np.uint8).data)}"
    if isinstance(value, Mapping):
        return {str(key): recurse(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(recurse, value))
    if isinstance(value, set | frozenset):
        return sorted(repr(recurse(item)) for item in value)
    if isinstance(value, functools.partial):
        return recurse((getattr(value.func, "fun", value.func), value.args, value.keywords))
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, type):
        attributes = recurse(_get_user_attributes(value))
        return f"{value.__name__} {_hash_repr(attributes)}" if attributes else value.__name__
    for name in _WRAPPED_FUNCTION_ATTRIBUTES:
        if callable(wrapped := getattr(value, name, None)) and not dataclasses.is_dataclass(value):
            return recurse(wrapped)
    if isinstance(value, types.FunctionType):
        return f"{value.__qualname__} {_hash_repr(recurse(_list_function_inputs(value)))}"
    if hasattr(value, "to_json"):
        return _hash_repr(value.to_json())
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        fields = {name: recurse(getattr(value, name, None)) for name in names}
        return {"class": recurse(type(value)), **fields}
    if is_user_module(type(value).__module__) and hasattr(value, "__dict__"):
        return {"class": recurse(type(value)), **recurse(vars(value))}
    if not is_legacy and (parameters := _list_hidden_parameters(value)):
        return {"class": type(value).__name__, "parameters": recurse(parameters)}
    return _hash_bytes(re.sub(r"0x[0-9a-fA-F]+", "", repr(value)).encode())


def compute_trace_digests(
    settings: Mapping[str, Any], probes: Mapping[str, Probe]
) -> dict[str, str]:
    """Hash the traced programs of the settings whose code reads what a fingerprint omits.

    Args:
        settings: The job's arguments, by name. Only those whose code reads external state, such as
            files, are traced.
        probes: The probes of settings other than environments, by name.

    Returns:
        The digest of each such setting that can be traced. Digests are comparable only if
        `describe_trace_context` is the same.
    """
    digests = {}
    for name, value in settings.items():
        probe = _probe_env if isinstance(value, Env) else probes.get(name)
        if probe is not None and not Snapshot([type(value), value]).is_complete:
            digest = refresh_definition(value, probe)
            if isinstance(digest, tuple):  # otherwise the trace does not determine the results
                digests[name] = _hash_repr(compute_fingerprint(digest))
    return digests


def describe_trace_context() -> str:
    """Describe the versions and the JAX options on which a traced program depends."""
    return (
        f"jaxrl {importlib.metadata.version('jaxrl')}, jax {jax.__version__}, "
        f"x64={jax.config.jax_enable_x64}, {jax.config.jax_default_prng_impl}"
    )


def get_system_info() -> dict[str, dict[str, str | int]]:
    """Return the package versions and the hardware, which are saved with a job's settings."""
    versions = {name: importlib.metadata.version(name) for name in _RECORDED_PACKAGES}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "hardware": {
            "device": jax.devices()[0].device_kind,
            "devices": jax.device_count(),
            "processes": jax.process_count(),
            "cores": get_core_count(),
            "machine": platform.machine(),
            "system": platform.system(),
        },
    }


def _probe_env(env: Env) -> PyTree:
    key = jax.random.key(0)
    state = jax.tree.map(jnp.asarray, env.reset(key))
    step = env.step(key, state, env.action_space.sample(key))
    return state, step, env.observe(state), env.legal_actions(state)


def _convert_to_host_array(array: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(array) if is_key(array) else array, order="C")


def _list_hidden_parameters(value: Any) -> list[Any]:
    """List the values that the `repr` of a common library object omits."""
    if isinstance(value, types.SimpleNamespace) and re.search(r"\.\.\.|0x", repr(value)):
        return [vars(value)]
    if not type(value).__module__.startswith("scipy."):
        return []
    if hasattr(value, "tocoo"):
        return [value.shape, value.tocoo().coords, value.tocoo().data]
    return [value.dist.name, value.args, value.kwds] if hasattr(value, "dist") else []


def _list_function_inputs(function: types.FunctionType) -> list[Any]:
    """List what determines a function's results, except library code, which upgrades change."""
    inputs: list[Any] = [function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        inputs.append(cell.cell_contents if cell != types.CellType() else None)
    if not is_user_module(function.__module__):
        return inputs
    code_objects = [function.__code__]
    for code in code_objects:
        code_objects += [nested for nested in code.co_consts if isinstance(nested, types.CodeType)]
    instructions = [
        (instruction.opname, instruction.argval)
        for code in code_objects
        for instruction in dis.get_instructions(code)
        if not isinstance(instruction.argval, types.CodeType)
    ]
    names = list(dict.fromkeys(name for code in code_objects for name in code.co_names))
    global_values = [
        function.__globals__.get(name) for opname, name in instructions if opname == "LOAD_GLOBAL"
    ]
    user_modules = [
        value
        for value in global_values
        if isinstance(value, types.ModuleType) and is_user_module(value.__name__)
    ]
    global_values += [vars(module).get(name) for module in user_modules for name in names]
    distinct_values = {id(value): value for value in global_values}
    return [*inputs, instructions, list(distinct_values.values())]


def _get_user_attributes(cls: type) -> dict[str, Any]:
    """Return what users defined in a class and its bases, except `draw`, which only plots."""
    return {
        f"{base.__name__}.{name}": attribute
        for base in cls.__mro__
        if is_user_module(base.__module__)
        for name, attribute in vars(base).items()
        if name in _INCLUDED_SPECIAL_METHODS
        or not (name.startswith(("__", "_abc")) or name == "draw")
    }


def _hash_repr(value: object) -> str:
    return _hash_bytes(repr(value).encode())


def _hash_bytes(data: Buffer) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
