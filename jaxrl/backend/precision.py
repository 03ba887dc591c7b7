"""The floating-point precision of exact methods."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.devices import get_accelerator, get_default_device
from jaxrl.runtime.array_types import PyTree

DTYPES = ("float64", "float32")


def is_traced(*inputs: PyTree) -> bool:
    """Return whether this runs under `jit`, or any of `inputs` is a tracer."""
    # Under `jit` even a constant is traced; under `grad` and `vmap`, only the inputs are.
    leaves = [jax.lax.stop_gradient(0), *jax.tree.leaves(inputs)]
    return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)


def get_native_dtype() -> str:
    """Return the widest floating-point dtype that the accelerator supports."""
    return DTYPES[get_accelerator().platform == "tpu"]


def get_machine_epsilon() -> float:
    """Return twice the unit roundoff of the dtype that JAX currently computes in."""
    return float(jnp.finfo(jax.dtypes.canonicalize_dtype(np.float64)).eps)


def use_float64_device() -> contextlib.AbstractContextManager[None]:
    """Return a scope whose default device supports float64: the host's CPU in place of a TPU."""
    if get_default_device().platform != "tpu":
        return contextlib.nullcontext()
    return jax.default_device(jax.local_devices(backend="cpu")[0])
