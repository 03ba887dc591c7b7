"""Movement and map validation for the environments on a grid."""

import enum

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.runtime.array_types import Array, ArrayLike


class Move(enum.IntEnum):
    """The four directions in clockwise order, so that adjacent values are perpendicular."""

    up = 0
    right = 1
    down = 2
    left = 3


STEPS = np.array([(-1, 0), (0, 1), (1, 0), (0, -1)], np.int32)


def get_cell(cells: Array, row: ArrayLike, column: ArrayLike, fill_value: int) -> jax.Array:
    """Return `cells[row, column]`, or `fill_value` for an index that is out of bounds."""
    cells = jnp.asarray(cells)
    return cells.at[row, column].get(
        mode="fill", fill_value=fill_value, wrap_negative_indices=False
    )


def apply_moves(
    walls: Array, row: ArrayLike, column: ArrayLike, moves: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Return the row and column after each of `moves`. `walls` [R, C] and the edge block a move."""
    steps = jnp.asarray(STEPS)[moves]
    rows = row + steps[..., 0]
    columns = column + steps[..., 1]
    is_blocked = get_cell(walls, rows, columns, True)
    return jnp.where(is_blocked, row, rows), jnp.where(is_blocked, column, columns)


def list_slip_moves(move: ArrayLike, slip: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Return `move` and its two perpendiculars [3], with probabilities [3] that split `slip`."""
    return (move + jnp.array([0, 1, 3])) % 4, jnp.array([1 - slip, slip / 2, slip / 2])


def require_route(
    is_free: np.ndarray,
    is_start: np.ndarray,
    is_goal: np.ndarray,
    allow_diagonal: bool,
    source: str,
    goal_name: str,
) -> None:
    """Validate that a map has a start and a goal, and that every start can reach a goal.

    Args:
        is_free: The mask [R, C] of cells that are not walls.
        is_start: The mask [R, C] of start cells.
        is_goal: The mask [R, C] of goal cells.
        allow_diagonal: Whether diagonally adjacent cells are connected.
        source: The name of the map, for error messages.
        goal_name: The term for a goal cell, for error messages.

    Raises:
        ValueError: A start or a goal is missing, or a start cannot reach any goal.
    """
    from scipy import ndimage

    for name, cells in (("start", is_start), (goal_name, is_goal)):
        if not cells.any():
            raise ValueError(f"{source} has no {name} cell.")
    regions, _ = ndimage.label(is_free, ndimage.generate_binary_structure(2, 1 + allow_diagonal))
    if (is_unreachable := is_start & ~np.isin(regions, regions[is_goal])).any():
        row, column = np.argwhere(is_unreachable)[0]
        raise ValueError(
            f"{source}: the {goal_name} is unreachable from the start at row {row}, "
            f"column {column} (counting from 0)."
        )
