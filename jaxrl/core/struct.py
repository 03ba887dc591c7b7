"""Frozen dataclasses that are pytrees: numbers are leaves, sizes are static."""

import ast
import copy
import dataclasses
import functools
import inspect
import types
import typing
from typing import Any, ClassVar, Self, dataclass_transform

import jax
import numpy as np

from jaxrl.core.introspection.definitions import get_version
from jaxrl.runtime.validation import require_known

_STATIC_TYPE_NAMES = {"int", "bool", "str", "None", "NoneType", "Literal"}


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare a hashable field that is part of the compiled program, not an input to it.

    Args:
        default: The field's default. Without one, the field is required.

    Returns:
        A dataclass field, to assign in the class body. Changing its value recompiles.
    """
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Struct:
    """Subclasses become frozen, keyword-only dataclasses and pytrees.

    Fields annotated `int`, `bool`, `str` or `Literal`, or declared with `static()`, are static.
    All others are leaves, so they can be batched and changed without recompiling.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    def __init_subclass__(cls) -> None:
        # Without its annotation, `discount = 0.9` would be overridden by the inherited default.
        inherited = getattr(cls, "__dataclass_fields__", {})
        overridden = {name: field.type for name, field in inherited.items() if name in vars(cls)}
        cls.__annotations__ = overridden | inspect.get_annotations(cls)
        dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)(cls)
        initialise: Any = cls.__init__
        fields = dataclasses.fields(cls)
        float_names = [field.name for field in fields if _is_float(field)]
        defaults = {f.name: getattr(cls, f.name, None) for f in fields if f.init}

        @functools.wraps(initialise)
        def validate_and_initialise(self: Struct, **params: Any) -> None:
            cls.validate_parameter_names(params)
            # A dataclass would ignore a default that was assigned after the class statement.
            for name, default in defaults.items():
                if (current := getattr(cls, name, None)) is not default:
                    params.setdefault(name, current)
            for name, value in params.items():
                if isinstance(value, str) and cls.__dataclass_fields__[name].type is float:
                    raise ValueError(f"{name} must be a number, not {value!r}.")
            initialise(self, **params)
            # An integer would multiply with the states in 32-bit integers, and could overflow.
            for name in float_names:
                if isinstance(value := getattr(self, name), int | np.integer):
                    vars(self)[name] = float(value)

        cls.__init__ = validate_and_initialise  # type: ignore[method-assign, assignment]
        static_names = cls.get_static_names()
        leaf_names = [
            field.name for field in dataclasses.fields(cls) if field.name not in static_names
        ]

        def flatten(self: Struct) -> tuple[list[Any], tuple[Any, ...]]:
            static_values = tuple([getattr(self, n) for n in static_names])
            return [getattr(self, n) for n in leaf_names], (
                *static_values,
                get_version(cls, static_values),
            )

        def unflatten(metadata: tuple[Any, ...], children: Any) -> Struct:
            # JAX passes placeholders as children, which `__post_init__` must not see.
            self = object.__new__(cls)
            vars(self).update(
                zip((*static_names, *leaf_names), (*metadata[:-1], *children), strict=True)
            )
            return self

        def flatten_with_keys(self: Struct) -> tuple[list[Any], tuple[Any, ...]]:
            children, metadata = flatten(self)
            return list(
                zip(map(jax.tree_util.GetAttrKey, leaf_names), children, strict=True)
            ), metadata

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    @classmethod
    def get_static_names(cls) -> list[str]:
        """Return the names of the fields that are part of the compiled program."""
        return [field.name for field in dataclasses.fields(cls) if _is_static(field)]

    def replace(self, **changes: Any) -> Self:
        """Return a copy with the named fields changed, validated like a new instance."""
        return dataclasses.replace(self, **changes)

    @classmethod
    def validate_parameter_names(cls, params: dict[str, Any]) -> None:
        """Raise a `ValueError` if a key of `params` is not a field."""
        for name in params.keys() - cls.__dataclass_fields__.keys():
            if isinstance(getattr(cls, name, None), float | int | str | np.ndarray):
                raise ValueError(
                    f"{name!r} is a constant of {cls.__name__}. Annotate it, as in "
                    f"`{name}: float = ...`, to make it a parameter."
                )
            require_known(name, (field.name for field in dataclasses.fields(cls)), "parameter")

    def __repr__(self) -> str:
        values = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        descriptions = (
            f"{name}=<array {list(value.shape)}>"
            if isinstance(value, np.ndarray | jax.Array) and value.ndim
            else f"{name}={value!r}"
            for name, value in values
            if value is not None
        )
        return f"{type(self).__name__}({', '.join(descriptions)})"


def replace_unchecked[S: "Struct"](struct: S, values: dict[str, Any]) -> S:
    """Copy `struct` with new `values`, skipping the validation, which cannot read traced values."""
    struct = copy.copy(struct)
    vars(struct).update(values)
    return struct


def _get_type_names(annotation: object) -> set[str]:
    """Return the names of a union's members, without their arguments. An alias is not expanded."""
    if isinstance(annotation, str):
        try:
            return _parse_type_names(ast.parse(annotation.strip(), mode="eval").body)
        except SyntaxError:
            return {annotation}
    if isinstance(annotation, type):
        return {annotation.__name__}
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    members = typing.get_args(annotation) if is_union else [annotation]
    return {_format_type(typing.get_origin(member) or member) for member in members}


def _format_type(member: object) -> str:
    if isinstance(member, type) and member.__module__ == "builtins":
        return member.__name__
    return repr(member).removeprefix("typing.")


def _parse_type_names(node: ast.expr) -> set[str]:
    """A string annotation is parsed, not evaluated, as its names may be local or undefined."""
    match node:
        case ast.Constant(value=str(text)):
            return _get_type_names(text)
        case ast.BinOp(op=ast.BitOr()):
            return _parse_type_names(node.left) | _parse_type_names(node.right)
        case ast.Tuple():
            return set().union(*map(_parse_type_names, node.elts))
        case ast.Subscript():
            names = _parse_type_names(node.value)
            return _parse_type_names(node.slice) if names <= {"Optional", "Union"} else names
    return {ast.unparse(node).removeprefix("typing.")}


def _is_static(field: dataclasses.Field[Any]) -> bool:
    return bool(field.metadata.get("static", _get_type_names(field.type) <= _STATIC_TYPE_NAMES))


def _is_float(field: dataclasses.Field[Any]) -> bool:
    names = _get_type_names(field.type)
    return names - _STATIC_TYPE_NAMES == {"float"} and "int" not in names
