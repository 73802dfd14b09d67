import numpy as np
import pytest
import pytrec_eval
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from compjax.retrieval.metrics import drop_interval, ndcg


@given(
    st.permutations(range(25)), st.dictionaries(st.integers(0, 29), st.integers(0, 3), min_size=1)
)
def test_ndcg_is_that_of_trec_eval(order, grades):
    ranking, grades = list(map(str, order)), {str(d): grade for d, grade in grades.items()}
    run = {"q": {document: float(-rank) for rank, document in enumerate(ranking)}}
    expected = pytrec_eval.RelevanceEvaluator({"q": grades}, {"ndcg_cut.10"}).evaluate(run)
    assert ndcg(ranking, grades) == pytest.approx(expected["q"]["ndcg_cut_10"])


def test_the_interval_of_a_drop_is_paired():
    generator = np.random.default_rng(0)
    first = generator.random(200)
    second = 0.9 * first + 0.02 * generator.normal(size=200)
    expected = stats.bootstrap(
        (first, second),
        lambda a, b, axis: 1 - b.mean(axis) / a.mean(axis),
        paired=True,
        method="percentile",
        random_state=1,
    ).confidence_interval
    drop, *ends = drop_interval(first, second)
    assert drop == pytest.approx(1 - second.mean() / first.mean())
    np.testing.assert_allclose(ends, expected, atol=5e-4)
