import jax
import numpy as np
import pytest
from scipy import stats

from compjax.models.parts import Dropout

ONES = np.ones((300, 400), np.float32)


def dropped(rate, seed):
    return np.asarray(Dropout(rate, False).apply({}, ONES, rngs={"dropout": jax.random.key(seed)}))


@pytest.mark.parametrize("rate", [0.01, 0.4, 0.9])
def test_it_drops_at_its_rate_and_keeps_the_mean(rate):
    y = dropped(rate, 0)
    np.testing.assert_allclose(np.unique(y), [0, 1 / (1 - rate)], rtol=1e-6)
    assert stats.binomtest(int((y == 0).sum()), y.size, rate).pvalue > 1e-3
    np.testing.assert_array_equal(Dropout(rate, True).apply({}, ONES), ONES)


def test_masks_are_independent_at_every_shift_within_a_key_and_between_keys():
    first, second = (np.fft.rfft(dropped(0.5, seed).ravel() - 1) for seed in (0, 1))
    within, between = (np.fft.irfft(first * other.conj()) for other in (first, second))
    # Each is a sum of so many signs, and the largest of them lies near 4.5 σ.
    assert max(abs(within[1:]).max(), abs(between).max()) < 5.5 * ONES.size**0.5
