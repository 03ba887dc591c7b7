"""Communication between the processes of one job. With one process, nothing is communicated."""

import io
import json
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.distributed import global_state


def is_primary_process() -> bool:
    """Whether this is the process that writes results."""
    return jax.process_index() == 0


def gather_bytes(data: bytes) -> list[bytes]:
    """Return each process's `data`. This is a collective: all processes must call it."""
    if jax.process_count() == 1:
        return [data]
    from jax.experimental.multihost_utils import process_allgather

    sizes = np.ravel(process_allgather(np.array([len(data) >> 16, len(data) & 0xFFFF], np.int32)))
    sizes = (sizes[::2].astype(np.int64) << 16) + sizes[1::2]
    padded = np.zeros(1 << int(sizes.max()).bit_length(), np.uint8)  # bounds recompilation
    padded[: len(data)] = np.frombuffer(data, np.uint8)
    return [
        row[:size].tobytes() for row, size in zip(process_allgather(padded), sizes, strict=True)
    ]


def gather_values(value: Any) -> list[Any]:
    """Return each process's JSON-serialisable `value`. This is a collective."""
    return list(map(json.loads, gather_bytes(json.dumps(value).encode())))


def gather_arrays(arrays: dict[str, np.ndarray]) -> list[dict[str, np.ndarray]]:
    """Return each process's named `arrays`. This is a collective."""
    if jax.process_count() == 1:
        return [arrays]
    np.savez(buffer := io.BytesIO(), allow_pickle=False, **arrays)
    return [dict(np.load(io.BytesIO(data))) for data in gather_bytes(buffer.getvalue())]


def run_on_primary(function: Callable[[], Any]) -> Any:
    """Call `function` in the primary process only, and broadcast its JSON-serialisable result.

    Raises:
        ValueError: In every process of a multi-process job, if `function` raised a `ValueError`
            or an `OSError`.
    """
    if jax.process_count() == 1:
        return function()
    result = error_message = None
    try:
        result = function() if is_primary_process() else None
    except (ValueError, OSError) as error:
        error_message = str(error)
    result, error_message = gather_values([result, error_message])[0]
    if error_message:
        raise ValueError(error_message)
    return result


def has_preemption_service() -> bool:
    """Whether `jax.distributed.initialize` installed its SIGTERM handler, which does not exit."""
    return global_state.preemption_sync_manager is not None


def has_preemption_notice() -> bool:
    """Whether JAX's SIGTERM handler has recorded a SIGTERM in any process.

    JAX's public `reached_preemption_sync_point` needs a step counter common to all processes.
    """
    if global_state.client is None or not has_preemption_service():
        return False
    try:
        return bool(global_state.client.key_value_try_get("RECEIVED_PREEMPTION_NOTICE"))
    except jax.errors.JaxRuntimeError:  # the key is not set
        return False


def is_past_deadline(deadline: float) -> bool:
    """Compare with the primary process's `time.monotonic`, so that all processes stop at once."""
    return deadline < math.inf and bool(run_on_primary(lambda: time.monotonic() >= deadline))
