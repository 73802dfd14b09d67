"""Kernels of a finite network: its NTK, and the kernel of its features."""

import functools
import math
from typing import Any, Literal, NamedTuple, get_args, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from compjax.errors import blame, require, unknown
from compjax.kernels.blocks import Method, Tiler, not_finite
from compjax.kernels.independence import check_independence
from compjax.kernels.jacobians import Activations, Jacobians, VectorProducts, push_forward
from compjax.kernels.layerwise import Layerwise
from compjax.kernels.network import ApplyFn, Network, checked_rows, is_traced, row_shapes
from compjax.tasks.rows import count_rows, take_rows

MethodName = Literal["auto", "layerwise", "jacrev", "jacfwd", "vector_products"]
Parts = Literal["layer", "parameter"]

_KEPT = 16  # Networks whose compiled programs are kept.


@overload
def empirical_ntk(
    apply_fn: ApplyFn, params: Any, x1: Any, x2: Any = None, method: MethodName = "auto", *,
    full: bool = False, parts: None = None, memory_gb: float | None = None, progress: bool = True,
) -> jax.Array: ...  # fmt: skip
@overload
def empirical_ntk(
    apply_fn: ApplyFn, params: Any, x1: Any, x2: Any = None, method: MethodName = "auto", *,
    full: bool = False, parts: Parts, memory_gb: float | None = None, progress: bool = True,
) -> dict[str, jax.Array]: ...  # fmt: skip
def empirical_ntk(
    apply_fn: ApplyFn,
    params: Any,
    x1: Any,
    x2: Any = None,
    method: MethodName = "auto",
    *,
    full: bool = False,
    parts: Parts | None = None,
    memory_gb: float | None = None,
    progress: bool = True,
) -> jax.Array | dict[str, jax.Array]:
    """The neural tangent kernel, K[i, j] = Σ_o ⟨∂f_o(x1[i]) / ∂θ, ∂f_o(x2[j]) / ∂θ⟩.

    It works under `jit`, `vmap` and `grad`, but needs none of them: its programs are compiled,
    and kept for the next call with the same `apply_fn` and shapes.

    Args:
        apply_fn: A pure function `(params, x) -> (N,) or (N, O)`, such as `run.apply_fn(member)`.
            Further axes, and the arrays of a tuple or dict, are flattened into O.
        params: Any pytree. θ is its floating-point leaves.
        x1: An array or a pytree of arrays, with N1 rows.
        x2: With N2 rows, whose other axes may differ from those of `x1`; by default `x1`.
        method: All give the same kernel.
            `layerwise` contracts each layer's inputs and output gradients, and forms a
            per-example gradient only for a parameter that has no such factors, such as a bias.
            `auto` does so wherever that is the cheaper way.
            `jacrev` and `jacfwd` contract whole Jacobians.
            `vector_products` takes a column at a time, and holds no Jacobian of a block.
        full: Keep the outputs apart, with `K[i, j, o, p]` for output o of i and p of j.
        parts: Give each `layer`'s or `parameter`'s share, by path. They sum to the kernel.
        memory_gb: For the work, beyond the inputs and the result. By default half of what is
            free, and at most 2 on a CPU.
        progress: Whether a call that takes over three seconds reports on standard error.

    Returns:
        `(N1, N2)`, or `(N1, N2, O, O)` if `full`, in at least float32; a dict of them with `parts`.

    Raises:
        InputError: If inputs or parameters are not finite, the examples of a batch interact, or
            the kernel does not fit in memory.
    """
    if method not in get_args(MethodName):
        raise unknown("method", method, get_args(MethodName))
    if parts not in (None, *get_args(Parts)):
        raise unknown("parts", parts, get_args(Parts))
    network = _with_weights(Network.of(apply_fn, params))
    kernels = _kernels(network, x1, x2, (method, full, parts), memory_gb, progress)
    return dict(zip(_parts(network, parts), kernels, strict=True)) if parts else kernels[0]


def feature_kernel(
    apply_fn: ApplyFn,
    params: Any,
    x1: Any,
    x2: Any = None,
    *,
    site: str | None = None,
    memory_gb: float | None = None,
    progress: bool = True,
) -> jax.Array:
    """`(N1, N2)` inner products of the flattened activations at a named site, or of the outputs.

    The other arguments are those of `empirical_ntk`. With a `site`, `apply_fn` must not be jitted.

    Raises:
        InputError: As `empirical_ntk` does, or if there is no such site.
    """
    network = Network.of(apply_fn, params, site)
    return _kernels(network, x1, x2, ("features", False, None), memory_gb, progress)[0]


def ntk_vector_product(
    apply_fn: ApplyFn, params: Any, x1: Any, x2: Any, v: ArrayLike, *, batch_size: int = 1024
) -> jax.Array:
    """The NTK times a vector, in time linear in N1 + N2 and without storing the kernel.

    Args:
        apply_fn: As for `empirical_ntk`.
        params: Likewise.
        x1: With N1 rows.
        x2: With N2 rows, or None for `x1`.
        v: `(N2,)` for the summed kernel, which takes a pass for each output; or `(N2, O)` for the
            full one, which takes one.
        batch_size: Examples in memory at once.

    Returns:
        `(N1,)` or `(N1, O)`.

    Raises:
        InputError: As `empirical_ntk` does, or if `v` has another shape.
    """
    require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}")
    network = _with_weights(Network.of(apply_fn, params))
    x1, v = checked_rows(x1, "x1"), jnp.asarray(checked_rows(v, "v"))
    x2 = x1 if x2 is None else checked_rows(x2, "x2")
    (network, _, outputs, _), rows = _checked(network, x1, x2), count_rows(x2)
    require(
        v.shape in ((rows,), (rows, outputs)),
        f"v must have the shape {(rows,)} or {(rows, outputs)}, not {v.shape}",
    )

    def batches(x: Any) -> list[Any]:
        return [take_rows(x, slice(i, i + batch_size)) for i in range(0, count_rows(x), batch_size)]

    def times_full(cotangents: jax.Array) -> jax.Array:
        tangents = jax.tree.map(jnp.zeros_like, network.weights)
        for x, part in batches((x2, cotangents)):
            tangents = jax.block_until_ready(_pull(network, x, part, tangents))
        return jnp.concatenate([_push(network, x, tangents) for x in batches(x1)])

    alone = (times_full(jnp.outer(v, np.arange(outputs) == o))[:, o] for o in range(outputs))
    product = times_full(v) if v.ndim == 2 else functools.reduce(jnp.add, alone)
    if not is_traced(product) and not np.isfinite(product).all():
        raise not_finite(network)
    return product


@jax.jit
def _pull(network: Network, x: Any, cotangents: jax.Array, total: Any) -> list[jax.Array]:
    with jax.default_matmul_precision("highest"):
        outputs, pull_back = jax.vjp(lambda weights: network(weights, x), network.weights)
        return jax.tree.map(jnp.add, total, pull_back(cotangents.astype(outputs.dtype))[0])


@jax.jit
def _push(network: Network, x: Any, tangents: list[jax.Array]) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return push_forward(network, x)(tangents)


class _Call(NamedTuple):
    """A checked network and what belongs to it.

    Attributes:
        rows: The shapes of an example on each side, or just once if they agree.
        outputs: O.
        tilers: The compiled programs by their options, shared with earlier calls.
    """

    network: Network
    rows: list[Any]
    outputs: int
    tilers: dict[Any, Tiler]


_RECENT: dict[Any, dict[Any, Tiler]] = {}


def _checked(network: Network, x1: Any, x2: Any) -> _Call:
    sides = {_signature(row_shapes(x)): x for x in (x1, x2)}
    rows = [row_shapes(x) for x in sides.values()]
    network, outputs = network.traced_on(rows)
    key = _signature(network), *sides
    if key not in _RECENT:
        for x in sides.values():
            check_independence(network, x)
    tilers = _RECENT[key] = _RECENT.pop(key, {})
    for old in list(_RECENT)[:-_KEPT]:
        _RECENT.pop(old, None)
    return _Call(network, rows, outputs, tilers)


def _kernels(
    network: Network,
    x1: Any,
    x2: Any,
    options: tuple[str, bool, Parts | None],
    memory_gb: float | None,
    progress: bool,
) -> list[jax.Array]:
    require(
        memory_gb is None or 0 < memory_gb < math.inf, f"memory_gb must be above 0, not {memory_gb}"
    )
    x1, x2 = checked_rows(x1, "x1"), None if x2 is None or x2 is x1 else checked_rows(x2, "x2")
    network, rows, outputs, tilers = _checked(network, x1, x1 if x2 is None else x2)
    if options not in tilers:
        name, full, parts = options
        groups = [[0]] if name == "features" else list(_parts(network, parts).values())
        with blame("apply_fn cannot be differentiated in reverse mode"):
            method = _method(name, network, rows, full, groups)
        tilers[options] = Tiler(method, groups, outputs, full, alike=len(rows) == 1)
    return tilers[options].kernels(network, x1, x2, memory_gb, progress)


def _method(name: str, network: Network, rows: list[Any], full: bool, parts: Any) -> Method:
    if name == "features":
        return Activations()
    if name == "vector_products":
        return VectorProducts(full, parts)
    if name in ("jacrev", "jacfwd"):
        return Jacobians(full, forward=name == "jacfwd")
    return Layerwise(network, rows, full, fastest=name == "auto")


def _parts(network: Network, parts: Parts | None) -> dict[str, list[int]]:
    """The positions of the weights that each part holds."""
    groups: dict[str, list[int]] = {}
    for i, path in enumerate(network.paths):
        name = {None: "", "parameter": path, "layer": path.rpartition("/")[0] or path}[parts]
        groups.setdefault(name, []).append(i)
    return groups


def _with_weights(network: Network) -> Network:
    require(network.weights, "params holds no floating-point array; pass the model's parameters")
    return network


def _signature(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
