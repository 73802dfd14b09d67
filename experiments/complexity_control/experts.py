"""Do experts that start small take the reasoning, and those that start large the facts?"""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from chex import ArrayTree
from matplotlib.figure import Figure

import compjax
from compjax import analysis
from compjax.models.trees import flatten, unflatten
from compjax.report import style
from experiments.complexity_control import sweeps
from experiments.complexity_control.networks import EXPERTS
from experiments.evidence import Claim, all_of, at_least, beats, by_seed, difference, exceeds
from experiments.study import Part, Runs, Scale

_MARGIN = 0.05
_SPLITS = ("id", "ood", "memory")


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    return pd.concat(
        run.map(_inspect, steps=-1).assign(arm=name.removeprefix("experts_"))
        for name, run in runs.items()
    )


def _inspect(snapshot: compjax.Snapshot) -> dict[str, float]:
    """Accuracy, whole and with each expert silenced in both layers; and each expert's gate."""
    row = {}
    for split in _SPLITS:
        x, y = snapshot.task.rows[split]
        given = snapshot.apply_fn, snapshot.params, x
        row[split] = np.mean(analysis.activations(*given).argmax(axis=1) == y)
        gates = [g.mean(axis=(0, 1)) for g in analysis.activations(*given, "*/gates").values()]
        for i in range(EXPERTS):
            logits = analysis.activations(snapshot.apply_fn, _silenced(snapshot.params, i), x)
            row[f"{split}_without_{i}"] = np.mean(logits.argmax(axis=1) == y)
            row[f"{split}_gate_{i}"] = np.mean(gates, axis=0)[i]
    return row


def _silenced(params: ArrayTree, expert: int) -> ArrayTree:
    flat = flatten(params)
    return unflatten(flat | {p: 0 * w for p, w in flat.items() if f"/expert_{expert}/out/" in p})


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    # In the mixed arm experts 0 and 1 start large. In the control they are like the others.
    harm = [
        table.memory - table[f"memory_without_{i}"] - (table.id - table[f"id_without_{i}"])
        for i in range(EXPERTS)
    ]
    table = table.assign(
        routing=sum(table[f"memory_gate_{i}"] - table[f"id_gate_{i}"] for i in (0, 1)),
        reliance=(harm[0] + harm[1] - harm[2] - harm[3]) / 2,
    )

    def pair(column: str, rival: str) -> tuple[pd.Series, pd.Series]:
        return by_seed(table, column, arm="mixed"), by_seed(table, column, arm=rival)

    for claim, column in [
        ("the router sends facts, more than sums, to the large experts", "routing"),
        ("silencing a large expert, more than a small one, harms facts more than sums", "reliance"),
    ]:
        claim = f"Experts of mixed γ, against all at 0.55: {claim}"
        yield exceeds(claim, *pair(column, "between"), _MARGIN)
    yield all_of(
        "Experts of mixed γ recall better than small ones alone, and generalise within 5 points",
        beats("Recall", *pair("memory", "small")),
        at_least("OOD accuracy, less theirs", difference(*pair("ood", "small")), -_MARGIN),
    )


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    def large(column: str) -> pd.Series:
        return table[f"{column}_0"] + table[f"{column}_1"]

    panels = {
        "accuracy": {"recall of facts": table.memory, "sums, held-out pairs": table.ood},
        "gate of experts 0 and 1 together": {
            "facts": large("memory_gate"),
            "sums": large("id_gate"),
        },
        "accuracy with expert 0 or 1 silenced": {
            "facts": large("memory_without") / 2,
            "sums": large("id_without") / 2,
        },
    }
    places = table.arm.map({arm: i for i, arm in enumerate(sweeps.EXPERT_ARMS)})
    names = ["\n".join(map(str, gammas)) for gammas in sweeps.EXPERT_ARMS.values()]
    figure = Figure((10, 3.8), layout="constrained")
    for ax, (title, series) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        for i, (name, values) in enumerate(series.items()):
            ax.scatter(
                places + 0.2 * i - 0.1,
                values,
                s=20,
                color=style.shades(2)[i],
                marker=style.MARKERS[i],
                label=name,
            )
        ax.set(ylabel=title, ylim=(-0.03, 1.03), xticks=range(len(names)), xticklabels=names)
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    figure.supxlabel("γ of experts 0 and 1, above that of experts 2 and 3", fontsize="medium")
    return {"experts": figure}


PART = Part(sweeps.experts, _claims, _figures, _measure)
