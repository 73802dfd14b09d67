"""Whether plain MLPs generalise to unseen subsets of modules, given coverage and size."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from ml_collections import ConfigDict
from sklearn.linear_model import Ridge

import compjax
from compjax.analysis import activations
from compjax.report import style
from compjax.tasks.supports import Support
from experiments.drawing import draw_against
from experiments.evidence import Claim, higher, number
from experiments.exposure.configs import COSINE, part_config
from experiments.study import Changes, Part, Runs, Scale

_SUCCESS, _PROBED_INPUTS = 0.95, 16
_COVERAGE, _WIDTH, _SUPPORT, _DRAW = "coverage", "width", "support", "draw"
_AXES = {
    _COVERAGE: "task.coverage",
    _WIDTH: "model.width",
    _SUPPORT: "task.support",
    _DRAW: "task.seed",
}
_SUPPORTS = get_args(Support)
_three = functools.partial(number, decimals=3)

_TRAINING: dict[Scale, Changes] = {
    "smoke": {"model.width": 8, "model.depth": 2},
    "cpu": {"model.width": 128, "model.depth": 3, "grid.learning_rate": 5e-3, "train.steps": 3000}
    | COSINE,
    "paper": {
        "task.modules": 16,
        "task.size": 16,
        "task.inputs_per_row": 16,
        "task.coverage": 0.15,
        "model.width": 1024,
        "model.depth": 4,
        "grid.learning_rate": 3e-4,
        "grid.weight_decay": 0.003,
        "optimizer.warmup": 1 / 300,
        "train.steps": 300_000,
        "train.batch_size": 128,
    },
}
_COVERAGES = {"smoke": (0.2, 0.8), "cpu": (0.1, 0.2, 0.4, 0.8), "paper": (0.02, 0.05, 0.2, 0.8)}
_WIDTHS = {"smoke": (8,), "cpu": (16, 48, 128), "paper": (64, 256, 1024)}


def _sweeps(scale: Scale, out: Path) -> dict[str, ConfigDict]:
    def sweep(seeds: int, **axes: tuple[object, ...]) -> ConfigDict:
        paths = {_AXES[name]: values for name, values in axes.items()}
        grid = {"grid.seed": tuple(range(seeds)), "grid.axes": paths, "eval.rows": 16}
        return part_config(scale, {"task.name": "hyperteacher"}, _TRAINING[scale], grid)

    smoke = scale == "smoke"
    return {
        "coverage": sweep(4, coverage=_COVERAGES[scale], width=_WIDTHS[scale]),
        "supports": sweep(
            2, support=_SUPPORTS[::4] if smoke else _SUPPORTS, draw=(1,) if smoke else (1, 2, 3, 4)
        ),
    }


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    tables = []
    for name, run in runs.items():
        probes = run.map(decodability, steps=(0, -1))
        first, last = (
            probes[(probes.step > 0) == t].set_index("member").value for t in (False, True)
        )
        results = run.results.rename(columns={path: short for short, path in _AXES.items()})
        tables.append(results.assign(sweep=name, decodability=last, untrained=first))
    return pd.concat(tables)


def decodability(snapshot: compjax.Snapshot) -> float:
    """The held-out R² of a ridge map from the last hidden layer to z, fitted on seen subsets."""
    site, found = f"hidden_{snapshot.model.depth - 1}", []
    for split in ("seen", "ood"):
        x, y = snapshot.task.rows[split]
        flat = x[:, :_PROBED_INPUTS].reshape(-1, x.shape[-1])
        hidden = activations(snapshot.apply_fn, snapshot.params, flat, site)[site]
        found.append((hidden.astype(float), flat[:, : -y.shape[-1]]))
    return float(Ridge(1.0).fit(*found[0]).score(*found[1]))


def _claims(table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    grid = table[table.sweep == "coverage"]
    widest, fullest = (grid[grid[axis] == grid[axis].max()] for axis in (_WIDTH, _COVERAGE))
    curve = widest.groupby(_COVERAGE).ood_r2
    yield Claim(
        f"Scaling: held-out R² rises with coverage, to above {_SUCCESS}",
        "; ".join(f"{coverage:.0%}: {_three(r2)}" for coverage, r2 in curve),
        bool(curve.median().is_monotonic_increasing and curve.median().iloc[-1] > _SUCCESS),
    )
    sizes = [r2 for _, r2 in fullest.groupby(_WIDTH).ood_r2]
    yield higher("Scaling: the widest student beats the narrowest", sizes[-1], sizes[0], _three)

    # Seeds share a draw's support, so the draws are the units.
    kinds = table[table.sweep == "supports"].groupby([_SUPPORT, _DRAW]).ood_r2.mean()
    for kind in (k for k in _SUPPORTS[1:] if k in kinds):
        pair = (kind, "random") if kind == "balanced" else ("random", kind)
        claim = "Scaling: at equal size, a {} support beats a {} one".format(*pair)
        yield higher(claim, kinds[pair[0]], kinds[pair[1]], number)

    def correlations(rows: pd.DataFrame) -> tuple[float, float]:
        ranks = rows[["ood_r2", "decodability", "untrained"]].corr("spearman").ood_r2
        return ranks.decodability, ranks.untrained

    for words, rows in (
        ("over coverage and width", grid),
        ("over supports", table[table.sweep == "supports"]),
    ):
        trained, untrained = correlations(rows)
        yield Claim(
            f"Scaling: linear decodability predicts success {words}, and more than before training",
            f"Spearman {trained:.2f}, untrained {untrained:.2f}; {len(rows)} runs",
            bool(trained > max(0.7, untrained)),
        )


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((12, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3, sharey=True)
    grid, kinds = (table[table.sweep == name] for name in ("coverage", "supports"))
    widths = {f"width {width:g}": r2 for width, r2 in grid.groupby(_WIDTH).ood_r2}
    draw_against(left, grid, _COVERAGE, widths)
    left.axhline(_SUCCESS, color="grey", lw=0.8, ls=":")
    left.set(xlabel="share of the subsets in training", ylabel="held-out R², within tasks")
    left.legend()
    places = kinds[_SUPPORT].map(_SUPPORTS.index) + 0.1 * (kinds[_DRAW] - kinds[_DRAW].mean())
    middle.scatter(places, kinds.ood_r2, s=14, color=style.shades(1))
    middle.set_xticks(np.arange(len(_SUPPORTS)), _SUPPORTS, fontsize="x-small")
    middle.set_xlabel("kind of support, at equal size")
    for column, color, marker in zip(
        ("untrained", "decodability"), style.shades(2), "so", strict=True
    ):
        name = column.replace("decodability", "trained")
        right.scatter(table[column], table.ood_r2, s=12, color=color, marker=marker, label=name)
    right.set_xlabel("held-out R² of a linear map to the modules")
    right.legend()
    return {"scaling": figure}


PART = Part(_sweeps, _claims, _figures, _measure)
