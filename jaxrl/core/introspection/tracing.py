"""Error messages for user code that cannot be traced."""

import contextlib
import re
import traceback
from collections.abc import Iterator

import jax

from jaxrl.core.finite_spaces import get_fields
from jaxrl.core.introspection.user_code import is_user_file
from jaxrl.core.spaces import Space

_TRACER_MISUSE = re.compile(r"unhashable type: '\w*Tracer|Tracer\b.* no attribute '?(name|value)\b")


@contextlib.contextmanager
def explain_tracing_errors() -> Iterator[None]:
    """Convert a tracing error to a `TypeError` that names the user's line and the remedy."""
    try:
        yield
    except (TypeError, IndexError, AttributeError) as error:
        is_tracing_error = isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError)
        # A tracer cannot be hashed for a set or a dict, and lacks an enum member's attributes.
        if not is_tracing_error and not _TRACER_MISUSE.search(str(error)):
            raise
        locations = [
            f"{frame.f_code.co_qualname}, line {line},"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if is_user_file(frame.f_code.co_filename)
        ]
        raise TypeError(
            f"{locations[-1] if locations else 'The problem'} cannot be compiled: it uses a traced "
            "array as a Python or NumPy value. Use jnp.where, jnp.minimum, & and | in place of if, "
            "min, and and or; use jnp and jax.scipy in place of np, math, scipy, lists and dicts; "
            "use == and | in place of in; and annotate sizes as int."
        ) from error


def has_enum(space: Space) -> bool:
    """Whether an `IntEnum` names the values of any part of `space`."""
    fields = [field for part in jax.tree.leaves(space.parts) for field in get_fields(part).values()]
    return any(getattr(field, "is_enum", False) for field in fields)
