"""The 4x3 grid of Russell and Norvig's *Artificial Intelligence: A Modern Approach*."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.finite_spaces import Fields
from jaxrl.envs.drawing import FOREGROUND_COLOUR, GOAL_COLOUR, HAZARD_COLOUR, draw_grid
from jaxrl.envs.grid import Move, apply_moves, list_slip_moves
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_WALLS = np.array([[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]], bool)
_TERMINAL_REWARDS = np.array([[0, 0, 0, 1], [0, 0, 0, -1], [0, 0, 0, 0]])


class RussellNorvig(FiniteEnv):
    """Walk from the bottom left to the +1 cell, on a slippery floor, past the -1 cell.

    Attributes:
        step_reward: The reward in every nonterminal cell.
        slip: The probability of moving at right angles to the chosen direction.
    """

    step_reward: float = -0.04
    slip: float = 0.2
    discount: float | None = 1.0
    max_steps: int | None = 1000

    states = Fields(row=3, column=4)
    actions = Move

    def __post_init__(self) -> None:
        require_probability(self.slip, "slip")

    def start(self) -> PyTree:
        return {"row": 2, "column": 0}

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        terminal_reward = jnp.asarray(_TERMINAL_REWARDS)[state.row, state.column]
        moves, probabilities = list_slip_moves(action, self.slip)
        terminated = terminal_reward != 0
        next_state = apply_moves(_WALLS | terminated, state.row, state.column, moves)
        return Outcome(
            probabilities,
            next_state,
            jnp.where(terminated, terminal_reward, self.step_reward),
            terminated,
        )

    def draw(self, axes: "Axes", state: PyTree) -> None:
        labels = {(0, 3): "+1", (1, 3): "-1"}
        draw_grid(
            axes,
            _TERMINAL_REWARDS + 2 * _WALLS,
            {1: GOAL_COLOUR, -1: HAZARD_COLOUR, 2: FOREGROUND_COLOUR},
            state,
            labels,
        )
