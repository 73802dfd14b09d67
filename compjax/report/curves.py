"""Learning curves."""

import textwrap
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from compjax.errors import require, unknown
from compjax.report import style
from compjax.report.panels import Panel, at, label, levels, require_one_panel
from compjax.runs.results import MONITORED


def plot_curves(metrics: pd.DataFrame, metric: str, ax: Axes | None = None) -> Axes:
    """Draws one column of `run.metrics` over steps: for each γ, the seeds' median and range.

    Args:
        metrics: Rows of members that differ only in seed and `gamma`.
        metric: The column.
        ax: Where to draw; by default a new figure.

    Raises:
        InputError: If there is no such column, or the members differ along another axis.
    """
    if metric not in metrics:
        raise unknown("metric", metric, metrics.columns)
    require_one_panel(metrics)
    require(metrics.weight_decay.nunique() == 1, "select one value of weight_decay first")
    ax = style.axes_or_new(ax)
    _draw(ax, metrics, metric, levels(metrics.gamma))
    ax.set(xlabel="step", ylabel=metric)
    ax.legend()
    return ax


def curves_figure(metrics: pd.DataFrame, names: Sequence[str]) -> Figure:
    """One panel's curves: a row for each λ, as in the diagram, and a column for each metric."""
    gammas, decays = levels(metrics.gamma), levels(metrics.weight_decay)[::-1]
    size = max(5.0, 2.6 * len(names) + 0.4), 1.9 * len(decays) + 0.9
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots(len(decays), len(names), sharex=True, sharey="col", squeeze=False)
    for row, decay in zip(axes, decays, strict=True):
        for ax, name in zip(row, names, strict=True):
            _draw(ax, at(metrics, weight_decay=decay), name, gammas)
        row[0].set_ylabel(f"λ = {label(decay)}")
    for top, bottom, name in zip(axes[0], axes[-1], names, strict=True):
        top.set_title(textwrap.fill(name.removeprefix(MONITORED), 30))
        bottom.set_xlabel("step")
        _set_scale(top, metrics[name])
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure


def monitored_names(metrics: pd.DataFrame) -> list[str]:
    """Means over the weights, and the user's own, come before each weight's."""
    names = [name for name in metrics.dropna(axis=1, how="all") if name.startswith(MONITORED)]
    return ([name for name in names if name.count("/") == 1] or names)[:6]


def curve_names(panel: Panel, metrics: pd.DataFrame) -> list[str]:
    """The training loss, then the headline metric on each split that has it."""
    splits = panel.splits
    scores = [panel.phases.id_metric, panel.phases.ood_metric] if panel.phases else []
    scores.append(panel.headline)
    kinds = [s.removeprefix(f"{split}_") for s in scores for split in splits if s.startswith(split)]
    names = ["train_loss" if "train_loss" in metrics else "objective"]
    names += [f"{split}_{kind}" for kind in kinds for split in splits]
    if not kinds:  # The task has renamed its headline.
        names += [*(f"{split}_accuracy" for split in splits), panel.headline]
    measured = panel.of(metrics).dropna(axis=1, how="all")
    return [name for name in dict.fromkeys(names) if name in measured][:6]


def _draw(ax: Axes, metrics: pd.DataFrame, name: str, gammas: list[float]) -> None:
    by_step = (at(metrics, gamma=gamma).groupby("step")[name] for gamma in gammas)
    spreads = [values.agg(["min", "median", "max"]) for values in by_step]
    style.draw_spreads(ax, spreads, [f"γ = {label(gamma)}" for gamma in gammas])
    ax.xaxis.set_major_locator(MaxNLocator(4, integer=True))


def _set_scale(ax: Axes, values: pd.Series) -> None:
    values, is_loss = values.dropna(), str(values.name).endswith(("loss", "mse", "objective"))
    if is_loss and 0 < 20 * values.min() < values.max():
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        ax.yaxis.set_minor_formatter(NullFormatter())
    elif not is_loss and values.between(0, 1).all():
        ax.set_ylim(-0.03, 1.03)
