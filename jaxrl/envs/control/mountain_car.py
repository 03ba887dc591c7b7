"""The mountain car of Moore (1990), with discrete and with continuous actions."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.angles import sin_cos
from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import Discrete
from jaxrl.core.spaces import Box, Space
from jaxrl.envs.drawing import AGENT_COLOUR, FOREGROUND_COLOUR, GOAL_COLOUR, prepare_axes
from jaxrl.runtime.array_types import Array, ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_POSITION = -1.2
_MAX_POSITION = 0.6
_MAX_SPEED = 0.07


class State(NamedTuple):
    position: Array
    velocity: Array


class MountainCar(Env):
    """Rock a weak car up to the flag by pushing left (0), not (1) or right (2). A step costs 1.

    Attributes:
        force: The change in velocity per step at full throttle.
        gravity: The change in velocity per step on the steepest part of the hill.
        goal_position: The position of the flag.
    """

    force: float = 0.001
    gravity: float = 0.0025
    goal_position: float = 0.5
    discount = 1.0
    max_steps = 200

    observation_space = Box([_MIN_POSITION, -_MAX_SPEED], [_MAX_POSITION, _MAX_SPEED])

    @property
    def action_space(self) -> Space:
        return Discrete(3)

    def reset(self, key: jax.Array) -> State:
        return State(jax.random.uniform(key, (), jnp.float32, -0.6, -0.4), jnp.float32(0))

    def _apply_throttle(self, state: State, throttle: Array) -> tuple[State, jax.Array]:
        acceleration = throttle * self.force - self.gravity * sin_cos(3 * state.position)[1]
        velocity = jnp.clip(state.velocity + acceleration, -_MAX_SPEED, _MAX_SPEED)
        position = jnp.clip(state.position + velocity, _MIN_POSITION, _MAX_POSITION)
        velocity = jnp.where((position <= _MIN_POSITION) & (velocity < 0), 0, velocity)
        return State(position, velocity), (position >= self.goal_position) & (velocity >= 0)

    def step(
        self, key: jax.Array, state: State, action: jax.Array
    ) -> tuple[State, ArrayLike, ArrayLike]:
        next_state, terminated = self._apply_throttle(state, action - 1)
        return next_state, -1.0, terminated

    def observe(self, state: State) -> jax.Array:
        return jnp.stack(state)

    def draw(self, axes: "Axes", state: State) -> None:
        prepare_axes(axes, (_MIN_POSITION - 0.1, _MAX_POSITION + 0.1), (-0.6, 0.7))
        x = np.array(
            [state.position, self.goal_position, *np.linspace(_MIN_POSITION, _MAX_POSITION, 60)]
        )
        y = 0.45 * np.sin(3 * x)
        axes.plot(x[2:], y[2:], color=FOREGROUND_COLOUR)
        axes.plot(x[1], y[1] + 0.08, ">", color=GOAL_COLOUR, ms=10)
        axes.plot(x[0], y[0] + 0.06, "o", color=AGENT_COLOUR, ms=12)


class MountainCarContinuous(MountainCar):
    """The mountain car with a throttle from -1 to 1. Fuel costs, and the flag pays 100."""

    force = 0.0015
    goal_position = 0.45
    max_steps = 999

    action_space = Box(-1, 1, (1,))

    def step(
        self, key: jax.Array, state: State, action: jax.Array
    ) -> tuple[State, ArrayLike, ArrayLike]:
        next_state, terminated = self._apply_throttle(state, jnp.clip(action[0], -1, 1))
        return next_state, 100 * terminated - 0.1 * action[0] ** 2, terminated
