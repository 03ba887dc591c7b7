"""The acrobot of Sutton (1996): two links of unit length, mass and inertia, driven at the elbow."""

import math
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.backend.fusion import prevent_recomputation
from jaxrl.core.angles import sin_cos, wrap_angle
from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import Discrete
from jaxrl.core.spaces import Box
from jaxrl.envs.drawing import AGENT_COLOUR, GOAL_COLOUR, prepare_axes
from jaxrl.runtime.array_types import Array, ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_SHOULDER_SPEED = 4 * math.pi
_MAX_ELBOW_SPEED = 9 * math.pi
_HIGH = np.array([1, 1, 1, 1, _MAX_SHOULDER_SPEED, _MAX_ELBOW_SPEED])


class State(NamedTuple):
    """The angles are 0 when the links hang down. `elbow` is relative to the upper link."""

    shoulder: Array
    elbow: Array
    shoulder_velocity: Array
    elbow_velocity: Array


class Acrobot(Env):
    """Swing the tip a link's length above the shoulder. Each step before that costs 1.

    Actions 0, 1 and 2 apply -1, 0 and +1 times `torque`.

    Attributes:
        gravity: The gravitational acceleration, in m/s².
        torque: The magnitude of the torque at the elbow, in N m.
        dt: The duration of a step, in seconds.
    """

    gravity: float = 9.8
    torque: float = 1.0
    dt: float = 0.2
    discount = 1.0
    max_steps = 500

    observation_space = Box(-_HIGH, _HIGH)
    action_space = Discrete(3)

    def reset(self, key: jax.Array) -> State:
        return State(*prevent_recomputation(jax.random.uniform(key, (4,), jnp.float32, -0.1, 0.1)))

    def _compute_derivatives(self, state: State, torque: Array) -> State:
        """Solve M(elbow) * accelerations = forces, with each centre of mass at mid-link."""
        velocity_1 = state.shoulder_velocity
        velocity_2 = state.elbow_velocity
        sin_1, cos_1 = sin_cos(state.shoulder)
        sin_2, cos_2 = sin_cos(state.elbow)
        shoulder_inertia = 3.5 + cos_2
        coupling = 1.25 + cos_2 / 2
        elbow_inertia = 1.25
        gravity_torque = self.gravity / 2 * (sin_1 * cos_2 + cos_1 * sin_2)
        shoulder_force = (
            sin_2 * velocity_2 * (velocity_2 / 2 + velocity_1)
            - 1.5 * self.gravity * sin_1
            - gravity_torque
        )
        elbow_force = torque - sin_2 * velocity_1**2 / 2 - gravity_torque
        determinant = shoulder_inertia * elbow_inertia - coupling**2
        return State(
            velocity_1,
            velocity_2,
            (elbow_inertia * shoulder_force - coupling * elbow_force) / determinant,
            (shoulder_inertia * elbow_force - coupling * shoulder_force) / determinant,
        )

    def step(
        self, key: jax.Array, state: State, action: jax.Array
    ) -> tuple[State, ArrayLike, ArrayLike]:
        def apply_euler_step(start: State, derivatives: State, fraction: float) -> State:
            return State(
                *(
                    x + fraction * self.dt * derivative
                    for x, derivative in zip(start, derivatives, strict=True)
                )
            )

        # The classical fourth-order Runge-Kutta step.
        torque = (action - 1) * self.torque
        derivatives = self._compute_derivatives(state, torque)
        next_state = apply_euler_step(state, derivatives, 1 / 6)
        for offset, coefficient in ((0.5, 1 / 3), (0.5, 1 / 3), (1, 1 / 6)):
            derivatives = self._compute_derivatives(
                apply_euler_step(state, derivatives, offset), torque
            )
            next_state = apply_euler_step(next_state, derivatives, coefficient)
        next_state = State(
            wrap_angle(next_state.shoulder),
            wrap_angle(next_state.elbow),
            jnp.clip(next_state.shoulder_velocity, -_MAX_SHOULDER_SPEED, _MAX_SHOULDER_SPEED),
            jnp.clip(next_state.elbow_velocity, -_MAX_ELBOW_SPEED, _MAX_ELBOW_SPEED),
        )
        is_above_goal = (
            -sin_cos(next_state.shoulder)[1] - sin_cos(next_state.shoulder + next_state.elbow)[1]
            > 1
        )
        return next_state, is_above_goal - 1.0, is_above_goal

    def observe(self, state: State) -> jax.Array:
        sin_1, cos_1 = sin_cos(state.shoulder)
        sin_2, cos_2 = sin_cos(state.elbow)
        return jnp.stack(
            [cos_1, sin_1, cos_2, sin_2, state.shoulder_velocity, state.elbow_velocity]
        )

    def draw(self, axes: "Axes", state: State) -> None:
        prepare_axes(axes, (-2.2, 2.2), (-2.2, 2.2))
        angles = np.cumsum([state.shoulder, state.elbow])
        axes.axhline(1, color=GOAL_COLOUR)
        x, y = (np.cumsum([0, *part]) for part in (np.sin(angles), -np.cos(angles)))
        axes.plot(x, y, "o-", color=AGENT_COLOUR, lw=4)
