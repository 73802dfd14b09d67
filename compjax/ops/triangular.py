"""The Edge Transformer's triangular attention (arXiv 2112.00578).

Shape letters: B batch, N nodes, H heads, C head size. Nodes are `i` and `j`, the pivot is `l`.
"""

from collections.abc import Callable
from typing import Literal

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from compjax import compiler
from compjax.errors import require, require_known
from compjax.ops.contraction import MOST_UNROLLED, contract

Method = Literal["tiled", "reference", "pallas"]
_Masks = tuple[jax.Array | None, jax.Array | None]  # `mask`, with four axes, and `causal_from`.

# Scores per tile: a CPU wants them in cache, an accelerator as many as it can hold.
_CPU_TILE, _ACCELERATOR_TILE = 1 << 18, 1 << 26
# Up to this many nodes the matrix products are too small to be worth a call.
_FEW_NODES = 8


@jax.named_scope("triangular attention")
def triangular_attention(
    q: ArrayLike,
    k: ArrayLike,
    v1: ArrayLike,
    v2: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    causal_from: ArrayLike | None = None,
    method: Method = "tiled",
) -> jax.Array:
    """Updates each edge (i, j) from the pairs of edges (i, l) and (l, j), for every head.

        a[i,l,j] = softmax over l of q[i,l] · k[l,j] / √C
        out[i,j] = Σ_l a[i,l,j] · v1[i,l] ⊙ v2[l,j]

    It composes with `jit`, `vmap` and derivatives of any order, in reverse and forward mode.
    bfloat16 inputs are computed in float32. There is no dropout on `a`.

    Args:
        q: `(B, N, N, H, C)`.
        k: Likewise.
        v1: Likewise.
        v2: Likewise.
        mask: Booleans that broadcast to `(B, N, N, N)`, indexed `[b, i, l, j]`; True keeps. For
            padding it is enough to mask the pivots: `real[:, None, :, None]`. An edge with no
            pivot left averages over all of them.
        causal_from: The number S of source nodes, which may be traced. Edge (i, j) then keeps
            only pivots with `l < S` or `l <= max(i, j)`, without an N³ mask being built.
        method: `tiled` works on a few rows of scores at a time and never stores the
            `(B, N, N, N, H, C)` product. `reference` is the equations as they stand. `pallas` is
            a fused kernel for CUDA, for graphs of about a hundred nodes or more. It has first
            derivatives in reverse mode only, and on other devices it is interpreted, slowly.

    Returns:
        `(B, N, N, H, C)`, of the inputs' dtype.

    Raises:
        InputError: If the shapes differ or are not of that form, the inputs are not floats, or
            the mask is not boolean or does not broadcast.

    Example:
        >>> import jax
        >>> from compjax.ops import triangular_attention
        >>> q, k, v1, v2 = jax.random.normal(jax.random.key(0), (4, 1, 5, 5, 2, 8))
        >>> triangular_attention(q, k, v1, v2).shape
        (1, 5, 5, 2, 8)
    """
    require_known("method", method, _METHODS)
    arrays = [jnp.asarray(x) for x in (q, k, v1, v2)]
    shape, dtype = arrays[0].shape, jnp.result_type(*arrays)
    require(
        all(x.shape == shape for x in arrays) and len(shape) == 5 and shape[1] == shape[2],
        f"q, k, v1 and v2 must share one shape (B, N, N, H, C), not {[x.shape for x in arrays]}",
    )
    require(0 not in shape, f"q, k, v1 and v2 have an empty axis: {shape}")
    require(jnp.issubdtype(dtype, jnp.floating), f"q, k, v1 and v2 must be floats, not {dtype}")
    require(causal_from is None or jnp.ndim(causal_from) == 0, "causal_from must be one number")
    if mask is not None:
        mask = _checked_mask(jnp.asarray(mask), (shape[0], *shape[1:2] * 3))
    wide = (x.astype(jnp.promote_types(dtype, jnp.float32)) for x in arrays)
    return _METHODS[method](*wide, (mask, causal_from)).astype(dtype)


def _checked_mask(mask: jax.Array, full: tuple[int, ...]) -> jax.Array:
    require(mask.dtype == bool, f"mask must be boolean, with True to keep, not {mask.dtype}")
    shape = (1,) * (4 - mask.ndim) + mask.shape
    require(
        len(shape) == 4 and all(n in (1, size) for n, size in zip(shape, full, strict=True)),
        f"a mask of shape {mask.shape} does not broadcast to (B, N, N, N) = {full}; "
        "for padding, pass real[:, None, :, None]",
    )
    return mask.reshape(shape)


def _reference(
    q: jax.Array, k: jax.Array, v1: jax.Array, v2: jax.Array, masks: _Masks
) -> jax.Array:
    scores = jnp.einsum("bilhc,bljhc->biljh", q, k) * q.shape[-1] ** -0.5
    weights = jax.nn.softmax(_masked(scores, masks), axis=2)
    return jnp.einsum("biljh,bilhc,bljhc->bijhc", weights, v1, v2)


def _masked(scores_BNNNH: jax.Array, masks: _Masks) -> jax.Array:
    mask, causal_from = masks
    keep = jnp.ones((1, 1, 1, 1), bool) if mask is None else mask
    chex.assert_rank([scores_BNNNH, keep], [5, 4])
    if causal_from is not None:
        i, pivot, j = jnp.indices(scores_BNNNH.shape[1:4], sparse=True)
        keep &= ((pivot < causal_from) | (pivot <= jnp.maximum(i, j)))[None]
    return jnp.where(keep[..., None], scores_BNNNH, jnp.finfo(scores_BNNNH.dtype).min)


def _at_once(q: jax.Array, k: jax.Array, v1: jax.Array, v2: jax.Array, masks: _Masks) -> jax.Array:
    """One tile in the inputs' own layout, for scores that are not much larger than an input."""
    scores = _masked(contract("bilhc,bljhc->biljh", q, k) * q.shape[-1] ** -0.5, masks)
    # The heads alone are too short a last axis to vectorise along; sharded, they cannot merge.
    merged = scores if jax.typeof(scores).sharding.spec[4] else jax.lax.collapse(scores, 3)
    weights = jax.nn.softmax(merged, axis=2).reshape(scores.shape)
    return contract("biljh,bilhc,bljhc->bijhc", weights, v1, v2)


@compiler.jit
def _tiled(q: jax.Array, k: jax.Array, v1: jax.Array, v2: jax.Array, masks: _Masks) -> jax.Array:
    """`_row` over rows, heads and batch items: vmapped as far as a tile allows, then looped."""
    batch, nodes, _, heads, size = q.shape
    if nodes <= _FEW_NODES or (nodes <= MOST_UNROLLED and nodes < 1.5 * size):
        return _at_once(q, k, v1, v2, masks)
    tile = _CPU_TILE if jax.default_backend() == "cpu" else _ACCELERATOR_TILE
    row = jax.checkpoint(_row)

    def item(b: jax.Array, *arrays_NNHC: jax.Array) -> jax.Array:
        def head(q: jax.Array, k: jax.Array, v1: jax.Array, v2: jax.Array) -> jax.Array:
            def one_row(i: jax.Array, q_NC: jax.Array, v1_NC: jax.Array) -> jax.Array:
                return row(q_NC, k, v1_NC, v2, masks, b, i)

            return _map(one_row, (jnp.arange(nodes), q, v1), at_once=tile // nodes**2)

        return _map(head, arrays_NNHC, at_once=tile // nodes**3, axis=2)

    return _map(item, (jnp.arange(batch), q, k, v1, v2), at_once=tile // (heads * nodes**3))


def _row(
    q_NC: jax.Array,
    k_NNC: jax.Array,
    v1_NC: jax.Array,
    v2_NNC: jax.Array,
    masks: _Masks,
    b: jax.Array,
    i: jax.Array,
) -> jax.Array:
    """The edges that leave node `i` of item `b`, for one head."""
    (nodes, size), (mask, causal_from) = q_NC.shape, masks
    chex.assert_shape(v1_NC, (nodes, size))
    chex.assert_shape([k_NNC, v2_NNC], (nodes, nodes, size))
    scores = jnp.einsum("lc,ljc->lj", q_NC, k_NNC) * size**-0.5
    lowest = jnp.finfo(scores.dtype).min
    if mask is not None:
        keep = mask[b if mask.shape[0] > 1 else 0, i if mask.shape[1] > 1 else 0]
        scores = jnp.where(keep, scores, lowest)
    if causal_from is not None:
        pivot, j = jnp.indices((nodes, nodes), sparse=True)
        scores = jnp.where((pivot < causal_from) | (pivot <= jnp.maximum(i, j)), scores, lowest)
    return contract("lj,lc,ljc->jc", jax.nn.softmax(scores, axis=0), v1_NC, v2_NNC)


def _map(
    function: Callable[..., jax.Array], arrays: tuple[jax.Array, ...], at_once: int, axis: int = 0
) -> jax.Array:
    """Maps over an axis, vmapping about `at_once` entries at a time."""
    length = arrays[0].shape[axis]
    if at_once >= length:
        return jax.vmap(function, axis, axis)(*arrays)
    # A remainder is compiled apart, so a somewhat smaller size that divides the axis is better.
    divisors = (n for n in range(at_once, at_once // 2, -1) if length % n == 0)
    at_once = next(divisors, at_once)
    leading = [jnp.moveaxis(x, axis, 0) for x in arrays]
    mapped = jax.lax.map(
        lambda xs: function(*xs), leading, batch_size=at_once if at_once > 1 else None
    )
    return jnp.moveaxis(mapped, 0, axis)


def _pallas(q: jax.Array, k: jax.Array, v1: jax.Array, v2: jax.Array, masks: _Masks) -> jax.Array:
    from compjax.ops.triangular_kernel import fused_attention  # Pallas is slow to import.

    return fused_attention(q, k, v1, v2, *masks)


_METHODS: dict[str, Callable[..., jax.Array]] = {
    "tiled": _tiled,
    "reference": _reference,
    "pallas": compiler.jit(_pallas),
}
