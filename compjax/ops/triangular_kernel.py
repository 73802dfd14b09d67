"""Triangular attention as fused Pallas kernels, which store nothing of size N³.

A program owns one head of a square tile of edges, and loops over the third node. Forward, that is
the pivot, under an online softmax. Backward, weights are recomputed from each edge's largest score
and total. Swapping the ends of every edge swaps q with k and v1 with v2, so one backward kernel
gives all four gradients.

Mixing is a product of three arrays, which no tensor core takes. The scores are as much work, and
are summed in the same float32 way, so that both passes see exactly the same ones.

Shape letters: T the tile's side, C the head size padded to a power of two.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

_TILE_VALUES = 1 << 12  # T × T × C at most: 32 registers for each thread of four warps.
_SIDE = 16


def fused_attention(
    q: jax.Array, k: jax.Array, v1: jax.Array, v2: jax.Array, mask: Any, causal_from: Any
) -> jax.Array:
    """`triangular_attention` on checked float arrays, with a mask of four axes or None."""
    nodes, size = q.shape[1], q.shape[-1]
    channels = pl.next_power_of_2(size)
    gap = -nodes % _side(nodes, channels)
    padding = (0, 0), (0, gap), (0, gap), (0, 0), (0, channels - size)
    arrays = [jnp.pad(x, padding) for x in (q * size**-0.5, k, v1, v2)]
    keep = jnp.ones((1, 1, 1, 1), bool) if mask is None else mask
    keep = jnp.pad(keep, [(0, 0), *((0, gap * (n > 1)) for n in keep.shape[1:])]).astype(jnp.int8)
    sources = jnp.full(1, nodes if causal_from is None else causal_from, jnp.int32)
    return _attend(nodes, *arrays, keep, sources)[:, :nodes, :nodes, :, :size]


def _side(nodes: int, channels: int) -> int:
    side = min(_SIDE, pl.next_power_of_2(nodes))
    while side > 1 and side * side * channels > _TILE_VALUES:
        side //= 2
    return side


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(nodes: int, *arrays: jax.Array) -> jax.Array:
    return _attend_and_save(nodes, *arrays)[0]


def _attend_and_save(nodes: int, *arrays: jax.Array) -> tuple[jax.Array, Any]:
    q = arrays[0]
    per_edge = jax.ShapeDtypeStruct(q.shape[:-1], q.dtype)
    out, largest, total = _launch(_forward, nodes, arrays, [q, per_edge, per_edge])
    return out, (arrays, out, largest, total)


def _attend_back(nodes: int, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    (q, k, v1, v2, keep, sources), out, largest, total = saved
    # With the totals divided out here, the kernel needs only unnormalised weights.
    scaled = cotangent / total[..., None]
    edges = scaled, (scaled * out).sum(axis=-1), largest

    def flipped(*arrays: jax.Array) -> list[jax.Array]:
        return [x.swapaxes(1, 2) for x in arrays]

    dq, dv1 = _launch(_backward, nodes, (q, k, v1, v2, keep, sources, *edges), [q, q])
    mirror = *flipped(k, q, v2, v1), keep.swapaxes(1, 3), sources, *flipped(*edges)
    dk, dv2 = flipped(*_launch(_backward, nodes, mirror, [q, q]))
    return dq, dk, dv1, dv2, None, None


_attend.defvjp(_attend_and_save, _attend_back)


def _forward(
    nodes: int, q: Any, k: Any, v1: Any, v2: Any, keep: Any, sources: Any, *outs: Any
) -> None:
    """The tile is (i, j)."""
    b, h, i, j = _place(outs[0])

    def add_pivot(pivot: jax.Array, sums: Any) -> Any:
        mixed_TTC, largest_TT, total_TT = sums
        scores = (q[b, i, pivot, h][:, None] * k[b, pivot, j, h][None]).sum(axis=2)
        scores = jnp.where(_kept(keep, sources, b, (i, pivot, j)), scores, _lowest(q))
        new_largest = jnp.maximum(largest_TT, scores)
        fade, weights = jnp.exp(largest_TT - new_largest), jnp.exp(scores - new_largest)
        values = v1[b, i, pivot, h][:, None] * v2[b, pivot, j, h][None]
        mixed_TTC = fade[:, :, None] * mixed_TTC + weights[:, :, None] * values
        return mixed_TTC, new_largest, fade * total_TT + weights

    zeros = jnp.zeros(outs[1].shape, q.dtype)
    start = jnp.zeros(outs[0].shape, q.dtype), zeros + _lowest(q), zeros
    mixed, largest, total = jax.lax.fori_loop(0, nodes, add_pivot, start)
    outs[0][...], outs[1][...], outs[2][...] = mixed / total[:, :, None], largest, total


def _backward(
    nodes: int, q: Any, k: Any, v1: Any, v2: Any, keep: Any, sources: Any, *rest: Any
) -> None:
    """The tile is (i, pivot); it gives the gradients of q and v1."""
    cotangent, offset, largest, dq, dv1 = rest
    b, h, i, pivot = _place(dq)
    q_TTC, v1_TTC = q[b, i, pivot, h], v1[b, i, pivot, h]

    def add_end(j: jax.Array, sums: Any) -> Any:
        k_1TC, kept = k[b, pivot, j, h][None], _kept(keep, sources, b, (i, pivot, j))
        scores = jnp.where(kept, (q_TTC * k_1TC).sum(axis=2), _lowest(q))
        # A padded pivot is no part of the largest score, and must not overflow.
        weights = jnp.exp(jnp.minimum(scores - largest[b, i, j, h][:, None], 0))
        pulled = cotangent[b, i, j, h][:, None] * v2[b, pivot, j, h][None]
        dscores = weights * ((pulled * v1_TTC).sum(axis=2) - offset[b, i, j, h][:, None])
        dscores = jnp.where(kept, dscores, 0)
        return sums[0] + dscores[:, :, None] * k_1TC, sums[1] + weights[:, :, None] * pulled

    zeros = jnp.zeros(dq.shape, q.dtype)
    dq[...], dv1[...] = jax.lax.fori_loop(0, nodes, add_end, (zeros, zeros))


def _place(out: Any) -> tuple[jax.Array, jax.Array, Any, Any]:
    """This program's batch item and head, and the two slices of nodes that span its tile."""
    side = out.shape[0]
    b, h, row, column = map(pl.program_id, range(4))
    return b, h, pl.ds(row * side, side), pl.ds(column * side, side)


def _kept(keep: Any, sources: Any, b: jax.Array, triangle: tuple[Any, Any, Any]) -> jax.Array:
    """The masks on a tile. Of (i, pivot, j), two are slices and one is a node."""
    spans = [axis for axis, nodes in enumerate(triangle) if isinstance(nodes, pl.Slice)]
    shape = (triangle[0].size,) * 2
    i, pivot, j = (
        x.start + jax.lax.broadcasted_iota(jnp.int32, shape, spans.index(axis))
        if axis in spans
        else jnp.full(shape, x, jnp.int32)
        for axis, x in enumerate(triangle)
    )
    index = (
        x if n > 1 else pl.ds(0, 1) if axis in spans else 0
        for axis, (x, n) in enumerate(zip(triangle, keep.shape[1:], strict=True))
    )
    given = keep[b if keep.shape[0] > 1 else 0, *index] != 0
    return given & ((pivot < sources[0]) | (pivot <= jnp.maximum(i, j)))


def _lowest(like: Any) -> float:
    return float(jnp.finfo(like.dtype).min)


def _launch(
    kernel: Callable[..., None], nodes: int, arrays: tuple[jax.Array, ...], outs: list[Any]
) -> list[jax.Array]:
    """One program for each item, head and tile. Off CUDA it is interpreted."""
    batch, padded, _, heads, channels = arrays[0].shape
    side = _side(nodes, channels)

    def tile(rank: int) -> pl.BlockSpec:
        block = (None, side, side, None, channels)[:rank]
        return pl.BlockSpec(block, lambda b, h, row, column: (b, row, column, h, 0)[:rank])

    call = functools.partial(
        pl.pallas_call,
        functools.partial(kernel, nodes),
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outs],
        grid=(batch, heads, padded // side, padded // side),
        out_specs=[tile(len(x.shape)) for x in outs],
        name=f"triangular{kernel.__name__}",
    )
    on_cuda = call(compiler_params=triton.CompilerParams(num_warps=4, num_stages=2))
    return jax.lax.platform_dependent(*arrays, cuda=on_cuda, default=call(interpret=True))
