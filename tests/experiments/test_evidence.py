import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from experiments import evidence
from experiments.evidence import Claim, all_of, at_least, at_most, auroc, beats, mean

NOISE = np.array([-0.02, 0.01, 0.0, 0.02, -0.01])


def seeds(values, first=0):
    return pd.Series(values, pd.RangeIndex(first, first + len(values), name="seed"), float)


def test_intervals_are_those_of_scipy():
    a, b = np.random.default_rng(0).normal(size=(2, 7))
    paired, welch = stats.ttest_rel(a, b), stats.ttest_ind(a, b, equal_var=False)
    assert evidence.difference(seeds(a), seeds(b))[1:3] == pytest.approx(
        paired.confidence_interval()
    )
    apart = evidence.difference(seeds(a), seeds(b, first=10))
    assert apart[1:3] == pytest.approx(welch.confidence_interval())
    plain = stats.ttest_1samp(a, 0).confidence_interval()
    assert mean(seeds(a))[1:3] == pytest.approx(plain)
    rows = seeds(a).reset_index(name="a")
    assert evidence.jackknife(rows, lambda t: t.a.mean())[1:3] == pytest.approx(plain)


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [
        (0.8 + NOISE, 0.5 - NOISE, True),
        (0.5 + NOISE, 0.5 - NOISE / 2, False),
        (0.52 + NOISE / 10, 0.5 + 0 * NOISE, False),  # Real, but not worth having.
        (0.55 + 10 * NOISE, 0.5 + 0 * NOISE, None),
        (0.01 + NOISE / 10, 0.01 + 0 * NOISE, None),  # The floor.
        (0.99 + NOISE / 10, 0.99 + 0 * NOISE, None),  # The ceiling.
        ([0.9] * 4, [0.1] * 4, None),
        ([0.9] * 4 + [np.nan], [0.1] * 5, None),
        ([0.9] * 5, [0.1] * 5, True),
    ],
)
def test_a_comparison_has_three_verdicts(first, second, verdict):
    assert beats("", seeds(first), seeds(second)).holds is verdict


def test_shared_seeds_are_paired():
    luck = np.linspace(0.1, 0.8, 5)
    assert beats("", seeds(luck + 0.1 + NOISE), seeds(luck)).holds
    assert beats("", seeds(luck + 0.1 + NOISE), seeds(luck, first=5)).holds is None


def test_the_means_beside_a_gap_are_of_the_seeds_that_it_has():
    first, second = seeds([0.0] + [0.8] * 5), seeds([0.5] * 5 + [1.0], first=1)
    assert beats("", first, second).measured.startswith("80.0% against 50.0%: a gap of 30.0%")
    assert beats("", first * np.nan, second).measured.startswith("no value, 0 seeds")


@pytest.mark.parametrize("bimodal", [False, True])
def test_wrong_verdicts_are_rare(bimodal):
    rng = np.random.default_rng(0)
    draws = rng.normal(0.45, 0.03, (400, 2, 5)) + bimodal * 0.4 * rng.choice([-1, 1], (400, 2, 5))
    assert np.mean([beats("", seeds(a), seeds(b)).holds is True for a, b in draws]) < 0.05
    assert np.mean([beats("", seeds(a + 0.05), seeds(b)).holds is False for a, b in draws]) < 0.05


def test_a_bound_needs_the_whole_interval():
    found = mean(seeds(0.9 + NOISE))
    assert [at_least("", found, bound).holds for bound in (0.85, 0.9, 0.95)] == [True, None, False]
    assert [at_most("", found, bound).holds for bound in (0.85, 0.9, 0.95)] == [False, None, True]
    assert at_least("", found, 0.85).measured == "90.0% (88.0% to 92.0%), 5 seeds"


def test_only_the_authors_protocol_refutes_and_a_claim_needs_all_its_parts():
    holds, unsure, fails = (Claim("", "", verdict) for verdict in (True, None, False))
    assert [c.departing("it is small").holds for c in (holds, unsure, fails)] == [True, None, None]
    assert fails.departing(None).holds is False
    assert [c.given(False, "no fit").holds for c in (holds, fails)] == [None, None]
    pairs = [(holds, holds), (holds, unsure), (unsure, fails)]
    assert [all_of("", *pair).holds for pair in pairs] == [True, None, False]


def test_auroc_matches_scikit_learn_and_compares_within_strata():
    rng = np.random.default_rng(0)
    scores, positive = pd.Series(rng.integers(5, size=40)), pd.Series(rng.random(40) < 0.4)
    assert auroc(scores, positive) == pytest.approx(roc_auc_score(positive, scores))
    assert auroc(pd.Series([1, 2, 3, 4]), pd.Series([0, 1, 0, 1]), [0, 0, 1, 1]) == 1
