"""The random walk: Sutton and Barto's example 6.2."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.envs.drawing import GOAL_COLOUR, HAZARD_COLOUR, draw_grid
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class RandomWalk(FiniteEnv):
    """Drift left or right from the middle of states 1 to `size`. Leaving on the right pays 1.

    There is one action, so this is a prediction problem.

    Attributes:
        size: The number of nonterminal states.
        left_reward: The reward for leaving on the left.
    """

    size: int = 5
    left_reward: float = 0.0
    discount = 1.0

    actions = 1

    def __post_init__(self) -> None:
        require_count(self.size, "size")

    @property
    def states(self) -> int:
        return self.size + 2

    def start(self) -> PyTree:
        return (self.size + 1) // 2

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        next_state = jnp.clip(state + jnp.array([-1, 1]), 0, self.size + 1)
        is_left = next_state == 0
        is_right = next_state == self.size + 1
        return Outcome(0.5, next_state, is_right + is_left * self.left_reward, is_left | is_right)

    def draw(self, axes: "Axes", state: PyTree) -> None:
        draw_grid(
            axes,
            np.arange(self.states)[None],
            {0: HAZARD_COLOUR, self.size + 1: GOAL_COLOUR},
            (0, state),
        )
