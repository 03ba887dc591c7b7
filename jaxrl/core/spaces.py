"""Spaces of observations and actions. An *element* of a space is an array, or a tree of them."""

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxrl.runtime.array_types import Array, PyTree


class Space:
    """A set of arrays of one shape and dtype. Spaces are immutable and compare by content."""

    shape: tuple[int, ...]
    dtype: Any
    _identity: tuple[Any, ...]

    @property
    def parts(self) -> PyTree:
        """A pytree with the structure of an element, whose leaves are the spaces of its arrays."""
        return self

    def sample(self, key: jax.Array) -> jax.Array:
        """Sample one element with the random `key`."""
        raise NotImplementedError

    def contains(self, element: Array) -> Array:
        """Return whether [...] each element [..., *shape] is in the space."""
        raise NotImplementedError

    def pack(self, value: PyTree) -> jax.Array:
        """Convert a value that user code returns to an element."""
        return jnp.asarray(value, self.dtype)

    def unpack(self, element: Array) -> PyTree:
        """Convert an element to the form that user code receives."""
        return element

    def to_json(self) -> dict[str, Any]:
        """Return the description that `deserialize_space` reads."""
        raise ValueError(f"A {type(self).__name__} space cannot be saved.")

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._identity)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._identity == other._identity


class Box(Space):
    """Arrays between `low` and `high` inclusive, which may be infinite.

    Args:
        low: The lower bounds, broadcast to `shape`.
        high: The upper bounds, broadcast to `shape`.
        shape: The shape of an element; by default that of the bounds.
        dtype: The dtype of an element.

    Raises:
        ValueError: If `low` exceeds `high` anywhere.
    """

    def __init__(
        self,
        low: npt.ArrayLike,
        high: npt.ArrayLike,
        shape: tuple[int, ...] | None = None,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        self.shape = tuple(
            np.broadcast_shapes(np.shape(low), np.shape(high)) if shape is None else shape
        )
        self.dtype = np.dtype(dtype)
        self.low = np.broadcast_to(np.asarray(low).astype(np.float32), self.shape)
        self.high = np.broadcast_to(np.asarray(high).astype(np.float32), self.shape)
        if not np.all(self.low <= self.high):
            raise ValueError(f"Box requires low <= high, not low={low} and high={high}.")
        self._identity = (self.shape, self.dtype, self.low.tobytes(), self.high.tobytes())

    def sample(self, key: jax.Array) -> jax.Array:
        """Sample uniformly between finite bounds; else normally, folded at a finite bound."""
        has_low = np.isfinite(self.low)
        has_high = np.isfinite(self.high)
        low = np.where(has_low, self.low, 0)
        high = np.where(has_high, self.high, 0)
        if self.dtype.kind != "f":
            if not (has_low & has_high).all():
                raise ValueError(f"Sampling integers requires finite bounds, not {self!r}.")
            bounds = low.astype(np.int32), high.astype(np.int32) + 1
            return jax.random.randint(key, self.shape, *bounds).astype(self.dtype)
        uniform = jax.random.uniform(key, self.shape, self.dtype, low, high)
        if (has_low & has_high).all():
            return uniform
        normal = jax.random.normal(jax.random.fold_in(key, 1), self.shape, self.dtype)
        cases = [has_low & has_high, has_low, has_high]
        return jnp.select(cases, [uniform, low + abs(normal), high - abs(normal)], normal)

    def contains(self, element: Array) -> Array:
        is_inside = (element >= self.low) & (element <= self.high)
        return is_inside.all(tuple(range(-len(self.shape), 0)))

    def to_json(self) -> dict[str, Any]:
        bounds = {"low": self.low, "high": self.high}
        compact = {n: (x.min() if x.min() == x.max() else x).tolist() for n, x in bounds.items()}
        return compact | {"shape": self.shape, "dtype": self.dtype.name}

    def __repr__(self) -> str:
        return f"Box({self.low.min():g}, {self.high.max():g}, shape={self.shape})"


class Tree(Space):
    """Observations that are a dict, tuple or other pytree, as in `Tree({"image": Box(...)})`.

    Args:
        spaces: A pytree with the structure of an observation and a space at each leaf.

    Raises:
        TypeError: If a leaf is not a space.
    """

    def __init__(self, spaces: PyTree) -> None:
        self.spaces = jax.tree.map(lambda x: getattr(x, "parts", x), spaces)
        leaves, structure = jax.tree.flatten(self.spaces)
        if not all(isinstance(leaf, Space) for leaf in leaves):
            raise TypeError(f"The leaves of a Tree must be spaces, not {spaces!r}.")
        self._identity = (structure, *leaves)

    @property
    def parts(self) -> PyTree:
        return self.spaces

    def _map_method(self, method: str, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda space, part: getattr(space, method)(part), self.spaces, tree)

    def sample(self, key: jax.Array) -> PyTree:
        structure, *leaves = self._identity
        return self._map_method(
            "sample", structure.unflatten(list(jax.random.split(key, len(leaves))))
        )

    def contains(self, element: PyTree) -> Array:
        return jax.tree.reduce(operator.and_, self._map_method("contains", element))

    def pack(self, value: PyTree) -> PyTree:
        return self._map_method("pack", value)

    def unpack(self, element: PyTree) -> PyTree:
        return self._map_method("unpack", element)

    def to_json(self) -> dict[str, Any]:
        """Dicts and named tuples keep their names. Any other container is saved as a tuple."""
        parts = jax.tree.leaves(self.spaces, is_leaf=lambda part: part is not self.spaces)
        return {
            "keys": sorted(self.spaces) if type(self.spaces) is dict else None,
            "names": getattr(self.spaces, "_fields", None),
            "parts": [(p if isinstance(p, Space) else Tree(p)).to_json() for p in parts],
        }

    def __repr__(self) -> str:
        return f"Tree({self.spaces!r})"
