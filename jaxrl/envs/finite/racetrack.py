"""The racetrack: reach the finish line in the fewest moves, steering only by acceleration."""

import enum
import functools
import importlib.resources
import math
import numbers
import os
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.core.env import FiniteEnv, Outcome
from jaxrl.core.finite_spaces import Fields
from jaxrl.core.struct import Struct
from jaxrl.envs import drawing
from jaxrl.envs.grid import get_cell, require_route
from jaxrl.formats.maps import GOAL, START, WALL, parse_track, read_map_lines
from jaxrl.runtime.array_types import Array, PyTree
from jaxrl.runtime.validation import (
    require_count,
    require_known,
    require_memory,
    require_probability,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BUILT_IN_TRACKS = ("L", "R", "O")
_DEFAULTS = {"crash": "stop", "slip": 0.2, "max_speed": 5, "discount": 1.0}

# Action 3 * (a + 1) + (b + 1) adds a to the row speed and b to the column speed.
Push = enum.IntEnum(
    "Push", "up_left up up_right left coast right down_left down down_right", start=0
)


class Course(Struct):
    """A validated map: its `cells` [R, C], and the row and column [N, 2] of its start cells."""

    cells: Array
    starts: Array

    def __repr__(self) -> str:
        return f"<{self.cells.shape[0]} x {self.cells.shape[1]} map>"


class Racetrack(FiniteEnv):
    """Race a car to the finish line, steering only by acceleration.

    Each move costs 1, and with probability `slip` the acceleration is ignored.
    Settings left as None come from a `.racetrack` file, or else are the defaults below.

    Attributes:
        track: "L", "R", "O", the path of a map, or the map's lines.
        crash: "stop" (default) halts the car before the wall; "restart" returns it to the start.
        slip: The probability that the acceleration is ignored; 0.2 by default.
        max_speed: The limit on each component of the velocity; 5 by default.
    """

    track: Any = "L"
    crash: Literal["stop", "restart"] | None = None
    slip: float | None = None
    max_speed: int | None = None
    max_steps: int | None = 1000

    def __post_init__(self) -> None:
        file_settings: dict[str, Any] = {}
        if not isinstance(self.track, Course):
            vars(self)["track"], file_settings = _read_course(self.track)
        for name, value in (_DEFAULTS | file_settings).items():
            if getattr(self, name) is None:
                vars(self)[name] = value
        require_known(self.crash, ("stop", "restart"), "crash rule")
        require_count(self.max_speed, "max_speed")
        require_probability(self.slip, "slip")
        if isinstance(self.slip, numbers.Real) and self.slip == 1:
            raise ValueError(f"slip must be below 1, or the car could never move; got {self.slip}.")

    @property
    def top_speed(self) -> int:
        """`max_speed`, or less if the map is too short for a car to reach it."""
        assert self.max_speed is not None
        return min(self.max_speed, math.isqrt(2 * max(self.track.cells.shape)) + 1)

    @property
    def states(self) -> Fields:
        rows, columns = self.track.cells.shape
        speeds = range(-self.top_speed, self.top_speed + 1)
        return Fields(row=rows, column=columns, row_speed=speeds, column_speed=speeds)

    actions = Push

    def start(self) -> Outcome:
        starts = jnp.asarray(self.track.starts)
        return Outcome(1 / len(starts), (starts[:, 0], starts[:, 1], 0, 0))

    def outcomes(self, state: PyTree, action: jax.Array) -> list[Outcome]:
        assert self.slip is not None
        probabilities = jnp.array([1 - self.slip, self.slip])
        is_accelerated = jnp.array([1, 0])
        max_speed = self.top_speed
        row_speed = jnp.clip(
            state.row_speed + is_accelerated * (action // 3 - 1), -max_speed, max_speed
        )
        column_speed = jnp.clip(
            state.column_speed + is_accelerated * (action % 3 - 1), -max_speed, max_speed
        )

        line = jnp.asarray(_compute_line_offsets(max_speed))[
            row_speed + max_speed, column_speed + max_speed
        ]
        rows = state.row + line[..., 0]
        columns = state.column + line[..., 1]
        cells = get_cell(self.track.cells, rows, columns, WALL)
        end = jnp.where(
            (cells == WALL) | (cells == GOAL), jnp.arange(2 * max_speed + 1), 2 * max_speed
        ).min(1)
        branches = jnp.arange(2)
        has_crashed = cells[branches, end] == WALL
        has_finished = cells[branches, end] == GOAL
        end = end - has_crashed
        is_moving = ~has_crashed
        next_state = (
            rows[branches, end],
            columns[branches, end],
            row_speed * is_moving,
            column_speed * is_moving,
        )
        if self.crash == "stop":
            return [Outcome(probabilities, next_state, -1.0, has_finished)]
        start = self.start()
        restart = Outcome(
            (probabilities * has_crashed).sum() * start.probability, start.state, -1.0
        )
        return [Outcome(probabilities * is_moving, next_state, -1.0, has_finished), restart]

    def draw(self, axes: "Axes", state: PyTree) -> None:
        colours = {
            WALL: drawing.FOREGROUND_COLOUR,
            START: drawing.HAZARD_COLOUR,
            GOAL: drawing.GOAL_COLOUR,
        }
        drawing.draw_grid(axes, self.track.cells, colours, (state.row, state.column))


@functools.cache
def _compute_line_offsets(max_speed: int) -> np.ndarray:
    """Return the offsets [2 max_speed + 1, 2] of the cells on every velocity's line.

    The line runs between cell centres, from (0, 0), and skips cells whose corner it only touches.
    Its last cell is repeated as padding.
    """
    size = 2 * max_speed + 1
    require_memory(64 * size**3, f"A maximum speed of {max_speed}")
    speeds = np.moveaxis(np.mgrid[-max_speed : max_speed + 1, -max_speed : max_speed + 1], 0, -1)
    lengths = abs(speeds)
    crossed = np.zeros_like(speeds)
    offsets = []
    for _ in range(size):
        offsets.append(crossed * np.sign(speeds))
        # The next border on an axis is at time (2 crossed + 1) / (2 length); compare in integers.
        times = (2 * crossed + 1) * lengths[..., ::-1]
        crossed = crossed + ((times <= times[..., ::-1]) & (crossed < lengths))
    return np.stack(offsets, axis=2).astype(np.int32)


def _read_course(track: Any) -> tuple[Course, dict[str, Any]]:
    if isinstance(track, str) and track.upper() in _BUILT_IN_TRACKS:
        file = importlib.resources.files("jaxrl.envs") / "maps" / f"{track.upper()}.txt"
        lines = file.read_text().splitlines()
        source = f"Track {track}"
    elif isinstance(track, list | tuple) or "\n" in str(track):
        lines = track.splitlines() if isinstance(track, str) else list(track)
        source = "The track"
    elif isinstance(track, str | os.PathLike):
        if str(track).isalpha() and not os.path.exists(track):
            require_known(track, _BUILT_IN_TRACKS, "track")
        lines = read_map_lines(track)
        source = os.fspath(track)
    else:
        raise TypeError(f"track must be L, R, O, a path or the lines of a map, not {track!r}.")
    cells, settings = parse_track(lines, source)
    require_route(cells != WALL, cells == START, cells == GOAL, True, source, "finish")
    return Course(cells=cells, starts=np.argwhere(cells == START).astype(np.int32)), settings
