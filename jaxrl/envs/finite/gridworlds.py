"""The two gridworlds of Sutton and Barto's *Reinforcement Learning: An Introduction*."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.finite_spaces import Fields
from jaxrl.envs.drawing import GOAL_COLOUR, draw_grid
from jaxrl.envs.grid import Move, apply_moves
from jaxrl.runtime.array_types import PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Gridworld5x5(FiniteEnv):
    """Any move from A pays 10 and leads to A', and from B 5 and to B'. The edge costs 1.

    Example 3.5. It starts anywhere and never ends.
    """

    discount = 0.9
    max_steps = 100

    states = Fields(row=5, column=5)
    actions = Move

    def start(self) -> Outcome:
        return Outcome(1 / 25, tuple(np.indices((5, 5))))

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        row, column = apply_moves(np.zeros((5, 5), bool), state.row, state.column, action)
        is_blocked = (row == state.row) & (column == state.column)
        is_teleport = [(state.row == 0) & (state.column == index) for index in (1, 3)]
        next_row = jnp.select(is_teleport, [4, 2], row)
        next_column = jnp.select(is_teleport, [1, 3], column)
        return Outcome(
            1, (next_row, next_column), jnp.select([*is_teleport, is_blocked], [10, 5, -1], 0)
        )

    def draw(self, axes: "Axes", state: PyTree) -> None:
        labels = {(0, 1): "A", (4, 1): "A'", (0, 3): "B", (2, 3): "B'"}
        draw_grid(axes, np.zeros((5, 5)), {}, state, labels)


_CORNERS = np.isin(np.arange(16), (0, 15)).reshape(4, 4)


class Gridworld4x4(FiniteEnv):
    """Reach the top left or bottom right corner; each move costs 1.

    Example 4.1. It starts in any other cell.
    """

    discount = 1.0
    max_steps = 1000

    states = Fields(row=4, column=4)
    actions = Move

    def start(self) -> Outcome:
        return Outcome(1 / 14, np.nonzero(~_CORNERS))

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        next_state = apply_moves(np.zeros((4, 4), bool), state.row, state.column, action)
        return Outcome(1, next_state, -1, jnp.asarray(_CORNERS)[next_state])

    def draw(self, axes: "Axes", state: PyTree) -> None:
        draw_grid(axes, _CORNERS, {True: GOAL_COLOUR}, state)
