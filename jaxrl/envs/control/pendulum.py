"""The pendulum swing-up."""

import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.angles import sin_cos, wrap_angle
from jaxrl.core.env import Env
from jaxrl.core.spaces import Box
from jaxrl.envs.drawing import AGENT_COLOUR, prepare_axes
from jaxrl.runtime.array_types import Array, ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_SPEED = 8.0
_MAX_TORQUE = 2.0


class State(NamedTuple):
    """The angle is 0 when upright."""

    angle: Array
    angular_velocity: Array


class Pendulum(Env):
    """Swing a rod upright with a torque from -2 to 2, and hold it there.

    A step costs angle^2 + 0.1 velocity^2 + 0.001 torque^2.

    Attributes:
        gravity: The gravitational acceleration, in m/s².
        mass: The rod's mass, in kg.
        length: The rod's length, in m.
        dt: The duration of a step, in seconds.
    """

    gravity: float = 10.0
    mass: float = 1.0
    length: float = 1.0
    dt: float = 0.05
    discount = 1.0
    max_steps = 200

    observation_space = Box([-1, -1, -_MAX_SPEED], [1, 1, _MAX_SPEED])
    action_space = Box(-_MAX_TORQUE, _MAX_TORQUE, (1,))

    def reset(self, key: jax.Array) -> State:
        angle, velocity = jax.random.uniform(key, (2,), jnp.float32, -1, 1)
        return State(math.pi * angle, velocity)

    def step(
        self, key: jax.Array, state: State, action: jax.Array
    ) -> tuple[State, ArrayLike, ArrayLike]:
        angle = wrap_angle(state.angle)
        velocity = state.angular_velocity
        torque = jnp.clip(action[0], -_MAX_TORQUE, _MAX_TORQUE)
        cost = angle**2 + 0.1 * velocity**2 + 0.001 * torque**2
        gravity_acceleration = 1.5 * self.gravity / self.length * sin_cos(angle)[0]
        velocity += self.dt * (gravity_acceleration + 3 / (self.mass * self.length**2) * torque)
        velocity = jnp.clip(velocity, -_MAX_SPEED, _MAX_SPEED)
        return State(angle + self.dt * velocity, velocity), -cost, False

    def observe(self, state: State) -> jax.Array:
        sine, cosine = sin_cos(state.angle)
        # With `jnp.stack`, XLA would fuse the polynomials into the stack and not vectorise them.
        index = jnp.arange(3)
        return jnp.where(index == 0, cosine, jnp.where(index == 1, sine, state.angular_velocity))

    def draw(self, axes: "Axes", state: State) -> None:
        prepare_axes(axes, (-1.2, 1.2), (-1.2, 1.2))
        axes.plot(
            [0, -np.sin(state.angle)], [0, np.cos(state.angle)], "o-", color=AGENT_COLOUR, lw=6
        )
