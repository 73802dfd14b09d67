import numpy as np
import pytest

from compjax import InputError
from compjax.tasks.sums import sums_task


def test_only_ood_has_sums_from_the_hole():
    task = sums_task()
    words, seen = np.array(task.vocabularies["tokens"]), set()
    for split, (pair, _) in task.rows.items():
        terms = [tuple(map(int, "".join(row[:-1]).split("+"))) for row in words[pair["source"]]]
        assert [int("".join(row[:-1])) for row in words[pair["target"]]] == [
            a + b for a, b in terms
        ]
        assert {40 <= a <= 60 and 40 <= b <= 60 for a, b in terms} == {split == "ood"}
        assert seen.isdisjoint(terms)
        seen.update(terms)
    assert task.size("ood") == 21**2


def test_more_rows_than_there_are_sums_are_refused():
    with pytest.raises(InputError, match="together at most 91"):
        sums_task(digits=1)
