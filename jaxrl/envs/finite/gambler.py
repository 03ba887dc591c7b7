"""The gambler's problem: Sutton and Barto's example 4.3."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.envs.drawing import draw_bars
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_count, require_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Gambler(FiniteEnv):
    """Stake on coin flips until the capital is gone or reaches `goal`, which pays 1.

    The capital starts uniformly from 1 to `goal` - 1.

    Attributes:
        goal: The capital at which the episode ends with reward 1.
        heads: The probability of winning the stake.
        min_stake: 1, or 0 as in the book, which allows waiting forever.
    """

    goal: int = 100
    heads: float = 0.4
    min_stake: int = 1
    discount = 1.0

    def __post_init__(self) -> None:
        require_count(self.goal, "goal", minimum=2)
        require_probability(self.heads, "heads")
        if self.min_stake not in (0, 1):
            raise ValueError(f"min_stake must be 0 or 1, not {self.min_stake!r}.")

    @property
    def states(self) -> int:
        return self.goal + 1

    @property
    def actions(self) -> range:
        return range(self.min_stake, self.goal // 2 + 1)

    def start(self) -> Outcome:
        return Outcome(1 / (self.goal - 1), jnp.arange(1, self.goal))

    def legal(self, state: PyTree, action: jax.Array) -> jax.Array:
        return action <= jnp.minimum(state, self.goal - state)

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        next_capital = state + jnp.array([1, -1]) * action
        is_goal = next_capital == self.goal
        return Outcome(
            jnp.array([self.heads, 1 - self.heads]),
            next_capital,
            is_goal,
            is_goal | (next_capital == 0),
        )

    def draw(self, axes: "Axes", state: PyTree) -> None:
        draw_bars(axes, {"capital": state}, self.goal, "coins")
