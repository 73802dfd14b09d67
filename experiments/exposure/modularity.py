"""Whether a rule's two properties occupy subnetworks that can be ablated apart."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import compjax
from compjax.report import style
from experiments.evidence import Claim, by_seed, exceeds
from experiments.exposure.configs import COSINE, problem_config
from experiments.exposure.odd_one_out import CHANCE, PROPERTIES, Comparer, base_task, mask_task
from experiments.study import Changes, Part, Runs, Scale, Sweep, configure

_ARMS = ("untrained", "from scratch", "pretrained")
_SOLVED = 0.9
_PROBLEM = {
    "smoke": {"rows": 32, "test_rows": 16, "pretraining": 2},
    "cpu": {"rows": 20_000, "test_rows": 500, "pretraining": 1500},
    "paper": {"rows": 200_000, "test_rows": 2000, "pretraining": 20_000},
}
_BASE: dict[Scale, Changes] = {
    "smoke": {"model.width": 8},
    "cpu": {"model.width": 128, "train.steps": 4500, "grid.seed": tuple(range(6))},
    "paper": {"model.width": 1024, "train.steps": 60_000, "grid.seed": tuple(range(6))},
}
_MASKS: dict[Scale, Changes] = {
    "smoke": {"train.steps": 4, "grid.seed": 0},
    "cpu": {
        "train.steps": 1000,
        "grid.seed": 0,
        "grid.scalars": {"penalty": (0.03, 0.3), "first_score": (0.1, -0.05)},
    },
    "paper": {
        "train.steps": 13_000,
        "grid.scalars": {"penalty": (0.01, 0.1, 1.0), "first_score": (0.1, 0.05, 0.0, -0.05)},
    },
}
# The first masked layer is searched too.
_MASKED = {"all": ("encoder/*/kernel",), "late": ("encoder/layer_1/kernel", "encoder/head/kernel")}


def _sweeps(scale: Scale, out: Path) -> dict[str, Sweep]:
    grid = {"grid.scalars": {"pretrained": (0.0, 1.0)}, "grid.learning_rate": 3e-3}
    config = problem_config(scale, _PROBLEM[scale], COSINE, grid, _BASE[scale])
    task = base_task(**_PROBLEM[scale])
    return {"odd_one_out": Sweep(config, task, Comparer(config.model.width))}


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    """For each base, property and mask seed, the setting that did best on `validation`."""
    (run,) = runs.values()
    bases = run.results[run.results.status == "ok"].reset_index(drop=True)
    steps = _MASKS[scale]["train.steps"]
    sparse = {"eval.every": steps, "train.checkpoint_every": steps, "checkpoint.weights_only": True}
    config = configure("masks", _MASKS[scale], sparse, {"grid.learning_rate": 1e-2})
    tables, searches = [], {}
    for target, name in enumerate(PROPERTIES):
        for layers, patterns in list(_MASKED.items())[: 1 if scale == "smoke" else None]:
            found = searches[name, layers] = compjax.find_subnetworks(
                [run.snapshot(member) for member in bases.member],
                run.path.with_name(f"{run.path.name}_masks_{name}_{layers}"),
                split="train",
                parameters=patterns,
                method="continuous",
                config=config,
                task=mask_task(target, _PROBLEM[scale]["rows"], _PROBLEM[scale]["test_rows"]),
                report=False,
            )
            tables.append(found.scores.assign(property=name, layers=layers))

    table = _chosen(pd.concat(tables, ignore_index=True))
    overlaps = {
        key: _overlap(
            *(searches[r.property, r.layers].run.snapshot(r.member) for r in rows.itertuples())
        )
        for key, rows in table[table["mask"] == "learned"].groupby(["base", "seed"])
    }
    arms = bases.pretrained.map({0: _ARMS[1], 1: _ARMS[2]})
    table = table.assign(arm=table.base.map(arms).fillna(_ARMS[0]))
    table = table.join(pd.DataFrame(overlaps, ["overlap", "chance_overlap"]).T, on=["base", "seed"])
    kept = ["arm", "seed", "property", "mask", "density", "overlap", "chance_overlap"]
    return table.assign(seed=table.base.map(bases.seed))[
        [*kept, "target_accuracy", "other_accuracy"]
    ]


def _chosen(table: pd.DataFrame) -> pd.DataFrame:
    """Of the masks that solve `validation`, or else come nearest, the one whose ablation fails."""
    keys, unit = ["layers", "member"], ["property", "base", "seed"]
    scores = table.pivot(index=unit + keys, columns="mask", values="validation_accuracy")
    ranked = scores.assign(solved=-scores.learned.clip(upper=_SOLVED)).sort_values(
        ["solved", "complement"]
    )
    return table.merge(ranked.groupby(unit).head(1).index.to_frame(index=False))


def _overlap(first: compjax.Snapshot, second: compjax.Snapshot) -> tuple[float, float]:
    """Intersection over union in the layers that both mask; and that of random masks as dense."""
    pairs = [(first.masks[p], second.masks[p]) for p in first.masks.keys() & second.masks.keys()]
    kept = sum(a.sum() + b.sum() for a, b in pairs)
    both = np.array([[(a & b).sum(), a.sum() * b.mean()] for a, b in pairs]).sum(axis=0)
    return tuple(both / np.maximum(kept - both, 1))


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    """Only ablation is judged: masks find a subnetwork for a property in untrained networks too."""
    other, target = (table[f"{test}_accuracy"].clip(lower=CHANCE) for test in ("other", "target"))
    table, departure = table.assign(selectivity=other - target), "an MLP reads generated vectors"

    def selectivity(arm: str, mask: str = "complement") -> pd.Series:
        return by_seed(table, "selectivity", arm=arm, mask=mask)

    for arm in _ARMS[1:]:
        claim = (
            f"{arm.capitalize()}: ablating a subnetwork harms its own property more than the other"
        )
        found = exceeds(claim, selectivity(arm), selectivity(arm, "random complement"), 0.05)
        whole = by_seed(table, "target_accuracy", arm=arm, mask="unmasked")
        found = found.noting("the rival is a random ablation").departing(departure)
        yield found.given(whole.min() >= _SOLVED, "not every network solves the task")
    claim = "Pretraining makes ablation more selective"
    yield exceeds(claim, selectivity(_ARMS[2]), selectivity(_ARMS[1]), 0.05).departing(departure)


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    names = {"unmasked": "whole", "learned": "subnetwork", "complement": "ablated"}
    names |= {"random": "random\nmask", "random complement": "random\nablation"}
    figure = Figure((12, 3.4), layout="constrained")
    for ax, arm in zip(figure.subplots(1, len(_ARMS), sharey=True), _ARMS, strict=True):
        rows = table[table.arm == arm]
        places = rows["mask"].map(list(names).index)
        for i, (test, color) in enumerate(zip(("other", "target"), style.shades(2), strict=True)):
            look = {"color": color, "marker": style.MARKERS[i], "label": f"{test} property"}
            ax.scatter(places + 0.15 - 0.3 * i, rows[f"{test}_accuracy"], s=16, **look)
        ax.axhline(CHANCE, color="grey", lw=0.8, ls=":")
        ax.set_xticks(range(len(names)), names.values(), fontsize="small")
        ax.set(title=arm, ylim=(-0.03, 1.03))
    figure.axes[0].set_ylabel("accuracy")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2)
    return {"modularity": figure}


PART = Part(_sweeps, _claims, _figures, _measure)
