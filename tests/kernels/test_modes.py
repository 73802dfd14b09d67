"""The top of a spectrum, against dense eigendecompositions and closed forms."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import scipy.linalg

from compjax import InputError
from compjax.kernels import kernel_spectrum, mlp_kernels, ntk_spectrum
from tests.kernels.references import assert_close, full_ntk, summed

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(80, 3)), RNG.normal(size=(80, 2))
KERNEL = mlp_kernels(X).ntk


def assert_top_of(matrix, y, found, tolerance=1e-9):
    values, vectors = np.linalg.eigh(matrix)
    values, vectors = values[::-1][: len(found.values)], vectors.T[::-1][: len(found.values)]
    assert_close(found.values, values, tolerance)
    overlaps = found.vectors.reshape(vectors.shape) @ vectors.T
    assert_close(np.abs(overlaps), np.eye(len(values)), tolerance)
    shares = np.square(vectors @ y.reshape(len(matrix), -1)).sum(axis=1) / np.square(y).sum()
    assert_close(found.shares, shares, tolerance)


@pytest.mark.parametrize("modes", [5, 80])
def test_a_stored_kernel_or_its_product(modes):
    assert_top_of(KERNEL, Y, kernel_spectrum(KERNEL, Y, modes=modes))
    assert_top_of(KERNEL, Y, kernel_spectrum(KERNEL.dot, Y, modes=modes, shape=80))
    assert_top_of(1e-30 * KERNEL, Y, kernel_spectrum(1e-30 * KERNEL, Y, modes=modes))


def test_a_function_of_the_users_multiplies_in_full_precision():
    def times(v):
        assert jax.config.values["jax_default_matmul_precision"] == "highest"
        return KERNEL @ v

    assert_top_of(KERNEL, Y[:, 0], kernel_spectrum(times, Y[:, 0], modes=5), 1e-4)


def test_float32_and_jit():
    assert_top_of(KERNEL, Y, jax.jit(lambda k: kernel_spectrum(k, Y, modes=5))(KERNEL), 1e-4)
    found = kernel_spectrum(lambda v: jax.numpy.dot(KERNEL, v), Y[:, 0], modes=5)
    assert_top_of(KERNEL, Y[:, 0], found, 1e-4)


@pytest.mark.parametrize("full", [False, True])
def test_a_models_ntk(full):
    model = nn.Sequential([nn.Dense(8), nn.tanh, nn.Dense(2)])
    params = model.init(jax.random.key(0), X)
    ntk = full_ntk(model.apply, params, X)
    found = ntk_spectrum(model.apply, params, X, Y, modes=3, full=full)
    assert found.vectors.shape == (3, 80, 2)[: 2 + full]
    assert_top_of(ntk.swapaxes(1, 2).reshape(160, 160) if full else summed(ntk), Y, found, 1e-4)


def test_every_copy_of_a_repeated_eigenvalue_is_found():
    values = np.r_[[3.0] * 6, np.linspace(2.99, 0, 500)]
    found = kernel_spectrum(lambda v: values * v, np.ones(506), modes=7)
    assert_close(found.values, values[:7], 1e-10)
    assert found.shares[:6].sum() == pytest.approx(6 / 506)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_more_modes_than_the_rank_of_a_kernel_too_large_to_store(dtype):
    features = RNG.normal(size=(100_000, 3)).astype(dtype)
    found = kernel_spectrum(
        lambda v: features @ (v.astype(dtype) @ features), features[:, 0], modes=5
    )
    assert_close(found.values[:3], scipy.linalg.svdvals(features.astype(float)) ** 2, 1e-5)
    assert not found.values[3:].any()
    assert found.shares[:3].sum() == pytest.approx(1)
    assert not kernel_spectrum(np.zeros((80, 80)), modes=2).values.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kernel_spectrum(np.triu(KERNEL)), "not symmetric"),
        (lambda: kernel_spectrum(KERNEL[:5]), "must be .N, N."),
        (lambda: kernel_spectrum(KERNEL, modes=81), "from 1 to"),
        (lambda: kernel_spectrum(KERNEL, Y[:5]), "y must have the shape"),
        (lambda: kernel_spectrum(KERNEL, 0 * Y), "all zeros"),
        (lambda: kernel_spectrum(KERNEL.dot), "give y"),
        (lambda: kernel_spectrum(KERNEL[:5].dot, Y), "product must have the shape"),
        (lambda: kernel_spectrum(lambda v: np.nan * v, Y), "holds NaN"),
        (lambda: jax.jit(lambda w: ntk_spectrum(np.dot, w, X))(np.ones(3)), "outside jit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
