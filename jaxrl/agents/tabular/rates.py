"""Learning and exploration rates, which are constant or depend on the step or the visit count."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.agents.agent import convert_to_pytree
from jaxrl.backend.dispatch import select_by_platform
from jaxrl.runtime.validation import require_positive, require_probability


class Decay(NamedTuple):
    """A rate that changes linearly from `start` to `end` over the first `fraction` of a run."""

    start: float
    end: float
    fraction: float = 1.0


class ByVisits(NamedTuple):
    """The rate `scale / n ** power` on the n-th visit, clipped to the range from `least` to 1.

    The default, 1 / n, computes a sample mean.
    """

    power: float = 1.0
    scale: float = 1.0
    least: float | Decay = 0.0


# Not a `type` alias: a field can be swept if `float` is among the arguments of its annotation.
Rate = float | Decay | ByVisits | Callable[[jax.Array], jax.Array]


class StepCounter(NamedTuple):
    """The number of steps taken, which saturates at 2^31 - 1, and the completed fraction."""

    step: jax.Array
    progress: jax.Array


def validate_rate(rate: Rate, name: str, is_fraction: bool = True) -> Rate:
    """Validate a rate and return it as a pytree.

    Args:
        rate: The user's value.
        name: The hyperparameter's name, for error messages.
        is_fraction: Whether the rate must be from 0 to 1, as opposed to any positive number.

    Raises:
        ValueError: If `rate` has the wrong type or is out of range.
    """
    if callable(rate):
        return convert_to_pytree(rate)
    if isinstance(rate, ByVisits):
        require_positive(rate.power, f"{name}.power", allow_zero=True)
        require_positive(rate.scale, f"{name}.scale")
        minimum: Any = validate_rate(rate.least, f"{name}.least")
        return rate._replace(least=minimum)
    if isinstance(rate, Decay):
        require_positive(rate.fraction, f"{name}.fraction")
    elif not (isinstance(rate, numbers.Real) or getattr(rate, "shape", None) == ()):
        raise ValueError(f"{name} must be a number, a Decay, ByVisits or a schedule, not {rate!r}.")
    require_in_range = require_probability if is_fraction else require_positive
    for value in (rate.start, rate.end) if isinstance(rate, Decay) else (rate,):
        require_in_range(value, name)
    return rate


def evaluate_rate(rate: Rate, counter: StepCounter, visit_count: jax.Array) -> jax.Array:
    """Return the current value of `rate`. `visit_count` includes the current visit."""
    if isinstance(rate, Decay):
        elapsed = jnp.minimum(counter.progress / rate.fraction, 1)
        return rate.start + (rate.end - rate.start) * elapsed
    if isinstance(rate, ByVisits):
        power = rate.power
        count = jnp.maximum(visit_count, 1).astype(jnp.result_type(power, float))
        # On a CPU, exponentiation takes as long as the rest of a step.
        divisor = select_by_platform(
            cpu=lambda: jax.lax.cond(power == 1, lambda: count, lambda: count**power),
            default=lambda: count**power,
        )
        return jnp.clip(rate.scale / divisor, evaluate_rate(rate.least, counter, visit_count), 1)
    return jnp.asarray(rate(counter.step) if callable(rate) else rate)
