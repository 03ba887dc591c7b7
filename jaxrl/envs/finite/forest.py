"""Forest management, as in the MDP Toolbox of Chadès and others (2014)."""

import enum
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.envs.drawing import draw_bars
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_count, require_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Choice = enum.IntEnum("Choice", "wait cut", start=0)


class Forest(FiniteEnv):
    """Each year, let the forest age at the risk of fire, or cut it. It starts at age 0.

    Attributes:
        size: The number of ages.
        fire: The probability that a fire resets the age to 0 in a year without a cut.
        wait_reward: The reward for not cutting the oldest forest.
        cut_reward: The reward for cutting the oldest forest. It is 1 for a younger one, 0 at age 0.
    """

    size: int = 3
    fire: float = 0.1
    wait_reward: float = 4.0
    cut_reward: float = 2.0
    discount = 0.9
    max_steps = 100

    actions = Choice

    def __post_init__(self) -> None:
        require_count(self.size, "size", minimum=2)
        require_probability(self.fire, "fire")

    @property
    def states(self) -> int:
        return self.size

    def start(self) -> PyTree:
        return 0

    def outcomes(self, state: PyTree, action: jax.Array) -> list[Outcome]:
        is_cut = action == Choice.cut
        is_oldest = state == self.size - 1
        harvest_reward = jnp.where(is_oldest, self.cut_reward, state > 0)
        reward = jnp.where(is_cut, harvest_reward, is_oldest * self.wait_reward)
        reset_probability = jnp.where(is_cut, 1, self.fire)
        next_age = jnp.minimum(state + 1, self.size - 1)
        return [
            Outcome(reset_probability, 0, reward),
            Outcome(1 - reset_probability, next_age, reward),
        ]

    def draw(self, axes: "Axes", state: PyTree) -> None:
        draw_bars(axes, {"forest": state}, self.size - 1, "age")
