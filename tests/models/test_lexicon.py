import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

import compjax
from compjax.errors import InputError
from compjax.models import EdgeTagger, LexiconEdgeTagger
from tests.toys import random_variables

SIZES = {
    "vocab_size": 50,
    "token_outputs": 5,
    "pair_outputs": 1,
    "width": 4,
    "heads": 1,
    "depth": 1,
}
TOKENS = np.array([[3, 7, 4, 0]])


def test_each_tag_mixes_the_edge_tagger_with_the_lexicon():
    model = LexiconEdgeTagger(**SIZES, tag_sizes=(2, 3))
    variables = random_variables(model, TOKENS)
    variables["params"]["trust"] /= 40
    found = compjax.jit(model.apply)(variables, TOKENS)
    shares = 0.45 * expit(40 * variables["params"].pop("trust"))
    by_word = 40 * variables["params"].pop("lexicon").reshape(50, 5)[TOKENS]
    plain = compjax.jit(EdgeTagger(**SIZES, max_distance=8).apply)(variables, TOKENS)
    np.testing.assert_allclose(found["pairs"], plain["pairs"], atol=1e-6)
    for tag, share in zip((np.s_[..., :2], np.s_[..., 2:]), shares, strict=True):
        expected = (1 - share) * softmax(plain["tokens"][tag], -1) + share * softmax(
            by_word[tag], -1
        )
        np.testing.assert_allclose(np.exp(found["tokens"][tag]), expected, atol=1e-6)


def test_noise_replaces_its_share_of_words_and_teaches_the_lexicon_nothing():
    model, tokens = LexiconEdgeTagger(**SIZES, word_noise=0.25), np.tile(TOKENS, (400, 1))
    variables = random_variables(model, tokens)
    variables["params"]["lexicon"] *= 0
    variables["params"]["trust"] *= 0

    def loss(variables, weights):
        found = model.apply(variables, tokens, train=True, rngs={"dropout": jax.random.key(0)})
        return (weights * found["tokens"][..., 0]).sum()

    gradients = compjax.jit(jax.grad(loss))(variables, tokens > 0)["params"]
    assert np.flatnonzero(gradients["lexicon"].reshape(50, 5).any(axis=1)).tolist() == [3, 4, 7]
    assert gradients["tokens"]["embedding"].any(axis=1).tolist() == [False] + [True] * 49

    def reads_lexicon(weights):
        return jax.grad(loss)(variables, weights)["params"]["lexicon"].reshape(50, 5)[7, 0]

    kept = compjax.jit(jax.grad(reads_lexicon))(np.ones(tokens.shape, "f"))[:, 1] != 0
    assert kept.mean() == pytest.approx(0.75, abs=0.07)


def test_sizes_that_do_not_add_up_are_refused():
    with pytest.raises(InputError, match="must sum to"):
        LexiconEdgeTagger(**SIZES, tag_sizes=(2, 2))
