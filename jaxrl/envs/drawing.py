"""Matplotlib helpers for the `draw` methods of the built-in environments."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.runtime.array_types import Array, ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FOREGROUND_COLOUR = "#404040"
AGENT_COLOUR = "#e6550d"
GOAL_COLOUR = "#31a354"
HAZARD_COLOUR = "#3182bd"
_BACKGROUND_COLOUR = "#eeeeee"


def prepare_axes(axes: "Axes", x_range: tuple[float, float], y_range: tuple[float, float]) -> None:
    """Set the ranges of `axes` with an equal aspect ratio, and hide the frame."""
    axes.set(xlim=x_range, ylim=y_range, aspect="equal")
    axes.set_axis_off()


def draw_grid(
    axes: "Axes",
    cells: Array | Sequence[Array],
    colours: Mapping[Any, str],
    agent: Array | Sequence[ArrayLike] | None,
    labels: Mapping[tuple[int, int], str] | None = None,
) -> None:
    """Draw a grid of coloured cells.

    Args:
        axes: The axes to draw on.
        cells: A code for each cell, shape [R, C].
        colours: The colour of each code. Other codes get the background colour.
        agent: The row and column of the agent's marker, or None for no marker.
        labels: Text to write in cells, by (row, column).
    """
    from matplotlib.colors import to_rgb

    cells = np.asarray(cells)
    image = np.tile(to_rgb(_BACKGROUND_COLOUR), (*cells.shape, 1))
    for code, colour in colours.items():
        image[cells == code] = to_rgb(colour)
    rows, columns = cells.shape
    edges = (np.arange(columns + 1) - 0.5, np.arange(rows + 1) - 0.5)
    axes.pcolormesh(*edges, image, edgecolors="white" if cells.size < 100 else "none", lw=1)
    prepare_axes(axes, (-0.5, columns - 0.5), (rows - 0.5, -0.5))
    if agent is not None:
        size = np.clip(90 / max(rows, columns * 0.7), 4, 24)
        axes.plot(agent[1], agent[0], "o", color=AGENT_COLOUR, ms=size)
    for (row, column), text in (labels or {}).items():
        axes.text(column, row, text, ha="center", va="center")


def draw_bars(axes: "Axes", heights: Mapping[str, ArrayLike], maximum: float, label: str) -> None:
    """Draw a bar for each of `heights`, on an axis from 0 to `maximum` that is named `label`."""
    axes.bar(list(heights), list(heights.values()), color=AGENT_COLOUR, width=0.5)
    axes.set(ylim=(0, maximum), xlim=(-0.75, len(heights) - 0.25), ylabel=label)
