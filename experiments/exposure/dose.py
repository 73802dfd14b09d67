"""Whether a few exposures switch a held-out combination on, or each adds a little."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from ml_collections import ConfigDict

from compjax.exposure import split_with_exposures
from compjax.tasks import Task
from compjax.tasks.parts import with_parts
from experiments.drawing import draw_against
from experiments.evidence import Claim, all_of, at_least, at_most, beats, by_seed, mean
from experiments.exposure.configs import problem_config
from experiments.study import Part, Runs, Scale, Sweep, task_of

DOSES = (0, 1, 2, 3, 5, 10, 30, 100)
_PAIR, _FEW, _ON = {"first": 3, "second": 4}, 3, 0.9
_SETTINGS = {0.5: "phase-2 setting", 0.8: "phase-3 setting"}
_DOSE = "problem.exposures"


def dosed_task(config: ConfigDict) -> Task:
    """The anchor task with so many training rows of (3, 4), taken from `ood`.

    All doses share the rest of that pair as `ood`. (4, 3) stays unseen, as `mirror`.
    """
    task = task_of(config)
    order = "train", "ood"
    tokens, y = (np.concatenate([task.rows[name][i] for name in order]) for i in (0, 1))
    parts = pd.concat(
        [pd.DataFrame(dict(task.components[name])) for name in order], ignore_index=True
    )
    is_mirror = (parts["first"] == _PAIR["second"]) & (parts["second"] == _PAIR["first"])
    # Test-type rows are never trained on, whatever their pair.
    test_type = parts.key % (config.task.modulus or 3) == parts.position
    pool = np.flatnonzero(~is_mirror & ~test_type)
    rows = parts.join(pd.DataFrame(tokens)).iloc[pool]
    split = split_with_exposures(
        rows, [_PAIR], config.problem.exposures, reserve=config.problem.reserve
    )
    whole = dataclasses.replace(
        task,
        splits={"train": (tokens, y), "id": task.rows["id"]},
        components={
            "train": {n: c.to_numpy() for n, c in parts.items()},
            "id": task.components["id"],
        },
    )
    chosen = {
        "train": pool[split.train],
        "mirror": np.flatnonzero(is_mirror),
        "ood": pool[split.test],
    }
    kept = {name: ("train", at) for name, at in chosen.items()}
    return with_parts(whole, kept | {"id": ("id", np.arange(task.size("id")))})


def _sweeps(scale: Scale, out: Path) -> dict[str, Sweep]:
    doses = (0, _FEW) if scale == "smoke" else DOSES
    grid = {"grid.gamma": tuple(_SETTINGS), "grid.weight_decay": 0.01, "grid.axes": {_DOSE: doses}}
    grid |= {"grid.seed": tuple(range(8)), "eval.every": 10**9}
    tiny = {"model.width": 8, "model.depth": 1} | {
        f"task.{s}_rows": 64 for s in ("train", "id", "ood")
    }
    config = problem_config(
        scale,
        {"exposures": 0, "reserve": max(doses)},
        grid,
        tiny if scale == "smoke" else {},
        preset="anchor_paper_s" if scale == "paper" else "anchor",
    )
    return {"doses": Sweep(config, dosed_task)}


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    """The results, and the accuracy on keys that no exposure had: memory cannot supply it."""
    (run,) = runs.values()
    table = run.results.rename(columns={_DOSE: "exposures"})
    for member in table.member[table.status == "ok"]:
        train, test = (
            pd.DataFrame(dict(run.member(member).task.components[s])) for s in ("train", "ood")
        )
        shown = train.key[(train[list(_PAIR)] == pd.Series(_PAIR)).all(axis=1)]
        right = run.predictions(member, "ood").accuracy
        table.loc[member, "new_keys_accuracy"] = right[~test.key.isin(shown)].mean()
    return table.filter(regex="^(seed|gamma|exposures|(id|mirror|new_keys|ood)_accuracy)$")


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    many = table.exposures[table.exposures <= 30].max()
    for gamma, rows in table.groupby("gamma"):
        none, few = (mean(by_seed(rows, "ood_accuracy", exposures=n)) for n in (0, _FEW))
        yield all_of(
            f"At γ = {gamma}, {_FEW} exposures take a held-out pair past {_ON:.0%}",
            at_most("With none", none, _ON),
            at_least("With them", few, _ON),
        )
        for split, words in (
            ("ood", "the pair"),
            ("new_keys", "it on keys that no exposure had"),
            ("mirror", "the mirrored pair, which stays unseen"),
        ):
            with_many, without = (
                by_seed(rows, f"{split}_accuracy", exposures=n) for n in (many, 0)
            )
            yield beats(f"At γ = {gamma}, {many} exposures help {words}", with_many, without)


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((9.5, 3.6), layout="constrained")
    names = {"id": "trained pairs", "mirror": "(4, 3), never shown"}
    names |= {"new_keys": "(3, 4), on other keys", "ood": "(3, 4)"}
    for ax, (gamma, title) in zip(
        figure.subplots(1, 2, sharey=True), _SETTINGS.items(), strict=True
    ):
        rows = table[table.gamma == gamma]
        draw_against(ax, rows, "exposures", {v: rows[f"{k}_accuracy"] for k, v in names.items()})
        ax.set(title=f"{title}: γ = {gamma}", xlabel="training rows of (3, 4)", ylim=(-0.03, 1.03))
    figure.axes[0].set_ylabel("accuracy")
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return {"dose": figure}


PART = Part(_sweeps, _claims, _figures, _measure)
