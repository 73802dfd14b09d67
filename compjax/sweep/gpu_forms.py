"""Stacks of tiny matrix products, such as attention's on short rows, as a GPU takes them fastest.

cuBLAS gives each product of a stack a tile of at least 32 × 32, however little of it is used.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax.extend import core

from compjax import jaxprs

_MOST_TERMS = 1 << 10  # Of one product in the stack. Beyond it a tile is no longer mostly empty.


def in_gpu_forms(function: Callable[..., chex.ArrayTree]) -> Callable[..., chex.ArrayTree]:
    """The same function up to rounding, with its tiny products in full precision."""
    return jaxprs.substituting(function, _faster)


def _faster(eqn: core.JaxprEqn) -> Callable[..., jax.Array] | None:
    if eqn.primitive.name != "dot_general":
        return None
    arrays: list[Any] = [v.aval for v in (*eqn.invars, *eqn.outvars)]
    left, _, result = arrays
    (summed, _), (stacked, _) = numbers = eqn.params["dimension_numbers"]
    terms = math.prod([*result.shape[len(stacked) :], *(left.shape[i] for i in summed)])
    if stacked and terms <= _MOST_TERMS and all(a.dtype == jnp.float32 for a in arrays):
        return functools.partial(_multiply_and_sum, numbers)
    return None


def _multiply_and_sum(
    numbers: jax.lax.DotDimensionNumbers, left: jax.Array, right: jax.Array
) -> jax.Array:
    (left_summed, right_summed), (left_stacked, right_stacked) = numbers
    rows = [i for i in range(left.ndim) if i not in (*left_summed, *left_stacked)]
    columns = [i for i in range(right.ndim) if i not in (*right_summed, *right_stacked)]
    first_row, first_column = len(left_stacked), len(left_stacked) + len(rows)
    first_summed = first_column + len(columns)
    left = left.transpose(*left_stacked, *rows, *left_summed)
    right = right.transpose(*right_stacked, *columns, *right_summed)
    terms = jnp.expand_dims(left, range(first_column, first_summed))
    terms *= jnp.expand_dims(right, range(first_row, first_column))
    # Fused into a softmax that follows, the sum takes many times as long.
    return jax.lax.optimization_barrier(terms.sum(range(first_summed, terms.ndim)))
