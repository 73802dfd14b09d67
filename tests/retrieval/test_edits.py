import re
from collections import Counter

import pytest

from compjax.retrieval import structural_triplets


def test_edits_keep_the_words_and_vocabularies_are_apart():
    def words(texts):
        return Counter(re.findall("[a-z]+", " ".join(texts).lower()))

    train, test = structural_triplets(2000), structural_triplets(400, "test")
    assert set(train.kind.value_counts()) == {500}
    assert ((train.anchor != train.edit) & (train.anchor != train.paraphrase)).all()
    for row in train.query("kind in ('roles', 'modifiers')").itertuples():
        assert words([row.anchor]) == words([row.edit])
    negated = train.query("kind == 'negation'").iloc[:, 1:4].map(lambda text: " not " in text)
    assert ((negated.anchor == negated.paraphrase) & (negated.anchor != negated.edit)).all()
    assert negated.anchor.mean() == pytest.approx(0.5, abs=0.06)
    shared = words(train.anchor).keys() & words(test.anchor).keys()
    grammar = "the was by did not they and on at in of to top front behind above below left right"
    assert shared == {*grammar.split(), "underneath"}
