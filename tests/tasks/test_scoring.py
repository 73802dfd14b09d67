"""The sequence tasks' metrics, on stand-in models whose mistakes are known."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compjax.tasks.tagging import Tagged, tagging_task
from compjax.tasks.translation import Pair, translation_task
from compjax.training.evaluation import summarize


def metrics(task, split, model):
    rows = task.splits[split]
    values = jax.device_get(jax.jit(lambda b: task.evaluator(split)(model, b, None))(rows))
    return summarize(task, split, values, rows), values


def test_a_sentence_needs_every_parent_and_tag():
    def sentence(case, kind="noun"):
        tags = {"kind": ["article", kind, "verb"], "arc": ["det", "nsubj", "root"]}
        return Tagged(["a", "b", "c"], [1, 2, -1], tags, case)

    short = Tagged(["c"], [-1], {"kind": ["verb"], "arc": ["root"]}, 0)
    test = [short, sentence(0), sentence(1), sentence(1), sentence(1, kind="unseen")]
    groups = {"first": [0], "second": [1], "absent": [2]}
    task = tagging_task({"train": [sentence(0)], "test": test}, groups, {"det"}.__contains__)
    labels = jax.tree.map(np.copy, task.splits["test"][1])
    labels["parent"][1, 0] = 2  # A function word's.
    labels["arc"][2, 1] += 1
    chosen = jax.nn.one_hot(labels["parent"], 3)[..., None]
    pairs = chosen * np.dstack([np.ones((5, 3)), jax.nn.one_hot(labels["arc"], 6)])[:, :, None]
    pairs = pairs.at[0, :, 1:, 0].set(9)  # Padding is never a parent.
    outputs = {"pairs": pairs, "tokens": jax.nn.one_hot(labels["kind"], 6)}

    found, values = metrics(task, "test", lambda tokens: outputs)
    assert values["accuracy"].tolist() == [True, False, False, True, False]
    assert values["content_accuracy"].tolist() == [True, True, False, True, False]
    assert found["test_token_accuracy"] == pytest.approx(10 / 13)
    assert found["test_accuracy_first"] == 0.5
    assert found["test_accuracy_second"] == pytest.approx(1 / 3)
    assert "test_accuracy_absent" not in found
    assert values["loss"][0] == pytest.approx(2 * (np.log(np.e + 5) - 1), abs=1e-5)


class Copier:
    """A model with no cache, which repeats its source."""

    module = types.SimpleNamespace()

    def __call__(self, pair):
        source = jnp.pad(pair["source"], ((0, 0), (0, 9)))[:, : pair["target"].shape[1]]
        return jax.nn.one_hot(source, 5)


@pytest.mark.parametrize("decode", [True, False])
def test_exact_match_needs_the_end_mark_known_words_and_room(decode):
    cases = [("ab", "ab"), ("ab", "a"), ("a", "ab"), ("ba", "ab"), ("az", "az"), ("aba", "aba")]
    splits = {"train": [Pair("ab", "ab")], "test": [Pair(*case) for case in cases]}
    task = translation_task(splits, decode=decode, longest_output=3)
    _, values = metrics(task, "test", Copier())
    assert values["accuracy"].tolist() == [True] + [False] * 5
    assert values["loss"][0] == pytest.approx(np.log(np.e + 4) - 1, abs=1e-5)
    if decode:
        assert values["prediction"][[2, 5]].tolist() == [[3, 2, 0, 0], [3, 4, 3, 0]]
