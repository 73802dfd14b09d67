import pytest

from compjax import InputError
from compjax.tasks.facts import facts_task


def test_facts_are_asked_in_new_rows_and_validation_has_no_held_out_pair():
    rows = facts_task(fact_rows=2000, train_rows=500).rows

    def facts(split):
        x, y = rows[split]
        starts = (x < 20).argmax(axis=1)
        return {(*row[i - 1 : i + 2], label) for row, i, label in zip(x, starts, y, strict=True)}

    taught = {fact for fact in facts("train") if fact[1] > 4}
    assert len(taught) == len({fact[:3] for fact in taught})
    assert facts("memory") <= taught
    assert len({label - key for key, a, b, label in taught if (a, b) == (5, 6)}) > 10
    assert not set(map(bytes, rows["memory"][0])) & set(map(bytes, rows["train"][0]))
    assert not {fact[1:3] for fact in facts("validation") | facts("train")} & {(3, 4), (4, 3)}


def test_too_few_facts_to_ask_for_are_explained():
    with pytest.raises(InputError, match="no new row asks for a fact"):
        facts_task(fact_rows=1, id_rows=1)
