"""A random vector for each conjunction: is the model additive, for one draw and on average?"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from compjax import kernels, tasks
from compjax.report.style import draw_spreads
from experiments.drawing import spread
from experiments.evidence import Claim
from experiments.study import Part, Runs, Scale, no_sweeps

_SALIENCE = 0.4


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    split, rng = tasks.addition(), np.random.default_rng(0)
    seen, (first, second) = split.in_train, split.cells.T

    def outputs(size: int) -> np.ndarray:
        singles = rng.normal(size=(2, first.max() + 1, size)) * _SALIENCE**0.5
        wholes = rng.normal(size=(len(first), size)) * (1 - 2 * _SALIENCE) ** 0.5
        features = singles[0, first] + singles[1, second] + wholes
        kernel = features @ features[seen].T / size
        return kernels.fit_regression(kernel[seen], split.train[1]).predict(kernel)

    rows = []
    for size in (20, 50, 100, 300, 1000):
        draws = [outputs(size) for _ in range(3 if scale == "smoke" else 300)]
        for i, found in enumerate([np.mean(draws, axis=0), *draws]):
            test = kernels.additivity_test(split.train[0], found[seen], split.test[0], found[~seen])
            rows.append({"size": size, "averaged": not i, "r2": test.r2, "noise": test.baseline})
    return pd.DataFrame(rows)


def _claims(table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    singles, averages = table[~table.averaged].groupby("size").r2.mean(), table[table.averaged].r2
    yield Claim(
        "Random representations: the mean prediction over draws is additive at any size",
        f"test R² at least {averages.min():.3f}; noise scores {table.noise.iloc[0]:.2f}",
        bool(averages.min() > 0.99),
    )
    yield Claim(
        "Random representations: a single draw grows more additive with its size",
        ", ".join(f"{r2:.3f} at {size}" for size, r2 in singles.items()),
        bool(singles.is_monotonic_increasing),
    )


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((5.6, 3.8), layout="constrained")
    ax, groups = figure.subplots(), table.groupby("averaged")
    spreads = [spread(g.r2, g["size"]) for _, g in groups]
    draw_spreads(ax, spreads, ["one draw (median and range)", "mean prediction of all draws"])
    ax.axhline(table.noise.iloc[0], color="black", lw=0.8, ls="--", label="pure noise")
    ax.set(xscale="log", xlabel="size of the representation", ylabel="additivity (test R²)")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.legend(loc="center right")
    return {"random_features": figure}


PART = Part(no_sweeps, _claims, _figures, _measure)
