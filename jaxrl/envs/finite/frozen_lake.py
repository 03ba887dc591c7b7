"""Gymnasium's FrozenLake."""

import enum
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.struct import static
from jaxrl.envs.drawing import GOAL_COLOUR, HAZARD_COLOUR, draw_grid
from jaxrl.envs.grid import apply_moves, list_slip_moves
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Skate = enum.IntEnum("Skate", "left down right up", start=0)

_LAKES = {
    "4x4": ("SFFF", "FHFH", "FFFH", "HFFG"),
    "8x8": (
        *("SFFFFFFF", "FFFFFFFF", "FFFHFFFF", "FFFFFHFF"),
        *("FFFHFFFF", "FHHFFFHF", "FHFFHFHF", "FFFHFFFG"),
    ),
}


class FrozenLake(FiniteEnv):
    """Cross the ice from S to G, which pays 1, without falling into a hole H.

    Attributes:
        lake: "4x4", "8x8", or rows of S, F (frozen), H and G.
        slip: The probability of sliding at right angles to the chosen direction.
    """

    lake: Any = static("4x4")
    slip: float = 2 / 3
    discount = 0.99
    max_steps = 100

    actions = Skate

    def __post_init__(self) -> None:
        require_probability(self.slip, "slip")
        rows = _LAKES.get(self.lake, self.lake.split()) if isinstance(self.lake, str) else self.lake
        rows = tuple(str(row).upper() for row in rows)
        vars(self)["lake"] = rows
        if len(set(map(len, rows))) != 1 or not {*"SG"} <= {*"".join(rows)} <= {*"SFHG"}:
            raise ValueError(
                "lake must be '4x4', '8x8' or equally long rows of S, F, H and G, with a start S "
                f"and a goal G, not {rows}."
            )

    @property
    def cells(self) -> np.ndarray:
        """The letter of each cell, shape [R, C]."""
        return np.array([list(row) for row in self.lake])

    @property
    def states(self) -> int:
        return self.cells.size

    def start(self) -> Outcome:
        starts = np.flatnonzero(self.cells == "S")
        return Outcome(1 / len(starts), starts)

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        cells = self.cells
        moves, probabilities = list_slip_moves(3 - action, self.slip)
        row, column = divmod(state, cells.shape[1])
        rows, columns = apply_moves(np.zeros(cells.shape, bool), row, column, moves)
        is_goal, is_hole = (jnp.asarray(cells == letter)[rows, columns] for letter in "GH")
        return Outcome(probabilities, rows * cells.shape[1] + columns, is_goal, is_goal | is_hole)

    def draw(self, axes: "Axes", state: PyTree) -> None:
        draw_grid(
            axes,
            self.cells,
            {"H": HAZARD_COLOUR, "G": GOAL_COLOUR},
            divmod(state, len(self.lake[0])),
        )
