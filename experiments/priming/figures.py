"""The study's figures. Scores are drawn as factors, on logarithmic axes."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MultipleLocator

from compjax.report import style
from experiments.priming.claims import CUT, at_end

_PRIMING = "priming: rise in unrelated contexts"


def _as_factors(ax: Axes, label: str) -> None:
    narrow = np.ptp(ax.get_ylim()) < 1.5
    ax.yaxis.set_major_locator(MultipleLocator(np.log10(2) if narrow else 1))
    ax.yaxis.set_major_formatter(FuncFormatter(lambda log, _: f"{10**log:,.10g}×"))
    ax.set_ylabel(label)


def _draw_scatter(ax: Axes, rows: pd.DataFrame, title: str) -> None:
    kinds = rows.groupby("kind", sort=False)
    for (kind, own), color, marker in zip(
        kinds, style.shades(len(kinds)), style.MARKERS, strict=False
    ):
        ax.scatter(own.log10_probability, own.priming, 18, color=color, marker=marker, label=kind)
    ax.axvline(CUT, color="grey", ls=":")
    ax.axhline(0, color="grey", lw=0.6)
    ax.xaxis.set_major_locator(MultipleLocator(3))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda log, _: f"1e{log:.0f}" if log else "1"))
    ax.set(title=title, xlabel="the keyword's probability before learning")
    _as_factors(ax, _PRIMING)


def scatter(run: str, name: str, table: pd.DataFrame) -> dict[str, Figure]:
    """Priming against probability, a point for each text of one run."""
    figure, rows = Figure((6.2, 3.8), layout="constrained"), at_end(table, run)
    _draw_scatter(figure.subplots(), rows, f"after {rows.exposures.max():.0f} exposures")
    figure.legend(loc="outside right center", title="text")
    return {name: figure}


def exposures(table: pd.DataFrame) -> dict[str, Figure]:
    """Both scores along training, as medians and quartiles; and the texts after a few steps."""
    figure = Figure((12.5, 3.8), layout="constrained")
    *curves, few = figure.subplots(1, 3)
    texts = table[table.run.isin(["few", "learned"])].drop_duplicates(
        ["keyword", "kind", "seed", "step"]
    )
    groups = {
        "filler alone": table[table.run.isin(["few_filler", "filler"])],
        "keywords above 1e-3": texts[texts.log10_probability >= CUT],
        "keywords below 1e-3": texts[texts.log10_probability < CUT],
    }
    labels = {"priming": _PRIMING, "memorization": "memorization: rise in its own text"}
    for ax, (score, label) in zip(curves, labels.items(), strict=True):
        shown = {name: rows for name, rows in groups.items() if len(rows)}
        spreads = [
            rows.groupby("step")[score].quantile([0.25, 0.5, 0.75]).unstack()
            for rows in shown.values()
        ]
        style.draw_spreads(
            ax, [s.set_axis(["min", "median", "max"], axis=1) for s in spreads], list(shown)
        )
        ax.set(xlabel="steps, each an exposure", xticks=texts.step.unique())
        _as_factors(ax, label)
    curves[0].legend()
    rows = at_end(table, "few")
    _draw_scatter(few, rows, f"after {rows.exposures.max():.0f} exposures")
    few.legend(fontsize="small", loc="upper left", ncols=2, columnspacing=0.5, handletextpad=0)
    return {"exposures": figure}


def mitigations(table: pd.DataFrame) -> dict[str, Figure]:
    """Each text's priming, and what it has learned, under each treatment."""
    treatments = {
        "plain": at_end(table, "topk"),
        "random\nremoval": at_end(table, "topk", "random"),
        "shrunk": at_end(table, "topk", "shrunk"),
        "ignore-\ntopk": at_end(table, "topk", "ignore_topk"),
        "stepping\nstone": at_end(table, "stones"),
    }
    figure = Figure((10, 3.6), layout="constrained")
    spill, learned = figure.subplots(1, 2)
    color = style.shades(1)[0]
    for place, rows in enumerate(treatments.values()):
        after = 10 ** (rows.log10_probability + rows.memorization)
        for ax, values in ((spill, rows.priming), (learned, after)):
            ax.scatter(
                [place + 0.4 * (i / len(rows) - 0.5) for i in range(len(rows))],
                values,
                9,
                color=color,
                alpha=0.5,
            )
            ax.hlines(values.median(), place - 0.3, place + 0.3, color="black")
    for ax in (spill, learned):
        ax.set_xticks(range(len(treatments)), treatments)
    _as_factors(spill, _PRIMING)
    learned.set(ylabel="probability in its own text, after learning", ylim=(-0.03, 1.03))
    return {"mitigations": figure}
