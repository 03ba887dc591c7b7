"""An experiment's report, as one self-contained HTML page without scripts."""

import base64
import html
import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxrl.formats.files import write_atomically
from jaxrl.plot.curves import plot_curves
from jaxrl.plot.figures import Figure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem;
       color: #222; background: #fff; overflow-wrap: anywhere }
img { max-width: 100% } h2 { margin-top: 2.5rem } p, details { color: #555 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .8rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left }
"""
_HEADINGS = {"iqm": "IQM", "low": "95% from", "high": "to"}
_MAX_BARS = 40


def write_report(
    path: Path,
    table: pd.DataFrame,
    overall: pd.DataFrame,
    curves: dict[str, dict[str, Any]],
    metadata: dict[str, Any],
) -> None:
    """Write the report.

    Args:
        path: The output file, whose directory gives the title.
        table: The final scores, with one row per environment and agent.
        overall: The scaled scores over all environments, with one row per agent.
        curves: The `objective` and the metric columns, by environment and then by agent.
        metadata: The "versions" and the "hardware", and the settings of the "runs".
    """
    title = html.escape(path.parent.resolve().name)
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f'<meta name="viewport" content="width=device-width"><style>{_STYLE}</style>',
        f"<h1>{title}</h1>",
        "<p>IQM is the mean of the middle half of the seeds' last scores. Its 95% interval is a "
        "percentile bootstrap over seeds, which runs narrow with fewer than about ten.</p>",
    ]
    if len(curves) > 1 < len(overall):
        parts.append(
            "<h2>All environments</h2><p>Each is scaled from its worst seed, 0, to its best, 1.</p>"
        )
        parts += [
            _format_image(_plot_intervals(overall), "Interquartile means"),
            _format_table(overall),
        ]
    for environment, agents in curves.items():
        figure = _plot_agent_curves(environment, agents)
        objectives = "; ".join(dict.fromkeys(str(run["objective"]) for run in agents.values()))
        parts.append(f"<h2>{html.escape(environment)}</h2><p>Scored at {objectives}.</p>")
        parts.append(_format_image(figure, "Learning curves"))
        parts.append(
            _format_table(table[table.environment == environment].drop(columns="environment"))
        )
    system_info = {
        name: ", ".join(f"{k} {v}" for k, v in metadata[name].items())
        for name in ("versions", "hardware")
    }
    parts += ["<h2>Record</h2>", *(f"<p>{html.escape(text)}</p>" for text in system_info.values())]
    settings = html.escape(json.dumps(metadata["runs"], indent=1, ensure_ascii=False))
    parts.append(f"<details><summary>Every setting</summary><pre>{settings}</pre></details></html>")
    with write_atomically(path) as file:
        file.write("\n".join(parts).encode())


def _plot_agent_curves(environment: str, agents: dict[str, Any]) -> Figure:
    runs = list(agents.values())
    columns = {
        name: np.concatenate([run[name] for run in runs])
        for name in ("step", "train_return", "score")
    }
    steps = columns.pop("step")
    agent_indices = np.arange(len(runs)).repeat([len(run["step"]) for run in runs])
    return plot_curves(steps, agent_indices, columns, list(agents), environment, None, use_iqm=True)


def _format_table(table: pd.DataFrame) -> str:
    ranked = table.sort_values("iqm", ascending=False, kind="stable").rename(columns=_HEADINGS)
    return str(
        ranked.to_html(
            index=False, border=0, na_rep="-", float_format="{:,.4g}".format, justify="unset"
        )
    )


def _plot_intervals(overall: pd.DataFrame) -> Figure:
    ranked = overall.sort_values("iqm", na_position="first").tail(_MAX_BARS)
    figure = Figure(figsize=(8, 0.9 + 0.3 * len(ranked)), layout="constrained")
    rows = range(len(ranked))
    axes = figure.subplots()
    axes.hlines(rows, ranked.low, ranked.high, color="#9ecae1", linewidth=9)
    axes.plot(ranked.iqm, rows, "|", color="#08519c", markersize=14, markeredgewidth=2)
    axes.set_yticks(rows, ranked.agent, parse_math=False)
    axes.set(
        xlim=(-0.02, 1.02),
        ylim=(-0.6, len(ranked) - 0.4),
        xlabel="scaled IQM, with its 95% interval",
    )
    axes.grid(axis="x", alpha=0.25)
    return figure


def _format_image(figure: Figure, alt_text: str) -> str:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{alt_text}" src="data:image/svg+xml;base64,{data}">'
