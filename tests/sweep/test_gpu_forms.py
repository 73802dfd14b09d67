import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import compjax
from compjax.sweep.gpu_forms import in_gpu_forms
from tests.sweep.test_cpu_forms import operations


@pytest.mark.parametrize(
    ("subscripts", "dtype", "rewritten"),
    [
        ("bqhc,blhc->bhql", "f", True),
        ("bhql,blhc->bqhc", "f", True),
        ("qcbl,lhbc->bqh", "f", True),  # Two summed axes, in another order on each side.
        ("bc,bc->b", "f", True),
        ("bq,bl->bql", "f", True),
        ("bqz,bzl->bql", "f", True),  # An empty sum.
        ("qc,cl->ql", "f", False),
        ("bqw,bwl->bql", "f", False),
        ("bqc,bcl->bql", "i", False),
    ],
)
def test_a_product_is_numpys(subscripts, dtype, rewritten):
    rng, sizes = np.random.default_rng(0), dict(zip("zbqhclw", (0, 2, 3, 4, 5, 6, 64), strict=True))
    shapes = ([sizes[n] for n in names] for names in subscripts.partition("->")[0].split(","))
    operands = [rng.integers(-9, 9, shape).astype(dtype) for shape in shapes]
    product = in_gpu_forms(functools.partial(jnp.einsum, subscripts))
    assert ("dot_general" not in operations(product, *operands)) == rewritten
    np.testing.assert_array_equal(compjax.jit(product)(*operands), np.einsum(subscripts, *operands))


def test_a_gradient_in_a_loop_has_its_closed_form():
    x, w = np.random.default_rng(0).normal(size=(2, 4, 3, 3)).astype("f")

    @in_gpu_forms
    def descend(w):
        slope = jax.grad(lambda w: jnp.square(x @ w).sum() / 20)
        return jax.lax.fori_loop(0, 2, lambda _, w: w - slope(w), w)

    assert "dot_general" not in operations(descend, w)
    step = np.eye(3) - x.mT @ x / 10
    np.testing.assert_allclose(compjax.jit(descend)(w), step @ step @ w, atol=1e-5)
