"""A random vector for each conjunction: is the model additive, for one draw and on average?"""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from compjax import kernels, tasks
from compjax.report.style import draw_spreads
from experiments.drawing import spread
from experiments.evidence import Claim, at_least, by_seed, exceeds, mean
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
    for size, seed in itertools.product((20, 100, 1000), range(1 if scale == "smoke" else 5)):
        draws = [outputs(size) for _ in range(3 if scale == "smoke" else 300)]
        tests = [
            kernels.additivity_test(split.train[0], found[seen], split.test[0], found[~seen])
            for found in (np.mean(draws, axis=0), *draws[:20])
        ]
        scores = {"averaged": tests[0].r2, "single": np.mean([test.r2 for test in tests[1:]])}
        rows.append({"size": size, "seed": seed, "noise": tests[0].baseline} | scores)
    return pd.DataFrame(rows)


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    small, large = table["size"].min(), table["size"].max()
    claim = f"Random representations of size {small}: the mean prediction of many is additive"
    found = at_least(claim, mean(by_seed(table, "averaged", size=small)), 0.95, "{:.3f}".format)
    yield found.noting(f"that is the test R², where noise scores {table.noise.mean():.2f}")
    claim = f"A single one is more additive at size {large:,} than at {small}"
    singles = [by_seed(table, "single", size=size) for size in (large, small)]
    yield exceeds(claim, singles[0], singles[1], 0.05)


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((5.6, 3.8), layout="constrained")
    ax, spreads = (
        figure.subplots(),
        [spread(table[c], table["size"]) for c in ("single", "averaged")],
    )
    draw_spreads(ax, spreads, ["one draw", "mean prediction of 300 draws"])
    ax.axhline(table.noise.iloc[0], color="black", lw=0.8, ls="--", label="pure noise")
    ax.set(xscale="log", xlabel="size of the representation", ylabel="additivity (test R²)")
    ax.xaxis.set_major_formatter("{x:g}")
    ax.legend(loc="center right")
    return {"random_features": figure}


PART = Part(no_sweeps, _claims, _figures, _measure)
