"""Control of how XLA's CPU backend fuses and schedules operations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from jaxrl.backend.sharding import select_for_one_cpu


def run_as_one_kernel[T](function: Callable[[], T]) -> T:
    """Have XLA's CPU backend compile all of `function`, loops included, into one kernel.

    Otherwise its runtime dispatches each operation of each loop iteration, which makes a
    state-by-state loop over a hundred times slower. The attributes are those that XLA's own
    small-loop pass sets; they change no result. The kernel cannot sort or scatter.
    """
    return select_for_one_cpu(cpu=lambda: _call_as_kernel(function), default=function)


def _call_as_kernel[T](function: Callable[[], T]) -> T:
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()

    @jax.jit
    def kernel() -> tuple[jax.Array, list[jax.Array]]:
        # XLA aborts if it finds that an input is unused, so each is read once more.
        inputs = [x if x.size else jnp.zeros(x.shape, x.dtype) for x in traced.consts]
        reads = [x[(0,) * x.ndim].astype(jnp.float32) for x in inputs if x.size]
        return sum(reads, jnp.float32(0)), jax.core.eval_jaxpr(traced.jaxpr, inputs)

    anchor, results = kernel()
    anchor = set_xla_metadata(anchor, xla_cpu_small_call="true", inlineable="false")
    results = jax.lax.optimization_barrier((anchor, results))[1]
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def run_as_opaque_call[T](function: Callable[[], T]) -> T:
    """Return `function()`, computed in a call that XLA does not inline on a CPU.

    Once more than eight operations are ready at a time, XLA's CPU runtime wakes a second thread,
    which costs more than small operations do. Calls keep that number down.
    """
    compiled = jax.jit(function)  # both implementations share one trace

    def call_opaquely() -> T:
        (first, *rest), structure = jax.tree.flatten(compiled())
        return jax.tree.unflatten(structure, [set_xla_metadata(first, inlineable="false"), *rest])

    return select_for_one_cpu(cpu=call_opaquely, default=compiled)


def prevent_fusion(value: jax.Array) -> jax.Array:
    """Return `value`, computed once and at this point: XLA fuses nothing across a call."""
    return run_as_opaque_call(lambda: jax.lax.max(value, value))


def prevent_recomputation(array: jax.Array) -> jax.Array:
    """Return `array` unchanged. XLA recomputes cheap operations for each use, but no division."""
    return array / (1 + jnp.isnan(array)) if array.dtype.kind == "f" else array
