"""Finite spaces.

Each element is an array. It also has a *number*, its index from 0 to `size - 1`, and a *label*,
which is what users write and read.
"""

import collections
import enum
import functools
import math
import numbers
import operator
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.keys import draw_bounded_integers
from jaxrl.core.spaces import Box, Space, Tree
from jaxrl.runtime.array_types import Array
from jaxrl.runtime.validation import require_count, require_known

# Up to this size, a 32-bit draw's remainder is uniform to one part in four million, at a
# quarter of the cost of `randint`.
_MAX_MODULO_SAMPLE_SIZE = 1024


class EnumLabel(int):
    """A value of an `IntEnum` space. It prints as its name, and equals the name and the member."""

    name: str

    def __eq__(self, other: object) -> bool:
        return self.name == other if isinstance(other, str) else int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = int.__hash__

    def __repr__(self) -> str:
        return self.name


class Discrete(Space):
    """Consecutive integers, from a count, a `range`, an `IntEnum` or a sequence of labels.

    Args:
        values: A count n for 0 to n - 1, a `range` with step 1, an `IntEnum` with consecutive
            values, or distinct labels, which are numbered from 0.

    Raises:
        ValueError: If the space is empty, repeats a label or exceeds int32.
    """

    shape = ()
    dtype = np.int32

    def __init__(self, values: Any) -> None:
        self.start = 0
        self.labels: tuple[Hashable, ...] | None = None
        self.is_enum = isinstance(values, enum.EnumMeta)
        if self.is_enum:
            members = sorted(values)
            self.labels = tuple(m.name for m in members)
            self.start = int(members[0])
            if members != list(range(self.start, self.start + len(members))):
                raise ValueError(f"The values of {values.__name__} must be consecutive integers.")
        elif isinstance(values, range) and values.step == 1:
            self.start = values.start
            values = len(values)
        elif isinstance(values, Iterable) and not isinstance(values, str):
            self.labels = tuple(map(normalize_label, values))
            if len(self._number_by_label) < len(self.labels):
                duplicate = collections.Counter(self.labels).most_common(1)[0][0]
                raise ValueError(f"Labels must differ, but {duplicate!r} is repeated.")
        size = values if self.labels is None else len(self.labels)
        require_count(size, "The size of a space")
        self.size = int(size)
        if not -(2**31) <= self.start <= self.start + self.size < 2**31:
            raise ValueError(f"{self!r} does not fit 32-bit integers.")
        self._identity = (self.start, self.size, self.labels)

    @functools.cached_property
    def _number_by_label(self) -> dict[Hashable, int]:
        return {label: number for number, label in enumerate(self.labels or ())}

    @property
    def needs_python(self) -> bool:
        """Whether user code refers to elements by labels, which cannot be traced."""
        return self.labels is not None and not self.is_enum

    def sample(self, key: jax.Array) -> jax.Array:
        if self.size > _MAX_MODULO_SAMPLE_SIZE:
            return jax.random.randint(key, (), self.start, self.start + self.size, self.dtype)
        return draw_bounded_integers(key, (), self.size) + self.start

    def contains(self, element: Array) -> Array:
        return (element >= self.start) & (element < self.start + self.size)

    def number(self, element: Array) -> Array:
        """Return the index [...] in the space of each element [...]."""
        return element - self.start

    def element(self, number: Array) -> Array:
        """Return the element [...] at each index [...]: the inverse of `number`."""
        return number + self.start

    def pack(self, value: Any, name: str = "A state or action") -> jax.Array:
        if value is None or isinstance(value, Mapping):
            raise TypeError(f"{name} must be an integer, not {value!r}.")
        value = jnp.asarray(self.parse(value) if isinstance(value, str | EnumLabel) else value)
        if jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"{name} must be an integer, not {value.dtype}.")
        if value.dtype.itemsize > 4:  # wrapping could bring it back inside the space
            value = jnp.clip(value.astype(np.int64), -(2**31), 2**31 - 1)
        return value.astype(self.dtype)

    def parse(self, label: Any, kind: str = "value") -> Any:
        """Convert one concrete label to an element.

        Args:
            label: A label or, unless the labels are numbers, an element.
            kind: What `label` is, such as "state", for the error message.

        Returns:
            The element, as a Python integer.

        Raises:
            ValueError: If `label` is not in the space.
        """
        label = normalize_label(label)
        if label in self._number_by_label:
            return self.start + self._number_by_label[label]
        # Labels from a log are integers or strings, and may be looked up as either.
        is_numeral = isinstance(label, str) and is_integer_literal(label)
        alternative = int(label) if is_numeral else str(label)
        if alternative in self._number_by_label or (is_numeral and not self.labels):
            return self.parse(alternative, kind)
        numeric_labels = self.labels and isinstance(self.labels[0], numbers.Number)
        if isinstance(label, int) and self.contains(label) and not numeric_labels:
            return int(label)
        if self.labels:
            require_known(label, self.labels, kind)
        raise ValueError(f"The {kind} {label!r} is outside {self!r}.")

    def label(self, element: Array) -> Any:
        """Return the label of one element, or its integer value if it has none."""
        if not (self.labels and self.contains(element)):
            return int(element)
        label = self.labels[int(element) - self.start]
        if self.is_enum:
            enum_label = EnumLabel(element)
            enum_label.name = str(label)
            return enum_label
        return label

    def describe(self, element: Array) -> str:
        """Format one element for a message."""
        return repr(self.label(element))

    def columns(self, elements: np.ndarray, name: str) -> dict[str, Any]:
        """Return the labels of `elements` [N] as one table column called `name`."""
        if self.labels is None:
            return {name: elements}
        return {name: [self.labels[number] for number in self.number(elements).tolist()]}

    def to_json(self) -> dict[str, Any]:
        """Return the description that `deserialize_space` reads."""
        return {"start": self.start, "size": self.size, "labels": self.labels, "enum": self.is_enum}

    def __repr__(self) -> str:
        if self.labels:
            listed = ", ".join(map(repr, self.labels[:9])) + (", ..." if self.size > 9 else "")
            return f"Discrete([{listed}])"
        stop = self.start + self.size
        return f"Discrete(range({self.start}, {stop}))" if self.start else f"Discrete({stop})"


class Fields(Space):
    """Named integers, as in `Fields(wear=5, speed=range(-2, 3), gear=Gear)`.

    An element is a vector [F] with one entry per field. User code receives it as a named tuple.

    Args:
        **fields: For each field, a `Discrete` or any argument that `Discrete` accepts.

    Raises:
        ValueError: If there is no field.
    """

    dtype = np.int32

    def __init__(self, **fields: Any) -> None:
        if not fields:
            raise ValueError("Fields needs at least one field.")
        self.fields = {n: f if isinstance(f, Discrete) else Discrete(f) for n, f in fields.items()}
        self.shape = (len(fields),)
        self.size = math.prod(field.size for field in self.fields.values())
        self.needs_python = any(field.needs_python for field in self.fields.values())
        self._record = _get_record_type(tuple(fields))
        self._identity = tuple(self.fields.items())

    def _split_fields(self, element: Array) -> list[tuple[Discrete, Array]]:
        return [(field, element[..., i]) for i, field in enumerate(self.fields.values())]

    def sample(self, key: jax.Array) -> jax.Array:
        pairs = zip(self.fields.values(), jax.random.split(key, len(self.fields)), strict=True)
        return jnp.stack([field.sample(field_key) for field, field_key in pairs])

    def contains(self, element: Array) -> Array:
        is_inside = (field.contains(value) for field, value in self._split_fields(element))
        return functools.reduce(operator.and_, is_inside)

    def number(self, element: Array) -> Array:
        """Return the index [...] of each element [..., F]. The last field varies fastest."""
        number: Any = 0
        for field, value in self._split_fields(element):
            number = number * field.size + field.number(value)
        return number

    def element(self, number: Array) -> Array:
        """Return the element [..., F] at each index [...]: the inverse of `number`."""
        values = []
        for field in reversed(self.fields.values()):
            number, field_number = divmod(number, field.size)
            values.append(field.element(field_number))
        stack = jnp.stack if isinstance(number, jax.Array) else np.stack
        return stack(values[::-1], axis=-1).astype(self.dtype)

    def _convert_to_dict(self, value: Any) -> dict[str, Any]:
        if isinstance(value, str):
            value = value.split("|", len(self.fields) - 1)
        if hasattr(value, "_asdict"):
            value = value._asdict()
        if not isinstance(value, Mapping):
            if not isinstance(value, tuple | list):
                value = (
                    [value[..., i] for i in range(value.shape[-1])] if np.ndim(value) else [value]
                )
            if len(value) == len(self.fields):
                return dict(zip(self.fields, value, strict=True))
        elif value.keys() == self.fields.keys():
            return {name: value[name] for name in self.fields}
        received = (
            ", ".join(map(str, value)) if isinstance(value, Mapping) else f"{len(value)} values"
        )
        raise ValueError(f"Expected the fields {', '.join(self.fields)}, but got {received}.")

    def pack(self, value: Any) -> jax.Array:
        """Convert a named tuple, dict, tuple or vector, which may be traced, to an element [F]."""
        named = self._convert_to_dict(value).items()
        values = [self.fields[name].pack(part, f"The field {name!r}") for name, part in named]
        return jnp.stack(jnp.broadcast_arrays(*values), axis=-1)

    def unpack(self, element: Array) -> Any:
        """Convert elements [..., F] to a named tuple of arrays [...] with `replace(**fields)`."""
        return self._record(*(value for _, value in self._split_fields(element)))

    def parse(self, label: Any, kind: str = "value") -> np.ndarray:
        """Convert one concrete label to an element.

        Args:
            label: A named tuple, dict, tuple or vector of the fields' labels.
            kind: What `label` is, such as "state", for the error message.

        Returns:
            The element [F].

        Raises:
            ValueError: If the fields differ from the space's, or a value is out of range.
        """
        named = self._convert_to_dict(label).items()
        return np.array([self.fields[n].parse(part, f"{kind}'s {n}") for n, part in named])

    def label(self, element: Array) -> Any:
        """Return one element [F] as a named tuple of labels."""
        return self._record(*(field.label(value) for field, value in self._split_fields(element)))

    def describe(self, element: Array) -> str:
        """Format one element [F] for a message."""
        return repr(self.label(element))

    def columns(self, elements: np.ndarray, name: str) -> dict[str, Any]:
        """Return the labels of `elements` [N, F] as one table column per field."""
        pairs = zip(self.fields, self._split_fields(elements), strict=True)
        return {n: field.columns(values, n)[n] for n, (field, values) in pairs}

    def to_json(self) -> dict[str, Any]:
        """Return the description that `deserialize_space` reads."""
        return {"fields": {name: field.to_json() for name, field in self.fields.items()}}

    def __repr__(self) -> str:
        return f"Fields({', '.join(f'{name}={field!r}' for name, field in self.fields.items())})"


FiniteSpace = Discrete | Fields


def get_fields(space: Space) -> dict[str, Any]:
    """Return a space's fields by name. Any space but `Fields` is one field with an empty name."""
    return space.fields if isinstance(space, Fields) else {"": space}


def list_elements(space: FiniteSpace) -> np.ndarray:
    """Return all elements [size, *shape], in order."""
    return np.asarray(space.element(np.arange(space.size, dtype=np.int32)))


def convert_to_finite_space(values: object) -> FiniteSpace:
    """Return `values` if it is a finite space, else `Discrete(values)`."""
    return values if isinstance(values, FiniteSpace) else Discrete(values)


def deserialize_space(saved: dict[str, Any]) -> Any:
    """Rebuild a space from the result of its `to_json`."""
    if "low" in saved:
        return Box(saved["low"], saved["high"], saved["shape"], saved["dtype"])
    if "parts" in saved:
        parts = [deserialize_space(part) for part in saved["parts"]]
        if saved["names"]:
            return Tree(_get_record_type(tuple(saved["names"]))(*parts))
        return Tree(dict(zip(saved["keys"], parts, strict=True)) if saved["keys"] else tuple(parts))
    if "fields" in saved:
        return Fields(**{name: deserialize_space(field) for name, field in saved["fields"].items()})
    values = range(saved["start"], saved["start"] + saved["size"])
    if saved["enum"]:
        make_enum: Any = enum.IntEnum
        return Discrete(make_enum("Saved", list(zip(saved["labels"], values, strict=True))))
    return Discrete(saved["labels"] or values)


def is_integer_literal(text: str) -> bool:
    """Whether `text` is an integer as Python formats it, unlike "007" or "+1"."""
    return bool(re.fullmatch(r"0|-?[1-9][0-9]{0,99}", text))


def normalize_label(label: Any) -> Any:
    """Convert a label that may contain arrays or lists to a hashable Python value."""
    label = label.tolist() if hasattr(label, "tolist") else label
    return tuple(map(normalize_label, label)) if isinstance(label, list | tuple) else label


@functools.cache
def _get_record_type(names: tuple[str, ...]) -> Any:
    """One class for each set of names, so that equal spaces give equal pytrees."""
    create_namedtuple: Any = collections.namedtuple
    record = create_namedtuple("Record", names)
    if "replace" not in names:
        record.replace = record._replace
    record.__repr__ = lambda self: f"({', '.join(map('{}={!r}'.format, names, self))})"
    return record
