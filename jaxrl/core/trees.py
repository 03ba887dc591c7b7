"""Utilities for the pytrees that user code returns, with error messages that name the leaf."""

import jax
import jax.numpy as jnp

from jaxrl.runtime.array_types import PyTree


def list_named_leaves(tree: PyTree, name: str) -> list[tuple[str, PyTree]]:
    """Return each leaf with its path, such as `state.speed` or `obs['image']` for those `name`s."""
    return [(name + jax.tree_util.keystr(path), x) for path, x in jax.tree.leaves_with_path(tree)]


def remove_weak_types(tree: PyTree, name: str) -> PyTree:
    """Convert every leaf to an array of a fixed dtype. `name` is the tree's name in errors."""
    for path, leaf in list_named_leaves(tree, name):
        if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float)):
            raise TypeError(
                f"{path} is a {type(leaf).__name__}, which is neither an array nor a pytree. "
                "Use a NamedTuple, a dict, or jax.tree_util.register_dataclass."
            )
    tree = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: x.astype(x.dtype) if jax.typeof(x).weak_type else x, tree)


def select_by_mask(mask: PyTree, on_true: PyTree, on_false: PyTree) -> PyTree:
    """For trees of arrays [N, ...], select `on_true` where `mask` [N] holds, else `on_false`."""
    return jax.tree.map(lambda *pair: jax.vmap(jnp.where)(mask, *pair), on_true, on_false)


def require_matching_tree(
    expected: PyTree, actual: PyTree, name: str, expected_source: str, actual_source: str
) -> PyTree:
    """Return `actual` without weak types, if it matches `expected`.

    Args:
        expected: A pytree of arrays or of `ShapeDtypeStruct`s.
        actual: The pytree to check.
        name: What both are, such as "state", for the error message.
        expected_source: The method that produced `expected`.
        actual_source: The method that produced `actual`.

    Raises:
        TypeError: If the structures, or a leaf's shape or dtype, differ.
    """
    expected_structure: object = jax.tree.structure(expected)
    actual_structure: object = jax.tree.structure(actual)
    if expected_structure != actual_structure:
        expected_paths = ", ".join(path for path, _ in list_named_leaves(expected, name))
        actual_paths = ", ".join(path for path, _ in list_named_leaves(actual, name))
        if expected_paths != actual_paths:
            expected_structure = expected_paths
            actual_structure = actual_paths
        raise TypeError(
            f"{expected_source} gives {expected_structure}, "
            f"but {actual_source} gives {actual_structure}."
        )
    actual = remove_weak_types(actual, name)
    pairs = zip(list_named_leaves(expected, name), jax.tree.leaves(actual), strict=True)
    for (path, expected_leaf), leaf in pairs:
        if (expected_leaf.dtype, expected_leaf.shape) != (leaf.dtype, leaf.shape):
            raise TypeError(
                f"{expected_source} gives {path} as {expected_leaf.dtype}"
                f"{list(expected_leaf.shape)}, but {actual_source} gives "
                f"{leaf.dtype}{list(leaf.shape)}."
            )
    return actual
