"""A diagnosis in a page: the theory's scores beside the networks'."""

from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from compjax.errors import require
from compjax.report import style
from compjax.report.html import Image

_LOWEST = -1.0  # An R² below it is drawn there.


def plot_scores(scores: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Draws each model's validation and test score: the median over seeds, and their range.

    Args:
        scores: `Diagnosis.scores`.
        ax: By default new axes.

    Raises:
        InputError: If it is another table.
    """
    require({"model", "validation", "test"} <= set(scores), "give the scores of a diagnosis")
    ax, places = style.axes_or_new(ax), np.arange(len(scores))
    for i, (split, color) in enumerate(zip(("validation", "test"), style.shades(2), strict=True)):
        middle, low, high = (
            scores[split + end].to_numpy(float).clip(_LOWEST) for end in ("", "_low", "_high")
        )
        if not np.isnan(middle).all():
            look: dict[str, Any] = {
                "color": color,
                "marker": style.MARKERS[i],
                "label": f"{split} rows",
            }
            ax.errorbar(
                middle,
                places + 0.3 * i - 0.15,
                xerr=[middle - low, high - middle],
                ls="",
                ms=5,
                **look,
            )
    ax.axhline(0.5, color="#999999", lw=0.6)
    ax.set_yticks(places, scores.model)
    ax.set(ylim=(len(scores) - 0.5, -0.5), xlim=(min(-0.03, ax.get_xlim()[0]), 1.03))
    ax.grid(axis="x", color="#e6e6e6", lw=0.6)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax


def diagnosis_section(record: Mapping[str, Any]) -> dict[str, Any]:
    """What `diagnosis.html.jinja` shows."""
    scores, shown = pd.DataFrame(record["scores"]), record["shown"]
    images = []
    with mpl.rc_context(style.RC):
        if scores[["validation", "test"]].notna().any(axis=None):
            figure = Figure((5.4, 1.2 + 0.33 * len(scores)), layout="constrained")
            name = "accuracy" if record["metric"] == "accuracy" else "R² (at least −1)"
            plot_scores(scores, figure.subplots()).set_xlabel(name)
            images.append(Image.of(figure))
        if shown["points"]:
            images.append(Image.of(_answers_figure(pd.DataFrame(shown["points"]))))
    cells = [[_text(row[name]) for name in shown["columns"]] for row in shown["rows"]]
    table = [
        [row["model"], *(_spread(row, s) for s in ("validation", "test"))]
        for row in record["scores"]
    ]
    return {**record, "images": images, "columns": shown["columns"], "rows": cells, "table": table}


def _answers_figure(points: pd.DataFrame) -> Figure:
    """Against the targets; without them, the networks' against the theory's."""
    figure = Figure((4.2, 3.5), layout="constrained")
    ax, (across, *others) = figure.subplots(), points.columns
    ends = points.min(axis=None), points.max(axis=None)
    ax.plot(ends, ends, color="#999999", lw=0.8, zorder=0)
    for name, color, marker in zip(others, style.shades(len(others)), style.MARKERS, strict=False):
        ax.scatter(
            points[across],
            points[name],
            14,
            color=color,
            marker=marker,
            alpha=0.8,
            lw=0,
            label=name,
        )
    ax.set(xlabel=across, ylabel="answer on a test row")
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return figure


def _spread(row: Mapping[str, Any], split: str) -> str:
    if row[split] is None:
        return "–"
    ends = f" ({row[f'{split}_low']:.2f} to {row[f'{split}_high']:.2f})"
    return f"{row[split]:.2f}" + ends * (row["seeds"] > 1)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
