"""A maze that is generated inside `jit` at the start of each episode."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import Discrete
from jaxrl.core.spaces import Box
from jaxrl.envs.drawing import FOREGROUND_COLOUR, GOAL_COLOUR, draw_grid
from jaxrl.envs.grid import Move, apply_moves
from jaxrl.runtime.array_types import Array, ArrayLike
from jaxrl.runtime.validation import require_count

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_SIZE = 255
_INFINITE_COST = 2**30


class State(NamedTuple):
    """The mask `walls` [size, size], and the row and column [2] of the `agent` and the `exit`."""

    walls: Array
    agent: Array
    exit: Array


class RandomMaze(Env):
    """Find the exit of a new maze, in which exactly one route joins any two cells.

    The exit is in a random room and the start in the room farthest from it. The observation is
    an image [size, size, 3] of the walls, the agent and the exit.

    Attributes:
        size: The odd number of cells per edge, including the outer walls.
        exit_reward: The reward for reaching the exit.
        step_reward: The reward for any other step.
    """

    size: int = 11
    exit_reward: float = 1.0
    step_reward: float = -0.01
    discount = 1.0
    max_steps = 200

    action_space = Discrete(Move)

    def __post_init__(self) -> None:
        require_count(self.size, "size", minimum=5)
        if self.size % 2 == 0 or self.size > _MAX_SIZE:
            raise ValueError(f"size must be odd and at most {_MAX_SIZE}, not {self.size}.")

    @property
    def observation_space(self) -> Box:
        return Box(0, 1, (self.size, self.size, 3), jnp.uint8)

    def reset(self, key: jax.Array) -> State:
        """Generate the maze as a shortest-path tree to the exit, under random edge weights.

        Each room connects to a neighbour with a strictly lower cost, so the graph is a tree.
        """
        rooms_per_side = self.size // 2
        weight_key, exit_key = jax.random.split(key)
        # Weights that span orders of magnitude make the paths long and indirect.
        exponents = jax.random.uniform(weight_key, (2, rooms_per_side, rooms_per_side), jnp.float32)
        down, right = jnp.exp2(14 * exponents).astype(jnp.int32)
        edge_weights = jnp.stack([jnp.roll(down, 1, 0), right, down, jnp.roll(right, 1, 1)])
        goal = Discrete(rooms_per_side * rooms_per_side).sample(exit_key)
        is_exit = (jnp.arange(rooms_per_side * rooms_per_side) == goal).reshape(
            rooms_per_side, rooms_per_side
        )

        def compute_neighbour_costs(costs: jax.Array) -> jax.Array:
            padded = jnp.pad(costs, 1, constant_values=_INFINITE_COST)
            return edge_weights + jnp.stack(
                [padded[:-2, 1:-1], padded[1:-1, 2:], padded[2:, 1:-1], padded[1:-1, :-2]]
            )

        def relax_costs(_: jax.Array, costs: jax.Array) -> jax.Array:
            up, right, down, left = compute_neighbour_costs(costs)
            return jnp.minimum(costs, jnp.minimum(jnp.minimum(up, right), jnp.minimum(down, left)))

        # Every room has a finite cost after 2 * rooms_per_side iterations; more only refine it.
        costs = jax.lax.fori_loop(
            0,
            3 * rooms_per_side,
            relax_costs,
            jnp.where(is_exit, 0, _INFINITE_COST).astype(jnp.int32),
        )
        directions = jnp.where(is_exit, -1, compute_neighbour_costs(costs).argmin(0))
        walls = jnp.ones((self.size, self.size), bool).at[1::2, 1::2].set(False)
        walls = walls.at[2:-1:2, 1::2].set(
            (directions[:-1] != Move.down) & (directions[1:] != Move.up)
        )
        walls = walls.at[1::2, 2:-1:2].set(
            (directions[:, :-1] != Move.right) & (directions[:, 1:] != Move.left)
        )
        start, end = (
            2 * jnp.int32(divmod(room, rooms_per_side)) + 1 for room in (costs.argmax(), goal)
        )
        return State(walls, start, end)

    def step(
        self, key: jax.Array, state: State, action: jax.Array
    ) -> tuple[State, ArrayLike, ArrayLike]:
        agent = jnp.stack(apply_moves(state.walls, state.agent[0], state.agent[1], action))
        is_at_exit = (agent == state.exit).all()
        return (
            state._replace(agent=agent),
            jnp.where(is_at_exit, self.exit_reward, self.step_reward),
            is_at_exit,
        )

    def observe(self, state: State) -> jax.Array:
        rows, columns = jnp.indices(state.walls.shape)
        masks = (
            (rows == position[0]) & (columns == position[1])
            for position in (state.agent, state.exit)
        )
        return jnp.stack([state.walls, *masks], axis=-1).astype(jnp.uint8)

    def draw(self, axes: "Axes", state: State) -> None:
        image = self.observe(state)
        draw_grid(
            axes,
            image[..., 0] + 2 * image[..., 2],
            {1: FOREGROUND_COLOUR, 2: GOAL_COLOUR},
            state.agent,
        )
