import functools

import jax
import numpy as np
import pytest
from scipy import stats

from compjax.training.batches import batch_indices


def draw(salts, steps, rows, batch_size):
    batch = functools.partial(batch_indices, rows=rows, batch_size=batch_size)
    grid = jax.jit(jax.vmap(jax.vmap(batch, (None, 0)), (0, None)))
    return np.asarray(grid(np.asarray(salts, np.uint32), np.asarray(steps, np.int32)))


@pytest.mark.parametrize(("rows", "batch_size"), [(1, 1), (2, 1), (7, 3), (64, 64), (4001, 64)])
def test_an_epoch_repeats_no_row(rows, batch_size):
    per_epoch = rows // batch_size
    epochs = draw([0, 1, 2**32 - 1], range(4 * per_epoch), rows, batch_size).reshape(12, -1)
    assert epochs.min() >= 0
    assert epochs.max() < rows
    assert all(len(set(epoch)) == per_epoch * batch_size for epoch in epochs)
    if rows > 60:
        assert len(np.unique(epochs, axis=0)) == 12


def test_orders_are_uniform():
    orders = draw(range(60), range(200), 5, 5).reshape(-1, 5)
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > 1e-3


def test_neighbours_in_a_batch_are_unrelated_in_a_huge_set():
    rows = 2**31 - 1
    batch = draw([7], [3], rows, 4000).ravel().astype(np.int64)
    assert stats.kstest(batch / rows, "uniform").pvalue > 1e-3
    assert stats.kstest(np.diff(batch) % rows / rows, "uniform").pvalue > 1e-3
