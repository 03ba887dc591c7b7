"""Checks that a compiled program fits in the device's memory."""

import math
from collections.abc import Callable, Hashable

import jax

from jaxrl.backend.devices import get_default_device, get_memory_limit
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_memory

_MAX_CACHE_SIZE = 64
_BYTES_BY_SIGNATURE: dict[Hashable, int] = {}


def count_bytes(tree: PyTree) -> int:
    """Return the total bytes of a pytree of arrays or of `ShapeDtypeStruct`s."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def get_device_memory() -> int | None:
    """Return the memory limit of one accelerator in bytes, or None on a CPU."""
    return get_memory_limit(get_default_device())


def count_program_bytes(compiled: jax.stages.Compiled) -> int:
    """Return the bytes of a compiled program's results and temporary buffers, on one device."""
    usage = compiled.memory_analysis()
    return 0 if usage is None else int(usage.output_size_in_bytes + usage.temp_size_in_bytes)


def require_call_memory(
    trace: Callable[[], jax.stages.Traced], signature: PyTree, purpose: str, advice: str
) -> None:
    """Raise a `MemoryError` if a `jit` call does not fit. The call itself reuses the compilation.

    Args:
        trace: Returns `jit(function).trace(...)` for the call.
        signature: A pytree whose structure and leaf shapes determine the program.
        purpose: What allocates, as the subject of the error message.
        advice: The remedy, which ends the error message.
    """
    leaves, structure = jax.tree.flatten(signature)
    key = (purpose, structure, *(getattr(leaf, "shape", ()) for leaf in leaves))
    if (num_bytes := _BYTES_BY_SIGNATURE.get(key)) is None:
        traced = trace()
        # XLA may abort on a size that no machine has, so check the results before compiling.
        require_memory(count_bytes(traced.out_info), purpose, advice, get_device_memory())
        if len(_BYTES_BY_SIGNATURE) >= _MAX_CACHE_SIZE:
            _BYTES_BY_SIGNATURE.clear()
        num_bytes = count_program_bytes(traced.lower().compile())
        _BYTES_BY_SIGNATURE[key] = num_bytes
    require_memory(num_bytes, purpose, advice, get_device_memory())
