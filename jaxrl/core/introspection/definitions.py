"""Detects edits to user code, and to the values that it reads, between two calls.

JAX keys a compiled program on its arguments' pytree structure, which omits globals, closures and
class attributes. A `Struct`'s structure therefore includes a version, and each entry point calls
`refresh_definition`, which changes the version if the traced program has changed.
"""

import collections
import contextlib
import contextvars
import dataclasses
import hashlib
import itertools
import numbers
import re
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from jaxrl.core.introspection.snapshots import Snapshot, compute_checksum
from jaxrl.core.introspection.user_code import is_builtin_class
from jaxrl.core.keys import is_key
from jaxrl.core.spaces import Space

_MAX_RECORDS = 256
_DATA_TYPES = (float, int, type(None), str, np.ndarray, Space, numbers.Number, jax.Array)
# These run Python at execution time, so the jaxpr does not determine their results.
_CALLBACKS = ("pure_callback", "io_callback")


class _RecordKey(NamedTuple):
    """`owner` is the id of the class and the hash of its static fields."""

    owner: tuple[int, int]
    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    probe: Callable[..., Any] | None
    arguments: tuple[Hashable, ...]
    is_x64: bool


@dataclasses.dataclass
class _Record:
    """What one pytree structure, with leaves of given shapes, was last seen to compute."""

    structure: Any
    leaf_types: Any
    snapshot: Snapshot
    digest: Any = None
    generation: int = -1


# By the id of the class and the hash of the static fields, which keep neither alive.
_VERSIONS: dict[int, dict[int, int]] = {}
_RECORDS: collections.OrderedDict[_RecordKey, _Record] = collections.OrderedDict()
_FUNCTION_SNAPSHOTS: dict[Any, Snapshot] = {}
_LOCK = threading.RLock()
_COUNTER = itertools.count(1)
# Changes whenever any snapshot is outdated.
_generation = 0
_is_unversioned = contextvars.ContextVar("is_unversioned", default=False)
_is_pinned = contextvars.ContextVar("is_pinned", default=False)
_trace_context = jax.make_user_context(0)


def get_version(cls: type, static_values: tuple[Any, ...]) -> int:
    """The version of a class with these static field values; 0 until it is edited."""
    versions = _VERSIONS.get(id(cls))
    if versions is None or _is_unversioned.get():
        return 0
    return versions.get(_hash_static_values(static_values), 0)


def refresh_definition(
    struct: Any,
    probe: Callable[..., Any] | None = None,
    *arguments: Hashable,
    is_step: bool = False,
) -> Any:
    """Invalidate the programs compiled for `struct` if it was edited, and return its digest.

    Args:
        struct: An environment, a policy or an agent.
        probe: `probe(struct, *arguments)` calls the methods that the caller compiles. It is traced
            only if the snapshot differs, to discard changes that do not affect the program.
        is_step: Skip the slow comparisons: large arrays and files.
    """
    if _has_no_user_code(struct) or _is_pinned.get():
        return None
    with _LOCK:
        token = _is_unversioned.set(True)
        try:
            leaves, structure = jax.tree.flatten(struct)
        finally:
            _is_unversioned.reset(token)
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        owner = (id(type(struct)), _hash_static_values(_get_metadata(structure)[:-1]))
        key = _RecordKey(owner, structure, shapes, probe, arguments, jax.config.jax_enable_x64)
        record = _RECORDS.get(key)
        if record is None:
            return _add_record(key, leaves)
        _RECORDS.move_to_end(key)
        is_current = record.snapshot.is_current(skip_large_arrays=is_step)
        if not is_current or not (is_step or record.snapshot.is_complete):
            _update_record(key, record, is_current)
        elif record.generation != _generation:
            _refresh_jax_caches(record)
        return record.digest


@contextlib.contextmanager
def pin_definitions(*structs: Any) -> Iterator[None]:
    """Keep all versions constant during a trace, and key nested `jit` calls on those of `structs`.

    Without `structs`, nested calls are traced again after any edit.
    """
    token = _is_pinned.set(True)
    versions = (_get_metadata(jax.tree.structure(struct))[-1] for struct in structs)
    try:
        with _trace_context(max(versions, default=-_generation)):
            yield
    finally:
        _is_pinned.reset(token)


def _has_no_user_code(value: Any) -> bool:
    """Whether the value consists of data and built-in classes only."""
    if isinstance(value, _DATA_TYPES):
        return True
    if type(value) in (tuple, list, dict):
        return all(map(_has_no_user_code, value.values() if isinstance(value, dict) else value))
    fields = getattr(value, "__dataclass_fields__", None) or getattr(value, "_fields", None)
    if fields is None or not is_builtin_class(type(value)):
        return False
    return all(_has_no_user_code(getattr(value, name, None)) for name in fields)


def _get_metadata(structure: Any) -> Any:
    """The static field values of a `Struct`, followed by its version."""
    return structure.node_data()[1]


def _hash_static_values(static_values: tuple[Any, ...]) -> int:
    try:
        return hash(static_values)
    except TypeError:  # JAX only compares them, so a list passes
        return 0


def _increment_version(owner: tuple[int, int]) -> None:
    class_id, static_hash = owner
    _VERSIONS.setdefault(class_id, {})[static_hash] = next(_COUNTER)


def _list_static_values(structure: Any) -> Iterator[Any]:
    """The node types and the metadata of a pytree structure."""
    if (node := structure.node_data()) is not None:
        yield node[0]
        yield from node[1] if isinstance(node[1], tuple) else [node[1]]
    for child in structure.children():
        yield from _list_static_values(child)


def _add_record(key: _RecordKey, leaves: list[Any]) -> Any:
    record = _Record(key.structure, None, Snapshot(_list_static_values(key.structure)))
    _refresh_jax_caches(record)
    if record.snapshot.has_tracers:  # such a closure lasts for one trace
        return None
    with contextlib.suppress(TypeError):  # the caller reports a leaf that is not numeric
        record.leaf_types = jax.eval_shape(lambda leaves: leaves, leaves)
    record.digest = _compute_digest(key, record) or object()
    if len(_RECORDS) >= _MAX_RECORDS:
        _increment_version(_RECORDS.popitem(last=False)[0].owner)
    _RECORDS[key] = record
    return record.digest


def _update_record(key: _RecordKey, record: _Record, is_current: bool) -> None:
    global _generation
    if not is_current:
        _generation += 1
        record.snapshot = Snapshot(_list_static_values(record.structure))
    _refresh_jax_caches(record)
    digest = _compute_digest(key, record)
    if digest is None and is_current and key.probe is not None:
        return
    if digest is None or digest != record.digest:
        record.digest = digest or object()
        _increment_version(key.owner)
    if digest is not None and not is_current:  # the probe may itself have advanced a counter
        record.snapshot = Snapshot(_list_static_values(record.structure))


@np.errstate(over="ignore")  # an array that the code can reach need not fit in float32
def _refresh_jax_caches(record: _Record) -> None:
    """Invalidate what JAX caches by object identity, which a new trace would otherwise reuse."""
    record.generation = _generation
    # JAX keeps an array's 32-bit conversion for as long as any jaxpr refers to it.
    is_stale = False
    for array in record.snapshot.arrays:
        if array.dtype.kind in "iufc" and array.dtype.itemsize >= 8:
            with contextlib.suppress(TypeError):  # a dtype that JAX never converts
                for converted in jax.make_jaxpr(lambda x=array: jnp.asarray(x))().consts:
                    if isinstance(converted, np.ndarray) and converted.dtype != array.dtype:
                        np.copyto(converted, array, casting="unsafe")
                        is_stale |= jax.enable_x64.value  # a float64 trace would read it too
    if record.snapshot.has_tracers:
        return
    # `jit`, `cond` and `scan` cache a helper's trace under a weak reference to the helper.
    for function in record.snapshot.functions:
        snapshot = _FUNCTION_SNAPSHOTS.pop(function, None)
        if snapshot is None or not snapshot.is_current():
            is_stale |= snapshot is not None and weakref.getweakrefcount(function) > 0
            snapshot = Snapshot([function])
        _FUNCTION_SNAPSHOTS[function] = snapshot
    while len(_FUNCTION_SNAPSHOTS) > _MAX_RECORDS:
        del _FUNCTION_SNAPSHOTS[next(iter(_FUNCTION_SNAPSHOTS))]
    if is_stale:
        jax.clear_caches()


def _compute_digest(key: _RecordKey, record: _Record) -> Any:
    """A hash of the probe's jaxpr, with its results that are not arrays; None if it has none."""
    probe = key.probe
    if probe is None or record.leaf_types is None:
        return None
    static_results: list[object] = []

    def call_probe(leaves: list[Any]) -> list[Any]:
        results = jax.tree.leaves(probe(record.structure.unflatten(leaves), *key.arguments))
        is_array = [isinstance(x, jax.Array | np.ndarray) for x in results]
        static_results.extend(x for x, flag in zip(results, is_array, strict=True) if not flag)
        return list(itertools.compress(results, is_array))

    try:
        with pin_definitions():
            tokens = list(_serialize(jax.make_jaxpr(call_probe)(record.leaf_types)))
    except Exception:  # the caller's own trace reports the error, if it calls that method
        return None
    if any(name in tokens for name in _CALLBACKS):
        return None
    return hashlib.sha256(repr(tokens).encode()).digest(), *static_results


def _serialize(value: Any) -> Iterator[Any]:
    """Tokens that determine a jaxpr. Its printed form omits constants."""
    if hasattr(value, "eqns"):
        yield from _serialize(list(getattr(value, "consts", ())))
        jaxpr = getattr(value, "jaxpr", value)
        indices: dict[Any, int] = {}
        for part in (jaxpr, *jaxpr.eqns):
            for variable in (*getattr(part, "constvars", ()), *part.invars, *part.outvars):
                if isinstance(variable, jax.extend.core.Literal):
                    yield from _serialize(np.asarray(variable.val))
                else:
                    yield indices.setdefault(variable, len(indices))
                yield str(variable.aval)
            if part is not jaxpr:
                yield part.primitive.name
                yield from _serialize(list(part.params.items()))
    elif isinstance(value, tuple | list):
        yield len(value)
        for item in value:
            yield from _serialize(item)
    elif isinstance(value, np.ndarray | jax.Array):
        yield compute_checksum(np.asarray(jax.random.key_data(value) if is_key(value) else value))
    else:
        yield re.sub(r" at 0x[0-9a-f]+", "", repr(value))
