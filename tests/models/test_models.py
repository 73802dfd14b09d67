import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from compjax import InputError
from compjax.analysis import with_sites
from compjax.models import MLP, Transformer

TOKENS = np.random.default_rng(0).integers(11, size=(3, 5))


def build(model, x=TOKENS):
    """The model with every parameter random, so that biases and scales are tested too."""
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(model.init, jax.random.key(0), x)
    return jax.tree.map(lambda s: rng.normal(0, 0.4, s.shape).astype("f"), shapes)


def transformer(**options):
    return Transformer(
        **{"num_outputs": 7, "vocab_size": 11, "max_length": 6, "width": 8} | options
    )


def reference(model, p, tokens):
    """One row through the textbook equations, a head at a time, in float64."""

    def dense(w, x):
        return x @ w["kernel"].astype(float) + w.get("bias", 0)

    def norm(w, x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * w["scale"] + w["bias"]

    def attend(w, x, context):
        projected = dense(w["query"], x), dense(w["key"], context), dense(w["value"], context)
        heads = []
        for q, k, v in zip(*(np.split(a, model.heads, axis=1) for a in projected), strict=True):
            weights = np.exp(q @ k.T / math.sqrt(q.shape[1]))
            weights = np.tril(weights) if model.causal else weights
            heads.append(weights / weights.sum(1, keepdims=True) @ v)
        return dense(w["out"], np.hstack(heads))

    def mlp(w, x):
        z = dense(w["in"], x)
        gate = z > 0 if model.activation == "relu" else (1 + np.vectorize(math.erf)(z / 2**0.5)) / 2
        return dense(w["out"], z * gate)

    h = p["tokens"]["embedding"][tokens] + p["positions"]["embedding"][: len(tokens)]
    for w in (p[f"block_{i}"] for i in range(model.depth)):
        if model.norm == "post":
            h = norm(w["attention_norm"], h + attend(w["attention"], h, h))
            h = norm(w["mlp_norm"], h + mlp(w["mlp"], h))
        else:
            u = norm(w["attention_norm"], h)
            h = h + attend(w["attention"], u, h if model.norm == "pre_query" else u)
            h = h + mlp(w["mlp"], norm(w["mlp_norm"], h))
    return dense(p["head"], h if model.norm == "post" else norm(p["final_norm"], h))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm": "post", "heads": 1, "head_size": 3, "activation": "relu", "bias": False},
        {"norm": "pre_query", "heads": 2, "depth": 3},
        {"causal": False, "depth": 1},
    ],
    ids=str,
)
def test_transformer_equals_the_equations_with_and_without_its_shortcut(options):
    model = transformer(**options)
    variables = build(model)
    expected = np.stack([reference(model, variables["params"], row) for row in TOKENS])
    everywhere = jax.jit(model.clone(readout="all").apply)(variables, TOKENS)
    np.testing.assert_allclose(everywhere, expected, atol=1e-5)
    np.testing.assert_allclose(jax.jit(model.apply)(variables, TOKENS), expected[:, -1], atol=1e-5)


def test_uniform_biases_follow_the_fan_in():
    model = transformer(width=100, mlp_width=400, depth=1, bias_init="uniform")
    mlp = jax.jit(model.init)(jax.random.key(0), TOKENS)["params"]["block_0"]["mlp"]
    assert abs(mlp["in"]["bias"]).max() == pytest.approx(0.1, rel=0.05)
    assert abs(mlp["out"]["bias"]).max() == pytest.approx(0.05, rel=0.05)


def test_mlp_sites_hold_the_values_they_name():
    model, x = MLP(num_outputs=2, width=5), np.random.default_rng(0).normal(size=(3, 2, 2))
    variables = build(model, x)
    outputs, sites = with_sites(model.apply)(variables, x)
    assert list(sites) == ["input", "pre_0", "hidden_0", "pre_1", "hidden_1", "output"]
    h = x.reshape(3, 4)
    for site, layer in [("pre_0", "layer_0"), ("pre_1", "layer_1"), ("output", "head")]:
        z = h @ variables["params"][layer]["kernel"] + variables["params"][layer]["bias"]
        np.testing.assert_allclose(sites[site], z, atol=1e-5)
        h = np.maximum(z, 0)
    np.testing.assert_array_equal(outputs, sites["output"])


def test_editing_the_scores_hides_a_position_under_jit():
    model = transformer()
    variables, changed = build(model), TOKENS.copy()
    changed[:, 1] = (changed[:, 1] + 1) % 11
    edits = {f"block_{i}/attention/scores": lambda s: s.at[..., 1].set(-1e30) for i in range(2)}
    masked, plain = jax.jit(with_sites(model.apply, edits)), jax.jit(model.apply)
    np.testing.assert_array_equal(masked(variables, TOKENS)[0], masked(variables, changed)[0])
    assert not np.allclose(plain(variables, TOKENS), plain(variables, changed))
    assert masked(variables, TOKENS)[1]["block_0/attention/weights"].shape == (3, 4, 5, 5)


def test_an_unknown_site_is_named():
    model = transformer()
    with pytest.raises(InputError, match="did you mean 'final'"):
        jax.eval_shape(with_sites(model.apply, {"finale": jnp.abs}), build(model), TOKENS)
