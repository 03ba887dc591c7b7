"""Cliff walking: Sutton and Barto's example 6.6, numbered as in Gymnasium."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.envs.drawing import GOAL_COLOUR, HAZARD_COLOUR, draw_grid
from jaxrl.envs.grid import Move, apply_moves
from jaxrl.runtime.array_types import PyTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHAPE = (4, 12)
_START = 36
_GOAL = 47


class CliffWalking(FiniteEnv):
    """Walk along a cliff to the far corner. A step costs 1; a fall returns you to the start.

    Attributes:
        fall_reward: The reward for stepping into the cliff.
    """

    fall_reward: float = -100.0
    discount = 1.0

    states = 48
    actions = Move

    def start(self) -> PyTree:
        return _START

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        row, column = divmod(state, _SHAPE[1])
        row, column = apply_moves(np.zeros(_SHAPE, bool), row, column, action)
        cell = row * _SHAPE[1] + column
        is_cliff = (cell > _START) & (cell < _GOAL)
        reward = jnp.where(is_cliff, self.fall_reward, -1)
        return Outcome(1, jnp.where(is_cliff, _START, cell), reward, cell == _GOAL)

    def draw(self, axes: "Axes", state: PyTree) -> None:
        cell_types = np.digitize(np.arange(48), [_START + 1, _GOAL]).reshape(_SHAPE)
        draw_grid(axes, cell_types, {1: HAZARD_COLOUR, 2: GOAL_COLOUR}, divmod(state, _SHAPE[1]))
