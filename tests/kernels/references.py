"""The slow and obvious kernel, and the published reference values."""

import json
from pathlib import Path

import jax
import numpy as np

from compjax.tasks.rows import count_rows

ORACLE = json.loads((Path(__file__).parents[1] / "oracles/kernel-oracle.json").read_text())


def jacobian(apply_fn, params, x):
    """`(N, O, P)` in float64, from the whole batch at once."""

    def flat(params):
        outputs = jax.tree.leaves(apply_fn(params, x))
        return jax.numpy.hstack([leaf.reshape(count_rows(x), -1) for leaf in outputs])

    leaves = [np.asarray(j, float) for j in jax.tree.leaves(jax.jit(jax.jacrev(flat))(params))]
    return np.concatenate([j.reshape(*j.shape[:2], -1) for j in leaves], axis=2)


def full_ntk(apply_fn, params, x1, x2=None):
    first = jacobian(apply_fn, params, x1)
    second = first if x2 is None else jacobian(apply_fn, params, x2)
    return np.einsum("aof,bpf->abop", first, second, optimize=True)


def summed(full):
    return np.trace(full, axis1=2, axis2=3)


def assert_close(actual, expected, tolerance=2e-5):
    """Relative to the largest entry."""
    assert np.shape(actual) == np.shape(expected)
    assert np.abs(expected).max() > 0
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
