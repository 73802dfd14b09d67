"""The one standard by which all studies judge a claim.

An effect is estimated over independent *units*, which are seeds unless a study says otherwise, and
has a 95% interval. A claim is

- *reproduced* if the interval lies above zero, and the effect is large enough to be worth having;
- *not reproduced* if the interval excludes such an effect, under the authors' protocol;
- *inconclusive* otherwise, and always with fewer than five units.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from compjax.report.axes import at
from compjax.report.intervals import LEVEL, seed_difference

# Five paired seeds all fall on one side by chance one time in 32.
FEWEST = 5
# Of an accuracy: the least gain that is worth having.
WORTH = 0.05

Show = Callable[[float], str]


def percent(share: float) -> str:
    """As in `12.5%`. An interval's end may pass 100%, where no share can be."""
    return f"{np.clip(share, -1, 1):z.1%}"


def number(value: float) -> str:
    """As in `0.12`."""
    return f"{value:z.2f}"


def factor(log10: float) -> str:
    """A base-10 logarithm, as in `1.25×`."""
    return f"{float(f'{10**log10:.3g}'):,g}×"


class Estimate(NamedTuple):
    """A value with its 95% interval, from so many `units` of the kind `unit`."""

    value: float
    low: float
    high: float
    units: int
    unit: str

    def text(self, show: Show = percent) -> str:
        """As in `51.1% (30.2% to 72.0%), 5 seeds`."""
        interval = f" ({show(self.low)} to {show(self.high)})" * math.isfinite(self.low)
        value = show(self.value) + interval if math.isfinite(self.value) else "no value"
        kind = self.unit if self.units == 1 else f"{self.unit}s".replace("ys", "ies")
        return f"{value}, {self.units} {kind}"


class Claim(NamedTuple):
    """A statement, what was measured of it, and whether it holds.

    `holds` is None if the measurement cannot decide it, or if there is none.
    """

    claim: str
    measured: str = ""
    holds: bool | None = None

    def noting(self, text: str) -> "Claim":
        """With more words on what was measured."""
        return self._replace(measured=f"{self.measured}; {text}")

    def given(self, met: object, otherwise: str) -> "Claim":
        """Inconclusive, for this reason, unless a condition of the test was met."""
        return self if met else self.noting(otherwise)._replace(holds=None)

    def departing(self, how: str | None) -> "Claim":
        """For a test that left the authors' protocol in this way, and so cannot refute them."""
        return self.given(not how or self.holds is not False, f"unlike the authors' test, {how}")


def by_seed(table: pd.DataFrame, column: str, **where: float | str | None) -> pd.Series:
    """Each seed's mean of a column, over the rows with these values."""
    return at(table, **where).groupby("seed")[column].mean()


def mean(values: pd.Series) -> Estimate:
    """With Student's interval. The index holds the units; one without a value is left out."""
    return difference(values, 0 * values)


def difference(first: pd.Series, second: pd.Series) -> Estimate:
    """The first mean less the second: paired if they share their units, else as by Welch."""
    found = seed_difference(second.astype(float), first.astype(float))
    count = min(found.seeds, found.first_seeds)
    # Units that all agree leave no spread to estimate, so their number alone must vouch for them.
    agree = count >= FEWEST and math.isnan(found.low)
    low, high = (found.difference,) * 2 if agree else (found.low, found.high)
    return Estimate(found.difference, low, high, count, str(first.index.name))


def jackknife(
    table: pd.DataFrame, statistic: Callable[[pd.DataFrame], float], unit: str = "seed"
) -> Estimate:
    """A statistic of all rows, with an interval from leaving out each unit's rows in turn."""
    left_out = np.array([statistic(table[table[unit] != u]) for u in table[unit].unique()], float)
    value, count = float(statistic(table)), len(left_out)
    error = math.sqrt((count - 1) * left_out.var()) if count > 1 else math.nan
    reach = float(special.stdtrit(count - 1, (1 + LEVEL) / 2)) * error
    return Estimate(value, value - reach, value + reach, count, unit)


def positive(claim: str, effect: Estimate, worth: float = WORTH, show: Show = percent) -> Claim:
    """That an effect is above zero, by at least what is `worth` having."""
    holds = _decide(effect, effect.low > 0 and effect.value >= worth, effect.high < worth)
    return Claim(claim, effect.text(show), holds)


def exceeds(
    claim: str, first: pd.Series, second: pd.Series, worth: float, show: Show = number
) -> Claim:
    """That the first measure is higher than the second."""
    found = positive(claim, difference(first, second), worth, show)
    # Over the units that the gap has, which pairing may have thinned.
    lower, higher, gap, *_ = seed_difference(second.astype(float), first.astype(float))
    means = f"{show(higher)} against {show(lower)}: a gap of " * math.isfinite(gap)
    return found._replace(measured=means + found.measured)


def beats(
    claim: str, first: pd.Series, second: pd.Series, worth: float = WORTH, chance: float = 0.0
) -> Claim:
    """`exceeds`, for accuracies. Two at the floor, or two at the ceiling, refute nothing."""
    found, means = exceeds(claim, first, second, worth, percent), (first.mean(), second.mean())
    return (
        found
        if found.holds
        else found.given(max(means) >= chance + worth, "both are at the floor").given(
            min(means) <= 1 - worth, "both are at the ceiling"
        )
    )


def at_least(claim: str, found: Estimate, bound: float, show: Show = percent) -> Claim:
    """That a value reaches a bound."""
    return Claim(claim, found.text(show), _decide(found, found.low >= bound, found.high < bound))


def at_most(claim: str, found: Estimate, bound: float, show: Show = percent) -> Claim:
    """That a value stays within a bound."""
    return Claim(claim, found.text(show), _decide(found, found.high <= bound, found.low > bound))


def all_of(claim: str, *parts: Claim) -> Claim:
    """A claim that needs each of its parts, and falls with any."""
    verdicts = {part.holds for part in parts}
    holds = False if False in verdicts else None if None in verdicts else True
    return Claim(claim, ". ".join(f"{part.claim}: {part.measured}" for part in parts), holds)


def exact(claim: str, measured: str, holds: object) -> Claim:
    """For a calculation without chance in it."""
    return Claim(claim, measured, bool(holds))


def auroc(scores: pd.Series, positives: pd.Series, strata: pd.Series | int = 0) -> float:
    """The chance that a positive row scores above a negative one of its stratum; a tie is half."""
    values, is_positive = scores.to_numpy(float), positives.to_numpy(bool)
    strata = np.broadcast_to(strata, values.shape)
    paired = is_positive[:, None] & ~is_positive[None] & (strata[:, None] == strata[None])
    wins = (np.sign(values[:, None] - values[None]) + 1) / 2
    return float(wins[paired].mean()) if paired.any() else np.nan


def _decide(found: Estimate, confirmed: bool, refuted: bool) -> bool | None:
    return bool(confirmed) if found.units >= FEWEST and (confirmed or refuted) else None
