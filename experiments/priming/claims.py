"""The paper's claims. Scores are base-10 logarithms, and a text's seeds are averaged."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from compjax.priming.scores import THRESHOLD
from experiments.evidence import LEVEL, Claim
from experiments.priming.runs import FEW
from experiments.study import Scale

CUT = np.log10(THRESHOLD)
_TEXT = ["keyword", "kind"]
_WEAK = np.log10(2)  # Over filler alone.
_PUBLISHED_CUT, _LEARNED = 0.5, 0.9
_SHUFFLES = 9999


def at_end(table: pd.DataFrame, run: str, update: str = "full") -> pd.DataFrame:
    """A row for each text of a run, at its last step, by keyword and kind."""
    rows = table[(table.run == run) & (table["update"] == update)]
    return rows[rows.step == rows.step.max()].groupby(_TEXT, sort=False).mean(numeric_only=True)


def _factor(logs: pd.Series) -> str:
    low, middle, high = 10 ** logs.quantile([0.25, 0.5, 0.75])
    return f"{middle:.3g}× ({low:.3g} to {high:.3g})"


def _above(claim: str, first: pd.Series, second: pd.Series) -> Claim:
    """A one-sided signed-rank test over keywords, since a keyword's texts are not independent."""
    means = [scores.groupby("keyword").mean() for scores in (first, second)]
    gaps = (means[0] - means[1]).dropna()
    p = stats.wilcoxon(gaps, alternative="greater").pvalue if gaps.any() else 1.0
    measured = f"{_factor(first)} against {_factor(second)}; {len(gaps)} keywords, p = {p:.2g}"
    return Claim(claim, measured, bool(p <= LEVEL))


def _correlations(name: str, rows: pd.DataFrame) -> Iterator[Claim]:
    x, y = rows.log10_probability, rows.priming
    tests = [test(x, y, alternative="less") for test in (stats.pearsonr, stats.spearmanr)]
    p = max(test.pvalue for test in tests)
    yield Claim(
        f"{name}: less likely keywords prime more",
        f"Pearson {tests[0].statistic:.2f}, Spearman {tests[1].statistic:.2f}; {len(rows)} texts, "
        f"p = {p:.2g}",
        bool(p <= LEVEL),
    )
    # A rare word has more room to rise, whatever its text; so its texts are shuffled among it.
    x, y = (values - values.groupby("keyword").transform("mean") for values in (x, y))
    words = pd.factorize(rows.index.get_level_values("keyword"))[0]
    shuffles = np.argsort(words + np.random.default_rng(0).random((_SHUFFLES, len(words))))
    products = y.to_numpy()[shuffles] @ x.to_numpy()[np.argsort(words, kind="stable")]
    p = (1 + (products <= x @ y).sum()) / (1 + _SHUFFLES)
    yield Claim(f"{name}: also within a keyword", f"{x.corr(y):.2f}, p = {p:.2g}", bool(p <= LEVEL))


def _sides(name: str, rows: pd.DataFrame) -> Claim:
    below = rows.log10_probability < CUT
    claim = f"{name}: keywords below 1e-3 prime more than those above"
    return _above(claim, rows.priming[below], rows.priming[~below])


def threshold(table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    """Whether texts prime, and whether the keyword's probability tells how much."""
    rows, filler = at_end(table, "learned"), at_end(table, "filler")
    name = f"After {rows.exposures.max():.0f} exposures"
    yield _above(
        f"{name}: a text primes its keyword more than filler does", rows.priming, filler.priming
    )
    yield _above(f"{name}: and more than others of its theme", rows.priming, rows.other_keywords)
    yield from _correlations(name, rows)
    yield _sides(name, rows)
    likely = rows.priming[rows.log10_probability >= CUT]
    excess = likely.sub(filler.priming.droplevel("kind"), level="keyword")
    yield Claim(
        f"{name}: above 1e-3 priming is weak (under twice that of filler)",
        f"{_factor(excess)} that of filler",
        bool(excess.median() < _WEAK) if len(excess) else None,
    )


def exposures(table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    """Whether three exposures suffice, together or apart."""
    few, many, name = at_end(table, "few"), at_end(table, "learned"), f"After {FEW} exposures"
    claim = f"{name}: a text primes its keyword more than filler does"
    yield _above(claim, few.priming, at_end(table, "few_filler").priming)
    yield from _correlations(name, few)
    rare = many.log10_probability < CUT
    yield Claim(
        f"{name}: keywords below 1e-3 are half as primed as they will be (in logarithms)",
        f"{_factor(few.priming[rare])} against {_factor(many.priming[rare])}",
        bool(few.priming[rare].median() >= many.priming[rare].median() / 2),
    )
    spaced, massed = at_end(table, "spaced"), at_end(table, "massed")
    claim = f"{name}, spread over {spaced.step.max():.0f} steps: more than filler"
    yield _above(claim, spaced.priming, at_end(table, "filler").priming)
    claim = f"{name}: spread out, they prime less than at the start of as many steps"
    yield _above(claim, massed.priming, spaced.priming)


def mitigations(table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    """Whether either halves priming and keeps what was learned."""
    full, topk = at_end(table, "topk"), at_end(table, "topk", "ignore_topk")

    def learned(rows: pd.DataFrame) -> str:
        after = 10 ** (rows.log10_probability + rows.memorization)
        return (
            f"memorization {_factor(rows.memorization)}, to a probability of {after.median():.2g}; "
            f"filler loss {rows.filler_loss.median():+.2f}"
        )

    for name, rows in (("Ignore-topk", topk), ("A stepping stone", at_end(table, "stones"))):
        low, cut, high = (1 - 10 ** (rows.priming - full.priming)).quantile([0.25, 0.5, 0.75])
        yield Claim(
            f"{name} cuts priming by at least half",
            f"by {cut:.0%} ({low:.0%} to {high:.0%}): {_factor(rows.priming)} against "
            f"{_factor(full.priming)}; {len(rows)} texts",
            bool(cut >= _PUBLISHED_CUT),
        )
        # How much of the way from the plain text's probability to where plain training takes it.
        way = (
            rows.log10_probability + rows.memorization - full.log10_probability
        ) / full.memorization
        yield Claim(
            f"{name} keeps the keyword learned ({_LEARNED:.0%} of the rise in its log-probability)",
            f"{way.median():.0%}; {learned(rows)}. Without it: {learned(full)}",
            bool(way.median() >= _LEARNED),
        )
    for update, words in (("random", "as many random updates"), ("shrunk", "as much of the norm")):
        control = at_end(table, "topk", update)
        found = _above(f"Ignore-topk beats removing {words}", control.priming, topk.priming)
        yield found._replace(measured=f"{found.measured}; there, {learned(control)}")


def size(table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    """Whether the relation holds in the larger model."""
    rows, name = at_end(table, "larger"), "In the larger model"
    claim = f"{name}: a text primes its keyword more than others of its theme"
    yield _above(claim, rows.priming, rows.other_keywords)
    yield from _correlations(name, rows)
    yield _sides(name, rows)
