"""Plots of a solution: on the problem's map if it has one, and else as values and residuals."""

from typing import Any

import jax
import numpy as np
from matplotlib import patheffects
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import get_fields
from jaxrl.core.policy import TablePolicy
from jaxrl.core.rollout import rollout
from jaxrl.envs.finite.maze import Maze
from jaxrl.envs.finite.racetrack import Racetrack
from jaxrl.envs.grid import STEPS, Move
from jaxrl.formats.files import PathLike
from jaxrl.formats.maps import DEAD_END, GOAL, START, WALL
from jaxrl.formats.tables import escape_control_characters
from jaxrl.plot.figures import PALETTE_SIZE, Figure

_CAR_COUNT = 24
_MAX_MARKED_CELLS = 5000
_MAX_BARS = 64
_OUTLINE = [patheffects.withStroke(linewidth=3, foreground="white")]


def plot_solution(
    problem: Env | None,
    policy: TablePolicy,
    values: np.ndarray,
    terminal: np.ndarray,
    residuals: np.ndarray,
    objective: str,
    path: PathLike | None,
) -> Figure:
    """Plot the optimal values and policy.

    Args:
        problem: The environment, whose map is drawn if it is a maze or a racetrack.
        policy: The optimal policy.
        values: The optimal values [S].
        terminal: The mask [S] of terminal states.
        residuals: The Bellman residual of each iteration.
        objective: The description of the objective, for the title.
        path: The file to save the figure to, or None.
    """
    figure = Figure(figsize=(10, 4.5), dpi=130, layout="compressed")
    if isinstance(problem, Racetrack):
        axes = _draw_racetrack(figure, problem, policy, values)
        title = f"Racetrack, crash: {problem.crash}"
    elif isinstance(problem, Maze):
        axes = _draw_maze(figure, problem, policy, values)
        title = "Maze"
    elif list(get_fields(policy.states.space)) == ["row", "column"]:
        axes = _draw_grid(figure, policy, values)
        title = "Optimal values"
    else:
        axes = _draw_values(figure, policy, values, terminal, residuals)
        title = "Optimal values"
    axes.set_title(f"{title} ({objective})")
    if path is not None:
        figure.save(path)
    return figure


def _draw_heat_map(
    figure: Figure, walls: np.ndarray, coordinates: np.ndarray, values: np.ndarray, label: str
) -> Axes:
    """Draw `values` [N] in the grid cells at `coordinates` [N, 2]."""
    figure.set_figheight(np.clip(8.5 * walls.shape[0] / walls.shape[1] + 1.4, 3, 8))
    axes = figure.add_subplot()
    image = np.full(walls.shape, np.nan)
    image[tuple(coordinates.T)] = values
    axes.imshow(np.where(walls, 0.25, 0.92), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    figure.colorbar(axes.imshow(image, cmap="viridis", interpolation="nearest"), label=label)
    axes.set(xlabel="column", ylabel="row")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))
    return axes


def _mark_cells(axes: Axes, cells: np.ndarray, marks: dict[str, tuple[int, str]]) -> None:
    for label, (code, marker) in marks.items():
        rows, columns = np.nonzero(cells == code)
        if len(rows) and (code != DEAD_END or cells.size <= _MAX_MARKED_CELLS):
            axes.scatter(columns, rows, marker=marker, c="white", ec="black", label=label, zorder=3)
    axes.figure.legend(loc="outside lower center", ncols=5, frameon=False)


def _draw_racetrack(
    figure: Figure, env: Racetrack, policy: TablePolicy, values: np.ndarray
) -> Axes:
    cells = env.track.cells
    states = policy.states.elements()
    is_at_rest = ~states[:, 2:].any(1)
    axes = _draw_heat_map(
        figure, cells == WALL, states[is_at_rest, :2], values[is_at_rest], "value at rest"
    )
    step_count = len(policy.table) if policy.timed else 20 * sum(cells.shape)
    unlimited_env = env.replace(max_steps=None, horizon=None)
    transitions = jax.device_get(
        rollout(unlimited_env, policy, jax.random.key(0), num_envs=_CAR_COUNT, num_steps=step_count)
    )
    offsets = np.random.default_rng(0).uniform(-0.25, 0.25, (_CAR_COUNT, 2))
    for car, offset in enumerate(offsets):
        finish_steps = np.flatnonzero(transitions.terminated[:, car])
        length = finish_steps[0] + 1 if len(finish_steps) else step_count
        before = transitions.obs[:length, car]
        after = transitions.next_obs[:length, car]
        separators = np.full((length, 2), np.nan)
        segments = np.stack([before[:, :2], after[:, :2], separators], axis=1) + offset
        if env.crash == "restart":
            segments[~after[:, 2:].any(1)] = np.nan  # omit the jump back to the start
        rows, columns = segments.reshape(-1, 2).T
        label = f"racing lines of {_CAR_COUNT} cars" if car == 0 else None
        axes.plot(columns, rows, ".-", color="orangered", lw=0.9, ms=3, alpha=0.65, label=label)
    _mark_cells(axes, cells, {"start": (START, "o"), "finish": (GOAL, "s")})
    return axes


def _draw_maze(figure: Figure, env: Maze, policy: TablePolicy, values: np.ndarray) -> Axes:
    cells = env.maze.cells
    axes = _draw_heat_map(figure, cells == WALL, policy.states.elements(), values, "value")
    rows, columns = env.path(policy).T
    if len(rows):
        axes.plot(columns, rows, color="orangered", lw=1.5, label="path", path_effects=_OUTLINE)
    _mark_cells(
        axes, cells, {"start": (START, "o"), "exit": (GOAL, "s"), "dead end": (DEAD_END, "X")}
    )
    return axes


def _draw_grid(figure: Figure, policy: TablePolicy, values: np.ndarray) -> Axes:
    coordinates = policy.states.elements()
    coordinates = coordinates - np.minimum(coordinates.min(0), 0)
    walls = np.ones(coordinates.max(0) + 1, bool)
    walls[tuple(coordinates.T)] = False
    axes = _draw_heat_map(figure, walls, coordinates, values, "value")
    if getattr(policy.action_space, "labels", None) == tuple(Move.__members__):
        down, right = STEPS[policy.table[0] if policy.timed else policy.table].T * 0.35
        style: dict[str, Any] = {
            "angles": "xy",
            "scale_units": "xy",
            "scale": 1,
            "pivot": "middle",
            "lw": 0.5,
        }
        axes.quiver(*coordinates.T[::-1], right, down, color="white", ec="black", **style)
    return axes


def _draw_bars(axes: Axes, policy: TablePolicy, values: np.ndarray, terminal: np.ndarray) -> None:
    """Draw a bar for each state, with the colour and the name of its action."""
    states = policy.states
    actions = np.asarray(policy.table[0] if policy.timed else policy.table)
    fields = states.space.columns(states.elements(), "state")
    labels = [
        escape_control_characters(", ".join(map(str, row)))
        for row in zip(*fields.values(), strict=True)
    ]
    space = policy.action_space
    rows = np.arange(len(values))
    names = [
        escape_control_characters(str(space.label(action))) for action in space.element(actions)
    ]
    colors = [f"C{index % PALETTE_SIZE}" for index in np.unique(actions, return_inverse=True)[1]]
    axes.barh(rows, values, color=colors, alpha=0.45)
    for row in np.flatnonzero(~terminal):
        transform = axes.get_yaxis_transform()
        axes.text(0.01, row, names[row], size=8, parse_math=False, transform=transform, va="center")
    axes.set_yticks(rows, labels, size=8, parse_math=False)
    axes.set(xlabel="value", ylabel=", ".join(fields), ylim=(len(values) - 0.4, -0.6))


def _draw_values(
    figure: Figure,
    policy: TablePolicy,
    values: np.ndarray,
    terminal: np.ndarray,
    residuals: np.ndarray,
) -> Axes:
    axes, residual_axes = figure.subplots(1, 2, width_ratios=(2, 1))
    finite_values = np.where(np.isfinite(values), values, np.nan)
    if len(values) <= _MAX_BARS:
        figure.set_figheight(max(3.5, 1.2 + 0.22 * len(values)))
        _draw_bars(axes, policy, finite_values, terminal)
    else:
        axes.plot(finite_values, lw=0.8)
        axes.set(xlabel="state", ylabel="value")
    residual_axes.plot(np.arange(1, len(residuals) + 1), residuals, ".-")
    residual_axes.set(xlabel="iteration", ylabel="Bellman residual", title="Convergence")
    residual_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if (residuals > 0).any():
        residual_axes.set_yscale("log", nonpositive="mask")
    return axes
