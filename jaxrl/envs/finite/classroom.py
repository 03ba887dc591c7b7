"""The classroom: pupils pass scrap paper towards the teacher, who puts it in the bin.

F  G     T  bin
E  wall  M  thrown
D  C     B  A
"""

import enum
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.envs.drawing import FOREGROUND_COLOUR, GOAL_COLOUR, HAZARD_COLOUR, draw_grid
from jaxrl.envs.grid import Move, apply_moves
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Seat = enum.IntEnum("Seat", "A B C D E F G T M", start=0)

_BIN = -1
_THROWN = -2
_WALL = -3
_ROOM = np.array(
    [
        [Seat.F, Seat.G, Seat.T, _BIN],
        [Seat.E, _WALL, Seat.M, _THROWN],
        [Seat.D, Seat.C, Seat.B, Seat.A],
    ]
)
_POSITIONS = np.array([np.argwhere(seat == _ROOM)[0] for seat in Seat])


class Classroom(FiniteEnv):
    """Have pupils pass scrap paper from A to the teacher T, who bins it.

    The teacher always obeys, and a blocked move leaves the state unchanged.

    Attributes:
        obedience: The probability that a pupil obeys. The other directions are equally likely.
        bin_reward: The reward when the teacher bins the paper, which ends the episode.
        thrown_reward: The reward when a pupil throws it, which also ends the episode.
        step_reward: The reward for any other move.
    """

    obedience: float = 0.7
    bin_reward: float = 1.0
    thrown_reward: float = -1.0
    step_reward: float = -0.04
    discount: float | None = 1.0
    max_steps: int | None = 1000

    states = Seat
    actions = Move

    def __post_init__(self) -> None:
        require_probability(self.obedience, "obedience")

    def start(self) -> PyTree:
        return Seat.A

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        moves = jnp.arange(len(Move))
        obedience = jnp.where(state == Seat.T, 1, self.obedience)
        probabilities = jnp.where(moves == action, obedience, (1 - obedience) / 3)
        row, column = jnp.asarray(_POSITIONS)[state]
        entered = jnp.asarray(_ROOM)[apply_moves(_ROOM == _WALL, row, column, moves)]
        terminal_rewards = [self.bin_reward, self.thrown_reward]
        rewards = jnp.select(
            [entered == _BIN, entered == _THROWN], terminal_rewards, self.step_reward
        )
        terminated = entered < 0
        return Outcome(probabilities, jnp.where(terminated, state, entered), rewards, terminated)

    def draw(self, axes: "Axes", state: PyTree) -> None:
        labels = {tuple(_POSITIONS[seat]): seat.name for seat in Seat}
        labels |= {(0, 3): "bin", (1, 3): "thrown"}
        draw_grid(
            axes,
            _ROOM,
            {_BIN: GOAL_COLOUR, _THROWN: HAZARD_COLOUR, _WALL: FOREGROUND_COLOUR},
            _POSITIONS[state],
            labels,
        )
