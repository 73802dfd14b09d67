"""The top of a kernel's spectrum, found from products alone, and a target's share in each mode."""

import math
import numbers
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.linalg
from chex import Array, ArrayTree
from numpy.typing import ArrayLike
from scipy.sparse.linalg import ArpackNoConvergence, LinearOperator, eigsh

from compjax.errors import InputError, blame, require
from compjax.kernels.checks import Floats, floats, is_traced
from compjax.kernels.empirical.network import ApplyFn
from compjax.kernels.empirical.ntk import ntk_vector_product
from compjax.kernels.fits.spectrum import as_matrix
from compjax.kernels.precision import DOUBLE, SINGLE, float64, on_host, rounding
from compjax.tasks.rows import as_rows, count_rows

_Product = Callable[[np.ndarray], np.ndarray]

_MOST_RESTARTS = 300


class Modes(NamedTuple):
    """A kernel's largest eigenvalues, in falling order, with what belongs to each.

    Where eigenvalues are equal, any rotation of their vectors is as good, so add up their shares.

    Attributes:
        values: `(modes,)`. One that is within rounding of 0, beside the largest, is given as 0.
        vectors: `(modes, N)`, or `(modes, N, O)` for a full kernel. Each has the length 1.
        shares: `(modes,)`: the part of the target's sum of squares along each vector; or None.
    """

    values: Floats
    vectors: Floats
    shares: Floats | None


def kernel_spectrum(
    kernel: Array | Callable[[np.ndarray], ArrayLike],
    y: Array | None = None,
    *,
    modes: int = 10,
    shape: int | tuple[int, ...] | None = None,
) -> Modes:
    """The largest eigenvalues of a kernel, their vectors, and the target's share in each.

    It uses Lanczos' method, which keeps a few vectors for each mode and needs only products.

    Args:
        kernel: `(N, N)` or `(N, N, O, O)`; or a function from a NumPy array v to K v. A stored one
            may be traced, as in `fit_regression`.
        y: The target, `(N,)` or `(N, O)`; with `(N, N)`, its columns' shares are pooled. Give
            classes as a one-hot code. It is not centred.
        modes: How many to find.
        shape: Of the arrays that a function takes and gives; by default that of `y`.

    Returns:
        The `values`, `vectors` and `shares`, in float64.

    Raises:
        InputError: If the kernel is not symmetric or not finite, the shapes do not match, or the
            target is all zeros.

    Example:
        >>> import numpy as np
        >>> from compjax.kernels import kernel_spectrum
        >>> top = kernel_spectrum(lambda v: np.arange(100) * v, y=np.ones(100), modes=2)
        >>> top.values.round(6).tolist(), top.shares.round(6).tolist()
        ([99.0, 98.0], [0.01, 0.01])
    """
    targets = [] if y is None else [floats(y, "y")]
    if callable(kernel):
        require(not is_traced(y), "a spectrum from products cannot be traced; call it outside jit")
        require(targets or shape is not None, "give y, or the shape of the function's vectors")
        sizes = targets[0].shape if shape is None else tuple(np.atleast_1d(shape).tolist())
        stored = []
    else:
        stored = [floats(kernel, "the kernel")]
        whole = stored[0].shape
        require(
            len(whole) in (2, 4) and whole == whole[:1] * 2 + whole[2:3] * 2,
            f"the kernel must be (N, N), (N, N, O, O) or a function, not {whole}",
        )
        sizes = whole[1:3]
    size = math.prod(sizes)
    require(
        isinstance(modes, numbers.Integral) and 1 <= modes <= size,
        f"modes must be a whole number from 1 to the kernel's size, {size}, not {modes!r}",
    )
    for target in targets:
        require(
            target.shape[: len(sizes)] == sizes or (target.shape, size) == (sizes[:1], sizes[0]),
            f"y must have the shape {sizes} for this kernel, not {target.shape}",
        )

    def compute(*arrays: np.ndarray) -> list[np.ndarray]:
        product, eps = _function(kernel, sizes) if callable(kernel) else _matrix(arrays[0])
        values, vectors = _top(product, size, modes, eps)
        shares = [_shares(vectors, y.reshape(size, -1)) for y in arrays[len(stored) :]]
        return [values, vectors.reshape(modes, *sizes), *shares]

    shapes = [(modes,), (modes, *sizes), *[(modes,)] * len(targets)]
    values, vectors, *shares = on_host(compute, shapes, *stored, *targets)
    return Modes(values, vectors, shares[0] if shares else None)


def ntk_spectrum(
    apply_fn: ApplyFn,
    params: ArrayTree,
    x: ArrayTree,
    y: Array | None = None,
    *,
    modes: int = 10,
    full: bool = False,
    batch_size: int = 1024,
) -> Modes:
    """`kernel_spectrum` of a model's empirical NTK, in time and memory that are linear in N.

    The products are those of `ntk_vector_product`, in float64. It cannot be traced.

    Args:
        apply_fn: As for `empirical_ntk`.
        params: Likewise.
        x: With N rows.
        y: The target, as for `kernel_spectrum`.
        modes: How many to find.
        full: Keep the O outputs apart. The kernel that is summed over them takes O times as long.
        batch_size: Examples in memory at once.

    Raises:
        InputError: As `kernel_spectrum` and `ntk_vector_product` do.
    """
    require(not is_traced((params, x, y)), "ntk_spectrum cannot be traced; call it outside jit")
    x = as_rows(x, "x")
    shape: tuple[int, ...] = (count_rows(x),)
    if full:
        with blame("apply_fn failed on (params, x)"):
            outputs = jax.tree.leaves(jax.eval_shape(lambda x: apply_fn(params, x), x))
        sizes = [out.size for out in outputs if jax.numpy.issubdtype(out.dtype, np.inexact)]
        shape += (sum(sizes) // shape[0],)

    def product(v: np.ndarray) -> np.ndarray:
        with float64():
            return np.asarray(ntk_vector_product(apply_fn, params, x, x, v, batch_size=batch_size))

    return kernel_spectrum(product, y, modes=modes, shape=shape)


def _matrix(kernel: np.ndarray) -> tuple[_Product, float]:
    """The product with a flat vector, and its relative error."""
    return as_matrix(kernel).astype(float, copy=False).dot, rounding(kernel)


def _function(
    times: Callable[[np.ndarray], ArrayLike], shape: tuple[int, ...]
) -> tuple[_Product, float]:
    """The same for a user's function."""

    def checked(v: np.ndarray) -> np.ndarray:
        failure = f"the kernel's function failed on an array of shape {shape}"
        with blame(failure), jax.default_matmul_precision("highest"):
            result = times(v.reshape(shape).copy())
        require(not is_traced(result), "a spectrum from products cannot be traced; call it outside")
        result = floats(result, "the kernel's product")
        require(result.shape == shape, f"the product must have the shape {shape}: {result.shape}")
        return np.asarray(result).ravel()

    eps = SINGLE if checked(np.ones(shape)).dtype == np.float32 else DOUBLE
    return lambda v: checked(v).astype(float), eps


def _top(product: _Product, size: int, count: int, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues in falling order, and their vectors as rows."""
    rng = np.random.default_rng(0)
    probes = rng.normal(size=(2, size))
    images = np.array([product(probe) for probe in probes])
    scale = np.abs(images).max() or 1.0
    require(
        abs(probes[0] @ images[1] - probes[1] @ images[0]) <= 1e-3 * scipy.linalg.norm(images[0]),
        "the kernel is not symmetric; pass the one between some inputs and themselves",
    )
    if size <= 4 * count + 40:  # Lanczos would take more products than that.
        values, columns = scipy.linalg.eigh([product(unit) for unit in np.eye(size)])
        values, vectors = values[::-1][:count], columns.T[::-1][:count]
    else:
        values, vectors = _lanczos(lambda v: product(v) / scale, rng, size, count, eps)
        values *= scale
    # The sign is arbitrary, so it is fixed.
    signs = np.where(vectors @ probes[0] < 0, -1, 1)[:, None]
    return np.where(np.abs(values) > 8 * eps * np.abs(values).max(), values, 0), vectors * signs


def _lanczos(
    product: _Product, rng: np.random.Generator, size: int, count: int, eps: float
) -> tuple[np.ndarray, np.ndarray]:
    """The same by ARPACK, for a kernel that is scaled to about 1."""

    def beside(known: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        def shifted(v: np.ndarray) -> np.ndarray:
            # ARPACK's tolerance is relative to each eigenvalue, which one of 0 would never meet.
            v = v - known.T @ (known @ v)
            image = product(v) + v
            return image - known.T @ (known @ image)

        operator = LinearOperator((size, size), shifted, dtype=float)
        start = rng.normal(size=size)
        try:
            found = eigsh(operator, count, which="LA", v0=start, tol=eps, maxiter=_MOST_RESTARTS)
        except ArpackNoConvergence as error:
            raise InputError(
                "the eigenvalues are too close together to be told apart; ask for more modes or "
                "for fewer, or store the kernel and use numpy.linalg.eigh"
            ) from error
        return found[0][::-1] - 1, found[1].T[::-1]

    values, vectors = beside(np.empty((0, size)), count)
    # Lanczos can miss copies of a repeated eigenvalue, and a task's symmetries make many.
    while True:
        (value,), missed = beside(vectors, 1)
        if value <= values[-1] + 64 * eps * (1 + values[0]):
            return values, vectors
        place = np.searchsorted(-values, -value)
        values = np.insert(values, place, value)[:-1]
        vectors = np.insert(vectors, place, missed, axis=0)[:-1]


def _shares(vectors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    require(targets.any(), "y is all zeros, so it has no share in any mode")
    targets = targets.astype(float) / np.abs(targets).max()
    return np.square(vectors @ targets).sum(axis=1) / np.square(targets).sum()
