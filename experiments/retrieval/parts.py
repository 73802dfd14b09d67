"""The study's parts: tuning the top block, and tuning the whole encoder."""

import functools
from collections.abc import Callable, Iterator

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from compjax.report import style
from experiments.drawing import draw_against
from experiments.evidence import (
    Claim,
    all_of,
    at_most,
    beats,
    by_seed,
    jackknife,
    mean,
    positive,
)
from experiments.retrieval import runs
from experiments.study import Part, no_sweeps

_TITLES = {"top": "Top block", "whole": "Whole encoder"}
_PUBLISHED = 0.08  # The least drop in the paper.
_DEPARTURE = "the triplets are templates, and the collection is Cranfield"
_SOLVED = 0.95
_SCORINGS = {"cosine": "pooled cosine", "maxsim": "MaxSim"}


def _tables(table: pd.DataFrame) -> tuple[pd.DataFrame, ...]:
    """The nDCG by query and by seed, and the edits. What was not tuned has the share −1."""
    filled = table.fillna({"share": -1, "seed": -1})
    return tuple(filled[filled.table == name] for name in ("queries", "seeds", "edits"))


def _drop(scoring: str, rows: pd.DataFrame) -> float:
    """What structural negatives cost in nDCG@10, as a share of that with unrelated ones."""
    ndcg = rows[rows.scoring == scoring].groupby("share").ndcg.mean()
    return 1 - ndcg[1] / ndcg[0]


def _claims(name: str, table: pd.DataFrame) -> Iterator[Claim]:
    queries, seeds, edits = _tables(table)
    tuned, title = {"query": queries, "seed": seeds[seeds.seed >= 0]}, _TITLES[name]

    def over_both(claim: str, effect: Callable[[pd.DataFrame], float], worth: float) -> Claim:
        """Other queries or other seeds could each have given another result."""
        found = (positive(f"By {u}", jackknife(t, effect, u), worth) for u, t in tuned.items())
        return all_of(claim, *found)

    def rejected(share: float, **where: str) -> pd.Series:
        return by_seed(edits, "rejected", share=share, scoring="cosine", **where)

    costs = over_both("nDCG@10 falls", functools.partial(_drop, "cosine"), _PUBLISHED)
    hardest = min(edits.kind.unique(), key=lambda kind: rejected(1, kind=kind).mean())
    partly = at_most(f"Edits rejected, of {hardest}", mean(rejected(1, kind=hardest)), _SOLVED)
    claims = [
        costs._replace(claim="structural negatives lower nDCG@10"),
        beats("they teach it to prefer a paraphrase to an edit", rejected(1), rejected(0)),
        # The paper finds both in one model.
        all_of("they lower nDCG@10, and yet separate the edits only partly", costs, partly),
        over_both(
            "MaxSim loses less to them than the pooled cosine",
            lambda rows: _drop("cosine", rows) - _drop("maxsim", rows),
            0.02,
        ),
    ]
    return (c._replace(claim=f"{title}: {c.claim}").departing(_DEPARTURE) for c in claims)


def _figures(name: str, table: pd.DataFrame) -> dict[str, Figure]:
    _, seeds, edits = _tables(table)
    figure = Figure((12, 3.8), layout="constrained")
    quality, kinds, trade = figure.subplots(1, 3)
    tuned = seeds[seeds.share >= 0]
    series = {label: tuned.ndcg[tuned.scoring == key] for key, label in _SCORINGS.items()}
    draw_against(quality, tuned, "share", series)
    _draw_baselines(quality, seeds[seeds.share < 0].set_index("scoring").ndcg)
    quality.set(title=_TITLES[name], xlabel="share of structural negatives", ylabel="nDCG@10")

    pooled = edits[edits.scoring == "cosine"]
    draw_against(kinds, pooled, "share", dict(iter(pooled.groupby("kind").rejected)))
    kinds.set_xticks(kinds.get_xticks(), ["untuned", *kinds.get_xticklabels()[1:]])
    kinds.set(title="pooled cosine, on new words", xlabel="share of structural negatives")
    kinds.set(ylabel="edits rejected", ylim=(-0.03, 1.03))

    keys = ["scoring", "share", "seed"]
    points = seeds.set_index(keys).join(edits.groupby(keys).rejected.mean().rename("all"))
    for key, color, marker in zip(_SCORINGS, style.shades(2), "os", strict=True):
        own = points.loc[key, ["all", "ndcg"]]
        middles = own.groupby("share").median()
        trade.scatter(own["all"], own.ndcg, s=10, color=color, marker=marker, alpha=0.5)
        trade.plot(middles["all"], middles.ndcg, color=color, marker=marker, ms=4)
        trade.scatter(*middles.loc[-1], s=110, facecolor="none", edgecolor=color)
    trade.set(title="the trade-off; rings are untuned", xlabel="edits rejected", ylabel="nDCG@10")
    figure.legend(*quality.get_legend_handles_labels(), loc="outside upper center", ncols=5)
    kinds.legend(fontsize="small")
    return {name: figure}


def _draw_baselines(ax: Axes, ndcg: pd.Series) -> None:
    for key, color in zip(_SCORINGS, style.shades(2), strict=True):
        ax.axhline(ndcg[key], color=color, ls="--", lw=1, label=f"untuned {_SCORINGS[key]}")
    ax.axhline(ndcg["bm25"], color="grey", ls=":", label="BM25")


PARTS = {
    name: Part(
        no_sweeps,
        functools.partial(_claims, name),
        functools.partial(_figures, name),
        work=functools.partial(runs.work, name),
        prepare=runs.prepare,
    )
    for name in _TITLES
}
