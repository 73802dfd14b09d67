"""Does an early stable rank tell which members of the phase diagram will end in phase 3?"""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from compjax.report import style
from experiments.complexity_control import sweeps
from experiments.evidence import (
    Claim,
    all_of,
    at_least,
    at_most,
    auroc,
    by_seed,
    jackknife,
    mean,
    number,
    positive,
)
from experiments.study import Part, Runs, Scale

_SHARES, _JUDGED = (0.05, 0.1, 0.25, 0.5, 1.0), 0.25
_ALARM_RATIO, _ALARM_CHECKS = 0.25, 3
# Each is high where phase 3 is expected.
_PREDICTORS = {
    "fall": "fall of the mean stable rank",
    "fit": "low training loss",
    "ood_accuracy": "OOD accuracy so far",
    "gamma": "γ alone",
    "cell": "γ and λ, by the other seeds",
}


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    """A row for each finished member and share of training, with the predictors and the outcome."""
    results = runs["phases"].results.query("status == 'ok'")
    results = results.assign(final=results.phase.eq(3).astype(bool))
    cells = results.groupby(["gamma", "weight_decay"])
    others = (cells.final.transform("sum") - results.final) / (cells.final.transform("size") - 1)
    table = runs["phases"].metrics.merge(results[["member", "final"]].assign(cell=others))

    def over_start(column: str) -> pd.Series:
        return table[column] / table.groupby("member")[column].transform("first")

    def first_step(rows: pd.Series) -> pd.Series:
        return table.step.where(rows).groupby(table.member).transform("min")

    low = over_start(f"monitor/stable_rank/{sweeps.QUERY}").lt(_ALARM_RATIO).groupby(table.member)
    ringing = low.transform(lambda checks: checks.rolling(_ALARM_CHECKS).sum() == _ALARM_CHECKS)
    rang, reached = first_step(ringing.astype(bool)), first_step(table.ood_accuracy > 0.5)
    table = table.assign(fall=1 - over_start("monitor/stable_rank"), fit=-table.train_loss)
    table = table.assign(rang=rang.notna(), warned=rang < reached)
    kept = ["seed", "weight_decay", *_PREDICTORS, "final", "rang", "warned"]
    steps = {share: table.step[table.step <= share * table.step.max()].max() for share in _SHARES}
    return pd.concat(table[table.step == s][kept].assign(share=share) for share, s in steps.items())


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    now = table[table.share == _JUDGED]

    def predicts(rival: str, words: str) -> Claim:
        gain = jackknife(now, lambda t: auroc(t.fall, t.final) - auroc(t[rival], t.final))
        claim = f"A quarter through training, stable rank predicts phase 3 better than {words}"
        scores = (auroc(now[column], now.final) for column in ("fall", rival))
        found = positive(claim, gain, 0.05, number)
        return found.noting("that is the gain in AUROC, {:.2f} against {:.2f}".format(*scores))

    yield predicts("gamma", "γ alone")
    yield predicts("cell", "γ and λ together")
    yield all_of(
        "A fall of the first queries' stable rank to a quarter gives warning of phase 3",
        at_least("It comes before OOD passes 50%", mean(by_seed(now, "warned", final=True)), 0.5),
        at_most("False alarms", mean(by_seed(now, "rang", final=False)), 0.1),
    )


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    by_step, figure = table.groupby("share"), Figure((6, 3.8), layout="constrained")
    ax, steps = figure.subplots(), list(by_step.groups)
    looks = zip(style.shades(len(_PREDICTORS))[::-1], ("-", "--", "-.", ":", "-"), strict=True)
    for (name, words), (color, dashes) in zip(_PREDICTORS.items(), looks, strict=True):
        scores = [auroc(now[name], now.final) for _, now in by_step]
        ax.plot(steps, scores, dashes, color=color, lw=2, label=words)
    ax.set(xlabel="share of training", ylabel="AUROC for ending in phase 3", ylim=(0, 1.02))
    figure.legend(loc="outside upper center", ncols=2)
    return {"forecast": figure}


PART = Part(sweeps.phases, _claims, _figures, _measure)
