"""Saliences of an infinitely wide network's last layer, against depth and activation."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from compjax import kernels, tasks
from compjax.report.style import draw_spreads
from experiments.drawing import spread
from experiments.evidence import Claim, exact
from experiments.kernel_theory.shortcut import margin
from experiments.study import Part, Runs, Scale, no_sweeps

_ACTIVATIONS = ("leaky_relu", "relu", "rectified_quadratic", "step", "gaussian")
_PANELS = {"s1": "S(1; 3)", "s2": "S(2; 3)", "s3": "S(3; 3)", "margin": "the SVM's margin on CD-3"}


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    rows, split = [], tasks.context_dependence(held_out=3)
    for activation in _ACTIVATIONS:
        for depth in range(1, 4 if scale == "smoke" else 21):
            saliences = kernels.mlp_saliences(3, depth, activation)
            values = dict(zip(_PANELS, [*saliences, margin(split, saliences)], strict=True))
            rows.append({"activation": activation, "depth": depth} | values)
    return pd.DataFrame(rows)


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    changes = table.groupby("activation")[["s1", "s3"]].diff().dropna()
    expected = (changes.s1 < 0) & (changes.s3 > 0)
    yield exact(
        "Each layer lowers the salience of single components, and raises that of the whole cell",
        f"{expected.sum()} of {len(expected)} layers, over {len(_ACTIVATIONS)} activations",
        expected.all(),
    )
    relu = table[table.activation == "relu"].set_index("depth")
    peak, solved = relu.s2.idxmax(), relu.index[relu.margin > 0]
    yield exact(
        "ReLU: the salience of pairs rises with depth, and then falls",
        f"highest at depth {peak}",
        relu.index[0] < peak < relu.index[-1],
    )
    yield exact(
        "ReLU: depth can solve CD-3, which a shallow network's features fail",
        f"solved at {len(solved)} of {len(relu)} depths"
        + "".join(f", from {d}" for d in solved[:1]),
        len(solved) and solved[0] > 1,
    )


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((11, 3.2), layout="constrained")
    axes, groups = figure.subplots(1, 4), table.groupby("activation", sort=False)
    for ax, (column, label) in zip(axes, _PANELS.items(), strict=True):
        lines = [spread(g[column], g.depth) for _, g in groups]
        draw_spreads(ax, lines, [name.replace("_", " ") for name, _ in groups])
        ax.set(xlabel="hidden layers", title=label)
        ax.xaxis.get_major_locator().set_params(integer=True)
    axes[-1].axhline(0, color="black", lw=0.8)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return {"depth": figure}


PART = Part(no_sweeps, _claims, _figures, _measure)
