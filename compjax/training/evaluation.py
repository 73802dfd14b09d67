"""From a task's per-example values to metrics, in batches of one fixed size."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from compjax.tasks import Task
from compjax.tasks.rows import count_rows, take_rows
from compjax.training.learner import Learner

PerExample = dict[str, np.ndarray]


def batch_size_for(learner: Learner, split: str) -> int:
    """The size of evaluation batches. Splits share it where they can, and with it a program."""
    task = learner.task
    alike = [name for name in task.rows if _shapes(task.rows[name]) == _shapes(task.rows[split])]
    return min(learner.settings.eval.batch_size, max(map(task.size, alike)))


def monitored_rows(rows: Any, most: int | None) -> Any:
    """A fixed random subset of a split, for metrics along training."""
    if most is None or count_rows(rows) <= most:
        return rows
    return take_rows(rows, np.sort(np.random.default_rng(0).choice(count_rows(rows), most, False)))


def per_example(evaluate: Callable[[Any, np.int32], Any], rows: Any, size: int) -> PerExample:
    """Runs `evaluate(batch, index)` over all rows; returns `(slab, rows, ...)` arrays."""
    count = count_rows(rows)
    parts: list[Any] = []
    for index, first in enumerate(range(0, count, size)):
        # The last batch is filled from the start of the split, and the surplus cut off below.
        parts.append(
            evaluate(take_rows(rows, np.arange(first, first + size) % count), np.int32(index))
        )
        if index:  # Fetched one behind, so that the devices stay busy but never fill up.
            parts[-2] = jax.device_get(parts[-2])
    return jax.tree.map(lambda *a: np.concatenate(a, axis=1)[:, :count], *jax.device_get(parts))


def summarize(task: Task, split: str, values: PerExample, rows: Any) -> dict[str, float]:
    """One member's metrics on one split, named `SPLIT_METRIC`."""
    with np.errstate(all="ignore"):  # A member on its way to divergence has infinite values.
        metrics: Mapping[str, Any] = {
            name: array.astype(np.float64).mean()
            for name, array in values.items()
            if not name.startswith(("prediction", "_"))
        }
        if task.summarize:
            metrics = {**metrics, **task.summarize(values, rows)}
    return {f"{split}_{name}": float(value) for name, value in metrics.items()}


def _shapes(rows: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.shape[1:], rows)
