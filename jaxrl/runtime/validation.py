"""Argument validation for every layer: memory, names and numeric ranges."""

import difflib
import math
import numbers
import pkgutil
from collections.abc import Iterable
from typing import Any

from jaxrl.runtime.resources import get_free_memory

_UNCHECKED_BYTES = 2**24


def require_memory(
    num_bytes: float, purpose: str, advice: str = "", free: float | None = None
) -> None:
    """Raise a `MemoryError` if an allocation does not fit.

    Args:
        num_bytes: The size of the allocation.
        purpose: What allocates, as the subject of the error message.
        advice: The remedy, which ends the error message.
        free: The available bytes; by default the host's free memory.
    """
    if num_bytes <= _UNCHECKED_BYTES:
        return
    if num_bytes > (free_bytes := free or get_free_memory()):
        raise MemoryError(
            f"{purpose} needs {num_bytes / 1e9:,.1f} GB of memory, "
            f"but {free_bytes / 1e9:,.1f} GB is free. {advice}".strip()
        )


def require_known(name: object, known: Iterable[object], kind: str) -> None:
    """Raise a `ValueError` that suggests the closest match if `name` is not in `known`."""
    known = list(known)
    if name not in known:
        choices = {str(choice).lower(): choice for choice in known}
        matches = difflib.get_close_matches(str(name).lower(), choices, n=1, cutoff=0.55)
        hint = f" Did you mean {choices[matches[0]]!r}?" if matches else ""
        listed = ", ".join(map(repr, known[:30])) + (", ..." if len(known) > 30 else "")
        raise ValueError(f"Unknown {kind} {name!r}.{hint} Choose from {listed}.")


def require_count(value: object, name: str, minimum: int = 1) -> None:
    """Raise a `ValueError` unless the parameter `name` is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def convert_to_count(value: Any, name: str, minimum: int = 1) -> int:
    """Apply `require_count` to an entry point's argument, which may be a float such as 1e6."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    require_count(value, name, minimum)
    return int(value)


def require_positive(value: object, name: str, allow_zero: bool = False) -> None:
    """Raise a `ValueError` unless `value` is finite and positive, or 0 with `allow_zero`.

    Arrays are not checked, as they may be traced.
    """
    if isinstance(value, numbers.Real):
        is_valid = 0 < float(value) < math.inf or (allow_zero and value == 0)
    else:
        is_valid = hasattr(value, "shape")
    if not is_valid:
        bound = "of at least 0" if allow_zero else "above 0"
        raise ValueError(f"{name} must be a finite number {bound}, not {value!r}.")


def require_probability(value: Any, name: str) -> None:
    """Raise a `ValueError` unless `value` is in [0, 1]. Arrays may be traced, so they all pass."""
    is_number = isinstance(value, numbers.Real)
    if not (0 <= value <= 1 if is_number else hasattr(value, "shape")):
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}.")


def import_object(name: str) -> Any:
    """Import the object that `module:name` refers to, or raise a `ValueError`."""
    try:
        return pkgutil.resolve_name(name.replace(".py:", ":"))
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{name} cannot be imported: {error}.") from None


def import_subclass(name: str, base: type) -> Any:
    """Import the subclass of `base` that `module:Class` refers to, or raise a `ValueError`."""
    imported = import_object(name)
    if not (isinstance(imported, type) and issubclass(imported, base)):
        raise ValueError(f"{name} is not a subclass of jaxrl.{base.__name__}.")
    return imported
