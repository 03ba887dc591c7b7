"""Snapshots of the mutable Python state that user code can read: globals, closures, attributes.

A snapshot over-approximates what a trace depends on, and takes microseconds to compare.
"""

import array
import builtins
import functools
import gc
import itertools
import logging
import operator
import sys
import types
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.introspection.user_code import (
    LIBRARY_PACKAGES,
    get_instructions,
    is_installed_file,
    is_user_module,
)
from jaxrl.core.spaces import Space

_SCALAR_TYPES = {bool, int, float, complex, str, bytes, type(None)}
_IMMUTABLE_TYPES = (Space, np.generic, np.dtype, types.CodeType, logging.Logger)
# A view of one of these buffers would prevent resizing it, and a proxy may have lost its referent.
_OPAQUE_TYPES: tuple[Any, ...] = (array.array, bytearray, *weakref.ProxyTypes)
# Class members that no trace calls, or that Python adds on first use.
_IGNORED_MEMBERS = {
    *("draw", "__init__", "__post_init__", "__repr__", "__setattr__", "__delattr__", "__replace__"),
    *("__dict__", "__weakref__", "__doc__", "__slotnames__", "_abc_impl", "_value2member_map_"),
    *("__annotations__", "__annotations_cache__", "__annotate_func__"),
    *("__dataclass_fields__", "__dataclass_params__"),
}
# Library functions and modules that read state which a snapshot cannot follow.
_EXTERNAL_FUNCTIONS = {
    *("open", "input", "eval", "exec", "globals", "__import__", "getenv"),
    *("load", "loadtxt", "genfromtxt", "fromfile", "loadmat", "load_npz"),
}
_EXTERNAL_MODULES = {"pathlib", "io", "_io", "sqlite3", "shelve", "importlib", "subprocess", "mmap"}
_MAX_OBJECTS = 10_000
# Larger arrays take longer to compare than a step takes.
_SMALL_ARRAY_BYTES = 2**16


class Snapshot:
    """The state reachable from `roots`.

    Installed packages count as constant, except those that define one of the `roots`.

    Attributes:
        is_complete: False if the code reads files, or reaches over `_MAX_OBJECTS` objects.
        has_tracers: Whether the code closes over traced values.
        arrays: The NumPy arrays that it reaches.
        functions: The user's functions that it reaches.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.is_complete = True
        self.has_tracers = False
        self.arrays: list[np.ndarray] = []
        self.functions: list[types.FunctionType] = []
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._classes: list[type] = []
        self._dicts: list[dict[Any, Any]] = []
        self._objects: list[Any] = []
        pending = list(roots)
        definitions = (root for root in pending if isinstance(root, type | types.FunctionType))
        self._packages = {str(root.__module__).partition(".")[0] for root in definitions}
        visited: dict[int, Any] = {}
        while pending and len(visited) < _MAX_OBJECTS:
            value = pending.pop()
            if type(value) not in _SCALAR_TYPES and id(value) not in visited:
                visited[id(value)] = value
                pending.extend(self._visit(value))
        self.is_complete &= not pending
        self._references = self._read_references()
        self._checksums = list(map(compute_checksum, self.arrays))

    def is_current(self, skip_large_arrays: bool = False) -> bool:
        """Whether all the state still has the recorded values."""
        references = self._read_references()
        if len(references) != len(self._references):
            return False
        if not all(map(operator.is_, references, self._references)) and not all(
            map(_is_same_value, references, self._references)
        ):
            return False
        return all(
            (skip_large_arrays and values.nbytes > _SMALL_ARRAY_BYTES)
            or compute_checksum(values) == checksum
            for values, checksum in zip(self.arrays, self._checksums, strict=True)
        )

    def _read_references(self) -> list[Any]:
        return [
            *map(dict.get, self._namespaces, self._names),
            *itertools.chain(*self._dicts, *map(_list_members, self._classes)),
            *gc.get_referents(*self._objects),
        ]

    def _is_editable(self, module: str | None) -> bool:
        return is_user_module(module) and (
            str(module).partition(".")[0] in self._packages or not _is_installed_module(module)
        )

    def _visit(self, value: Any) -> Iterable[Any]:
        """Record `value`, and return the objects that code can reach through it."""
        if issubclass(type(value), _OPAQUE_TYPES):
            self.is_complete = False
            return ()
        if isinstance(value, jax.core.Tracer):
            self.has_tracers = True
            return ()
        if isinstance(value, (jax.Array, *_IMMUTABLE_TYPES)):
            return ()
        if isinstance(value, np.ndarray):
            self.arrays.append(values := np.asarray(value))
            return values.flat if values.dtype == object else ()
        if isinstance(value, types.ModuleType):
            self.is_complete &= value.__name__ not in _EXTERNAL_MODULES
            if not self._is_editable(value.__name__):
                return ()
            names = [name for name in vars(value) if not name.startswith("__")]
            return [self._look_up(vars(value), name) for name in names]
        if isinstance(value, type):
            self.is_complete &= not _is_external(value)
            if not self._is_editable(value.__module__):
                return ()
            self._classes.append(value)
            return [*value.__bases__, *_list_members(value)]
        if isinstance(value, types.FunctionType):
            return self._visit_function(value)
        if isinstance(value, types.BuiltinFunctionType):
            self.is_complete &= not _is_external(value)
            return [value.__self__]
        try:
            attributes = vars(value) if type(value).__dictoffset__ else {}
        except TypeError:  # a `TypeVar` has an instance dictionary, but no `__dict__` attribute
            attributes = {}
        if "__wrapped__" in attributes and not self._is_editable(type(value).__module__):
            return [attributes["__wrapped__"]]  # the rest is the wrapper's cache
        self._objects.append(value)
        if isinstance(value, dict):  # the garbage collector omits string keys
            self._dicts.append(value)
        return [type(value), attributes or None, *gc.get_referents(value)]

    def _visit_function(self, function: types.FunctionType) -> Iterator[Any]:
        yield from (function.__closure__, function.__defaults__, function.__kwdefaults__)
        if self._is_editable(function.__module__):
            self.functions.append(function)
            self._objects.append(function)
            yield vars(function)
        # A decorator copies `__module__`, so only the globals identify the code's own module.
        if not self._is_editable(function.__globals__.get("__name__", "__main__")):
            self.is_complete &= not _is_external(function)
            return
        reads = _find_reads(function.__code__)
        for name, *attributes in reads.global_paths:
            value = self._look_up(function.__globals__, name)
            if value is None:
                value = getattr(builtins, name, None)
            yield self._follow_module_attributes(value, attributes)
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for name, *attributes in reads.closure_paths:
            for value in gc.get_referents(cells.get(name)):  # an empty cell has none
                yield self._follow_module_attributes(value, attributes)
        for name in reads.imports:
            self.is_complete &= name.partition(".")[0] in (*LIBRARY_PACKAGES, "math")

    def _follow_module_attributes(self, value: Any, attributes: list[str]) -> Any:
        for attribute in attributes:
            if not issubclass(type(value), types.ModuleType) or attribute not in vars(value):
                break
            value = self._look_up(vars(value), attribute)
        return value

    def _look_up(self, namespace: dict[str, Any], name: str) -> Any:
        self._namespaces.append(namespace)
        self._names.append(name)
        return namespace.get(name)


def compute_checksum(values: np.ndarray) -> tuple[Any, ...]:
    """The shape, the dtype and the CRC-32 of an array."""
    data: Any = values if values.flags.c_contiguous and values.dtype.kind in "biuf" else None
    return values.shape, values.dtype, zlib.crc32(values.tobytes() if data is None else data)


def _is_same_value(first: Any, second: Any) -> bool:
    is_scalar = type(first) is type(second) and type(first) in _SCALAR_TYPES
    return first is second or (is_scalar and first == second)


def _list_members(cls: type) -> list[Any]:
    members = vars(cls)
    return [x for name in members if name not in _IGNORED_MEMBERS for x in (name, members[name])]


def _is_external(definition: Any) -> bool:
    package = str(definition.__module__).partition(".")[0]
    name = definition.__name__
    return package in _EXTERNAL_MODULES or name in _EXTERNAL_FUNCTIONS or name.startswith("read_")


def _is_installed_module(module: str | None) -> bool:
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    return module != "__main__" and is_installed_file(str(path))


class _Reads(NamedTuple):
    """The dotted names, such as `("config", "COST")`, that code loads, and its imports."""

    global_paths: set[tuple[str, ...]]
    closure_paths: set[tuple[str, ...]]
    imports: set[str]


@functools.lru_cache(4096)
def _find_reads(code: types.CodeType) -> _Reads:
    global_paths: list[list[str]] = []
    closure_paths: list[list[str]] = []
    imports = set()
    path: list[str] = []
    for instruction in get_instructions(code):
        if instruction.opname == "LOAD_ATTR":
            path.append(instruction.argval)
            continue
        path = [instruction.argval]
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_paths.append(path)
        elif instruction.opname == "LOAD_DEREF":
            closure_paths.append(path)
        elif instruction.opname == "IMPORT_NAME":
            imports.add(instruction.argval)
    nested = [_find_reads(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return _Reads(
        set(map(tuple, global_paths)).union(*(reads.global_paths for reads in nested)),
        set(map(tuple, closure_paths)).union(*(reads.closure_paths for reads in nested)),
        imports.union(*(reads.imports for reads in nested)),
    )
