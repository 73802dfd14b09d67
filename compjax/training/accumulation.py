"""The gradient of a batch from those of its parts, which take turns in memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from compjax.tasks.rows import count_rows, take_rows

# From the model's state, rows and a key to ((loss, new state), gradients).
Gradient = Callable[[Any, Any, jax.Array], tuple[tuple[jax.Array, Any], Any]]


def accumulate(
    gradient: Gradient, params: Any, model_state: Any, batch: Any, key: jax.Array, parts: int
) -> tuple[tuple[jax.Array, Any], Any]:
    """`gradient` of the whole batch: the mean over at most `parts` parts, weighted by their rows.

    Each part has its own key, and sees the model's state as the last one left it.
    """
    rows = count_rows(batch)
    size = -(-rows // parts)
    if size == rows:
        return gradient(model_state, batch, key)

    def add(total: Any, part: tuple[jax.Array, Any]) -> tuple[Any, None]:
        ((loss, state), grads), (index, some) = total, part
        (more_loss, state), more_grads = gradient(state, some, jax.random.fold_in(key, index))
        share = count_rows(some) / rows
        loss, grads = jax.tree.map(
            lambda a, b: a + share * b.astype(a.dtype), (loss, grads), (more_loss, more_grads)
        )
        return ((loss, state), grads), None

    whole = rows // size
    equal = jax.tree.map(lambda x: x[: whole * size].reshape(whole, size, *x.shape[1:]), batch)
    zeros = jax.tree.map(lambda w: jnp.zeros(w.shape, jnp.promote_types(w.dtype, "f")), params)
    total = (jnp.zeros(()), model_state), zeros
    total, _ = jax.lax.scan(add, total, (jnp.arange(whole), equal))
    if rows > whole * size:
        total, _ = add(total, (jnp.int32(whole), take_rows(batch, slice(whole * size, None))))
    return total
