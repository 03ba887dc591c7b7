"""A field's annotation determines whether it is static, a float, or any other pytree leaf."""

import enum
import typing
from typing import Annotated, Any, Literal, Optional, Union

import jax
import numpy as np
import pytest

import jaxrl

Gear = enum.IntEnum("Gear", "LOW HIGH")
type Size = int
type Rate = float

NAMESPACE = {
    "jaxrl": jaxrl,
    "typing": typing,
    "np": np,
    "Annotated": Annotated,
    "Any": Any,
    "Literal": Literal,
    "Optional": Optional,
    "Union": Union,
    "Gear": Gear,
    "Size": Size,
    "Rate": Rate,
    "__name__": __name__,
}
ANNOTATIONS = {
    "static": [
        *("int", "bool", "str", "None", "int | None", "bool | str"),
        *("Optional[int]", "typing.Optional[str]", "Union[int, str, None]"),
        *("Literal['a', 'float']", "Literal[Gear.LOW]", "Optional[Literal[1]]"),
        "int | typing.Literal['auto']",
    ],
    "float": [
        *("float", "float | None", "Optional[float]", "Union[float, str]"),
        "float | Literal['auto']",
    ],
    "leaf": [
        *("int | float", "Any", "Gear", "np.ndarray", "float | np.ndarray", "np.bool | None"),
        *("tuple[int, ...]", "list[float] | None", "Optional[dict[str, int]]"),
        *("Annotated[int, 'size']", "Size", "Rate", "Size | None", "Optional[Rate]"),
    ],
}


def classify_field(annotation, header=""):
    source = f"{header}\nclass Example(jaxrl.Env):\n    field: {annotation} = 1"
    exec(source, namespace := dict(NAMESPACE))
    leaves = jax.tree.leaves(namespace["Example"]())
    if not leaves:
        return "static"
    return "float" if isinstance(leaves[0], float) else "leaf"


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
@pytest.mark.parametrize("is_quoted", [False, True])
@pytest.mark.parametrize("expected", ANNOTATIONS)
def test_an_annotation_has_the_same_kind_in_every_form(expected, is_quoted, header):
    for annotation in ANNOTATIONS[expected]:
        source = repr(annotation) if is_quoted else annotation
        assert classify_field(source, header) == expected, annotation


@pytest.mark.parametrize("annotation", ["Undefined", "int | missing.Type", "a size"])
def test_a_string_annotation_that_cannot_be_evaluated_is_a_leaf(annotation):
    assert classify_field(repr(annotation)) == "leaf"
