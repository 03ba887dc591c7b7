"""Alignment of pandas objects to a problem's states, actions and observations, by label."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxrl.core.finite_spaces import Discrete, FiniteSpace, get_fields
from jaxrl.core.states import States

# What one array axis enumerates, by kind: {"state": states} for S entries, or
# {"state": states, "action": actions} for S * A entries in row-major order.
type Axis = Mapping[str, States | FiniteSpace]


def is_pandas(value: object) -> bool:
    """Whether `value` is a Series or a DataFrame. Does not import pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.Series | pandas.DataFrame)


def is_default_index(index: Any) -> bool:
    """Whether `index` is the unnamed `RangeIndex` that pandas assigns to unlabelled data."""
    is_range = isinstance(index, sys.modules["pandas"].RangeIndex)
    return is_range and index.name is None and (index.start, index.step) == (0, 1)


def iterate_indexes(value: Any, ndim: int) -> Iterator[tuple[int, Any]]:
    """The axis number and pandas index of each labelled axis of `value`, which may be a list."""
    if is_pandas(value):
        indexes = enumerate(value.axes[:ndim])
        yield from ((axis, index) for axis, index in indexes if not is_default_index(index))
    elif isinstance(value, list | tuple) and ndim > 1 and "pandas" in sys.modules:
        for item in value:
            yield from ((axis + 1, index) for axis, index in iterate_indexes(item, ndim - 1))


def align_labels(value: Any, name: str, *axes: Axis | None, fill: Any = None) -> Any:
    """A Series or DataFrame as a NumPy array in the problem's order. Other values are unchanged.

    An unknown or repeated label is a `ValueError`. Labels that the space contains but a subset of
    `States` omits are dropped. A default `RangeIndex` is positional.

    Args:
        value: A Series, a DataFrame, or nested lists of them, whose list axes are positional.
        name: What `value` is, for error messages.
        *axes: What the leading axes enumerate. None leaves an axis positional. `MultiIndex`
            levels are matched to fields by name, and otherwise in order.
        fill: The entry for a missing label. By default a missing label is a `ValueError`.
    """
    if not is_pandas(value):
        if isinstance(value, list | tuple) and any(iterate_indexes(value, len(axes))):
            return [align_labels(item, name, *axes[1:], fill=fill) for item in value]
        return value
    array = value.to_numpy()
    for number, (index, axis) in enumerate(zip(value.axes, axes, strict=False)):
        if axis is None or is_default_index(index):
            continue
        parts = {k: v if isinstance(v, States) else States(space=v) for k, v in axis.items()}
        try:
            order = _find_order(index, parts, allow_missing=fill is not None)
        except ValueError as error:
            raise ValueError(
                f"Cannot align the {('index', 'columns')[number]} of the {name} by label. {error} "
                "Correct the labels, or pass .to_numpy() to read the values by position."
            ) from None
        if fill is not None:
            padding = [(0, int(other == number)) for other in range(array.ndim)]
            array = np.pad(array, padding, constant_values=fill)
        array = array.take(order, number)
    return array


def split_levels(index: Any, spaces: Mapping[str, FiniteSpace]) -> dict[str, list[Any]]:
    """For each kind in `spaces`, the flat pandas index [N] of each of its fields."""
    columns = [(kind, field) for kind, space in spaces.items() for field in get_fields(space)]
    if len(columns) == 1 and not columns[0][1] and index.nlevels > 1:
        return {columns[0][0]: [index.to_flat_index()]}  # the labels of a `Discrete` may be tuples
    if index.nlevels < len(columns) and {isinstance(label, tuple) for label in index} == {True}:
        index = sys.modules["pandas"].MultiIndex.from_tuples(index)
    if index.nlevels != len(columns):
        expected = ", ".join(field or kind for kind, field in columns)
        raise ValueError(f"Expected the levels ({expected}), but got {index.nlevels} level(s).")
    named: dict[tuple[str, str], int] = {}
    for kind, field in columns:
        aliases = (field, f"{kind}_{field}") if field else (kind, f"{kind}s", kind[0])
        for level, level_name in enumerate(index.names):
            is_match = str(level_name).casefold() in map(str.casefold, aliases)
            if is_match and level not in named.values():
                named.setdefault((kind, field), level)
    unnamed = (level for level in range(index.nlevels) if level not in named.values())
    levels: dict[str, list[Any]] = {kind: [] for kind in spaces}
    for column in columns:
        level = named[column] if column in named else next(unnamed)
        levels[column[0]].append(index.get_level_values(level))
    return levels


def _find_order(index: Any, parts: Mapping[str, States], allow_missing: bool) -> np.ndarray:
    """The position in `index` of each entry of the axis; -1 where it is missing."""
    shape = [len(states) for states in parts.values()]
    size = math.prod(shape)
    is_numbered = index.nlevels == 1 and np.array_equal(index, np.arange(size))
    if is_numbered and any(_lacks_integer_labels(states.space) for states in parts.values()):
        return np.arange(size)
    levels = split_levels(index, {kind: states.space for kind, states in parts.items()})
    numbers = []
    for kind, states in parts.items():
        fields = zip(get_fields(states.space).items(), levels[kind], strict=True)
        columns = [_parse_level(level, field, name or kind) for (name, field), level in fields]
        numbers.append(states.find(np.stack(columns, -1).reshape(-1, *states.space.shape)))
    positions = np.flatnonzero(np.min(numbers, axis=0) >= 0)
    entries = np.ravel_multi_index(tuple(part[positions] for part in numbers), shape)
    counts = np.bincount(entries, minlength=size)
    faults = {"repeated": counts > 1, "missing": counts < (0 if allow_missing else 1)}
    for fault, is_faulty in faults.items():
        if is_faulty.any():
            entry = zip(parts.items(), np.unravel_index(is_faulty.argmax(), shape), strict=True)
            label = ", ".join(f"{kind} {states.describe(n)}" for (kind, states), n in entry)
            raise ValueError(f"The {label} is {fault}.")
    order = np.full(size, -1)
    order[entries] = positions
    return order


def _lacks_integer_labels(space: FiniteSpace) -> bool:
    """Whether an integer can only be a position in `space`, and not a label."""
    if not isinstance(space, Discrete):
        return len(space.fields) > 1
    return space.needs_python and not any(str(label).isdigit() for label in space.labels or ())


def _parse_level(level: Any, field: Discrete, kind: str) -> np.ndarray:
    """The elements [N] of `field` that have the labels `level` [N]."""
    codes, labels = level.factorize(use_na_sentinel=False)
    values = np.asarray(labels)
    if values.dtype.kind == "i" and not field.needs_python and field.contains(values).all():
        return values[codes]
    # Integers left by sorting a default index could mean either the old order or the new one.
    rejects_integers = _lacks_integer_labels(field)
    elements = []
    for label in labels.tolist():
        label = int(label) if isinstance(label, float) and label.is_integer() else label
        if rejects_integers and type(label) is int and label not in (field.labels or ()):
            raise ValueError(f"The {kind} {label} is not a label of {field!r}.")
        elements.append(field.parse(label, kind))
    return np.array(elements, np.int64)[codes]
