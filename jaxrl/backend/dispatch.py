"""Selection between implementations by the platform that a program is lowered for."""

import contextlib
from collections.abc import Callable

import jax

_target_platform = jax.make_user_context(default_value=None)


def trace_for_platform(platform: str) -> contextlib.AbstractContextManager[None]:
    """Return a scope in which `select_by_platform` traces only `platform`'s implementation.

    Every implementation is correct on every platform, so a CPU can also run a GPU's.
    """
    return _target_platform(platform)


def select_by_platform[T](*, cpu: Callable[[], T], default: Callable[[], T]) -> T:
    """Return `cpu()` in a program that is lowered for a CPU, and otherwise `default()`.

    Both must return the same shapes and dtypes.
    """
    platform = _target_platform.value
    if platform is None:
        return jax.lax.platform_dependent(cpu=cpu, default=default)
    return cpu() if platform == "cpu" else default()


def trace_for_array(array: jax.Array) -> contextlib.AbstractContextManager[None]:
    """Return `trace_for_platform` for the devices that hold `array`."""
    (platform,) = {device.platform for device in array.devices()}
    return trace_for_platform(platform)
