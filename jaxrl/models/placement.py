"""The devices and the precision in which a model is solved."""

import contextlib
import dataclasses
from collections.abc import Iterator

import jax

from jaxrl.backend.devices import get_accelerator, use_device
from jaxrl.backend.precision import get_native_dtype
from jaxrl.backend.tuning import list_global_devices
from jaxrl.models.dense import Dense
from jaxrl.models.matrix_free import MatrixFree
from jaxrl.models.mdp import MDP
from jaxrl.models.sharded import Sharded

# A sweep that costs less than reading this many bytes gains nothing from more devices.
_MIN_SHARDED_BYTES = 2**28


@contextlib.contextmanager
def place_model(mdp: MDP, dtype: str, shard: bool | None) -> Iterator[MDP]:
    """Enter the precision and device scope of a solve.

    Args:
        mdp: The model to solve.
        dtype: "float64" or "float32".
        shard: Whether to split the model over all devices. None decides by its size.

    Yields:
        `mdp`, or a copy whose device arrays are float32 or sharded.

    Raises:
        ValueError: If `shard` is True and the model is sparse.
    """
    storage = mdp.transitions
    can_shard = isinstance(storage, Dense | MatrixFree)
    if shard and not can_shard:
        raise ValueError(
            "Only a dense or matrix-free model can be sharded, and this is sparse. Omit shard=True."
        )
    if shard is None:
        device_count = len(list_global_devices(get_accelerator()))
        shard = can_shard and device_count > 1 and storage.sweep_bytes >= _MIN_SHARDED_BYTES
    if dtype == "float64" and not shard:
        yield mdp
        return
    storage = jax.device_get(storage)
    with jax.enable_x64(dtype == "float64"), contextlib.ExitStack() as stack:
        # The enclosing float64 scope moved the work from a TPU to the CPU.
        if shard or get_native_dtype() == dtype == "float32":
            stack.enter_context(use_device(get_accelerator()))
        if shard:
            storage.device_copies[storage.device] = Sharded.from_storage(storage)
        yield dataclasses.replace(mdp, transitions=storage)
