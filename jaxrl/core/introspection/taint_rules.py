"""How the fault codes of a primitive's operands reach its outputs. See `faults`."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_REARRANGEMENTS = {
    *("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze"),
    *("stack", "tile", "transpose", "unstack"),
}


def merge_codes(codes: Sequence[Any], shape: tuple[int, ...]) -> jax.Array:
    """The elementwise maximum of the `codes` that are not None, broadcast to `shape`."""
    present = [code for code in codes if code is not None] or [np.int32(0)]
    return jnp.broadcast_to(functools.reduce(jnp.maximum, present), shape)


def spread_over_output(equation: Any, by_index: jax.Array) -> jax.Array:
    """The maximum of `by_index` [..., D] for each element that is gathered or scattered."""
    dimensions = equation.params["dimension_numbers"]
    if equation.primitive.name == "gather":
        shape = equation.outvars[0].aval.shape
        window = dimensions.offset_dims
    else:
        shape = equation.invars[2].aval.shape
        window = dimensions.update_window_dims
    batch_axes = [axis for axis in range(len(shape)) if axis not in window]
    return lax.broadcast_in_dim(by_index.max(-1, initial=0), shape, batch_axes)


def scatter_codes(equation: Any, codes: jax.Array, indices: Any, updates: jax.Array) -> jax.Array:
    """`codes`, raised to the `updates` at the clipped `indices` of a scatter."""
    dimensions = equation.params["dimension_numbers"]
    return lax.scatter_max(codes, indices, updates.astype(np.int32), dimensions, mode="clip")


def propagate_codes(equation: Any, values: list[Any], codes: list[Any]) -> list[jax.Array]:
    """The codes of each output, given the operands' `values` and `codes`, which may be None."""
    shapes = [variable.aval.shape for variable in equation.outvars]
    output_codes = _apply_rule(equation, values, codes)
    output_codes = (
        output_codes if isinstance(output_codes, list | tuple) else [output_codes] * len(shapes)
    )
    return [merge_codes([code], shape) for code, shape in zip(output_codes, shapes, strict=True)]


def _apply_rule(equation: Any, values: list[Any], sparse_codes: list[Any]) -> Any:
    primitive = equation.primitive
    params = equation.params
    name = equation.primitive.name
    pairs = zip(values, sparse_codes, strict=True)
    codes = [merge_codes([code], jnp.shape(value)) for value, code in pairs]
    shape = equation.outvars[0].aval.shape
    if name in _REARRANGEMENTS:
        return primitive.bind(*codes, **params)
    if name == "select_n":
        return jnp.maximum(codes[0], lax.select_n(values[0], *codes[1:]))
    if name in ("mul", "and", "or"):
        # A valid 0 or False decides a product, as a valid True decides a disjunction.
        absorbing = ~np.zeros((), equation.outvars[0].aval.dtype) if name == "or" else 0
        left, right = ((x == absorbing) & (c == 0) for x, c in zip(values, codes, strict=True))
        return jnp.where(left | right, 0, jnp.maximum(*codes))
    if name in ("reduce_prod", "reduce_and", "reduce_or"):
        absorbing = ~np.zeros((), equation.outvars[0].aval.dtype) if name == "reduce_or" else 0
        is_decided = ((values[0] == absorbing) & (codes[0] == 0)).any(params["axes"])
        return jnp.where(is_decided, 0, codes[0].max(params["axes"], initial=0))
    if name == "dot_general":
        return _propagate_dot(params["dimension_numbers"], values, codes)
    if name == "dynamic_slice":
        return merge_codes([primitive.bind(codes[0], *values[1:], **params), *codes[1:]], shape)
    if name == "dynamic_update_slice":
        return merge_codes([primitive.bind(*codes[:2], *values[2:]), *codes[2:]], shape)
    if name == "gather":
        gathered = primitive.bind(codes[0], values[1], **params | {"fill_value": 0})
        return jnp.maximum(gathered, spread_over_output(equation, codes[1]))
    if name.startswith("scatter"):
        scatter = lax.scatter if name == "scatter" else lax.scatter_max
        written = scatter(
            codes[0], values[1], codes[2], params["dimension_numbers"], mode=params["mode"]
        )
        return scatter_codes(equation, written, values[1], spread_over_output(equation, codes[1]))
    if name.startswith("cum"):
        return lax.cummax(codes[0], params["axis"], params["reverse"])
    if name == "sort":
        return merge_codes(codes, shape).max(params["dimension"], keepdims=True, initial=0)
    if name == "argmax" and equation.invars[0].aval.dtype == bool:
        # Nothing after the first True counts, as in `jnp.select`.
        is_first = jnp.cumsum(values[0], params["axes"][0]) == values[0]
        return (codes[0] * is_first).max(params["axes"])
    if name.startswith(("reduce_", "arg")) and "axes" in params:
        return codes[0].max(params["axes"], initial=0)
    is_elementwise = all(
        code.ndim in (0, len(shape))
        and all(size in (1, full) for size, full in zip(code.shape, shape, strict=False))
        for code in codes
    )
    if is_elementwise and all(output.aval.shape == shape for output in equation.outvars):
        return merge_codes(sparse_codes, shape)
    # Any other primitive may mix all elements, apart from leading axes that it leaves unchanged.
    shapes = [code.shape for code in sparse_codes if code is not None]
    output_shapes = [output.aval.shape for output in equation.outvars]
    sizes = zip(*shapes, *output_shapes, strict=False)
    rank = len(list(itertools.takewhile(lambda axis: len(set(axis)) == 1, sizes)))
    rank = min(rank, max(map(len, shapes)) - 1) if rank else 0
    tainted = (code for code in sparse_codes if code is not None)
    merged = merge_codes([x.max(range(rank, x.ndim), initial=0) for x in tainted], shape[:rank])
    return [lax.broadcast_in_dim(merged, output, range(rank)) for output in output_shapes]


def _propagate_dot(dimensions: Any, values: list[Any], codes: list[jax.Array]) -> jax.Array:
    """An output is faulty if one of its terms is, where a valid 0 cancels a faulty factor."""
    faulty = [jnp.float32(code > 0) for code in codes]
    nonzero = [jnp.float32((x != 0) | (code > 0)) for x, code in zip(values, codes, strict=True)]
    term_count = lax.dot_general(faulty[0], nonzero[1], dimensions)
    term_count += lax.dot_general(nonzero[0], faulty[1], dimensions)
    return jnp.where(term_count > 0, jnp.maximum(*(code.max(initial=0) for code in codes)), 0)
