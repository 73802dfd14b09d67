"""Where in the triangle of saliences the SVM solves context dependence."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import pandas as pd
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from compjax import kernels, tasks
from experiments.evidence import Claim, exact
from experiments.study import Part, Runs, Scale, no_sweeps

# Near the paper's two example points.
_EXAMPLES = {"solved": [0.1, 0.14, 0.28], "failed": [0.2, 0.09, 0.13]}


def margin(split: tasks.CellSplit, saliences: Any) -> Any:
    """The SVM's margin, which all test cells share."""
    (train, y), (test, truth) = split.train, split.test
    fit = kernels.fit_svm(kernels.structured_kernel(saliences, train), y)
    return (truth * fit.predict(kernels.structured_kernel(saliences, test, train))).mean()


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    steps = {"smoke": 10, "cpu": 30, "paper": 200}[scale]
    # Without the corner where only single components count: it cannot separate CD-1 or CD-2.
    shares = [(i, j, steps - i - j) for i in range(steps) for j in range(steps + 1 - i)]
    grid = np.array(shares) / steps / [3, 3, 1]
    frames = []
    for k in (1, 2, 3):
        split = tasks.context_dependence(held_out=k)
        with jax.enable_x64(True):
            margins = np.asarray(jax.vmap(functools.partial(margin, split))(grid))
        frames.append(pd.DataFrame({"k": k, "s1": grid[:, 0], "s2": grid[:, 1], "margin": margins}))
    split = tasks.context_dependence(held_out=3)
    for name, saliences in _EXAMPLES.items():
        model = kernels.fit_structured(*split.train, saliences, solver="svm")
        context = np.abs(model.terms(split.cells)[0,]).mean()
        frames.append(pd.DataFrame({"example": [name], "context": context}))
    return pd.concat(frames)


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    table = table.assign(solved=table.margin > 1e-9)
    shares = table.groupby("k").solved.mean()
    yield exact(
        "Context dependence: the saliences that solve it shrink from CD-1 to CD-3",
        f"{', '.join(f'{share:.0%}' for share in shares)} of the triangle",
        all(a > b for a, b in itertools.pairwise(shares)),
    )
    high = table[(table.k == 3) & (table.s1 > 0.2 - 1e-9)]
    yield exact(
        "CD-3 fails wherever single components have a salience of 0.2 or more",
        f"{high.solved.sum()} of {len(high)} points solved",
        not high.solved.any(),
    )
    sizes = table.groupby("example").context.first()
    yield exact(
        "CD-3: a model that fails puts more on the context alone than one that succeeds",
        f"{sizes['failed']:.3f} against {sizes['solved']:.3f}",
        sizes["failed"] > sizes["solved"],
    )


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((9.6, 3.4), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    for ax, (k, part) in zip(axes, table.groupby("k"), strict=True):
        grid = part.pivot(index="s2", columns="s1", values="margin")
        mesh = ax.pcolormesh(grid.columns, grid.index, grid, cmap="RdBu", norm=CenteredNorm(0, 1))
        ax.contour(grid.columns, grid.index, grid, [1e-9], colors="black", linewidths=1)
        ax.set(title=f"CD-{k:g}: solved above the line", xlabel="S(1; 3)", aspect=1)
    axes[0].set_ylabel("S(2; 3)")
    figure.colorbar(mesh, ax=axes, label="the SVM's test margin", shrink=0.85)
    return {"shortcut": figure}


PART = Part(no_sweeps, _claims, _figures, _measure)
