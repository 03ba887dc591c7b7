"""Learning curves."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter
from matplotlib.typing import ColorType

from jaxrl.core.statistics import compute_iqm_interval, compute_mean_interval
from jaxrl.formats.files import PathLike
from jaxrl.plot.figures import Figure, create_line_colormap

_AXIS_LABELS = {
    "train_return": "return while training",
    "score": "score of the greedy policy",
    "regret": "exact regret of the greedy policy",
    "value_error": "RMS error of V",
    "value_sum": "sum of V",
}
_MAX_LEGEND_ENTRIES = 20
_MAX_MARKED_POINTS = 12


def plot_curves(
    steps: np.ndarray,
    settings: np.ndarray,
    curves: dict[str, np.ndarray],
    labels: list[str],
    title: str,
    path: PathLike | None,
    use_iqm: bool = False,
) -> Figure:
    """Plot one panel per metric that has finite values, with one line per setting.

    Rows with the same step and setting are averaged, and drawn with a 95% interval.

    Args:
        steps: The environment step [R] of each row.
        settings: The index [R] of each row's setting.
        curves: The values [R] of each metric, by name.
        labels: The legend entry of each setting.
        title: The start of the figure's title.
        path: The file to save the figure to, or None.
        use_iqm: Whether to use the interquartile mean and a bootstrap interval.
    """
    finite_curves = {name: values for name, values in curves.items() if np.isfinite(values).any()}
    curves = finite_curves or curves
    figure = Figure(figsize=(1 + 4.6 * len(curves), 3.8), dpi=130, layout="constrained")
    colormap = create_line_colormap(len(labels))
    panels = figure.subplots(1, len(curves), squeeze=False, sharex=True)[0]
    for axes, (name, values) in zip(panels, curves.items(), strict=True):
        is_finite = np.isfinite(values)
        for setting, label in enumerate(labels):
            rows = (settings == setting) & is_finite
            _draw_curve(axes, steps[rows], values[rows], label, colormap(setting), use_iqm)
        if len(finite_values := values[is_finite]) and np.ptp(finite_values):
            # The interval of two or three seeds is so wide that it would flatten the curves.
            bottom, top = axes.get_ylim()
            margin = 0.08 * np.ptp(finite_values)
            axes.set_ylim(
                max(bottom, finite_values.min() - margin), min(top, finite_values.max() + margin)
            )
        axes.set(xlabel="environment steps", ylabel=_AXIS_LABELS.get(name, name.replace("_", " ")))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
    if 1 < len(labels) <= _MAX_LEGEND_ENTRIES:
        handles = panels[0].get_legend_handles_labels()
        for text in figure.legend(*handles, loc="outside lower center", ncols=2).texts:
            text.set_parse_math(False)
    figure.suptitle(f"{title}: {'interquartile ' * use_iqm}mean and 95% interval", parse_math=False)
    if path is not None:
        figure.save(path)
    return figure


def _draw_curve(
    axes: Axes, steps: np.ndarray, values: np.ndarray, label: str, color: ColorType, use_iqm: bool
) -> None:
    x = np.unique(steps)
    samples = (values[steps == step] for step in x)
    estimates = [
        compute_iqm_interval([s]) if use_iqm else compute_mean_interval(s) for s in samples
    ]
    lows, highs = np.reshape([interval for _, interval in estimates], (-1, 2)).T
    means = [mean for mean, _ in estimates]
    marker = "o" if len(x) <= _MAX_MARKED_POINTS else ""
    axes.plot(x, means, label=label, markersize=4, color=color, marker=marker)
    if len(x) == 1:
        axes.vlines(x, lows, highs, color=color)
    axes.fill_between(x, lows, highs, color=color, alpha=0.18, linewidth=0)
