"""From a task's per-example values to metrics, in batches of a few fixed shapes."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from compjax.tasks import Task
from compjax.tasks.rows import count_rows, take_rows
from compjax.training.buckets import Bucket, Buckets

PerExample = dict[str, np.ndarray]


class Batcher:
    """Cuts a task's splits into batches. Splits share shapes where they can, and so programs."""

    def __init__(self, task: Task, batch_size: int, buckets: int) -> None:
        self._task = task
        self._buckets = Buckets.choose(task.padding, task.rows.values(), buckets)
        self._sizes: dict[str, int] = {}
        for rows in task.rows.values():
            for bucket in self._buckets.sort(rows).values():
                size = min(batch_size, len(bucket.positions))
                self._sizes[_shapes(bucket)] = max(size, self._sizes.get(_shapes(bucket), 0))

    @property
    def longest(self) -> int:
        """The length of the longest row; 0 if the task has no padding."""
        return self._buckets.limits[-1]

    def examples(self, split: str) -> Iterator[Any]:
        """One batch of each shape that a split needs."""
        for bucket in self._buckets.sort(self._task.rows[split]).values():
            yield next(self._batches(bucket))[1]

    def per_example(self, evaluate: Callable[[Any, np.int32], Any], rows: Any) -> PerExample:
        """Runs `evaluate(batch, index)` over rows of a split; returns `(slab, rows, ...)` arrays.

        Values whose shape follows the bucket's are filled up with zeros.
        """
        positions: list[np.ndarray] = []
        parts: list[Any] = []
        for bucket in self._buckets.sort(rows).values():
            for where, batch in self._batches(bucket):
                positions.append(where)
                parts.append(evaluate(batch, np.int32(len(parts))))
                if len(parts) > 1:  # One behind, so that the devices stay busy but never fill up.
                    parts[-2] = jax.device_get(parts[-2])

        def join(*arrays: np.ndarray) -> np.ndarray:
            widest = np.max([array.shape[2:] for array in arrays], axis=0)
            joined = np.zeros((len(arrays[0]), count_rows(rows), *widest), arrays[0].dtype)
            for where, array in zip(positions, arrays, strict=True):
                corner: Any = tuple(map(slice, array.shape[2:]))
                joined[:, where, *corner] = array[:, : len(where)]
            return joined

        return jax.tree.map(join, *jax.device_get(parts))

    def _batches(self, bucket: Bucket) -> Iterator[tuple[np.ndarray, Any]]:
        """The last batch is filled from the bucket's start; the surplus has no positions."""
        size, count = self._sizes[_shapes(bucket)], len(bucket.positions)
        for first in range(0, count, size):
            batch = take_rows(bucket.rows, np.arange(first, first + size) % count)
            yield bucket.positions[first : first + size], batch


def monitored_rows(rows: Any, most: int | None) -> Any:
    """A fixed random subset of a split, for metrics along training."""
    if most is None or count_rows(rows) <= most:
        return rows
    return take_rows(rows, np.sort(np.random.default_rng(0).choice(count_rows(rows), most, False)))


def summarize(task: Task, split: str, values: PerExample, rows: Any) -> dict[str, float]:
    """One member's metrics on one split, named `SPLIT_METRIC` unless the task renames them."""
    with np.errstate(all="ignore"):  # A member on its way to divergence has infinite values.
        metrics: Mapping[str, Any] = {
            name: array.astype(np.float64).mean()
            for name, array in values.items()
            if not name.startswith(("prediction", "_"))
        }
        if task.summarize:
            metrics = {**metrics, **task.summarize(values, rows)}
    named = {f"{split}_{name}": float(value) for name, value in metrics.items()}
    return {task.renames.get(name, name): value for name, value in named.items()}


def _shapes(bucket: Bucket) -> str:
    return str(jax.tree.map(lambda leaf: leaf.shape[1:], bucket.rows))
