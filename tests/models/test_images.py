import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from compjax import InputError
from compjax.analysis import with_sites
from compjax.models import ConvNet, ResNet, ViT
from tests.toys import random_variables

IMAGES = np.random.default_rng(0).normal(size=(2, 20, 22, 3)).astype("f")


def convolve(x, kernel, stride=1, padding=0):
    x = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    windows = sliding_window_view(x, kernel.shape[:2], (1, 2))[:, ::stride, ::stride]
    return np.einsum("byxcij,ijco->byxo", windows, kernel)


def batch_norm(x, w):
    return (x - x.mean((0, 1, 2))) / np.sqrt(x.var((0, 1, 2)) + 1e-5) * w["scale"] + w["bias"]


def dense(x, w):
    return x @ w["kernel"] + w["bias"]


def in_training(model):
    variables = random_variables(model, IMAGES)
    outputs, _ = jax.jit(lambda v: model.apply(v, IMAGES, train=True, mutable=True))(variables)
    return outputs, variables["params"]


def test_the_convnet_against_numpy():
    (outputs, p), h = in_training(ConvNet(2, width=2, mlp_width=8)), IMAGES.astype(float)
    for i in range(4):
        h = convolve(h, p[f"layer_{i}"]["kernel"]) + p[f"layer_{i}"]["bias"]
        h = batch_norm(h.clip(0), p[f"norm_{i}"])
    h = h.reshape(2, 2, 2, 3, 2, 4).max(axis=(2, 4)).reshape(2, -1)
    h = dense(dense(h, p["dense_0"]).clip(0), p["dense_1"]).clip(0)
    np.testing.assert_allclose(outputs, dense(h, p["head"]), rtol=1e-3)


def test_the_resnet_against_numpy():
    outputs, p = in_training(ResNet(2, width=2, depth=1))

    def unit(x, w, name, stride=1):
        kernel = w[f"{name}_conv"]["kernel"]
        return batch_norm(convolve(x, kernel, stride, len(kernel) // 2), w[f"{name}_norm"])

    h = unit(IMAGES.astype(float), p, "stem").clip(0)
    for stage, stride in enumerate([1, 2, 2, 2]):
        w = p[f"block_{stage}_0"]
        branch = unit(unit(h, w, "first", stride).clip(0), w, "second")
        h = (branch + (unit(h, w, "shortcut", stride) if stage else h)).clip(0)
    np.testing.assert_allclose(outputs, dense(h.mean(axis=(1, 2)), p["head"]), rtol=1e-3)


def test_the_vit_sees_patches_and_knows_their_places_only_by_its_position_table():
    model, x = (
        ViT(2, patch=10, width=8, depth=2, heads=2, head_size=3, mlp_width=8),
        IMAGES[:, :, :20],
    )
    variables, apply = random_variables(model, x), jax.jit(with_sites(model.apply))
    p, swapped = variables["params"], np.roll(x, 10, axis=2)
    outputs, sites = apply(variables, x)
    second = dense(x[:, :10, 10:].reshape(2, -1), p["patches"]) + p["positions"][1]
    np.testing.assert_allclose(sites["input"][:, 1], second, atol=1e-4)
    assert not np.allclose(apply(variables, swapped)[0], outputs, atol=1e-4)
    p["positions"][:] = 0
    np.testing.assert_allclose(apply(variables, swapped)[0], apply(variables, x)[0], atol=1e-4)


def test_other_inputs_are_refused():
    with pytest.raises(InputError, match=r"ConvNet takes images .* at least 18"):
        random_variables(ConvNet(1), IMAGES[:, :9])
