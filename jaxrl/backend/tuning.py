"""Device-dependent decisions: placement, vectorisation, block sizes and memory budgets."""

import contextlib
import math

import jax

from jaxrl.backend.devices import get_default_device, get_memory_limit, select_device
from jaxrl.backend.dispatch import trace_for_platform
from jaxrl.runtime.resources import get_core_count, get_total_memory

# A CPU core's time for each weight and observation, in acting and learning combined.
CPU_SECONDS_PER_WEIGHT = 7e-10
CPU_SECONDS_PER_TABULAR_STEP = 5e-8
# An accelerator's additional compilation time, which a run must save to use it.
MIN_SAVED_SECONDS = 8.0
# An accelerator's latency for a step of any width.
_ACCELERATOR_STEP_SECONDS = 5e-5
# Slower steps always run on the accelerator, as the estimate omits the environment's cost.
_MAX_CPU_STEP_SECONDS = 3e-3
# The fractions of memory that a wave of trials may use. Host memory also holds a checkpoint's copy.
_ACCELERATOR_MEMORY_FRACTION = 0.7
_HOST_MEMORY_FRACTION = 0.3
# With cheaper sweeps, a CPU finishes a solve before an accelerator has compiled it.
MIN_ACCELERATOR_BYTES = 2**28
# The ratio of a solve's peak device memory to the size of its transitions.
_WORKSPACE_FACTOR = 2
# An accelerator's blocks are larger by this factor.
_ACCELERATOR_BLOCK_FACTOR = 128


def is_accelerator_faster(trial_count: int, step_count: int, cpu_step_seconds: float) -> bool:
    """Estimate whether a training run ends sooner on an accelerator than on the host's CPU.

    Args:
        trial_count: The number of combinations of a setting and a seed.
        step_count: The number of sequential steps in each trial.
        cpu_step_seconds: The time that one CPU core takes for one step of one trial.
    """
    trials_per_core = -(-trial_count // get_core_count())
    cpu_seconds = trials_per_core * cpu_step_seconds
    saved_seconds = step_count * (cpu_seconds - _ACCELERATOR_STEP_SECONDS)
    return saved_seconds > MIN_SAVED_SECONDS or cpu_seconds > _MAX_CPU_STEP_SECONDS


def should_vectorize(device: jax.Device, prefers_vmap_on_cpu: bool) -> bool:
    """Return whether trials run under `vmap` by default, as they always do on an accelerator."""
    return device.platform != "cpu" or prefers_vmap_on_cpu


def has_multiple_cpu_devices() -> bool:
    """Return whether this host's CPU is split into devices, over which `vmap` can be sharded."""
    return jax.local_device_count("cpu") > 1


def list_global_devices(device: jax.Device | None = None) -> list[jax.Device]:
    """List all processes' devices on the platform of `device`, by default the default device."""
    return jax.devices((device or get_default_device()).platform)


def list_local_devices() -> list[jax.Device]:
    """List this process's devices on the default device's platform."""
    return jax.local_devices(backend=get_default_device().platform)


def get_wave_memory_budget(device_bytes: int | None, device_count: int) -> float:
    """Return the bytes that concurrent trials may use. `device_bytes` is None for a CPU."""
    if device_bytes:
        return _ACCELERATOR_MEMORY_FRACTION * device_bytes * device_count
    return _HOST_MEMORY_FRACTION * get_total_memory()


def trace_for_default_device() -> contextlib.AbstractContextManager[None]:
    """Return a scope that traces only the implementations for the default device's platform."""
    return trace_for_platform(get_default_device().platform)


def select_sweep_device(sweep_bytes: float, nbytes: float) -> jax.Device:
    """Return the accelerator if sweeps are large and `nbytes` fit in its memory, else the CPU."""

    def is_large(accelerator: jax.Device) -> bool:
        fits = _WORKSPACE_FACTOR * nbytes <= (get_memory_limit(accelerator) or math.inf)
        has_dtype = accelerator.platform != "tpu" or not jax.enable_x64.value
        return sweep_bytes >= MIN_ACCELERATOR_BYTES and fits and has_dtype

    return select_device(is_large)


def scale_block_size(cpu_block_size: int, device: jax.Device) -> int:
    """Return the block size for `device`, given the one that suits a CPU's cache."""
    return cpu_block_size * (1 if device.platform == "cpu" else _ACCELERATOR_BLOCK_FACTOR)


def runs_scalar_loops_quickly(device: jax.Device) -> bool:
    """Return whether `device` suits sequential scalar work, such as a Gauss-Seidel pass."""
    return device.platform == "cpu"
