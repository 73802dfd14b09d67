"""An einsum that never stores the product of its operands, under any transformation.

A sum such as Σ_l a[i,l,j] · u[i,l,c] · v[l,j,c] is not a matrix product, and XLA would build
the four-axis product before reducing it. Here the sum is unrolled instead, which fuses into one
elementwise loop. It is a primitive, rather than a `custom_vjp`, because its tangents, cotangents
and batched forms are all contractions again: so forward mode and higher derivatives work too.

Broadcasting, multiplying and calling `sum` is no faster, and on a CPU jaxlib 0.10.2 can get it
wrong for a batch of one. On a CPU the operands are also laid out so that the loop is vectorised.
A GPU is the other way round: there XLA fuses such a sum, and the unrolled one is slow.
"""

import functools
import math
import operator
import string
from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
from einops import rearrange
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# One string of axis letters per operand, then the result's.
Axes = tuple[str, ...]

MOST_UNROLLED, _TERMS_PER_ITERATION = 24, 10
_LANES = 16  # float32 values in the widest vector of a CPU.

_contract_p = Primitive("contract")


def contract(subscripts: str, *operands: jax.Array) -> jax.Array:
    """`jnp.einsum(subscripts, *operands)` for operands of one dtype.

    Each letter must occur in at least two of the operands and the result, and at most once in
    each. Only the longest summed axis is spared from memory, so it is meant for one.
    """
    inputs, _, result = subscripts.partition("->")
    axes = (*inputs.split(","), result)
    # An einsum would broadcast an axis of size 1, and its cotangent would have the wrong shape.
    sizes = chex.Dimensions(**_sizes(operands, axes))
    chex.assert_shape(operands, [sizes[names] for names in axes[:-1]])
    return _contract_p.bind(*operands, axes=axes)


def _sizes(operands: Sequence[jax.Array], axes: Axes) -> dict[str, int]:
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

    def term(index: jax.Array | int) -> jax.Array:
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


def _evaluate_on_gpu(*operands: jax.Array, axes: Axes) -> jax.Array:
    """With the summed axes first, so that neighbouring threads read neighbours."""
    *inputs, result = axes
    summed = "".join(name for name in _sizes(operands, axes) if name not in result)
    # Without barriers, XLA may store a product that two sums share, or merge their loops.
    pairs = zip(jax.lax.optimization_barrier(operands), inputs, strict=True)
    terms = functools.reduce(operator.mul, (_aligned(*pair, summed + result) for pair in pairs))
    return jax.lax.optimization_barrier(terms.sum(range(len(summed))))


def _evaluate_on_cpu(*operands: jax.Array, axes: Axes) -> jax.Array:
    """A CPU vectorises a loop along the result's last axis, so the operands must end in it too."""
    *inputs, result = axes
    sizes, last = _sizes(operands, axes), result[-1:]
    # An axis that is sharded in its type cannot be split at will.
    sharded = any(any(jax.typeof(x).sharding.spec) for x in operands)
    if sharded or len(sizes) == len(result) or 0 in sizes.values():
        return _evaluate(*operands, axes=axes)
    moved = [names.replace(last, "") + last if last in names else names for names in inputs]
    if moved != inputs and all(last in names for names in inputs):
        return _in_lanes(operands, axes)
    return _apart(list(map(_aligned, operands, inputs, moved)), (*moved, result))


def _in_lanes(operands: Sequence[jax.Array], axes: Axes) -> jax.Array:
    """Makes a last axis, one vector long, from those that all share, such as items and heads."""
    sizes, lanes = _sizes(operands, axes), dict[str, int]()
    shared = [name for name in axes[-1] if all(name in names for names in axes)]
    for name in (shared[-1], *shared[:-1]):
        room = _LANES // math.prod(lanes.values())
        lanes[name] = max(n for n in range(1, room + 1) if sizes[name] % n == 0)
    # An axis that fits whole leaves none of length one behind, for which XLA would make a copy.
    outer = ["".join(n for n in names if sizes[n] != lanes.get(n)) for names in axes]
    lengths = {f"{name}_lane": lanes[name] for name in shared}

    def layouts(i: int) -> tuple[str, str]:
        """For example, `(b b_lane) (i) (h_lane) (c)` and `b i c (b_lane h_lane)`."""
        parts = ([n] * (n in outer[i]) + [f"{n}_lane"] * (n in lanes) for n in axes[i])
        given = " ".join(f"({' '.join(part)})" for part in parts)
        return given, f"{' '.join(outer[i])} ({' '.join(lengths)})"

    laid = [rearrange(x, "->".join(layouts(i)), **lengths) for i, x in enumerate(operands)]
    total = _apart(laid, tuple(names + _unused(axes) for names in outer))
    return rearrange(total, "->".join(layouts(-1)[::-1]), **lengths)


def _apart(operands: Sequence[jax.Array], axes: Axes) -> jax.Array:
    """As a loop of its own. Fused with a reshape or a transpose, it is several times slower."""
    evaluate = functools.partial(_evaluate, axes=axes)
    shape = [_sizes(operands, axes)[name] for name in axes[-1]]
    never = functools.partial(jnp.zeros_like, shape=shape)
    # jaxlib 0.10 drops barriers before it fuses, but does not fuse across a branch.
    always = jax.lax.optimization_barrier(True)
    return jax.lax.cond(always, evaluate, lambda x, *_: never(x), *operands)


def _unused(axes: Axes) -> str:
    return next(name for name in string.ascii_letters if name not in "".join(axes))


def _shape(*operands: jax.core.ShapedArray, axes: Axes) -> jax.core.ShapedArray:
    # By tracing an einsum, so that shardings and `shard_map`'s types follow JAX's own rules.
    einsum = functools.partial(jnp.einsum, f"{','.join(axes[:-1])}->{axes[-1]}")
    return jax.make_jaxpr(einsum)(*operands).out_avals[0]


def _jvp(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], *, axes: Axes
) -> tuple[jax.Array, jax.Array]:
    terms = (
        _contract_p.bind(*operands[:i], tangent, *operands[i + 1 :], axes=axes)
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero)
    )
    return _contract_p.bind(*operands, axes=axes), functools.reduce(operator.add, terms)


def _transpose(
    cotangent: jax.Array | ad.Zero, *operands: jax.Array, axes: Axes
) -> list[jax.Array | None]:
    """The linear operand and the result change places."""
    (i,) = (i for i, x in enumerate(operands) if ad.is_undefined_primal(x))
    cotangents: list[jax.Array | None] = [None] * len(operands)
    if not isinstance(cotangent, ad.Zero):
        swapped = (*axes[:i], axes[-1], *axes[i + 1 : -1], axes[i])
        cotangents[i] = _contract_p.bind(*operands[:i], cotangent, *operands[i + 1 :], axes=swapped)
    return cotangents


def _batch(
    operands: Sequence[jax.Array], dims: Sequence[int | None], *, axes: Axes
) -> tuple[jax.Array, int]:
    """Names the new axis where it lies, so that nothing is transposed."""
    new = _unused(axes)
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
for _where, _form in {None: _evaluate, "cpu": _evaluate_on_cpu, "cuda": _evaluate_on_gpu}.items():
    mlir.register_lowering(_contract_p, mlir.lower_fun(_form, multiple_results=False), _where)
ad.primitive_jvps[_contract_p] = _jvp
ad.primitive_transposes[_contract_p] = _transpose
batching.primitive_batchers[_contract_p] = _batch
