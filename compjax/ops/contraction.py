"""An einsum that never stores the product of its operands, under any transformation.

A sum such as Σ_l a[i,l,j] · u[i,l,c] · v[l,j,c] is not a matrix product, and XLA would build
the four-axis product before reducing it. Here the sum is unrolled instead, which fuses into one
elementwise loop. It is a primitive, rather than a `custom_vjp`, because its tangents, cotangents
and batched forms are all contractions again: so forward mode and higher derivatives work too.

Broadcasting, multiplying and calling `sum` is no faster, and on a CPU jaxlib 0.10.2 can get it
wrong for a batch of one.
"""

import functools
import operator
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# One string of axis letters per operand, then the result's.
Axes = tuple[str, ...]

MOST_UNROLLED, _TERMS_PER_ITERATION = 24, 10

_contract_p = Primitive("contract")


def contract(subscripts: str, *operands: jax.Array) -> jax.Array:
    """`jnp.einsum(subscripts, *operands)` for operands of one dtype.

    Each letter must occur in at least two of the operands and the result, and at most once in
    each. Only the longest summed axis is spared from memory, so it is meant for one.
    """
    inputs, _, result = subscripts.partition("->")
    return _contract_p.bind(*operands, axes=(*inputs.split(","), result))


def _sizes(operands: Sequence[Any], axes: Axes) -> dict[str, int]:
    pairs = zip(operands, axes[:-1], strict=True)
    return {name: n for x, names in pairs for name, n in zip(names, x.shape, strict=True)}


def _aligned(x: jax.Array, names: str, target: str) -> jax.Array:
    x = x.transpose([names.index(name) for name in target if name in names])
    return jnp.expand_dims(x, [i for i, name in enumerate(target) if name not in names])


def _evaluate(*operands: jax.Array, axes: Axes) -> jax.Array:
    sizes, result = _sizes(operands, axes), axes[-1]
    summed = sorted((name for name in sizes if name not in result), key=lambda name: -sizes[name])
    if not summed or not sizes[summed[0]]:
        return jnp.einsum(f"{','.join(axes[:-1])}->{result}", *operands)
    along, kept = summed[0], "".join(summed[1:]) + result
    count, pairs = sizes[along], list(zip(operands, axes[:-1], strict=True))

    def term(index: Any) -> jax.Array:
        factors = []
        for x, names in pairs:
            if along in names:
                x = jax.lax.dynamic_index_in_dim(
                    x, index, names.index(along), keepdims=False, allow_negative_indices=False
                )
            factors.append(_aligned(x, names.replace(along, ""), kept))
        return functools.reduce(operator.mul, factors)

    def add_terms(iteration: jax.Array, total: jax.Array) -> jax.Array:
        start = first + iteration * _TERMS_PER_ITERATION
        return sum((term(start + i) for i in range(_TERMS_PER_ITERATION)), total)

    # A long sum becomes a loop, so that compile time does not grow with it.
    loops = (count - 1) // _TERMS_PER_ITERATION if count > MOST_UNROLLED else 0
    first = count - loops * _TERMS_PER_ITERATION
    total = functools.reduce(operator.add, map(term, range(first)))
    if loops:
        total = jax.lax.fori_loop(0, loops, add_terms, total)
    return total.sum(tuple(range(len(summed) - 1))) if len(summed) > 1 else total


def _shape(*operands: Any, axes: Axes) -> jax.core.ShapedArray:
    # By tracing an einsum, so that shardings and `shard_map`'s types follow JAX's own rules.
    einsum = functools.partial(jnp.einsum, f"{','.join(axes[:-1])}->{axes[-1]}")
    return jax.make_jaxpr(einsum)(*operands).out_avals[0]


def _jvp(operands: Any, tangents: Any, *, axes: Axes) -> tuple[jax.Array, jax.Array]:
    terms = (
        _contract_p.bind(*operands[:i], tangent, *operands[i + 1 :], axes=axes)
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero)
    )
    return _contract_p.bind(*operands, axes=axes), functools.reduce(operator.add, terms)


def _transpose(cotangent: Any, *operands: Any, axes: Axes) -> list[jax.Array | None]:
    """The linear operand and the result change places."""
    (i,) = (i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    cotangents: list[jax.Array | None] = [None] * len(operands)
    if not isinstance(cotangent, ad.Zero):
        swapped = (*axes[:i], axes[-1], *axes[i + 1 : -1], axes[i])
        cotangents[i] = _contract_p.bind(*operands[:i], cotangent, *operands[i + 1 :], axes=swapped)
    return cotangents


def _batch(operands: Any, dims: Sequence[int | None], *, axes: Axes) -> tuple[jax.Array, int]:
    """Names the new axis where it lies, so that nothing is transposed."""
    new = next(name for name in string.ascii_letters if name not in "".join(axes))
    inputs, result, position = list(axes[:-1]), axes[-1], 0
    for i, dim in enumerate(dims):
        if dim is not None:
            # In the result it goes before the same neighbour, if that is kept; otherwise first.
            position = max(0, result.find(inputs[i][dim : dim + 1])) if dim else 0
            inputs[i] = inputs[i][:dim] + new + inputs[i][dim:]
    result = result[:position] + new + result[position:]
    return _contract_p.bind(*operands, axes=(*inputs, result)), position


_contract_p.def_impl(_evaluate)
_contract_p.def_abstract_eval(_shape)
mlir.register_lowering(_contract_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.primitive_jvps[_contract_p] = _jvp
ad.primitive_transposes[_contract_p] = _transpose
batching.primitive_batchers[_contract_p] = _batch
