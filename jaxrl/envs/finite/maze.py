"""A maze: find the exit and keep out of the dead ends."""

import importlib.resources
import os
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.finite_spaces import Fields
from jaxrl.core.policy import TablePolicy
from jaxrl.core.struct import Struct
from jaxrl.envs import drawing
from jaxrl.envs.grid import STEPS, Move, apply_moves, list_slip_moves, require_route
from jaxrl.formats.maps import (
    DEAD_END,
    FREE,
    GOAL,
    START,
    WALL,
    parse_matrix_maze,
    parse_maze,
    read_map_lines,
)
from jaxrl.runtime.array_types import Array, PyTree
from jaxrl.runtime.validation import require_probability

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Layout(Struct):
    """A validated maze: its `cells` [R, C], and the row and column [2] of its start."""

    cells: Array
    start: Array

    def __repr__(self) -> str:
        return f"<{self.cells.shape[0]} x {self.cells.shape[1]} maze>"


class Maze(FiniteEnv):
    """Find the exit of a given maze, and keep out of its dead ends.

    Each move earns the reward of the cell it enters, and only the exit ends the episode.
    A dead end is a cell with one free neighbour, or one marked `X`.

    Attributes:
        maze: The path of a text file, its lines, or a matrix of 0 (free) and 1 (wall). A matrix
            starts at its 2 and exits at its 3, or else at its first and last free cells. None is
            a small built-in maze.
        slip: The probability of moving at right angles to the actions direction.
        exit_reward: The reward for entering the exit.
        dead_end_reward: The reward for entering a dead end.
        step_reward: The reward for entering any other cell, and for walking into a wall.
    """

    maze: Any = None
    slip: float = 0.0
    exit_reward: float = 100.0
    dead_end_reward: float = -100.0
    step_reward: float = -1.0
    discount: float | None = 1.0
    max_steps: int | None = 10_000

    actions = Move

    def __post_init__(self) -> None:
        require_probability(self.slip, "slip")
        if not isinstance(self.maze, Layout):
            vars(self)["maze"] = _read_layout(self.maze)

    @property
    def states(self) -> Fields:
        return Fields(row=self.maze.cells.shape[0], column=self.maze.cells.shape[1])

    def start(self) -> PyTree:
        return self.maze.start

    def outcomes(self, state: PyTree, action: jax.Array) -> Outcome:
        cells = jnp.asarray(self.maze.cells)
        moves, probabilities = list_slip_moves(action, self.slip)
        rows, columns = apply_moves(cells == WALL, state.row, state.column, moves)
        has_moved = (rows != state.row) | (columns != state.column)
        entered = jnp.where(has_moved, cells[rows, columns], FREE)
        cell_rewards = [self.exit_reward, self.dead_end_reward]
        rewards = jnp.select([entered == GOAL, entered == DEAD_END], cell_rewards, self.step_reward)
        return Outcome(probabilities, (rows, columns), rewards, entered == GOAL)

    def draw(self, axes: "Axes", state: PyTree) -> None:
        colours = {
            WALL: drawing.FOREGROUND_COLOUR,
            DEAD_END: drawing.HAZARD_COLOUR,
            GOAL: drawing.GOAL_COLOUR,
        }
        drawing.draw_grid(axes, self.maze.cells, colours, state)

    def path(self, policy: TablePolicy) -> np.ndarray:
        """Find the most probable path from the start to the exit under a policy.

        Args:
            policy: A table policy for this maze, of which the likeliest actions at time 0 are used.

        Returns:
            The row and column of each cell on the path, shape [N, 2]. N is 0 if no path exists.
        """
        import scipy.sparse
        from scipy.sparse.csgraph import dijkstra

        cells = self.maze.cells
        positions = policy.states.elements()
        table = policy.table[0] if policy.timed else policy.table
        actions = table.argmax(-1) if policy.stochastic else table
        moves, probabilities = map(np.asarray, list_slip_moves(actions[:, None], self.slip))
        next_positions = positions[:, None] + STEPS[moves]
        is_possible = np.pad(cells != WALL, 1)[
            next_positions[..., 0] + 1, next_positions[..., 1] + 1
        ] & (probabilities > 0)
        origins, move_indices = np.nonzero(is_possible)
        endpoints = [
            np.ravel_multi_index(tuple(x.T), cells.shape)
            for x in (positions[origins], next_positions[is_possible])
        ]
        lengths = 1e-6 - np.log(probabilities[move_indices].astype(float))
        graph = scipy.sparse.csr_array(
            (lengths, np.array(endpoints, np.int32)), shape=(cells.size, cells.size)
        )
        start = np.ravel_multi_index(tuple(self.maze.start), cells.shape)
        distances, parents = dijkstra(graph, indices=start, return_predecessors=True)
        exits = np.flatnonzero(cells == GOAL)
        route = [exits[distances[exits].argmin()]]
        if np.isinf(distances[route[0]]):
            return np.zeros((0, 2), int)
        while route[-1] != start:
            route.append(parents[route[-1]])
        return np.stack(np.unravel_index(route[::-1], cells.shape), axis=1)


def _read_layout(maze: Any) -> Layout:
    source = "The maze"
    if maze is None:
        maze = (importlib.resources.files("jaxrl.envs") / "maps" / "maze.txt").read_text()
    if isinstance(maze, str) and "\n" in maze:
        maze = maze.splitlines()
    elif isinstance(maze, str | os.PathLike):
        source = os.fspath(maze)
        maze = read_map_lines(maze)
    if isinstance(maze, list | tuple) and all(isinstance(line, str) for line in maze):
        cells = parse_maze(list(maze), source).copy()
    else:
        cells = parse_matrix_maze(maze)
    require_route(cells != WALL, cells == START, cells == GOAL, False, source, "exit")
    if len(starts := np.argwhere(cells == START)) > 1:
        raise ValueError(f"{source} has {len(starts)} start cells; it needs exactly one.")
    passable = np.pad(cells != WALL, 1).astype(np.int8)
    neighbours = passable[:-2, 1:-1] + passable[2:, 1:-1] + passable[1:-1, :-2] + passable[1:-1, 2:]
    cells[(cells == FREE) & (neighbours == 1)] = DEAD_END
    return Layout(cells=cells, start=starts[0].astype(np.int32))
