"""The memorization leak on symbolic addition, against salience and training set."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from compjax import kernels, tasks
from compjax.report.style import draw_spreads
from experiments.drawing import spread
from experiments.evidence import Claim, exact
from experiments.study import Part, Runs, Scale, no_sweeps

_ANCHORS = [(0,), (-4,), (-4, 4), (-2, 2), (-1, 0, 1), (-3, -1, 1, 3)]


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    splits = [(f"W = {set(w)}", len(w), tasks.addition(anchors=w)) for w in _ANCHORS]
    draws = range(2 if scale == "smoke" else 50)
    splits += [("dispersed", 0, tasks.addition(dispersed=True, seed=seed)) for seed in draws]
    rows = []
    for name, anchors, split in splits:
        for s in np.linspace(0.02, 0.5, 4 if scale == "smoke" else 25):
            found = kernels.fit_structured(*split.train, [s, 1 - 2 * s]).predict(split.test[0])
            slope = np.polyfit(split.test[1], found, 1)[0]
            rows.append({"training": name, "anchors": anchors, "salience": s, "slope": slope})
    keys = ["training", "anchors", "salience"]
    table = pd.DataFrame(rows).groupby(keys, as_index=False).slope.median()
    formula = table.anchors * table.salience / (1 + (table.anchors - 2) * table.salience)
    # Kept apart from the slope, whose digits are rounded.
    return table.assign(error=(table.slope - formula).where(table.anchors > 0))


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    anchored, dispersed = table[table.anchors > 0], table[table.anchors == 0]
    error = anchored.error.abs().max()
    yield exact(
        "Addition: test predictions shrink by p s / (1 + (p - 2) s), for p anchors and salience s",
        f"largest difference {error:.0e} over {len(anchored)} settings",
        error < 1e-9,
    )
    slopes = anchored[anchored.anchors == 2].pivot(
        index="salience", columns="training", values="error"
    )
    gap = np.ptp(slopes.to_numpy(), axis=1).max()
    yield exact(
        "Addition: interpolation (W = {-4, 4}) is no easier than part extrapolation (W = {-2, 2})",
        f"slopes differ by at most {gap:.0e}",
        gap < 1e-9,
    )
    medians = dispersed.sort_values("salience").slope
    yield exact(
        "Addition with dispersed training cells: the slope rises with s, and is 1 only at s = 1/2",
        f"median over draws from {medians.iloc[0]:.2f} to {medians.iloc[-1]:.2f}",
        (medians.diff().dropna() > 0).all() and abs(medians.iloc[-1] - 1) < 1e-9,
    )


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((5.6, 3.8), layout="constrained")
    ax, groups = figure.subplots(), dict(list(table.groupby("anchors")))
    spreads = [spread(g.slope, g.salience) for g in groups.values()]
    labels = [f"{p} anchor{'s' * (p > 1)}" if p else "dispersed (median of draws)" for p in groups]
    draw_spreads(ax, spreads, labels)
    ax.set(xlabel="salience of one component, S(1; 2)", ylabel="slope of the test predictions")
    ax.set_title("Symbolic addition: what is memorized is missing on new cells")
    ax.legend()
    return {"leak": figure}


PART = Part(no_sweeps, _claims, _figures, _measure)
