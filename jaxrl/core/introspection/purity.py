"""An instrumented trace of user code, for the mistakes that its jaxpr does not show."""

import contextlib
import inspect
import random
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import numpy as np

from jaxrl.core.introspection.comparisons import ComparisonError, watch_comparisons
from jaxrl.core.introspection.user_code import locate_frame

# A part of JAX's cache keys, so that a helper which the user jitted is traced again.
_trace_context = jax.make_user_context(0)
_context_value = 1
# How NumPy seeds a generator that is given no seed.
_READ_ENTROPY = random.SystemRandom.getrandbits.__code__


def require_traceable_semantics(function: Callable[..., Any], *arguments: Any) -> None:
    """Raise an error for always-false comparisons, and draws that a trace would make constant.

    Any other error is left for the caller's own trace to report.
    """
    global _context_value
    generators = _GeneratorStates()
    _trace_with_observer(function, arguments, generators.collect_generators)
    if not generators.have_advanced():
        return
    # Code that fills a cache, or that seeds its generator, leaves the states alone a second time.
    _context_value += 1
    generators.record_states()
    _trace_with_observer(function, arguments, generators.locate_draw)
    _context_value += 1
    if generators.location and generators.have_advanced():
        raise ValueError(
            f"{generators.location} is not pure: it draws from a global generator, or a stored or "
            "unseeded one, whose first result would be compiled in as a constant. In outcomes and "
            "start, return an Outcome for each possibility; in step and reset, use jax.random; "
            "in a policy, return probabilities."
        )


def _trace_with_observer(
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    observe: Callable[[FrameType, str], None],
) -> None:
    try:
        with _trace_context(_context_value), watch_comparisons(observe):
            jax.eval_shape(lambda *inputs: (function(*inputs), None)[1], *arguments)
    except ComparisonError:
        raise
    except Exception:
        return


class _GeneratorStates:
    """The global random generators, and those that the executed code can name."""

    def __init__(self) -> None:
        self.states: dict[Any, Any] = {
            module: _read_state(module) for module in (random, np.random)
        }
        self.location = ""
        self._reads_entropy = False
        self._previous_location = ""

    def collect_generators(self, frame: FrameType, event: str) -> None:
        self._reads_entropy |= frame.f_code is _READ_ENTROPY
        if event != "call":
            return
        names = frame.f_code.co_names
        values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
        values += [_get_member(value, name) for value in values for name in names]
        for value in values:
            is_generator = isinstance(value, np.random.Generator | np.random.RandomState)
            if (is_generator or type(value) is random.Random) and value not in self.states:
                self.states[value] = _read_state(value)

    def record_states(self) -> None:
        self._reads_entropy = False
        self.states = {generator: _read_state(generator) for generator in self.states}

    def have_advanced(self) -> bool:
        return self._reads_entropy or any(
            _read_state(generator) != state for generator, state in self.states.items()
        )

    def locate_draw(self, frame: FrameType, event: str) -> None:
        self._reads_entropy |= frame.f_code is _READ_ENTROPY
        if event == "library_call":
            return
        if not self.location and self.have_advanced():
            self.location = self._previous_location
        self._previous_location = locate_frame(frame)


def _get_member(owner: Any, name: str) -> Any:
    with contextlib.suppress(TypeError):
        return inspect.getattr_static(owner, name, None)
    return None


def _read_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif hasattr(generator, "get_state"):
        state = generator.get_state(legacy=False)
    else:
        return generator.getstate()
    return [np.asarray(leaf).tolist() for leaf in jax.tree.leaves(state)]
