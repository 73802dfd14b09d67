"""Is condensation a cause? Forbid it where models generalize, and force it where they do not."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import compjax
from compjax import analysis
from experiments.complexity_control import sweeps
from experiments.drawing import draw_against
from experiments.evidence import Claim, beats, by_seed
from experiments.study import Part, Runs, Scale

_ARMS = {
    "spread_query": "forbidding condensation\nin the first queries, γ = 0.8",
    "spread_blocks": "forbidding condensation\nin all block matrices, γ = 0.8",
    "squeeze_blocks": "penalising stable rank\nin all block matrices, γ = 0.5",
}


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    return pd.concat([_arm(run).assign(arm=name) for name, run in runs.items()])


def _arm(run: compjax.Run) -> pd.DataFrame:
    def penalised(snapshot: compjax.Snapshot) -> dict[str, float]:
        matrices = snapshot.matrices(run.config["penalty"]["parameters"]).values()
        return {
            "stable_rank": np.mean([analysis.stable_rank(m) for m in matrices]),
            "condensation": np.mean([analysis.condensation(m) for m in matrices]),
        }

    by_member = run.map(penalised, steps=(0, -1)).groupby("member")[["stable_rank", "condensation"]]
    found = by_member.last().assign(
        rank_ratio=by_member.last().stable_rank / by_member.first().stable_rank
    )
    return run.results[["member", "seed", "penalty", "id_accuracy", "ood_accuracy"]].join(
        found, on="member"
    )


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    for name, claim in [
        ("spread_query", "Forbidding condensation in the first queries lowers OOD accuracy"),
        ("spread_blocks", "Forbidding condensation in all block matrices lowers OOD accuracy"),
        ("squeeze_blocks", "Forcing a low stable rank at γ = 0.5 raises OOD accuracy"),
    ]:
        arm, squeezes = table[table.arm == name], name == "squeeze_blocks"
        # The strongest penalty that spares ID accuracy; OOD has no say.
        spared = arm.groupby("penalty").id_accuracy.median().drop(0).ge(0.9)
        strength = spared[spared].index.max() if spared.any() else spared.index.min()
        high, low = (strength, 0) if squeezes else (0, strength)
        scores = (by_seed(arm, "ood_accuracy", penalty=penalty) for penalty in (high, low))
        ratio = by_seed(arm, "rank_ratio", penalty=strength).median()
        yield (
            beats(claim, next(scores), next(scores))
            .noting(f"at μ = {strength:g} the stable rank ends at {ratio:.2f} of its start")
            .given((ratio < 0.5) == squeezes, "the penalty did not do its job")
            .given(spared.any(), "every penalty spoilt ID accuracy")
        )


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((10, 3.6), layout="constrained")
    axes = figure.subplots(1, len(_ARMS), sharey=True)
    for ax, (name, title) in zip(axes, _ARMS.items(), strict=True):
        arm = table[table.arm == name]
        series = {
            "ID accuracy": arm.id_accuracy,
            "stable rank over its start": arm.rank_ratio,
            "OOD accuracy": arm.ood_accuracy,
        }
        draw_against(ax, arm, "penalty", series)
        ax.set(
            title=title, xlabel="coefficient μ", ylim=(0, max(1.05, table.rank_ratio.max() + 0.05))
        )
    axes[0].set_ylabel("median and range of seeds")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return {"penalties": figure}


PART = Part(sweeps.penalties, _claims, _figures, _measure)
