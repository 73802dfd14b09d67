"""From a task's per-example values to metrics, in batches of a few fixed shapes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from compjax.hosts import own_rows
from compjax.tasks import Task
from compjax.tasks.rows import count_rows, take_rows
from compjax.training.buckets import Bucket, Buckets

PerExample = dict[str, np.ndarray]


class Batcher:
    """Cuts a task's splits into batches. Splits share shapes where they can, and so programs."""

    def __init__(
        self, task: Task, batch_size: int, buckets: int, splits: Sequence[str] | None = None
    ) -> None:
        self._task, chosen = task, [task.rows[split] for split in splits or task.rows]
        self._buckets = Buckets.choose(task.padding, chosen, buckets)
        self._sizes: dict[str, int] = {}
        for rows in chosen:
            for bucket in self._buckets.sort(rows).values():
                size = min(batch_size, len(bucket.positions))
                self._sizes[_shapes(bucket)] = max(size, self._sizes.get(_shapes(bucket), 0))

    def examples(self, split: str) -> Iterator[Any]:
        """One batch of each shape that a split needs."""
        for bucket in self._buckets.sort(self._task.rows[split]).values():
            yield next(self._batches(bucket))[1]

    def per_example(self, program: Any, args: tuple[Any, ...], rows: Any) -> PerExample:
        """Runs the jitted `program(*args, batch, index)` over rows; gives `(slab, rows, ...)`.

        Of the slab, it gives this process's `own_rows`. Zeros fill up values to the shape that
        they would have on rows that are not cropped.
        """
        positions: list[np.ndarray] = []
        parts: list[Any] = []
        for bucket in self._buckets.sort(rows).values():
            for where, batch in self._batches(bucket):
                positions.append(where)
                parts.append(program(*args, batch, np.int32(len(parts))))
                if len(parts) > 1:  # One behind, so that the devices stay busy but never fill up.
                    parts[-2] = jax.tree.map(own_rows, parts[-2])

        def join(whole: Any, *arrays: np.ndarray) -> np.ndarray:
            joined = np.zeros((len(arrays[0]), count_rows(rows), *whole.shape[2:]), whole.dtype)
            for where, array in zip(positions, arrays, strict=True):
                corner: Any = (slice(None), where, *map(slice, array.shape[2:]))
                joined[corner] = array[:, : len(where)]
            return joined

        whole = parts[-1] = jax.tree.map(own_rows, parts[-1])
        if self._task.padding:
            whole = program.eval_shape(*args, take_rows(rows, np.zeros(2, int)), np.int32(0))
        return jax.tree.map(join, whole, *parts)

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


def is_averaged(name: str) -> bool:
    """Whether the mean of this entry of a task's evaluation is a metric."""
    return not name.startswith(("prediction", "_"))


def summarize(task: Task, split: str, values: PerExample, rows: Any) -> dict[str, float]:
    """One member's metrics on one split, named `SPLIT_METRIC` unless the task renames them."""
    with np.errstate(all="ignore"):  # A member on its way to divergence has infinite values.
        metrics: Mapping[str, Any] = {
            name: array.astype(np.float64).mean()
            for name, array in values.items()
            if is_averaged(name)
        }
        if task.summarize:
            metrics = {**metrics, **task.summarize(values, rows)}
    named = {f"{split}_{name}": float(value) for name, value in metrics.items()}
    return {task.renames.get(name, name): value for name, value in named.items()}


def _shapes(bucket: Bucket) -> str:
    return str(jax.tree.map(lambda leaf: leaf.shape[1:], bucket.rows))
