"""The paper's claims. Scores are base-10 logarithms, and a text's seeds are averaged.

A keyword's texts are not independent, so the keywords are the units.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from compjax.priming.scores import THRESHOLD
from experiments.evidence import (
    Claim,
    all_of,
    at_least,
    at_most,
    exceeds,
    factor,
    jackknife,
    mean,
    number,
    positive,
)
from experiments.priming.runs import FEW

CUT = np.log10(THRESHOLD)
_TEXT = ["keyword", "kind"]
_TWICE, _WORTH = np.log10(2), np.log10(1.25)
_LEARNED = 0.9
_DEPARTURE = "the model is a GPT-2, and the texts are this project's"


def at_end(table: pd.DataFrame, run: str, update: str = "full") -> pd.DataFrame:
    """A row for each text of a run, at its last step, by keyword and kind."""
    rows = table[(table.run == run) & (table["update"] == update)]
    return rows[rows.step == rows.step.max()].groupby(_TEXT, sort=False).mean(numeric_only=True)


def _by_keyword(scores: pd.Series) -> pd.Series:
    return scores.groupby("keyword").mean()


def _above(claim: str, first: pd.Series, second: pd.Series) -> Claim:
    return exceeds(claim, _by_keyword(first), _by_keyword(second), _WORTH, factor)


def _probability(name: str, rows: pd.DataFrame) -> Iterator[Claim]:
    scores = rows[["log10_probability", "priming"]]
    # A rare word has more room to rise, whatever its text.
    within = scores - scores.groupby("keyword").transform("mean")

    def correlated(claim: str, pairs: pd.DataFrame) -> Claim:
        found = jackknife(
            pairs.reset_index(), lambda t: t.priming.corr(-t.log10_probability), "keyword"
        )
        return positive(claim, found, 0.2, number).noting("that is Pearson's correlation")

    yield correlated(f"{name}: less likely keywords prime more", scores)
    yield correlated(f"{name}: so does one keyword, in the texts where it is less likely", within)


def _sides(name: str, rows: pd.DataFrame) -> Claim:
    below = rows.log10_probability < CUT
    claim = f"{name}: keywords below 1e-3 prime more than those above"
    return _above(claim, rows.priming[below], rows.priming[~below])


def _departing(*claims: Claim) -> Iterator[Claim]:
    return (claim.departing(_DEPARTURE) for claim in claims)


def threshold(table: pd.DataFrame) -> Iterator[Claim]:
    """Whether texts prime, and whether the keyword's probability tells how much."""
    rows, filler = at_end(table, "learned"), at_end(table, "filler")
    name = f"After {rows.exposures.max():.0f} exposures"
    likely = _by_keyword(rows.priming[rows.log10_probability >= CUT])
    excess = mean(likely - _by_keyword(filler.priming))
    return _departing(
        _above(
            f"{name}: a text primes its keyword more than filler does", rows.priming, filler.priming
        ),
        _above(
            f"{name}: and more than other keywords of its theme", rows.priming, rows.other_keywords
        ),
        *_probability(name, rows),
        _sides(name, rows),
        at_most(
            f"{name}: above 1e-3, priming is under twice that of filler", excess, _TWICE, factor
        ),
    )


def exposures(table: pd.DataFrame) -> Iterator[Claim]:
    """Whether three exposures suffice, together or apart."""
    few, spaced, name = at_end(table, "few"), at_end(table, "spaced"), f"After {FEW} exposures"
    claim = f"{name}: a text primes its keyword more than filler does"
    apart = f"{name}, spread over {spaced.step.max():.0f} steps: it still does"
    return _departing(
        _above(claim, few.priming, at_end(table, "few_filler").priming),
        _above(apart, spaced.priming, at_end(table, "filler").priming),
        *_probability(name, few),
    )


def mitigations(table: pd.DataFrame) -> Iterator[Claim]:
    """Whether either halves priming and keeps what was learned."""
    full, topk = at_end(table, "topk"), at_end(table, "topk", "ignore_topk")
    for name, rows in (("Ignore-topk", topk), ("A stepping stone", at_end(table, "stones"))):
        # How much of the way from the plain text's probability to where plain training takes it.
        rise = rows.log10_probability + rows.memorization - full.log10_probability
        cut, kept = (
            mean(_by_keyword(s)) for s in (full.priming - rows.priming, rise / full.memorization)
        )
        yield all_of(
            f"{name} halves priming, and keeps the keyword learned",
            at_least("Priming falls by", cut, _TWICE, factor),
            at_least(
                "The share that is kept of its rise in log-probability", kept, _LEARNED, number
            ),
        ).departing(_DEPARTURE)
    for update, words in (("random", "as many random updates"), ("shrunk", "as much of the norm")):
        control = at_end(table, "topk", update)
        yield _above(
            f"Removing {words} leaves more priming than ignore-topk", control.priming, topk.priming
        )


def size(table: pd.DataFrame) -> Iterator[Claim]:
    """Whether the relation holds in the larger model."""
    rows, name = at_end(table, "larger"), "In the larger model"
    claim = f"{name}: a text primes its keyword more than other keywords of its theme"
    primes = _above(claim, rows.priming, rows.other_keywords)
    return _departing(primes, *_probability(name, rows), _sides(name, rows))
