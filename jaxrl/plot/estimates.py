"""An animation of a tabular agent's value estimates, compared with the exact values."""

from pathlib import Path

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.ticker import EngFormatter

from jaxrl.core.states import States
from jaxrl.formats.files import PathLike
from jaxrl.formats.tables import escape_control_characters
from jaxrl.plot.episode import save_gif
from jaxrl.plot.figures import PALETTE_SIZE, Figure, render_canvas

_MAX_LABELED_STATES = 20
_MAX_PLOTTED_STATES = 200
_MAX_FRAMES = 100
_EXACT_STYLE = {"color": "black", "ls": "--", "lw": 1}


def animate_estimates(
    steps: np.ndarray,
    settings: np.ndarray,
    estimates: np.ndarray,
    exact_values: np.ndarray,
    labels: list[str],
    states: States,
    path: PathLike,
) -> None:
    """Save a GIF of the estimated state values and of their sum during training.

    Args:
        steps: The environment step [H] of each snapshot.
        settings: The index [H] of each snapshot's setting.
        estimates: The estimated values [H, S].
        exact_values: The exact values [len(labels), S].
        labels: The legend entry of each setting.
        states: The states, for the axis labels.
        path: The output file.

    Raises:
        ValueError: If `path` does not end in .gif, or there are more than 10 settings.
    """
    if Path(path).suffix.lower() != ".gif":
        raise ValueError(f"{path} must end in .gif.")
    if len(labels) > PALETTE_SIZE:
        raise ValueError(f"An animation shows up to {PALETTE_SIZE} settings, not {len(labels):,}.")
    figure = Figure(figsize=(9, 4.2), dpi=90, layout="constrained")
    canvas = FigureCanvasAgg(figure)
    state_axes, time_axes = figure.subplots(1, 2)
    finite_states = np.flatnonzero(np.isfinite(exact_values).all(0))
    has_labels = len(finite_states) <= _MAX_LABELED_STATES
    plotted = finite_states
    if not has_labels:
        sorted_states = finite_states[np.argsort(exact_values[0, finite_states])]
        plotted = _subsample(sorted_states, _MAX_PLOTTED_STATES)
    sums = estimates[:, finite_states].sum(1)
    artists = []
    for setting, label in enumerate(labels):
        color = f"C{setting}"
        exact = exact_values[setting]
        if not (exact_values[:setting] == exact).all(1).any():
            state_axes.plot(exact[plotted], **_EXACT_STYLE, label=None if setting else "exact")
            time_axes.axhline(exact[finite_states].sum(), **_EXACT_STYLE)
        rows = settings == setting
        marker_size = 6 if has_labels else 2
        (markers,) = state_axes.plot(exact[plotted], "o", color=color, label=label, ms=marker_size)
        (sum_line,) = time_axes.plot(steps[rows], sums[rows], color=color)
        artists.append((markers, sum_line))
    state_axes.update_datalim([(0, estimates[:, plotted].min()), (0, estimates[:, plotted].max())])
    state_axes.autoscale_view()
    if has_labels:
        names = [escape_control_characters(states.describe(state).strip("'")) for state in plotted]
        rotation = 90 if max(map(len, names)) > 3 else 0
        state_axes.set_xticks(range(len(plotted)), names, rotation=rotation, parse_math=False)
    state_axes.set(xlabel="state" if has_labels else "states, by their exact value", ylabel="V")
    time_axes.set(xlabel="environment steps", ylabel="sum of V")
    time_axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    figure.legend(loc="outside lower center", ncols=2)
    title = figure.suptitle("step")
    frames = []
    # Subsampling in reverse order retains the last step.
    for step in _subsample(np.unique(steps)[::-1], _MAX_FRAMES)[::-1]:
        for setting, (markers, sum_line) in enumerate(artists):
            rows = np.flatnonzero((settings == setting) & (steps <= step))
            sum_line.set_data(steps[rows], sums[rows])
            markers.set_ydata(estimates[rows[-1], plotted] if len(rows) else np.nan * plotted)
        title.set_text(f"step {step:,}")
        frames.append(render_canvas(canvas))
        figure.set_layout_engine("none")
    save_gif(frames, path, color_count=128)


def _subsample(values: np.ndarray, max_count: int) -> np.ndarray:
    return values[:: -(-len(values) // max_count)]
