"""Images and animations of an environment's states."""

from collections.abc import Iterable
from pathlib import Path

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.ticker import MaxNLocator
from PIL import Image

from jaxrl.core.env import Env
from jaxrl.core.finite_spaces import FiniteSpace
from jaxrl.core.spaces import Box, Space
from jaxrl.core.trees import list_named_leaves
from jaxrl.formats.files import PathLike, write_atomically
from jaxrl.formats.tables import escape_control_characters
from jaxrl.plot.figures import Figure, render_canvas
from jaxrl.runtime.array_types import PyTree

_STRIP_FRAME_COUNT = 6


def render_frame(env: Env, state: PyTree, title: str = "") -> np.ndarray:
    """Render `state` as RGB pixels [H, W, 3], with `env.draw` or else from its observation."""
    figure = Figure(figsize=(3.2, 2.4), dpi=100)
    canvas = FigureCanvasAgg(figure)
    axes = figure.add_axes((0.22, 0.19, 0.73, 0.68))
    if hasattr(env, "draw"):
        env.draw(axes, state)
    else:
        _draw_observation(axes, env.observation_space, jax.device_get(env.observe(state)))
    if not axes.axison:
        axes.set_position((0.03, 0.03, 0.94, 0.85))
    figure.suptitle(title, fontsize=10)
    return render_canvas(canvas)


def _draw_observation(axes: Axes, space: Space, obs: PyTree) -> None:
    if isinstance(space, FiniteSpace):
        labels = space.columns(np.asarray(obs)[None], "state").items()
        text = "\n".join(escape_control_characters(f"{name}: {label}") for name, (label,) in labels)
        axes.text(0.5, 0.5, text, ha="center", va="center", size=11, parse_math=False)
        axes.set_axis_off()
        return
    leaves = [np.asarray(leaf, float) for _, leaf in list_named_leaves(obs, "obs")]
    image = next((leaf for leaf in leaves if leaf.ndim in (2, 3)), None)
    if image is None:
        entries = np.hstack([leaf.ravel() for leaf in leaves])
        axes.bar(range(len(entries)), entries)
        axes.set(xlabel="entry", ylabel="observation")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if isinstance(space, Box) and max(abs(space.low).max(), abs(space.high).max()) < 1e6:
            axes.set_ylim(min(space.low.min(), 0), max(space.high.max(), 0))
    elif image.ndim == 2 or image.shape[-1] == 1:
        axes.imshow(image, cmap="gray_r")
        axes.set_axis_off()
    else:
        # Each channel marks one type of object, as in MinAtar.
        object_types = np.ma.masked_where(~image.any(-1), image.argmax(-1))
        axes.imshow(object_types, cmap="tab10", vmin=-0.5, vmax=9.5)
        axes.set(xticks=[], yticks=[])


def save_episode(env: Env, states: list[PyTree], rewards: list[float], path: PathLike) -> None:
    """Save an episode as an animated GIF or, in another image format, as a strip of frames.

    Args:
        env: The environment.
        states: The T + 1 states.
        rewards: The T rewards.
        path: The output file, whose suffix selects the format.

    Raises:
        ValueError: If the suffix of `path` is not that of an image format.
    """
    image_format = Image.registered_extensions().get(Path(path).suffix.lower())
    if image_format is None:
        raise ValueError(f"{path} must end in .gif, .png or the suffix of another image format.")
    returns = np.cumsum([0, *rewards])
    steps: Iterable[int] = range(len(states))
    if image_format != "GIF":
        steps = np.unique(np.linspace(0, len(rewards), _STRIP_FRAME_COUNT).round().astype(int))
    frames = [render_frame(env, states[t], f"step {t}, return {returns[t]:.4g}") for t in steps]
    if image_format == "GIF":
        return save_gif(frames, path)
    with write_atomically(path) as file:
        Image.fromarray(np.hstack(frames)).save(file, image_format)


def save_gif(frames: list[np.ndarray], path: PathLike, color_count: int = 32) -> None:
    """Save `frames` [H, W, 3] as an animation of about six seconds that pauses on the last."""
    first, *rest = (Image.fromarray(frame).quantize(color_count) for frame in frames)
    durations = [int(np.clip(6000 / len(frames), 50, 600))] * len(rest) + [1200]
    with write_atomically(path) as file:
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
