"""Whether plain MLPs generalise to unseen subsets of modules, given coverage and size."""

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
from experiments.evidence import (
    Claim,
    all_of,
    at_least,
    by_seed,
    exceeds,
    jackknife,
    mean,
    number,
    positive,
)
from experiments.exposure.configs import COSINE, part_config
from experiments.study import Changes, Part, Runs, Scale

_SUCCESS, _WORTH, _PROBED_INPUTS = 0.95, 0.02, 16
_COVERAGE, _WIDTH, _SUPPORT, _DRAW = "coverage", "width", "support", "draw"
_AXES = {
    _COVERAGE: "task.coverage",
    _WIDTH: "model.width",
    _SUPPORT: "task.support",
    _DRAW: "task.seed",
}
_SUPPORTS = get_args(Support)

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
        "coverage": sweep(5, coverage=_COVERAGES[scale], width=_WIDTHS[scale]),
        # Seeds would share a draw's teacher and support, so the draws are the units.
        "supports": sweep(
            1,
            support=_SUPPORTS[::4] if smoke else _SUPPORTS,
            draw=(1,) if smoke else tuple(range(1, 9)),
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
    return pd.concat(tables)[["sweep", "seed", *_AXES, "ood_r2", "decodability", "untrained"]]


def decodability(snapshot: compjax.Snapshot) -> float:
    """The held-out R² of a ridge map from the last hidden layer to z, fitted on seen subsets."""
    site, found = f"hidden_{snapshot.model.depth - 1}", []
    for split in ("seen", "ood"):
        x, y = snapshot.task.rows[split]
        flat = x[:, :_PROBED_INPUTS].reshape(-1, x.shape[-1])
        hidden = activations(snapshot.apply_fn, snapshot.params, flat, site)[site]
        found.append((hidden.astype(float), flat[:, : -y.shape[-1]]))
    return float(Ridge(1.0).fit(*found[0]).score(*found[1]))


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    is_small = table[_WIDTH].max() < _WIDTHS["paper"][-1]
    departure = "the teacher has half the modules" if is_small else None
    return (claim.departing(departure) for claim in _findings(table))


def _findings(table: pd.DataFrame) -> Iterator[Claim]:
    grid, kinds = (table[table.sweep == name] for name in ("coverage", "supports"))
    most = {axis: grid[axis].max() for axis in (_COVERAGE, _WIDTH)}
    best, sparse, narrow = (
        by_seed(grid, "ood_r2", **most | least)
        for least in ({}, *({axis: grid[axis].min()} for axis in most))
    )
    claim = f"Given coverage and size, an MLP's held-out R² is above {_SUCCESS}"
    yield at_least(claim, mean(best), _SUCCESS, _three)
    yield exceeds(
        "It is higher at the most coverage than at the least", best, sparse, _WORTH, _three
    )
    yield exceeds(
        "It is higher in the widest MLP than in the narrowest", best, narrow, _WORTH, _three
    )

    by_draw = kinds.groupby([_SUPPORT, _DRAW]).ood_r2.mean()
    for kind in (k for k in _SUPPORTS[1:] if k in by_draw):
        pair = (kind, "random") if kind == "balanced" else ("random", kind)
        claim = "At equal size, the support `{}` gives a higher R² than `{}`".format(*pair)
        yield exceeds(claim, by_draw[pair[0]], by_draw[pair[1]], _WORTH, _three)

    for words, rows, unit in (("coverage and width", grid, "seed"), ("supports", kinds, _DRAW)):
        plain = jackknife(rows, lambda t: t.ood_r2.corr(t.decodability, "spearman"), unit)
        yield all_of(
            f"Across {words}, linear decodability predicts success, beyond what it does untrained",
            at_least("Spearman's correlation", plain, 0.5, number),
            positive("Given the untrained probe", jackknife(rows, _partial, unit), 0.2, number),
        )


def _three(value: float) -> str:
    return f"{value:z.3f}"


def _partial(rows: pd.DataFrame) -> float:
    """The rank correlation of success with decodability, with the untrained probe held fixed."""
    ranks = rows[["ood_r2", "decodability", "untrained"]].rank().dropna()
    known = np.c_[ranks.pop("untrained"), np.ones(len(ranks))]
    rest = ranks - known @ np.linalg.lstsq(known, ranks)[0]
    return rest.ood_r2.corr(rest.decodability)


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
