"""Batches gathered on the host, for training rows that are too large for a device."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from compjax.training.learner import Learner, Values

# Steps whose rows are chosen at once. Choosing waits for the device, so it is done rarely.
_WINDOW = 64


class Stream:
    """Says which rows each member's batch has: the same as if they were on the device."""

    def __init__(self, learner: Learner) -> None:
        self.buckets = learner.shared.data
        self._choose = jax.jit(jax.vmap(jax.vmap(learner.rows_at, (0, None)), (None, 0)))

    def batches(self, values: Values, start: int, stop: int) -> Iterator[tuple[Any, np.ndarray]]:
        """For each step, its bucket's rows, and `(members, batch)` positions in them."""
        for first in range(start, stop, _WINDOW):
            steps = np.arange(first, first + _WINDOW).astype(np.int32)
            buckets, positions = jax.device_get(self._choose(values, steps))
            for i, bucket in enumerate(buckets[: stop - first, 0]):
                yield self.buckets[bucket], positions[bucket][i]
