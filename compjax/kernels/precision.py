"""Float64 for the theory, whatever the user's JAX settings and device."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from compjax.errors import InputError, blame, require
from compjax.kernels.network import is_traced

# A NumPy array of float64; inside a JAX transformation, a JAX array of the caller's precision.
Floats = Any


def floats(array: Any, name: str) -> Floats:
    """Numbers as a finite NumPy array that keeps its precision, or as the tracer that they are."""
    if is_traced(array):
        return jnp.asarray(array, jnp.result_type(jnp.asarray(array), float))
    with blame(f"{name} must be an array of numbers"):
        array = np.asarray(array)
        array = array if array.dtype == np.float32 else array.astype(np.float64, copy=False)
    finite = np.isfinite(array)
    if not finite.all():
        where = f" in row {np.argwhere(~finite)[0, 0]}" if array.ndim else ""
        raise InputError(f"{name} holds NaN or infinity{where}; remove or replace it")
    return array


def in_float64(function: Callable[..., Any], *arrays: Any) -> Any:
    """Runs JAX code in float64 and gives NumPy arrays; on traced arrays, just runs it."""
    if not is_traced(arrays):
        no_float64 = jax.default_backend() not in ("cpu", "gpu")
        place = jax.default_device("cpu") if no_float64 else contextlib.nullcontext()
        with jax.core.eval_context(), jax.enable_x64(True), place:
            # Copies, since JAX remembers the precision in which it has seen a NumPy array.
            return jax.device_get(function(*(np.array(array, float) for array in arrays)))
    return function(*arrays)


def on_host(
    function: Callable[..., Sequence[np.ndarray]], shapes: Sequence[tuple[int, ...]], *arrays: Any
) -> list[Floats]:
    """Runs NumPy code, also under `jit` and `vmap`. There a failure gives NaN."""
    if not is_traced(arrays):
        return list(function(*arrays))
    dtype = jnp.result_type(float)
    sent = [jnp.asarray(array) for array in arrays]
    kinds = [array.dtype for array in sent]

    # The callback's thread does not see `jax.enable_x64`, so numbers travel as their bytes.
    def call(*packed: Any) -> list[np.ndarray]:
        unpacked = [np.array(p).view(kind)[..., 0] for p, kind in zip(packed, kinds, strict=True)]
        try:
            require(all(np.isfinite(array).all() for array in unpacked), "not finite")
            results = function(*unpacked)
        except InputError:
            results = [np.full(shape, np.nan) for shape in shapes]
        return [np.array(result, dtype, order="C")[..., None].view(np.uint8) for result in results]

    wanted = [jax.ShapeDtypeStruct((*shape, dtype.itemsize), jnp.uint8) for shape in shapes]
    packed = [jax.lax.bitcast_convert_type(_constant(array), jnp.uint8) for array in sent]
    results = jax.pure_callback(call, wanted, *packed, vmap_method="sequential")
    return [jax.lax.bitcast_convert_type(result, dtype) for result in results]


@jax.custom_jvp
def _constant(array: jax.Array) -> jax.Array:
    return array


@_constant.defjvp
def _refuse(primals: Any, tangents: Any) -> Any:
    # Bytes have no gradient, so without this it would silently be zero.
    raise InputError("the solvers run on the host and have no gradient; use jnp.linalg.solve")
