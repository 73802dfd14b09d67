"""Rich against lazy networks on transitive equivalence, with their NTKs along training."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import compjax
from compjax import kernels, tasks
from compjax.report.style import draw_spreads
from experiments.drawing import spread
from experiments.evidence import Claim, all_of, at_least, at_most, by_seed, exceeds, mean, number
from experiments.kernel_theory import sweeps
from experiments.study import Part, Runs, Scale

_PANELS = {
    "train_loss": "training loss",
    "test_margin": "mean test margin",
    "drift": "the NTK's drift: 1 − CKA with step 0",
    "alignment": "the NTK's CKA with the labels",
}


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    rows = [
        {"regime": name, "seed": run.member(member).values["seed"]} | row
        for name, run in runs.items()
        for member in run.results.member
        for row in _along_training(run, member)
    ]
    return pd.DataFrame(rows)


def _along_training(run: compjax.Run, member: int) -> Iterator[dict[str, object]]:
    split, apply_fn = tasks.transitive_equivalence(), run.apply_fn(member)
    x, y, seen = split.one_hot(), split.targets, split.in_train

    start = kernels.empirical_ntk(apply_fn, run.params(member, 0), x)
    first = np.asarray(apply_fn(run.params(member, 0), x))[:, 0]
    times = run.member(member).values["learning_rate"] * np.array(run.steps)
    flow = kernels.gradient_flow(
        start[seen][:, seen], y[seen], start[:, seen], times, initial=(first[seen], first)
    )
    for step, linearized in zip(run.steps, flow, strict=True):
        params = run.params(member, step)
        ntk = kernels.empirical_ntk(apply_fn, params, x)
        outputs = np.asarray(apply_fn(params, x))[:, 0]
        # Axes: slot, class, item of the class, unit.
        weights = np.asarray(params["layer_0"]["kernel"], float).reshape(2, 2, 2, -1)
        yield {
            "step": step,
            "train_loss": np.mean((outputs - y)[seen] ** 2),
            "test_margin": np.mean((outputs * y)[~seen]),
            "test_accuracy": np.mean((outputs * y)[~seen] > 0),
            "drift": 1 - kernels.kernel_alignment(ntk, start),
            "alignment": kernels.kernel_alignment(ntk, np.outer(y, y)),
            "flow_error": np.sqrt(np.mean((outputs - linearized)[~seen] ** 2)),
            "likeness": np.corrcoef(weights[:, :, 0].ravel(), weights[:, :, 1].ravel())[0, 1],
        }


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    last = table[table.step == table.step.max()]

    def both(column: str) -> tuple[pd.Series, pd.Series]:
        return by_seed(last, column, regime="rich"), by_seed(last, column, regime="lazy")

    rich, lazy = both("test_margin")
    claims = [
        all_of(
            "Transitive equivalence: a rich network generalises, and a lazy one does not",
            at_least("The rich one's test margin", mean(rich), 0.5, number),
            at_most("The lazy one's", mean(lazy), 0.2, number),
        ),
        exceeds("The rich one's NTK drifts further, as 1 − CKA with step 0", *both("drift"), 0.05),
        exceeds("Its first NTK predicts its test outputs worse, by RMS", *both("flow_error"), 0.1),
        exceeds("Its units give equivalent items more correlated weights", *both("likeness"), 0.2),
    ]
    return (claim.given(last.train_loss.max() < 1e-4, "not all have fitted") for claim in claims)


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((11, 3.2), layout="constrained")
    axes, groups = figure.subplots(1, 4), table[table.step > 0].groupby("regime")
    for ax, (column, label) in zip(axes, _PANELS.items(), strict=True):
        spreads = [spread(g[column], g.step) for _, g in groups]
        draw_spreads(ax, spreads, [f"{name} (median and range of seeds)" for name, _ in groups])
        ax.set(xscale="log", xlabel="step", title=label)
        ax.xaxis.set_major_formatter("{x:g}")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return {"regimes": figure}


PART = Part(sweeps.regimes, _claims, _figures, _measure)
