"""Comparisons that are always false because an `IntEnum` value reaches user code as an array.

Python gives `is` no hook, and JAX lets an array differ from a string. The user's frames are
therefore followed with `sys.settrace`, and the run-time operands of each comparison are inspected.
"""

import contextlib
import dis
import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxrl.core.introspection.user_code import get_instructions, is_user_file, locate_frame

_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_VARIABLE_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME")
_TRACER_EQUALITY = jax.core.Tracer.__eq__.__code__


class _Step(NamedTuple):
    """One bytecode operation, and its effect on the depth of the stack."""

    name: str
    argument: Any
    stack_effect: int


class ComparisonError(TypeError):
    """A comparison that would be false for every value."""


@contextlib.contextmanager
def watch_comparisons(observe: Callable[[FrameType, str], None] | None = None) -> Iterator[None]:
    """Raise a `ComparisonError` if one is executed. `observe` sees each traced event."""

    errors: list[ComparisonError] = []

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        if frame.f_code is _TRACER_EQUALITY:
            return on_equality_event
        if not is_user_file(frame.f_code.co_filename):
            return observe(frame, "library_call") if observe else None
        frame.f_trace = on_user_event  # Python 3.12 ignores `f_trace_opcodes` without it
        frame.f_trace_opcodes = bool(_find_comparisons(frame.f_code))
        return on_user_event(frame, event, None)

    def on_equality_event(frame: FrameType, event: str, result: Any) -> Any:
        if result is NotImplemented:
            errors.extend(_check_equality(frame))
        return on_equality_event

    def on_user_event(frame: FrameType, event: str, _: Any) -> Any:
        if event == "opcode":
            errors.extend(_check_instruction(frame))
        elif observe:
            observe(frame, event)
        return on_user_event

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)
        if errors:  # raised only now, where the traced code cannot catch it
            raise errors[0] from None


def _check_equality(frame: FrameType) -> Iterator[ComparisonError]:
    """For a tracer's `==`, however it was reached: reflected, by `in`, or within a tuple."""
    caller = frame.f_back
    if caller and is_user_file(caller.f_code.co_filename):
        operands = _unpack_tuples(frame.f_locals[name] for name in frame.f_code.co_varnames[:2])
        if _is_integer_array(operands[0]) and isinstance(operands[-1], str | enum.Enum):
            yield _describe_inequality(caller, operands[-1])


def _describe_inequality(frame: FrameType, other: Any) -> ComparisonError:
    return ComparisonError(
        f"{locate_frame(frame)}: a state or action is an integer array here, so it never equals "
        f"{other!r}. Compare it with the IntEnum's member, using ==."
    )


def _check_instruction(frame: FrameType) -> Iterator[ComparisonError]:
    if (comparison := _find_comparisons(frame.f_code).get(frame.f_lasti)) is None:
        return
    operation, *operands = comparison
    left, right = (_evaluate_operand(frame, operand) for operand in operands)
    for (values, is_exact), (others, is_other_exact) in ((left, right), (right, left)):
        # A call may convert a NumPy integer to a member, but cannot convert a tracer.
        arrays = [x for x in _unpack_tuples(values) if is_exact or isinstance(x, jax.core.Tracer)]
        if not any(map(_is_integer_array, arrays)):
            continue
        if operation == "IS_OP":
            if any(isinstance(other, enum.Enum | enum.EnumType) for other in others):
                yield ComparisonError(
                    f"{locate_frame(frame)}: a state or action is an integer array here, so `is` "
                    "never finds it identical to an IntEnum's member. Use == or !=."
                )
        elif is_exact and is_other_exact:
            is_collection = isinstance(others[0], tuple | list | set | frozenset | dict)
            names = others[0] if is_collection else others
            if names and all(isinstance(name, str) for name in names):
                yield _describe_inequality(frame, next(iter(names)))


def _is_integer_array(value: Any) -> bool:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    return is_array and jax.dtypes.issubdtype(value.dtype, np.integer)


def _unpack_tuples(values: Any) -> list[Any]:
    return [x for value in values for x in (value if isinstance(value, tuple) else [value])]


@functools.lru_cache(1024)
def _find_comparisons(code: CodeType) -> dict[int, tuple[Any, ...]]:
    """By offset: each comparison's name, and the steps that compute its two operands."""
    steps: list[_Step] = []
    comparisons = {}
    for instruction in get_instructions(code):
        name = instruction.opname
        if name in _COMPARISONS:
            middle = _find_operand_start(steps, len(steps))
            first = _find_operand_start(steps, middle)
            comparisons[instruction.offset] = (name, steps[first:middle], steps[middle:])
        if name.count("FAST") == 2:  # two instructions in one
            is_store = (name.startswith("STORE"), name.endswith("STORE_FAST"))
            for variable, stores in zip(instruction.argval, is_store, strict=True):
                steps.append(
                    _Step("STORE", None, -1) if stores else _Step("LOAD_FAST", variable, 1)
                )
        else:
            effect = dis.stack_effect(instruction.opcode, instruction.arg)
            name = "BINARY_SUBSCR" if instruction.argrepr == "[]" else name
            steps.append(_Step(name, instruction.argval, effect))
    return comparisons


def _find_operand_start(steps: list[_Step], end: int) -> int:
    depth = 0
    while end and depth < 1:
        end -= 1
        depth += steps[end].stack_effect
    return end


def _evaluate_operand(frame: FrameType, steps: list[_Step]) -> tuple[Any, bool]:
    """The values that an operand loads, and whether that is the operand itself. Runs no calls."""
    values: list[Any] = []
    is_exact = True
    for name, argument, _ in steps:
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            values.append(argument)
        elif name.startswith(_VARIABLE_LOADS):
            namespace = frame.f_locals if argument in frame.f_locals else frame.f_globals
            values.append(namespace.get(argument))
        elif name == "LOAD_ATTR" and values:
            is_data = isinstance(values[-1], tuple | enum.Enum | enum.EnumType)
            read_attribute: Any = getattr if is_data else inspect.getattr_static
            values[-1] = read_attribute(values[-1], argument, None)
        elif name == "BINARY_SUBSCR" and len(values) > 1 and _is_subscriptable(*values[-2:]):
            values[-2:] = [values[-2][values[-1]]]
        elif name == "BUILD_TUPLE" and 0 < argument <= len(values):
            values[-argument:] = [tuple(values[-argument:])]
        else:
            is_exact = False
    return values, is_exact and len(values) == 1


def _is_subscriptable(container: Any, index: Any) -> bool:
    is_sequence = isinstance(container, tuple | list) and isinstance(index, int)
    return is_sequence and -len(container) <= index < len(container)
