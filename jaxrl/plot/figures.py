"""A Matplotlib figure that needs no pyplot state, and helpers that the plots share."""

import io
from pathlib import Path

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import Colormap

from jaxrl.formats.files import PathLike, write_atomically

# The number of colours in Matplotlib's default palette.
PALETTE_SIZE = 10


class Figure(matplotlib.figure.Figure):
    """A figure that a notebook displays even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", bbox_inches="tight")
        return buffer.getvalue()

    def save(self, path: PathLike) -> None:
        """Write the figure to `path`, in the format of its suffix, or as PNG if it has none."""
        with write_atomically(path) as file:
            self.savefig(file, format=Path(path).suffix[1:] or "png", bbox_inches="tight")


def create_line_colormap(line_count: int) -> Colormap:
    """Return a colour map that gives each index below `line_count` a distinct colour."""
    if line_count <= PALETTE_SIZE:
        return matplotlib.colormaps["tab10"]
    return matplotlib.colormaps["viridis"].resampled(line_count)


def render_canvas(canvas: FigureCanvasAgg) -> np.ndarray:
    """Draw `canvas` and return a copy of its RGB pixels [H, W, 3]."""
    canvas.draw()
    return np.array(canvas.buffer_rgba())[..., :3]
