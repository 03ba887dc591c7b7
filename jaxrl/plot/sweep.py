"""The plot of the optimal value across the settings of a sweep."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from jaxrl.core.sweep import Sweep, describe_setting
from jaxrl.formats.files import PathLike
from jaxrl.plot.figures import PALETTE_SIZE, Figure, create_line_colormap

_MAX_MARKED_POINTS = 30


def plot_sweep(
    sweep: Sweep, values: np.ndarray, errors: np.ndarray, title: str, path: PathLike | None
) -> Figure:
    """Plot `values` against the parameter with the most values, with a line per other setting.

    Args:
        sweep: The swept parameters.
        values: The optimal start values, with one axis per parameter.
        errors: Their error bounds.
        title: The title.
        path: The file to save the figure to, or None.
    """
    parameters = list(sweep.values.items())
    x_axis = int(np.argmax(values.shape))
    x_name, x_values = parameters[x_axis]
    # Colours vary slowest with the parameter that has the fewest values, to separate its lines.
    other_axes = sorted({*range(values.ndim)} - {x_axis}, key=values.shape.__getitem__)
    settings = Sweep(dict(parameters[axis] for axis in other_axes), sweep.seeds).list_settings()
    order = np.arange(len(x_values)) if isinstance(x_values[0], str) else np.argsort(x_values)
    lines = values.transpose(*other_axes, x_axis).reshape(len(settings), -1)[:, order]
    colormap = create_line_colormap(len(settings))
    labeled_lines = np.linspace(0, len(settings) - 1, PALETTE_SIZE).round()

    height = 4 + 0.12 * min(len(settings), PALETTE_SIZE)
    figure = Figure(figsize=(6.5, height), dpi=130, layout="constrained")
    axes = figure.subplots()
    marker = "o" if len(x_values) <= _MAX_MARKED_POINTS else ""
    for index, (setting, line) in enumerate(zip(settings, lines, strict=True)):
        label = _format_setting(setting) if index in labeled_lines else None
        axes.plot(np.array(x_values)[order], line, marker=marker, c=colormap(index), label=label)
    axes.set(xlabel=x_name, ylabel="value from the start", title=title)
    axes.grid(alpha=0.25)
    axes.ticklabel_format(axis="y", useOffset=False)
    if all(isinstance(x, int) for x in x_values):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    # Differences within the solver's error bound must not fill the vertical range.
    bottom, top = axes.get_ylim()
    min_range = 100 * errors.max(where=np.isfinite(errors), initial=0)
    if top - bottom < min_range:
        axes.set_ylim(bottom - min_range, top + min_range)
    legend = figure.legend(loc="outside lower center", ncols=2).texts if len(settings) > 1 else []
    for text in (*legend, *axes.get_xticklabels()):
        text.set_parse_math(False)
    if path is not None:
        figure.save(path)
    return figure


def _format_setting(setting: dict[str, Any]) -> str:
    return describe_setting(
        {name: x if isinstance(x, str) else f"{x:.4g}" for name, x in setting.items()}
    )
