"""The tiger problem of Kaelbling, Littman and Cassandra (1998)."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from jaxrl.core.struct import static
from jaxrl.envs.drawing import HAZARD_COLOUR, draw_grid
from jaxrl.models.pomdp import POMDP
from jaxrl.runtime.array_types import PyTree
from jaxrl.runtime.validation import require_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Tiger(POMDP):
    """A tiger is behind one of two doors: listen for it, or open one. Then it hides anew.

    Attributes:
        accuracy: The probability of hearing it on the correct side.
        listen_reward: The reward for listening.
        escape_reward: The reward for opening the door without the tiger.
        tiger_reward: The reward for opening the tiger's door.
    """

    accuracy: float = static(0.85)
    listen_reward: float = static(-1.0)
    escape_reward: float = static(10.0)
    tiger_reward: float = static(-100.0)
    discount = 0.95

    mdp: Any = dataclasses.field(init=False)
    emissions: Any = dataclasses.field(init=False)
    observations: Any = dataclasses.field(init=False, metadata={"static": True})
    bonuses: Any = dataclasses.field(init=False, default=None)
    bonus_rows: Any = dataclasses.field(init=False, default=None)

    def __post_init__(self) -> None:
        require_probability(self.accuracy, "accuracy")
        uniform = np.full((2, 2), 0.5)
        door_rewards = [self.tiger_reward, self.escape_reward]
        listen_emissions = np.where(np.eye(2), self.accuracy, 1 - self.accuracy)
        model = POMDP.from_dense(
            [np.eye(2), uniform, uniform],
            [listen_emissions, uniform, uniform],
            [[self.listen_reward, *door_rewards], [self.listen_reward, *door_rewards[::-1]]],
            states=("tiger-left", "tiger-right"),
            actions=("listen", "open-left", "open-right"),
            observations=("tiger-left", "tiger-right"),
        )
        vars(self).update(
            {name: vars(model)[name] for name in ("mdp", "emissions", "observations")}
        )
        super().__post_init__()

    def replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`; a plain `POMDP` if they include `rewards` or `start`."""
        if not changes.keys() & {"rewards", "start"}:
            return dataclasses.replace(self, **changes)
        plain: Any = POMDP(**{f.name: getattr(self, f.name) for f in dataclasses.fields(POMDP)})
        return plain.replace(**changes)

    def draw(self, axes: "Axes", state: PyTree) -> None:
        heard = {(0, int(state.seen)): "heard"} if state.seen < 2 else {}
        draw_grid(axes, [np.arange(2) == state.state], {True: HAZARD_COLOUR}, None, heard)
        axes.set_title("the tiger is behind the blue door", fontsize=9)
