"""What the manifest records of a task's rows, and whether two records are of the same rows."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from compjax.runs.readings import changed
from compjax.tasks import Task
from compjax.tasks.rows import fingerprint

_TOLERANCE = 1e-5  # Of an array's norm. Float32 rounds at 6e-8.


def data_facts(task: Task) -> dict[str, Any]:
    """The `fingerprint`. A sampler's floats vary with the machine, so it also gets `sampled`."""
    if not any(map(callable, task.splits.values())):
        return {"fingerprint": task.fingerprint}
    floats: dict[str, list[float]] = {}

    def without_floats(keys: jax.tree_util.KeyPath, leaf: np.ndarray) -> np.ndarray:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        x = leaf.astype(float).ravel()
        waves = (np.cos(frequency * np.arange(len(x))) for frequency in (0, 1, 2, 3))
        numbers = np.linalg.norm(x), *(x @ wave for wave in waves)
        floats[jax.tree_util.keystr(keys)] = list(map(float, numbers))
        return np.array(leaf.shape)

    ids = {split: np.asarray(own).astype(str) for split, own in task.row_ids.items()}
    exact = fingerprint((jax.tree.map_with_path(without_floats, task.rows), ids))
    sampled = {"exact": exact, "rows": floats, "tolerance": _TOLERANCE}
    return {"fingerprint": task.fingerprint, "sampled": sampled}


def same_data(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Of two sets of a task's facts: bit for bit, or with samplers up to rounding."""
    # Equal ids may stand for other words. A task may also have gained its transcript since.
    if len({ours.get("texts"), theirs.get("texts")} - {None}) > 1:
        return False
    if ours["fingerprint"] == theirs["fingerprint"]:
        return True
    first, second = ours.get("sampled"), theirs.get("sampled")
    if not first or not second or first["exact"] != second["exact"]:
        return False
    return not changed({"rows": first}, {"rows": second})
