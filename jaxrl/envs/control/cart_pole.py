"""The cart and pole of Barto, Sutton and Anderson (1983)."""

import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.fusion import prevent_recomputation
from jaxrl.core.angles import sin_cos
from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import Discrete
from jaxrl.core.spaces import Box
from jaxrl.envs.drawing import AGENT_COLOUR, FOREGROUND_COLOUR, prepare_axes
from jaxrl.runtime.array_types import Array, ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POSITION_LIMIT = 2.4
_ANGLE_LIMIT = math.radians(12)
_HIGH = np.array([2 * _POSITION_LIMIT, np.inf, 2 * _ANGLE_LIMIT, np.inf])


class State(NamedTuple):
    position: Array
    velocity: Array
    angle: Array
    angular_velocity: Array


class CartPole(Env):
    """Balance a pole by pushing its cart left (0) or right (1). Each step pays 1.

    The episode ends beyond 2.4 m or 12 degrees.

    Attributes:
        gravity: The gravitational acceleration, in m/s².
        cart_mass: In kg.
        pole_mass: In kg.
        half_length: Half of the pole's length, in m.
        force: The magnitude of the force on the cart, in N.
        dt: The duration of a step, in seconds.
    """

    gravity: float = 9.8
    cart_mass: float = 1.0
    pole_mass: float = 0.1
    half_length: float = 0.5
    force: float = 10.0
    dt: float = 0.02
    discount = 1.0
    max_steps = 500

    observation_space = Box(-_HIGH, _HIGH)
    action_space = Discrete(2)

    def reset(self, key: jax.Array) -> State:
        return State(
            *prevent_recomputation(jax.random.uniform(key, (4,), jnp.float32, -0.05, 0.05))
        )

    def step(
        self, key: jax.Array, state: State, action: jax.Array
    ) -> tuple[State, ArrayLike, ArrayLike]:
        position, velocity, angle, angular_velocity = state
        sine, cosine = sin_cos(angle)
        inverse_mass = 1 / (self.cart_mass + self.pole_mass)
        pole_moment = self.pole_mass * self.half_length * inverse_mass
        base_acceleration = (
            jnp.where(action == 1, self.force, -self.force) * inverse_mass
            + pole_moment * angular_velocity**2 * sine
        )
        angular_acceleration = (self.gravity * sine - cosine * base_acceleration) / (
            4 / 3 * self.half_length - pole_moment * cosine**2
        )
        next_state = State(
            position + self.dt * velocity,
            velocity + self.dt * (base_acceleration - pole_moment * angular_acceleration * cosine),
            angle + self.dt * angular_velocity,
            angular_velocity + self.dt * angular_acceleration,
        )
        terminated = (abs(next_state.position) > _POSITION_LIMIT) | (
            abs(next_state.angle) > _ANGLE_LIMIT
        )
        return next_state, 1.0, terminated

    def observe(self, state: State) -> jax.Array:
        return jnp.stack(state)

    def draw(self, axes: "Axes", state: State) -> None:
        prepare_axes(axes, (-2.6, 2.6), (-0.8, 1.8))
        x = state.position
        length = 2 * self.half_length
        axes.plot([-_POSITION_LIMIT, _POSITION_LIMIT], [-0.15, -0.15], color=FOREGROUND_COLOUR)
        axes.fill_between([x - 0.3, x + 0.3], -0.15, 0.1, color=FOREGROUND_COLOUR)
        tip_x = x + length * np.sin(state.angle)
        tip_y = length * np.cos(state.angle)
        axes.plot([x, tip_x], [0, tip_y], color=AGENT_COLOUR, lw=4)
