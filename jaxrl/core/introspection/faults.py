"""Taint analysis of the operations that JAX answers with an arbitrary value instead of an error.

These faults are an index out of range, an integer division by zero, a signed integer overflow, and
a `terminated` flag that is neither 0 nor 1. A jaxpr interpreter carries an array of fault codes
beside each value: 0 where an element is valid, else the code of a fault on which it depends. None
stands for all zeros, so values that cannot be faulty cost nothing.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params

from jaxrl.core.introspection.taint_rules import (
    merge_codes,
    propagate_codes,
    scatter_codes,
    spread_over_output,
)
from jaxrl.core.introspection.user_code import CallSite, find_call_site, is_user_file

# JAX's other functions index out of range on purpose, as `bincount` and `nonzero` do.
_INDEXING_FUNCTIONS = re.compile(r"\.op$|__getitem__|_IndexUpdateRef|^_?take|^dynamic_")
_DIVISIONS = {"div", "rem", "floor_divide", "remainder", "divmod", "fmod"}
_SUMS = {"add", "sub", "neg", "reduce_sum", "cumsum"}
_PRODUCTS = {"mul", "integer_pow", "square", "reduce_prod", "cumprod", "dot_general", "shift_left"}
_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"}

_INDEX = (
    "an index that is out of range, in {}. Correct the index, select another value with "
    'jnp.where, or pass a mode, as in `table.at[index].get(mode="clip")`'
)
_DIVISION = "an integer division by zero, in {}. Select another value with jnp.where"
_OVERFLOW = "an overflow of int{}, in {}. Compute in floating point, as in `1.0 * state`"
TERMINATED_MESSAGE = (
    "a value of terminated that is neither 0 nor 1. For a probability of termination, return two "
    "outcomes, one with terminated=True, or in step draw a bool from the key"
)


@jax.tree_util.register_static
class Messages(tuple[str, ...]):
    """The description of each fault code. A jitted function can return it."""


class Faults(NamedTuple):
    """A function's `result`, fault `codes` of the same structure or None, and their `messages`."""

    result: Any
    codes: Any
    messages: Messages


class _Tainted(NamedTuple):
    """Arrays, and the fault codes of each."""

    values: list[Any]
    codes: list[Any]


class _WhileCarry(NamedTuple):
    state: _Tainted
    should_continue: jax.Array


# Maps a jaxpr, its inputs and their codes to its outputs and their codes.
type _Evaluate = Callable[[Any, list[Any], list[Any]], tuple[list[Any], list[Any]]]


@jax.jit
def convert_to_flag(terminated: jax.Array) -> jax.Array:
    """A real `terminated` as a bool. `find_faults` recognises this function by its name."""
    return terminated != 0


def find_faults(function: Callable[[], Any], integer_bits: int = 64) -> Faults:
    """Evaluate `function`, and find the elements of its result that depend on a fault.

    An integer overflows if it exceeds its own dtype or `integer_bits`.
    """
    traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    unflatten = functools.partial(jax.tree.unflatten, jax.tree.structure(shapes))
    values = list(map(jnp.asarray, jax.core.eval_jaxpr(traced.jaxpr, traced.consts)))
    interpreter = _Interpreter(integer_bits)
    if integer_bits == 64 and not interpreter.can_fault(traced.jaxpr, None):
        return Faults(unflatten(values), None, Messages())
    # The values above keep their custom derivatives. XLA merges the two copies.
    constants = [lax.stop_gradient(constant) for constant in traced.consts]
    codes = [interpreter.check_constant(constant) for constant in constants]
    _, codes = interpreter.evaluate(traced.jaxpr, constants, codes, None)
    codes = unflatten(_fill_codes(values, codes))
    return Faults(unflatten(values), codes, Messages(interpreter.messages))


class _Interpreter:
    """In each method, `caller` is the equation that entered a jitted library function, if any.

    JAX caches such a function's jaxpr, whose tracebacks may therefore be another caller's.
    """

    def __init__(self, integer_bits: int) -> None:
        self.integer_bits = integer_bits
        self.messages = ["", _OVERFLOW.format(integer_bits, "a parameter or constant array")]

    def check_constant(self, constant: jax.Array) -> jax.Array | None:
        if self.integer_bits == 64 or constant.dtype != np.int64:
            return None
        return jnp.int32(abs(constant) >= 2 ** (self.integer_bits - 1))

    def can_fault(self, jaxpr: Any, caller: Any) -> bool:
        return any(self._can_equation_fault(equation, caller) for equation in jaxpr.eqns)

    def _can_equation_fault(self, equation: Any, caller: Any) -> bool:
        inner_caller = _get_inner_caller(equation, caller)
        return self._describe_fault(equation, caller) is not None or any(
            self.can_fault(inner, inner_caller) for inner in jaxprs_in_params(equation.params)
        )

    def _describe_fault(self, equation: Any, caller: Any) -> tuple[str, Callable[..., Any]] | None:
        """The message for the fault that `equation` can cause, and the function that detects it."""
        name = equation.primitive.name
        if name == "jit" and _get_inner_caller(equation, None):
            name = equation.params["name"]
        if name == "convert_to_flag":
            return TERMINATED_MESSAGE, lambda _, flag: (flag != 0) & (flag != 1)
        dtype = getattr(equation.outvars[0].aval, "dtype", bool) if equation.outvars else bool
        is_index = name.startswith(("gather", "scatter", "dynamic_"))
        if not (is_index or jnp.issubdtype(dtype, jnp.integer)):
            return None
        site = find_call_site((caller or equation).source_info.traceback)
        if site is None:
            return None
        if is_index and equation.primitive.name != "jit":
            is_checked = _is_unguarded_index(caller, site)
            return (_INDEX.format(site.location), _detect_bad_index) if is_checked else None
        if name in _DIVISIONS and caller is None:
            divisor = equation.invars[1]
            if isinstance(divisor, Literal) and divisor.val != 0:
                return None
            return _DIVISION.format(site.location), lambda _, dividend, divisor: divisor == 0
        bits = min(jnp.iinfo(dtype).bits, self.integer_bits) if not is_index else 0
        if equation.primitive.name != "jit" and _can_overflow(equation, bits):
            return _OVERFLOW.format(bits, site.location), functools.partial(_detect_overflow, bits)
        return None

    def evaluate(
        self, jaxpr: Any, values: Sequence[Any], codes: Sequence[Any], caller: Any
    ) -> tuple[list[Any], list[Any]]:
        """The outputs and their codes. `values` may omit the constants that `jaxpr` holds."""
        opened = getattr(jaxpr, "jaxpr", jaxpr)
        variables = [*opened.constvars, *opened.invars]
        constants = jaxpr.consts if len(values) < len(variables) else []
        inputs = [*((constant, None) for constant in constants), *zip(values, codes, strict=True)]
        environment = dict(zip(variables, inputs, strict=True))

        def read_atoms(atoms: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            pairs = [(a.val, None) if isinstance(a, Literal) else environment[a] for a in atoms]
            return [value for value, _ in pairs], [code for _, code in pairs]

        for equation in opened.eqns:
            outputs = self._evaluate_equation(equation, *read_atoms(equation.invars), caller)
            environment.update(zip(equation.outvars, zip(*outputs, strict=True), strict=True))
        return read_atoms(opened.outvars)

    def _evaluate_equation(
        self, equation: Any, values: list[Any], codes: list[Any], caller: Any
    ) -> tuple[list[Any], list[Any]]:
        name = equation.primitive.name
        is_tainted = any(code is not None for code in codes)
        fault = self._describe_fault(equation, caller)
        is_nested = name in _CALLS or name in ("cond", "scan", "while")
        if is_nested and not fault and (is_tainted or self._can_equation_fault(equation, caller)):
            evaluate = functools.partial(self.evaluate, caller=_get_inner_caller(equation, caller))
            rules = {"cond": _evaluate_cond, "scan": _evaluate_scan, "while": _evaluate_while}
            return rules.get(name, _evaluate_call)(evaluate, equation.params, values, codes)
        primitive = equation.primitive
        outputs = primitive.bind(*values, **primitive.get_bind_params(equation.params))
        outputs = outputs if primitive.multiple_results else [outputs]
        output_codes = (
            propagate_codes(equation, values, codes) if is_tainted else [None] * len(outputs)
        )
        if fault is None:
            return outputs, output_codes
        message, detect = fault
        self.messages.append(message)
        new = detect(equation, *values) * np.int32(len(self.messages) - 1)
        # A fault that an operand already carries is the cause of any that follows from it.
        return outputs, [jnp.where(old > 0, old, new) for old in _fill_codes(outputs, output_codes)]


def _get_inner_caller(equation: Any, caller: Any) -> Any:
    if caller is not None or equation.primitive.name != "jit":
        return caller
    filename = equation.params["jaxpr"].jaxpr.debug_info.func_filename
    return None if filename is None or is_user_file(filename) else equation


def _fill_codes(values: Sequence[Any], codes: Sequence[Any]) -> list[jax.Array]:
    pairs = zip(values, codes, strict=True)
    return [merge_codes([code], jnp.shape(value)) for value, code in pairs]


def _is_unguarded_index(caller: Any, site: CallSite) -> bool:
    """An explicit `mode` can give the same jaxpr as the default, so the call itself is read."""
    return _INDEXING_FUNCTIONS.search(
        caller.params["name"] if caller else site.callee
    ) is not None and not {"mode", "fill_value"}.intersection(site.keywords)


def _detect_bad_index(equation: Any, operand: Any, *arguments: Any) -> jax.Array:
    name = equation.primitive.name
    shape = jnp.shape(operand)
    if name.startswith("dynamic_"):
        sizes = equation.params.get("slice_sizes", jnp.shape(arguments[0]))
        starts = jnp.stack([jnp.asarray(start, int) for start in arguments[-len(shape) :]])
        return ((starts < 0) | (starts > np.subtract(shape, sizes))).any()
    indices = jnp.asarray(arguments[0])
    dimensions = equation.params["dimension_numbers"]
    if name == "gather":
        limits = np.subtract(shape, equation.params["slice_sizes"])
        is_outside = (indices < 0) | (indices > limits[list(dimensions.start_index_map)])
        return spread_over_output(equation, is_outside)
    limits = np.array(shape)[list(dimensions.scatter_dims_to_operand_dims)]
    is_outside = (indices < 0) | (indices >= limits)
    is_dropped = spread_over_output(equation, is_outside)
    if name in ("scatter-add", "scatter-sub"):
        is_dropped &= arguments[1] != 0
    # A dropped update is attributed to the nearest element.
    return scatter_codes(equation, jnp.zeros(shape, np.int32), indices, is_dropped) > 0


def _can_overflow(equation: Any, bits: int) -> bool:
    name = equation.primitive.name
    if not bits or not jnp.issubdtype(equation.outvars[0].aval.dtype, jnp.signedinteger):
        return False
    if name == "convert_element_type":
        source = equation.invars[0].aval.dtype
        is_real = jnp.issubdtype(source, jnp.floating)
        return is_real or (source.kind == "i" and 8 * source.itemsize > bits)
    # A sum reaches 2^63 only through a product, which is checked.
    return name in _PRODUCTS or (name in _SUMS and bits < 64)


def _detect_overflow(bits: int, equation: Any, *operands: Any) -> jax.Array:
    """Repeats the operation in floating point."""
    reals = [jnp.asarray(operand, float) for operand in operands]
    if equation.primitive.name == "convert_element_type":
        result = jnp.where(jnp.isinf(reals[0]), 0, reals[0])  # infinity saturates, as intended
    elif equation.primitive.name == "shift_left":
        result = reals[0] * 2 ** reals[1]
    else:
        dtypes = dict.fromkeys(equation.params.keys() & {"out_dtype", "preferred_element_type"})
        result = equation.primitive.bind(*reals, **equation.params | dtypes)
    return (result >= 2.0 ** (bits - 1)) | (result < -(2.0 ** (bits - 1)))


def _evaluate_call(evaluate: _Evaluate, params: Any, values: list[Any], codes: list[Any]) -> Any:
    return evaluate(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], values, codes)


def _evaluate_cond(evaluate: _Evaluate, params: Any, values: list[Any], codes: list[Any]) -> Any:
    def evaluate_branch(jaxpr: Any) -> Any:
        outputs, output_codes = evaluate(jaxpr, values[1:], codes[1:])
        pairs = zip(outputs, output_codes, strict=True)
        return outputs, [merge_codes([code, codes[0]], jnp.shape(x)) for x, code in pairs]

    return lax.switch(
        values[0], [functools.partial(evaluate_branch, x) for x in params["branches"]]
    )


def _evaluate_scan(evaluate: _Evaluate, params: Any, values: list[Any], codes: list[Any]) -> Any:
    constant_count, carry_count, _ = map(len, params["ft_in"].unpack())
    constants = slice(constant_count)
    carried = slice(constant_count, constant_count + carry_count)
    scanned = slice(carried.stop, None)

    def step(carry: _Tainted, row: _Tainted) -> tuple[_Tainted, _Tainted]:
        outputs, output_codes = evaluate(
            params["jaxpr"],
            [*values[constants], *carry.values, *row.values],
            [*codes[constants], *carry.codes, *row.codes],
        )
        output_codes = _fill_codes(outputs, output_codes)
        carry = _Tainted(outputs[:carry_count], output_codes[:carry_count])
        return carry, _Tainted(outputs[carry_count:], output_codes[carry_count:])

    first = _Tainted(values[carried], _fill_codes(values[carried], codes[carried]))
    rows = _Tainted(values[scanned], codes[scanned])
    last, stacked = lax.scan(step, first, rows, params["length"], params["reverse"])
    return [*last.values, *stacked.values], [*last.codes, *stacked.codes]


def _evaluate_while(evaluate: _Evaluate, params: Any, values: list[Any], codes: list[Any]) -> Any:
    condition = slice(params["cond_nconsts"])
    body = slice(condition.stop, condition.stop + params["body_nconsts"])

    def evaluate_on(state: _Tainted, jaxpr: Any, constants: slice) -> _Tainted:
        inputs = [*values[constants], *state.values]
        return _Tainted(*evaluate(jaxpr, inputs, [*codes[constants], *state.codes]))

    def apply_condition(state: _Tainted) -> _WhileCarry:
        (should_continue,), (condition_code,) = evaluate_on(state, params["cond_jaxpr"], condition)
        pairs = zip(state.values, state.codes, strict=True)
        merged = [merge_codes([code, condition_code], jnp.shape(value)) for value, code in pairs]
        return _WhileCarry(state._replace(codes=merged), should_continue)

    def step(carry: _WhileCarry) -> _WhileCarry:
        next_carry = apply_condition(evaluate_on(carry.state, params["body_jaxpr"], body))
        # Under `vmap` the condition has leading axes, and a finished element keeps its values.
        select: Any = jnp.where
        for _ in range(jnp.ndim(carry.should_continue)):
            select = jax.vmap(select)
        return jax.tree.map(functools.partial(select, carry.should_continue), next_carry, carry)

    first = apply_condition(_Tainted(values[body.stop :], codes[body.stop :]))
    return lax.while_loop(lambda carry: jnp.any(carry.should_continue), step, first).state
