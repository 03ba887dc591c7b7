"""A thread pool that propagates JAX's thread-local configuration to its tasks."""

import concurrent.futures
from collections.abc import Callable

import jax

from jaxrl.runtime.resources import get_core_count


class JaxThreadPool(concurrent.futures.ThreadPoolExecutor):
    """One thread per core. A task runs with the precision and default device of its submitter."""

    def __init__(self) -> None:
        super().__init__(get_core_count())

    def submit[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        is_x64 = jax.enable_x64.value
        device = jax.default_device.value

        def run_task() -> T:
            with jax.enable_x64(is_x64), jax.default_device(device):
                return function(*args, **kwargs)

        return super().submit(run_task)
