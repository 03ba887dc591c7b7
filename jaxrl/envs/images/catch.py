"""Catch, as in DeepMind's Behaviour Suite (Osband and others, 2020)."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import Discrete
from jaxrl.core.spaces import Box
from jaxrl.envs.drawing import FOREGROUND_COLOUR, draw_grid
from jaxrl.runtime.array_types import Array, ArrayLike
from jaxrl.runtime.validation import require_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class State(NamedTuple):
    ball_row: Array
    ball_column: Array
    paddle: Array


class Catch(Env):
    """Move a paddle left (0), not (1) or right (2) under a falling ball: 1 if caught, else -1.

    The observation is an image [rows, columns, 1] that is 1 at the ball and the paddle.

    Attributes:
        rows: The height of the grid. An episode has `rows` - 1 steps.
        columns: The width of the grid.
    """

    rows: int = 10
    columns: int = 5
    discount = 1.0

    action_space = Discrete(3)

    def __post_init__(self) -> None:
        require_count(self.rows, "rows", minimum=2)
        require_count(self.columns, "columns")

    @property
    def observation_space(self) -> Box:
        return Box(0, 1, (self.rows, self.columns, 1), jnp.uint8)

    def reset(self, key: jax.Array) -> State:
        return State(jnp.int32(0), Discrete(self.columns).sample(key), jnp.int32(self.columns // 2))

    def step(
        self, key: jax.Array, state: State, action: jax.Array
    ) -> tuple[State, ArrayLike, ArrayLike]:
        paddle = jnp.clip(state.paddle + jnp.int32(action) - 1, 0, self.columns - 1)
        terminated = state.ball_row + 1 == self.rows - 1
        reward = terminated * jnp.where(paddle == state.ball_column, 1.0, -1.0)
        return State(state.ball_row + 1, state.ball_column, paddle), reward, terminated

    def observe(self, state: State) -> jax.Array:
        cells = jnp.arange(self.rows * self.columns)
        ball = cells == state.ball_row * self.columns + state.ball_column
        paddle = cells == (self.rows - 1) * self.columns + state.paddle
        return (ball | paddle).astype(jnp.uint8).reshape(self.rows, self.columns, 1)

    def draw(self, axes: "Axes", state: State) -> None:
        draw_grid(
            axes,
            self.observe(state)[..., 0],
            {1: FOREGROUND_COLOUR},
            (state.ball_row, state.ball_column),
        )
