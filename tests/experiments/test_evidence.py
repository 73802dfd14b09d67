import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from experiments import evidence
from experiments.evidence import auroc, higher


def test_a_claim_needs_every_seed_and_counts_a_diverged_one_as_zero():
    def compare(better, worse):
        return evidence.compare("", pd.Series(better), pd.Series(worse))

    assert compare([0.9, 0.7, 0.8], [0.1, 0.6, None]) == (
        "",
        "80.0% (70.0 to 90.0) against 10.0% (0.0 to 60.0), 3 seeds each",
        True,
    )
    assert not compare([0.9, 0.5, 0.8], [0.1, 0.6, 0.2]).holds
    assert not compare([0.9, None, 0.8], [0.1, 0.2, 0.2]).holds


def test_three_seeds_must_not_overlap_and_ties_are_no_evidence():
    def holds(better, worse):
        return higher("", pd.Series(better), pd.Series(worse)).holds

    assert holds([0.5, 0.6, 0.7], [0.1, 0.2, None])
    assert not holds([0.5, 0.6, 0.25], [0.1, 0.2, 0.3])
    assert not holds([0.1, 0.1, 0.0], [0.0, 0.0, 0.0])
    assert not holds([0.1, 0.2, 0.3], [0.5, 0.6, 0.7])


def test_auroc_matches_scikit_learn_and_compares_within_strata():
    rng = np.random.default_rng(0)
    scores, positive = pd.Series(rng.integers(5, size=40)), pd.Series(rng.random(40) < 0.4)
    assert auroc(scores, positive) == pytest.approx(roc_auc_score(positive, scores))
    assert auroc(pd.Series([1, 2, 3, 4]), pd.Series([0, 1, 0, 1]), [0, 0, 1, 1]) == 1
