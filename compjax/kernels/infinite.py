"""Kernels of infinitely wide MLPs."""

import functools
import numbers
import warnings
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from compjax.errors import RunWarning, require, unknown
from compjax.kernels.duals import CLOSED_FORMS, QUADRATURE_NODES, Activation, duals
from compjax.kernels.memory import require_room
from compjax.kernels.network import is_traced
from compjax.kernels.precision import Floats, floats, in_float64
from compjax.kernels.salience import EXACT_SLOTS, to_saliences

_AT_ONCE = 2**20  # Values of an activation or a closed form.
_MOST_VARIANCE = 50  # Beyond it, quadrature's nodes are too far apart for a bend of unit width.


class MLPKernels(NamedTuple):
    """The covariance of an infinite MLP's output at initialisation, and its tangent kernel."""

    nngp: Floats
    ntk: Floats


def mlp_kernels(
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    depth: int = 1,
    activation: Activation = "relu",
    sigma_w: ArrayLike = 1.0,
    sigma_b: ArrayLike = 0.0,
) -> MLPKernels:
    """The NNGP and NTK of an infinitely wide MLP with one output, in the NTK parameterisation.

    Every layer, the readout included, is `sigma_w * W @ h / √fan_in + sigma_b * b`, with W and b
    standard normal and trained. From K = T = σ_w² x·x' / d + σ_b², each hidden layer makes
    K ← σ_w² E[φφ] + σ_b² and T ← K + σ_w² E[φ'φ'] T (Jacot, Gabriel and Hongler, 2018).

    Args:
        x1: `(N1, ...)`; each row is flattened.
        x2: `(N2, ...)`; by default `x1`.
        depth: Hidden layers.
        activation: `relu`, `leaky_relu` (slope 0.1), `step`, `rectified_quadratic`, `gaussian`
            (exp(-x²)), `erf` or `linear`, which have closed forms. Any elementwise JAX function,
            or another of the models' names, is integrated numerically, at thousands of times the
            cost; it should be continuous, and smooth except at 0.
        sigma_w: Scale of the weights.
        sigma_b: Scale of the biases.

    Returns:
        Two `(N1, N2)` NumPy arrays of float64. Under `jit`, `vmap` or `grad`, JAX arrays of the
        caller's precision.

    Raises:
        InputError: If the inputs are not finite or do not match, or the kernels are too large.
    """
    _check_depth(depth)
    first = floats(x1, "x1")
    second = first if x2 is None else floats(x2, "x2")
    require(
        first.ndim > 1 and first.shape[1:] == second.shape[1:] and first.size and second.size,
        f"x1 and x2 must be (N1, D) and (N2, D), not {first.shape} and {second.shape}",
    )
    require_room((len(first), len(second)), 8 * 3, "ntk_vector_product of a wide network")
    scales = floats(sigma_w, "sigma_w"), floats(sigma_b, "sigma_b")
    require(not any(s.ndim for s in scales), "sigma_w and sigma_b must be scalars; vmap over them")
    compute = functools.partial(_kernels, depth=depth, activation=activation)
    (nngp, ntk), variance = in_float64(compute, first, second, *scales)
    if not is_traced(ntk):
        remedy = "lower sigma_w, or scale the inputs down"
        require(np.isfinite(ntk).all(), f"the kernels overflow at depth {depth}; {remedy}")
        if activation not in CLOSED_FORMS and variance > _MOST_VARIANCE:
            message = f"quadrature may be inaccurate at a variance of {variance:.3g}; {remedy}"
            warnings.warn(message, RunWarning, stacklevel=2)
    return MLPKernels(nngp, ntk)


def mlp_saliences(
    slots: int,
    depth: int = 1,
    activation: Activation = "relu",
    kernel: Literal["nngp", "ntk"] = "nngp",
) -> np.ndarray:
    """`(C,)` saliences by size of an infinite MLP on concatenated one-hot vectors.

    The network has no biases, and each layer is scaled to keep a variance of 1.

    Args:
        slots: C, at most 24.
        depth: Hidden layers.
        activation: As for `mlp_kernels`.
        kernel: `nngp` for the last hidden layer's features, or `ntk`.

    Raises:
        InputError: If an argument is out of range.
    """
    require(
        slots <= EXACT_SLOTS,
        f"with over {EXACT_SLOTS} slots, large saliences are lost in rounding; use mlp_kernels",
    )
    return to_saliences(mlp_similarities(slots, depth, activation, kernel))


def mlp_similarities(slots: int, depth: int, activation: Activation, kernel: str) -> np.ndarray:
    """`(C + 1,)`: that network's kernel between cells that share 0 to C slots."""
    _check_depth(depth)
    require(slots >= 1, f"there must be at least one slot, not {slots}")
    if kernel not in MLPKernels._fields:
        raise unknown("kernel", kernel, MLPKernels._fields)
    compute = functools.partial(_normalized, activation=activation)
    return getattr(MLPKernels(*in_float64(compute, np.linspace(0, 1, slots + 1), depth)), kernel)


@functools.partial(jax.jit, static_argnames="activation")
def _normalized(cosines: jax.Array, depth: jax.Array, activation: Activation) -> Any:
    dual, derivative = (jax.vmap(f, (None, 0, None)) for f in duals(activation))
    one = jnp.ones(())

    def layer(_: Any, kernels: Any) -> Any:
        cosines, ntk = kernels
        new = dual(one, cosines, one)
        return new / new[-1], (new + derivative(one, cosines, one) * ntk) / new[-1]

    return jax.lax.fori_loop(0, depth.astype(int), layer, (cosines, cosines))


@functools.partial(jax.jit, static_argnames=("depth", "activation"))
def _kernels(
    x1: Any, x2: Any, sigma_w: Any, sigma_b: Any, depth: int, activation: Activation
) -> Any:
    (dual, derivative), gain, floor = duals(activation), sigma_w**2, sigma_b**2
    dtype = jnp.result_type(x1, x2, gain, floor)
    x1, x2 = (x.reshape(len(x), -1).astype(dtype) for x in (x1, x2))

    def variances(x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What a row brings to each hidden layer, `(depth,)`; and its squared length."""
        square = jnp.square(x).mean()
        step = lambda k, _: (gain * dual(k, k, k) + floor, k)  # noqa: E731
        return jax.lax.scan(step, gain * square + floor, length=depth)[1], square

    def pair(product: jax.Array, first: jax.Array, second: jax.Array) -> Any:
        def layer(kernels: Any, own: Any) -> Any:
            covariance = own[0], kernels[0], own[1]
            nngp = gain * dual(*covariance) + floor
            return (nngp, nngp + gain * derivative(*covariance) * kernels[1]), None

        start = gain * product + floor
        return jax.lax.scan(layer, (start, start), (first, second))[0]

    (own1, squares1), (own2, squares2) = (jax.vmap(variances)(x) for x in (x1, x2))
    products = jnp.einsum("af,bf->ab", x1, x2, precision="highest") / x1.shape[1]
    # Equal rows must be exactly parallel, though a long sum's rounding depends on its order.
    bound = (squares1[:, None] + squares2[None]) / 2
    equal = bound - products <= 2 * x1.shape[1] ** 0.5 * jnp.finfo(dtype).eps * bound
    products += jax.lax.stop_gradient(jnp.where(equal, bound - products, 0))
    cost = len(x2) * (1 if activation in CLOSED_FORMS else QUADRATURE_NODES)
    kernels = jax.lax.map(
        jax.checkpoint(lambda row: jax.vmap(pair, (0, None, 0))(row[0], row[1], own2)),
        (products, own1),
        batch_size=max(1, _AT_ONCE // cost),
    )
    return kernels, jnp.vstack([own1, own2]).max(initial=0)


def _check_depth(depth: Any) -> None:
    require(
        isinstance(depth, numbers.Integral) and int(depth) >= 0,
        f"depth must be a whole number of hidden layers, 0 or more, not {depth!r}",
    )
