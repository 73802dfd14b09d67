"""The figures that join several of the study's runs, or show one in more detail."""

import pandas as pd
from matplotlib.figure import Figure

from compjax.instruments.lengths.section import draw_lengths
from compjax.instruments.pivots.files import read_pivots
from compjax.instruments.pivots.section import pivots_figure
from compjax.report import style
from compjax.tasks.cases import LEXICAL, STRUCTURAL
from experiments.edge_transformer.sweeps import ABLATIONS
from experiments.study import Runs

NAMES = {
    "edge": "the Edge Transformer",
    "relation_updating": "the relation-updating Transformer",
    "relation": "the relation-aware Transformer",
    "value_ablation": "its value ablation",
    "score_ablation": "its score ablation",
    "flat": "its form without triangles",
    "untied": "its untied form",
}


def graph_models(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The CLUTRR results of each of `NAMES`."""
    models = table["model.name"].fillna(table["model.attention"]).fillna(table.run)
    return {name: table[models == name] for name in NAMES}


def pivots(runs: Runs) -> dict[str, Figure]:
    """The first Edge Transformer's pivots."""
    found = read_pivots(runs["clutrr"].path)
    return {"clutrr_pivots": pivots_figure(found)} if found else {}


def clutrr(table: pd.DataFrame) -> dict[str, Figure]:
    """Accuracy against chain length."""
    models, figure = graph_models(table), Figure(figsize=(9, 5.2), layout="constrained")
    panels = {
        "Baselines": ("edge", "relation_updating", "relation"),
        "Ablations": ("edge", *ABLATIONS, "untied"),
    }
    for ax, (title, names) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        # The last line is the darkest.
        draw_lengths(ax, {NAMES[name].partition(" ")[2]: models[name] for name in reversed(names)})
        ax.set_title(f"{title}: median and range over seeds")
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), reverse=True)
        ax.label_outer()
    return {"clutrr_lengths": figure}


def cases(name: str, results: pd.DataFrame) -> dict[str, Figure]:
    """Each seed's accuracy on each case of COGS, with the structural cases apart."""
    models = results.groupby(results.get("model.name", results.run), sort=False).groups
    scores = results.filter(like="gen_accuracy_").rename(columns=lambda c: c.split("_", 2)[2])
    cases = scores.columns.drop(["lexical", "structural"], errors="ignore")
    kinds = {"lexical": cases.intersection(LEXICAL), "structural": cases.intersection(STRUCTURAL)}
    figure = Figure(figsize=(8.5, 0.32 * len(cases) + 1.8), layout="constrained")
    axes = figure.subplots(2, sharex=True, height_ratios=[len(names) for names in kinds.values()])
    for ax, (kind, names) in zip(axes, kinds.items(), strict=True):
        for i, (model, rows) in enumerate(models.items()):
            values = scores.loc[rows, names].melt()
            heights = names.get_indexer(values.variable) + 0.24 * (i - (len(models) - 1) / 2)
            color, marker = style.SEQUENTIAL(1 - 0.42 * i), style.MARKERS[i]
            ax.scatter(values.value, heights, 22, color=color, marker=marker, label=model)
        ax.set_yticks(range(len(names)), names)
        ax.set(
            title=f"{kind.capitalize()} cases", xlim=(-0.03, 1.03), ylim=(len(names) - 0.5, -0.5)
        )
        ax.grid(axis="y", color="#e6e6e6", lw=0.6)
        ax.set_axisbelow(True)
    axes[1].set_xlabel("accuracy of each seed")
    if len(models) > 1:
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return {name: figure}
