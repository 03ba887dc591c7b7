"""The plot of a POMDP solver's lower and upper bounds against time."""

import numpy as np

from jaxrl.formats.files import PathLike
from jaxrl.plot.figures import Figure


def plot_bounds(history: np.ndarray, objective: str, path: PathLike | None) -> Figure:
    """Plot the bounds on the value of the start belief.

    Args:
        history: The elapsed seconds, the lower bound and the upper bound [N, 3].
        objective: The title.
        path: The file to save the figure to, or None.
    """
    seconds, lower, upper = history.T
    figure = Figure(figsize=(6, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(seconds, lower, upper, step="post", color="#eeeeee")
    axes.step(seconds, upper, ".-", where="post", color="#e6550d", label="upper bound")
    axes.step(seconds, lower, ".-", where="post", color="#3182bd", label="lower bound")
    axes.set(xscale="log", xlabel="seconds", ylabel="value at the start belief", title=objective)
    axes.legend()
    if path is not None:
        figure.save(path)
    return figure
