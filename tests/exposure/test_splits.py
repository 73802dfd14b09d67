import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import compjax
from compjax import InputError
from compjax.exposure import split_by_coverage, split_by_divergence, split_with_exposures

GRID = pd.DataFrame(itertools.product(range(5), range(5), range(4)), columns=list("abc"))
SUBSETS = [set(s) for k in (1, 2, 3) for s in itertools.combinations(range(8), k)]
SENTENCES = [" ".join(s) for s in itertools.product("ABCD", "efgh", "ABCD")]


def summary(data, split):
    rows = (data.iloc[at] if hasattr(data, "iloc") else [data[i] for i in at] for at in split)
    return compjax.audit(*rows).summary


@given(st.sampled_from([GRID, SUBSETS, SENTENCES]), st.floats(0.1, 0.8), st.integers(0, 99))
def test_coverage_is_met_connected_and_nested(data, coverage, seed):
    split, larger = (split_by_coverage(data, c, seed=seed) for c in (coverage, coverage + 0.1))
    assert sorted(np.concatenate(split)) == list(range(len(data)))
    assert len(split.train) == round(coverage * len(data))
    assert summary(data, split)["connected_support"]
    assert set(split.train) < set(larger.train)


def test_one_component_may_be_named_without_a_list():
    data = GRID.rename(columns={"a": "colour"})
    with pytest.raises(InputError, match="rows of one atom have no compounds"):
        split_by_divergence(data, components="colour")
    with pytest.raises(InputError, match="leave 'colour=0' apart"):
        split_by_coverage(data, 0.5, components="colour")


def test_equal_combinations_stay_together():
    split = split_by_coverage(GRID, 0.4, components=["a", "b"])
    assert len(split.train) == 40
    assert summary(GRID[["a", "b"]], split)["n_test_seen_in_train"] == 0


@pytest.mark.parametrize("data", [GRID, SENTENCES], ids=["table", "sequences"])
def test_divergence_beats_every_random_split_within_the_cap(data):
    split = split_by_divergence(data, 0.25, 0.02)
    found = summary(data, split)
    assert found["atom_divergence"] <= 0.02
    assert (found["n_test"], found["n_test_with_unseen_atom"]) == (len(data) // 4, 0)
    chance = [summary(data, split_by_coverage(data, 0.75, seed=seed)) for seed in range(10)]
    assert found["compound_divergence"] > 1.5 * max(s["compound_divergence"] for s in chance)


def test_divergence_finds_the_best_split_of_a_small_table():
    data = GRID[(GRID < 2).all(axis=1)]
    scores = [
        summary(data, (np.setdiff1d(range(8), test), list(test)))
        for test in itertools.combinations(range(8), 2)
    ]
    best = max(s["compound_divergence"] for s in scores if s["atom_divergence"] <= 0.2)
    found = summary(data, split_by_divergence(data, 0.25, 0.2))
    assert found["compound_divergence"] == pytest.approx(best)


def test_doses_are_exact_nested_and_share_a_test_set():
    wanted = [{"a": 0, "b": 1}, {"b": 1, "c": 2}]
    splits = [split_with_exposures(GRID, wanted, n, reserve=2) for n in range(3)]
    for n, split in enumerate(splits):
        train = GRID.iloc[split.train]
        assert len(train.query("a == 0 and b == 1")) == len(train.query("b == 1 and c == 2")) == n
        assert len(train) == 92 + 2 * n
        assert set(splits[max(0, n - 1)].train) <= set(split.train)
        np.testing.assert_array_equal(split.test, splits[0].test)
    assert not set(splits[2].train) & set(splits[2].test)
    phrase = split_with_exposures(SENTENCES, ["A e"], 1)
    assert [sum("A e" in SENTENCES[i] for i in part) for part in phrase] == [1, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: split_by_coverage(GRID, 0.03), "to show and connect all 14 atoms; raise it to"),
        (lambda: split_by_coverage(GRID, 0.999), "holds out none"),
        (lambda: split_by_coverage(["a b", "b a", "c d"], 0.5), "leave 'a' apart from 'c'"),
        (lambda: split_by_divergence(GRID, 0.01, 0.001), "the lowest was .* raise the cap"),
        (lambda: split_by_divergence(GRID[["a"]]), "no compounds"),
        (lambda: split_with_exposures(GRID, [{"a": 0, "b": 1}], 5), "in 4 of the rows"),
        (lambda: split_with_exposures(GRID, [{"a": 0, "b": 1}], 4), "is left to test"),
        (lambda: split_with_exposures(GRID, [{"a": 9}], 0), "no row has the value of a: 9"),
        (lambda: split_with_exposures(GRID, [{"z": 0}], 0), "unknown column 'z'"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(make, message):
    with pytest.raises(InputError, match=message):
        make()
