import collections
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from compjax import InputError
from compjax.tasks import Context, anchor_task

OFFSET = {1: 5, 2: 1, 3: -2, 4: -8}
PAPER = {"length": 9, "max_key": 99, "modulus": 9, "vocab_size": 201}


def parse(split):
    """(key, position, pair, label − key) of each row, read from the tokens alone."""
    for row, label in zip(*(a.tolist() for a in split), strict=True):
        first, second = (i for i, token in enumerate(row) if token < 20)
        assert second == first + 1
        assert first > 0
        yield row[first - 1], first - 1, (row[first], row[second]), label - row[first - 1]


def offsets(split):
    found = {(pair, offset) for _, _, pair, offset in parse(split)}
    assert len(found) == len(dict(found))
    return dict(found)


@pytest.mark.parametrize(("options", "modulus", "test_cells"), [({}, 3, 40), (PAPER, 9, 62)])
def test_labels_and_splits(options, modulus, test_cells):
    task = anchor_task(**options)
    for name, split in task.splits.items():
        held_out = {(3, 4), (4, 3)}
        pairs = held_out if name == "ood" else set(itertools.product(OFFSET, OFFSET)) - held_out
        assert offsets(split) == {(a, b): OFFSET[a] + OFFSET[b] for a, b in pairs}
        counts = collections.Counter(pair for _, _, pair, _ in parse(split)).values()
        assert max(counts) - min(counts) <= 1
        share = np.mean([key % modulus == position for key, position, _, _ in parse(split)])
        assert share == {"train": 0, "id": 1, "ood": 0.1}[name]
        assert task.components[name]["key"].tolist() == [key for key, *_ in parse(split)]
    assert len({(key, position) for key, position, *_ in parse(task.splits["id"])}) == test_cells


def test_non_inferential_variant():
    task = anchor_task(variant="non_inferential")
    trained = offsets(task.splits["train"])
    assert (len(trained), trained[3, 4]) == (15, -6)
    assert offsets(task.splits["ood"]) == {(4, 3): -10}


@pytest.mark.parametrize("k", [0, 2, 6])
def test_complexity_variant(k):
    task = anchor_task(variant="complexity", complexity=k)
    false = [((1, 2), 4), ((1, 3), 1), ((1, 4), -5), ((2, 3), 5), ((2, 4), -9), ((3, 4), -6)]
    expected = {(a, b): OFFSET[a] + OFFSET[b] for a, b in itertools.product(OFFSET, OFFSET)}
    for (a, b), offset in false[:k]:
        expected[a, b] = expected[b, a] = offset
    assert offsets(task.splits["train"]) == expected
    assert task.phases is None
    assert "ood" not in task.splits


def test_nine_anchors():
    trained = offsets(anchor_task(offsets=tuple(range(-4, 5))).splits["train"])
    assert len(trained) == 79
    assert all(offset == a + b - 10 for (a, b), offset in trained.items())


@pytest.mark.parametrize(
    ("rule", "accuracy", "symmetric", "commutativity"),
    [
        (lambda a, b: OFFSET[a] + OFFSET[b], 1, 0, 1),
        (lambda a, b: -6, 0, 1, 1),
        (lambda a, b: -10 if a == 4 else -6, 1, 0, 0),
    ],
)
def test_held_out_metrics_on_models_with_known_rules(rule, accuracy, symmetric, commutativity):
    def model(tokens):
        rows = parse((np.asarray(tokens), np.zeros(len(tokens))))
        return jnp.eye(80)[np.array([key + rule(*pair) for key, _, pair, _ in rows])]

    task = anchor_task(variant="non_inferential", ood_rows=50)
    values = task.evaluator("ood")(model, task.splits["ood"], Context(None, None, None))
    means = [values[n].mean() for n in ("accuracy", "symmetric_accuracy", "commutativity")]
    assert means == pytest.approx([accuracy, symmetric, commutativity])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vocab_size": 60}, "out of range"),
        ({"min_key": 10}, "out of range"),
        ({"length": 9}, "task.modulus"),
        ({"complexity": 2}, "variant=complexity"),
        ({"id_rows": 0}, "at least 1"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        anchor_task(**options)
