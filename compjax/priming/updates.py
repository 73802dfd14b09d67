"""Ignore-topk and its controls: keeping only part of what training changed.

They run on the host, where selecting among millions takes linear time, a tensor at a time.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from compjax.errors import require

SHARE = 0.08  # The paper's.


def ignore_topk(before: Any, after: Any, share: float = SHARE) -> Any:
    """`after`, where the largest changes of each tensor are undone.

    Args:
        before: Any parameter pytree.
        after: The same, once trained.
        share: Of each tensor's entries, rounded to a whole number; it goes by |after − before|.

    Returns:
        A pytree of NumPy arrays.

    Raises:
        InputError: If the trees differ in structure or shapes, or the share is not in [0, 1].
    """
    require(0 <= share <= 1, f"share must be a fraction from 0 to 1, not {share}")
    require(
        jax.tree.map(np.shape, before) == jax.tree.map(np.shape, after),
        "before and after differ in their names or shapes; give two states of one model",
    )
    return _undone(before, after, lambda old, new: _largest(new - old, round(share * old.size)))


def mitigated(before: Any, after: Any, share: float, seed: int) -> Iterator[tuple[str, Any]]:
    """`ignore_topk`; as many random changes undone; and all changes shrunk to the same norm."""
    kept = ignore_topk(before, after, share)
    left = _distance(before, kept)
    yield "ignore_topk", kept
    del kept  # Each is as large as the model.

    generator = np.random.default_rng(seed)

    def anywhere(old: np.ndarray, new: np.ndarray) -> np.ndarray:
        return generator.random(old.shape, np.float32) < share

    yield "random", _undone(before, after, anywhere)

    factor = left / (_distance(before, after) or 1)
    yield "shrunk", _map(lambda old, new: old + factor * (new - old), before, after)


def _largest(change: np.ndarray, count: int) -> np.ndarray:
    if not count:
        return np.zeros(change.shape, bool)
    sizes = np.abs(change).ravel()
    least = np.partition(sizes, -count)[-count]
    chosen = sizes > least
    # Adam's first step moves most weights equally far, so ties are common.
    tied = np.flatnonzero(sizes == least)
    spread = np.linspace(0, len(tied), count - chosen.sum(), endpoint=False).astype(int)
    chosen[tied[spread]] = True
    return chosen.reshape(change.shape)


def _undone(before: Any, after: Any, where: Callable[[np.ndarray, np.ndarray], Any]) -> Any:
    return _map(lambda old, new: np.where(where(old, new), old, new), before, after)


def _distance(first: Any, second: Any) -> float:
    squares = _map(lambda a, b: float(np.square(b - a).sum()), first, second)
    return float(np.sqrt(sum(jax.tree.leaves(squares))))


def _map(function: Callable[[np.ndarray, np.ndarray], Any], first: Any, second: Any) -> Any:
    return jax.tree.map(lambda a, b: function(np.asarray(a), np.asarray(b)), first, second)
