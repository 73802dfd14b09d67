"""Accuracy against chain length, for tasks with columns such as `ood_accuracy_k7`."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from compjax.report import style
from compjax.report.panels import Panel, at, label, levels


def lengths_figure(results: pd.DataFrame, panels: Sequence[Panel]) -> Figure | None:
    """A line per panel, in a plot per γ and λ; None if the results have no such columns."""
    found = {name: re.fullmatch(r"(?:ood_)?accuracy_k(\d+)", name) for name in results.columns}
    lengths = {name: int(match[1]) for name, match in found.items() if match}
    if not lengths:
        return None
    gammas, decays = levels(results.gamma), levels(results.weight_decay)[::-1]
    size = 3.2 * len(gammas) + 1.6, 2.4 * len(decays) + 0.6 + 0.2 * len(panels)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(len(decays), len(gammas), sharex=True, sharey=True, squeeze=False)
    for (row, column), ax in np.ndenumerate(axes):
        cell = at(results, gamma=gammas[column], weight_decay=decays[row])
        scores = [
            p.of(cell)[list(lengths)].rename(columns=lengths).sort_index(axis=1) for p in panels
        ]
        spreads = [score.agg(["min", "median", "max"]).T for score in scores]
        style.draw_spreads(ax, spreads, [panel.title for panel in panels])
        ax.set(title=f"γ = {label(gammas[column])}, λ = {label(decays[row])}", ylim=(-0.03, 1.03))
        ax.set(xlabel="chain length", ylabel="accuracy", xticks=sorted(lengths.values()))
        ax.label_outer()
    if len(panels) > 1:
        figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center")
    return figure
