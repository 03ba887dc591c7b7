"""Repeated rock-paper-scissors, against an opponent who counters the most frequent recent hand."""

import enum
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.finite_spaces import Fields
from jaxrl.envs.drawing import draw_bars
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_count, require_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Each hand beats the one before it.
Hand = enum.IntEnum("Hand", "rock paper scissors", start=0)
Memory = enum.IntEnum("Memory", "none rock paper scissors", start=-1)


class RockPaperScissors(FiniteEnv):
    """The opponent plays to beat your commonest recent hand. A win pays 1 and a loss -1.

    The state is your last `memory` hands, `last_1` being the latest. Ties in frequency are
    broken at random.

    Attributes:
        memory: The number of recent hands that the opponent counts.
        noise: The probability that the opponent plays at random instead.
    """

    memory: int = 3
    noise: float = 0.1
    discount = 0.95
    max_steps = 100

    actions = Hand

    def __post_init__(self) -> None:
        require_count(self.memory, "memory")
        require_probability(self.noise, "noise")

    @property
    def states(self) -> Fields:
        return Fields(**{f"last_{age + 1}": Memory for age in range(self.memory)})

    def start(self) -> PyTree:
        return (Memory.none,) * self.memory

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        hands = jnp.arange(3)
        counts = (jnp.stack(state)[:, None] == hands).sum(0)
        is_most_frequent = counts == jnp.max(counts)
        probabilities = self.noise / 3 + (1 - self.noise) * is_most_frequent / is_most_frequent.sum(
            dtype=float
        )
        opponent_hands = hands + 1
        return Outcome(probabilities, (action, *state[:-1]), (action - opponent_hands + 1) % 3 - 1)

    def draw(self, axes: "Axes", state: PyTree) -> None:
        counts = {hand.name: sum(past == hand for past in state) for hand in Hand}
        draw_bars(axes, counts, self.memory, "your recent hands")
