"""The numbering of a problem's states, which all its arrays share."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.finite_spaces import FiniteSpace, deserialize_space
from jaxrl.core.introspection.comparisons import watch_comparisons
from jaxrl.core.introspection.tracing import has_enum
from jaxrl.core.struct import Struct, static
from jaxrl.formats.archive import Arrays, Header
from jaxrl.runtime.array_types import Array


class States(Struct):
    """Some or all elements of a finite space, in the space's order.

    Attributes:
        space: The space, which provides names and labels.
        subset: The included elements [S, *space.shape], or None for all.
        acting: For the states of a log, whether [S] it has an action in each. Otherwise None.
    """

    space: FiniteSpace = static()
    subset: Array | None = None
    acting: Array | None = None

    def __len__(self) -> int:
        return self.space.size if self.subset is None else len(self.subset)

    def __getitem__(self, index: int) -> Any:
        """Return the label of the state at `index`."""
        return self.space.label(self.elements(np.asarray(range(len(self))[index])))

    def index(self, state: Any = None, /, **fields: Any) -> int:
        """Return the index of a state in the model's arrays.

        Args:
            state: A label, a tuple or a dict.
            **fields: Alternatively, the state's fields by name.

        Raises:
            ValueError: If the state is outside the space, unreachable or absent from the log.
        """
        element = np.asarray(self.space.parse(fields or state, "state"))
        index = int(self.find(element))
        if index < 0:
            reason = "reachable" if self.acting is None else "in the log"
            raise ValueError(f"The state {self.space.describe(element)} is not {reason}.")
        return index

    def elements(self, indices: Array | None = None) -> Array:
        """Return the elements [..., *space.shape] at `indices` [...]; by default all."""
        indices = np.arange(len(self), dtype=np.int32) if indices is None else indices
        if self.subset is None:
            return self.space.element(indices)
        subset = jnp.asarray(self.subset) if isinstance(indices, jax.Array) else self.subset
        return subset[indices]

    def apply_function(self, function: Callable[[Any], Any]) -> list[Any]:
        """Call a user's Python `function` on each state, and return the results."""
        space = self.space
        convert = space.label if space.needs_python else space.unpack
        is_enum = has_enum(space) and not space.needs_python
        with watch_comparisons() if is_enum else contextlib.nullcontext():
            return [function(convert(state)) for state in self.elements().astype(np.int64)]

    def describe(self, index: int) -> str:
        """Format the state at `index` for a message."""
        return repr(self[int(index)])

    def find(self, elements: Array) -> Array:
        """Return the indices [...] of `elements` [..., *space.shape]; -1 for those not included."""
        xp: Any = jnp if isinstance(elements, jax.Array) else np
        if self.subset is None:
            return xp.where(self.space.contains(elements), self.space.number(elements), -1)
        # Bisect field by field: an element's number in the whole space can overflow 32 bits.
        size = len(self.subset)
        width = math.prod(self.space.shape)
        rows = xp.asarray(self.subset).reshape(size, width)
        queries = elements if self.space.shape else elements[..., None]

        def bisect_interval(level: int | jax.Array, low: Array) -> Array:
            probe = xp.minimum(low + (stride >> level), size - 1)
            row = rows[probe]
            is_at_most = True
            for i in reversed(range(width)):
                is_at_most = (row[..., i] < queries[..., i]) | (
                    row[..., i] == queries[..., i]
                ) & is_at_most
            return xp.where(is_at_most, probe, low).astype(np.int32)

        stride = 1 << size.bit_length() - 1
        level_count = size.bit_length()
        low = xp.zeros(queries.shape[:-1], np.int32)
        if xp is jnp:
            low = jax.lax.fori_loop(0, level_count, bisect_interval, low)
        else:
            for level in range(level_count):
                low = bisect_interval(level, low)
        return xp.where((rows[low] == queries).all(-1), low, -1)

    def to_saved(self) -> tuple[Header, Arrays]:
        """Return the parts of a file's header and arrays that `from_saved` reads."""
        return {"states": self.space.to_json()}, {"subset": self.subset, "acting": self.acting}

    @staticmethod
    def from_saved(header: Header, arrays: Arrays) -> "States":
        """Read the states of a saved model, policy or solution."""
        space = deserialize_space(header["states"])
        return States(space=space, subset=arrays.get("subset"), acting=arrays.get("acting"))

    def __repr__(self) -> str:
        return f"States({len(self):,} of {self.space!r})"
