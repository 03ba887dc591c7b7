"""Device placement: small work runs on the host's CPU, and large work on an accelerator."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

import jax
from jaxlib.xla_client import Device

from jaxrl.runtime.validation import require_known

PLATFORMS = ("cpu", "gpu", "tpu")

# Inside `use_device`, the device that `select_device` returns for large work.
_accelerator = contextvars.ContextVar[Device | None]("accelerator", default=None)


def get_default_device() -> Device:
    """Return the device on which JAX now runs a program whose inputs are uncommitted."""
    device = jax.default_device.value
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


def get_accelerator() -> Device:
    """Return the device for large work, which is the CPU if there is no other."""
    return _accelerator.get() or get_default_device()


def get_memory_limit(device: Device) -> int | None:
    """Return the bytes that JAX may allocate on `device`, or None for a CPU."""
    return (device.memory_stats() or {}).get("bytes_limit")


def select_device(is_large: Callable[[Device], bool]) -> Device:
    """Return the accelerator if `is_large(accelerator)`, and otherwise the default device."""
    accelerator = get_accelerator()
    default = get_default_device()
    return accelerator if accelerator != default and is_large(accelerator) else default


def put_on_device[T](tree: T, device: Device) -> T:
    """Copy `tree` to `device`, where the programs that read it then run. A CPU shares memory."""
    is_default_cpu = device.platform == "cpu" and device == get_default_device()
    return jax.device_put(tree, None if is_default_cpu else device, may_alias=True)


@contextlib.contextmanager
def use_device(device: str | Device | None = None) -> Iterator[None]:
    """Run everything on `device`: "cpu", "gpu", "tpu" or a `jax.Device`.

    With None, the default device becomes the host's CPU, and `select_device` moves large work to
    the accelerator. Inside another such scope, None keeps that scope's choice.

    Raises:
        ValueError: JAX has no such device.
        MemoryError: The accelerator ran out of memory.
    """
    if device is not None:
        default = accelerator = _find_device(device)
    else:
        accelerator = get_accelerator()
        default = get_default_device() if _accelerator.get() else _find_host_device()
    token = _accelerator.set(accelerator)
    try:
        with jax.default_device(default):
            yield
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(
            f"{accelerator.device_kind} ran out of memory. Use a smaller problem, or "
            f"device='cpu' on an accelerator. {str(error).splitlines()[0]}"
        ) from error
    finally:
        _accelerator.reset(token)


def _find_device(device: str | Device) -> Device:
    if isinstance(device, Device):
        return device
    device = "gpu" if device in ("cuda", "rocm") else device
    require_known(device, PLATFORMS, "device")
    default = get_default_device()
    try:
        return default if default.platform == device else jax.local_devices(backend=device)[0]
    except RuntimeError:
        raise ValueError(
            f"device={device!r} is not available: JAX finds only {default.platform!r}. "
            "Check the JAX installation and JAX_PLATFORMS."
        ) from None


def _find_host_device() -> Device:
    """The processes of a distributed job keep their default devices, as collectives run there."""
    if jax.process_count() == 1:
        with contextlib.suppress(ValueError):  # JAX_PLATFORMS can exclude the CPU
            return _find_device("cpu")
    return get_default_device()
