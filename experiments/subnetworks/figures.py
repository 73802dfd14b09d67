"""The study's story: a row for each target or recipe, from the subnetwork to what it rests on."""

from collections.abc import Iterable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from compjax.report import style
from experiments.drawing import draw_against
from experiments.subnetworks.claims import KINDS, scores

_NETWORKS = ("base", "subnetwork", "untrained", "random mask", "complement")


def story(name: str, labels: Iterable[str], table: pd.DataFrame) -> dict[str, Figure]:
    """A labelled row for each run. Each point is a seed."""
    runs = table.groupby("run", sort=False)
    dynamics = table.step.nunique() > 1
    figure = Figure((10 + 3.5 * dynamics, 2.8 * len(runs) + 0.5), layout="constrained")
    axes = figure.subplots(len(runs), 3 + dynamics, squeeze=False)
    for row, title, (_, rows) in zip(axes, labels, runs, strict=True):
        last = rows[(rows.step == rows.step.max()) | rows.step.isna()]
        _dots(row[0], {"": {n: scores(last, n).gen for n in _NETWORKS}}, "gen exact match")
        row[0].set_ylabel(title)
        held_out = rows.held_out.iloc[0]
        concepts = [kind + limit for limit in ("", ":pp", f":{held_out}") for kind in KINDS]
        for ax, network, split in zip(row[1:3], _NETWORKS, ("test", "gen"), strict=False):
            series = {
                label: {c: scores(last, network, c, erased)[split] for c in concepts}
                for erased, label in (("random", "random erasure"), ("concept", "concept erased"))
            }
            _dots(ax, series, f"{network}: {split} exact match")
            ax.axvline(
                scores(last, network)[split].median(), color="grey", lw=1, label="unscrubbed"
            )
        row[2].set_yticklabels([])
        if dynamics:
            _over_training(
                row[3], rows.dropna(subset="step").reset_index(), f"dependency:{held_out}"
            )
    figure.legend(*figure.axes[1].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    if dynamics:
        figure.legend(*axes[0, 3].get_legend_handles_labels(), loc="outside lower right", ncols=3)
    return {name: figure}


def _dots(ax: Axes, series: dict[str, dict[str, pd.Series]], xlabel: str) -> None:
    for i, (label, groups) in enumerate(series.items()):
        points = pd.concat(list(groups.values()), keys=range(len(groups)))
        places = points.index.get_level_values(0) + 0.25 * (i - (len(series) - 1) / 2)
        color = style.shades(2)[i - len(series)]
        ax.scatter(points, places, s=18, color=color, marker=style.MARKERS[i], label=label)
    names = [name.replace(":", " of ").replace("_", " ").replace("pp", "PP") for name in groups]
    ax.set(xlim=(-0.04, 1.04), ylim=(len(names) - 0.5, -0.5), xlabel=xlabel)
    ax.set_yticks(range(len(names)), names)


def _over_training(ax: Axes, rows: pd.DataFrame, concept: str) -> None:
    series = {
        "base, test": scores(rows, "base").test,
        "subnetwork, gen": scores(rows, "subnetwork").gen,
        "the same, scrubbed": scores(rows, "subnetwork", concept, "concept").gen,
    }
    draw_against(ax, rows, "step", series)
    ax.set(xlabel="step of the base", ylim=(-0.04, 1.04))
