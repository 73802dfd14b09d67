"""The study's parts: tuning the top block, and tuning the whole encoder."""

import functools
from collections.abc import Iterator
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from compjax.report import style
from experiments.drawing import draw_against
from experiments.evidence import Claim, higher, percent
from experiments.retrieval import runs
from experiments.study import Part, Scale, no_sweeps

_TITLES = {"top": "Top block", "whole": "Whole encoder"}
_PUBLISHED = (0.08, 0.40)
_SOLVED = 0.95
_SCORINGS = {"cosine": "pooled cosine", "maxsim": "MaxSim"}


def _tables(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The scores, each seed's own, and the edits. What was not tuned has the share −1."""
    filled = table.fillna({"share": -1, "seed": -1})
    return tuple(filled[filled.table == name] for name in ("scores", "seeds", "edits"))


def _interval(row: Any, name: str, form: str = "{:.1%}") -> str:
    return f"{form} ({form} to {form})".format(*(row[name + end] for end in ("", "_low", "_high")))


def _claims(name: str, table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    title, (scores, _, edits) = _TITLES[name], _tables(table)
    scores = scores.set_index(["scoring", "share"]).sort_index()
    cosine, maxsim = scores.loc["cosine"], scores.loc["maxsim"]
    plain, most = cosine.loc[0], cosine.loc[1]
    ndcg = functools.partial(_interval, name="ndcg", form="{:.3f}")
    yield Claim(
        f"{title}: structural negatives lower nDCG@10 more than unrelated ones, at equal steps",
        f"{ndcg(most)} against {ndcg(plain)}; untuned {ndcg(cosine.loc[-1])}, BM25 "
        f"{ndcg(scores.loc['bm25', -1])}; {most.seeds:.0f} seeds",
        bool(most.drop_low > 0),
    )
    yield Claim(
        f"{title}: by {_PUBLISHED[0]:.0%} to {_PUBLISHED[1]:.0%}",
        f"{_interval(most, 'drop')}; unrelated ones cost {_interval(plain, 'untuned_drop')}",
        bool(_PUBLISHED[0] <= most["drop"] <= _PUBLISHED[1]),
    )
    curve = cosine[cosine.index > 0]
    if len(curve) > 1:
        yield Claim(
            f"{title}: the drop grows with their share",
            "; ".join(f"{share:g}: {_interval(row, 'drop')}" for share, row in curve.iterrows()),
            bool(curve["drop"].is_monotonic_increasing and most.drop_low > 0),
        )

    rejected = edits.groupby(["scoring", "share", "seed"]).rejected.mean()
    claim = f"{title}: they teach it to prefer a paraphrase to an edit, with new words"
    yield higher(claim, rejected["cosine", 1], rejected["cosine", 0])
    kinds = edits[(edits.scoring == "cosine") & (edits.share == 1)].groupby("kind").rejected
    yield Claim(
        f"{title}: but only partly (under {_SOLVED:.0%} for some kind of edit)",
        "; ".join(f"{kind} {percent(own)}" for kind, own in kinds),
        bool(kinds.median().min() < _SOLVED),
    )
    yield Claim(
        f"{title}: MaxSim loses less to them than the pooled cosine",
        f"{_interval(maxsim.loc[1], 'drop')} against {_interval(most, 'drop')}",
        bool(maxsim.drop_high[1] < most.drop_low),
    )
    yield Claim(
        f"{title}: untuned, MaxSim ranks as well but accepts most edits",
        f"nDCG@10 {ndcg(maxsim.loc[-1])} against {ndcg(cosine.loc[-1])}; it rejects "
        f"{rejected['maxsim', -1, -1]:.1%} of edits, the cosine {rejected['cosine', -1, -1]:.1%}",
        bool(maxsim.ndcg[-1] >= cosine.ndcg_low[-1] and rejected["maxsim", -1, -1] < 0.5),
    )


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
    for (key, label), color, marker in zip(_SCORINGS.items(), style.shades(2), "os", strict=True):
        own = points.loc[key, ["all", "ndcg"]]
        middles = own.groupby("share").median()
        trade.scatter(own["all"], own.ndcg, s=10, color=color, marker=marker, alpha=0.5)
        trade.plot(middles["all"], middles.ndcg, color=color, marker=marker, ms=4, label=label)
        trade.annotate("untuned", middles.loc[-1], (4, 4), textcoords="offset points", size=8)
    trade.set(title="the trade-off", xlabel="edits rejected", ylabel="nDCG@10")
    for ax in figure.axes:
        ax.legend(fontsize="small")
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
