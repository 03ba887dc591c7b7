"""Sharding of one trial's instances and minibatches over devices."""

from collections.abc import Callable

import jax

from jaxrl.backend.dispatch import select_by_platform

# The mesh axis over which one trial's instances and minibatches are split.
ROW_AXIS = "rows"


def select_for_one_cpu[T](*, cpu: Callable[[], T], default: Callable[[], T]) -> T:
    """Call `select_by_platform`, but always use `default` when sharding over `ROW_AXIS`."""
    if ROW_AXIS in jax.sharding.get_abstract_mesh().axis_names:
        return default()
    return select_by_platform(cpu=cpu, default=default)


def shard_rows[T](rows: T) -> T:
    """Shard arrays [B, ...] along B, if one trial spans several devices."""
    if ROW_AXIS not in jax.sharding.get_abstract_mesh().axis_names:
        return rows
    return jax.lax.with_sharding_constraint(rows, jax.P(ROW_AXIS))
