"""Published checkpoints. These run where the hub answers, or has been cached."""

import jax
import numpy as np
import pytest

import compjax
from compjax import analysis
from compjax.pretrained import load
from tests.toys import skipping_without_the_hub

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def real(name):
    with skipping_without_the_hub():
        return load(name)


@pytest.mark.parametrize(
    ("name", "parameters", "yellow"),
    [("distilbert/distilgpt2", 81_912_576, -5.628), ("openai-community/gpt2", 124_439_808, -4.564)],
)
def test_gpt2_gives_the_reference_log_probability(name, parameters, yellow):
    lm, context = real(name), "The color of the banana is"
    assert sum(leaf.size for leaf in jax.tree.leaves(lm.params)) == parameters
    assert lm.tokenize(context).tolist() == [[464, 3124, 286, 262, 25996, 318]]
    assert lm.tokenize([" yellow", " mauve"]).clip(-1, 0).tolist() == [[0, -1, -1], [0, 0, 0]]
    assert lm.log_probability(context, " yellow")[0] == pytest.approx(yellow, abs=2e-3)


def test_minilm_gives_the_reference_embedding():
    encoder = real(MINILM)
    texts = ["This is an example sentence", "the dog bit the man", "the man bit the dog"]
    first, dog, man = encoder.embed(texts)
    np.testing.assert_allclose(first[:4], [0.067657, 0.063496, 0.048713, 0.079305], atol=1e-5)
    assert dog @ man == pytest.approx(0.9795, abs=1e-4)
    assert encoder.tokenize("word " * 200).shape == (1, 202)

    table = compjax.retrieval.structural_triplets(400).query("kind == 'negation'")
    found = analysis.activations(encoder.apply_fn, encoder.params, encoder.tokenize(table.anchor))
    assert analysis.linear_probe(found, table.anchor.str.contains(" not ").to_numpy()).score > 0.9


# From transformers 5.27.1 on PyTorch: the mean of the last hidden states, at length 1.
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("distilbert/distilbert-base-uncased", [-0.028558, -0.022198, -0.022052, -0.028162]),
        ("google-bert/bert-base-uncased", [-0.023575, -0.026045, -0.006607, -0.047609]),
        ("FacebookAI/roberta-base", [0.004104, 0.010703, 0.003070, -0.006804]),
        pytest.param(
            "FacebookAI/xlm-roberta-base",
            [-0.001399, 0.000923, 0.001052, 0.002537],
            marks=pytest.mark.long,
        ),
        pytest.param(
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            [0.038609, 0.035700, 0.011161, 0.059518],
            marks=pytest.mark.long,
        ),
    ],
)
def test_other_encoders_agree_with_transformers(name, expected):
    texts = ["This is an example sentence", "A much longer sentence, so that the first is padded"]
    np.testing.assert_allclose(real(name).embed(texts)[0, :4], expected, atol=1e-5)


def test_the_example_texts_span_the_probabilities():
    lm, texts = real("distilbert/distilgpt2"), compjax.priming.example_texts()
    logs = compjax.priming.risk(lm, texts).log10_probability
    assert len(logs) >= 48
    assert np.histogram(logs, [-np.inf, *range(-7, 1)])[0].all()
    rewritten = texts.dropna()
    stones = compjax.priming.risk(lm, rewritten.assign(text=rewritten.stepping_stone))
    assert (stones.log10_probability.to_numpy() > logs[rewritten.index] + 1).all()
