"""Regression with a stored kernel, in float64 on the host."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg

from compjax.errors import require
from compjax.kernels.memory import require_room
from compjax.kernels.network import is_traced
from compjax.kernels.precision import Floats, floats, on_host


class Fit(NamedTuple):
    """The model f(z) = intercept + Σ_i coefficients[i] K(z, z_i).

    Attributes:
        coefficients: `(N,)` or `(N, D)`, like the targets.
        intercept: `()` or `(D,)`.
    """

    coefficients: Floats
    intercept: Floats

    def predict(self, kernel: Any) -> Floats:
        """`(M,)` or `(M, D)`, from the `(M, N)` kernel between new and training inputs."""
        kernel = _against(kernel, len(self.coefficients))
        if is_traced((kernel, self)):
            product = jnp.matmul(kernel, self.coefficients, precision="highest")
            return product + jnp.broadcast_to(self.intercept, product.shape)
        return kernel @ np.asarray(self.coefficients, float) + np.asarray(self.intercept)


def fit_regression(kernel: Any, y: Any, *, ridge: Any = 0.0, intercept: bool = True) -> Fit:
    """Minimises Σ (f(z_i) - y_i)² + ridge ‖f‖²; with no ridge, the best fit of the least norm.

    The kernel may be singular, as with duplicate rows. The solve is in float64, also under `jit`
    and `vmap`; there the result has the caller's precision, and is NaN in place of an error.

    Args:
        kernel: `(N, N)`, positive semi-definite.
        y: `(N,)` or `(N, D)`.
        ridge: 0 or more.
        intercept: Whether there is a free constant. That is not the same as centring y.

    Raises:
        InputError: If an input is not finite, of another shape, or not a kernel.
    """
    kernel, y = checked_problem(kernel, y)

    def solve(kernel: np.ndarray, y: np.ndarray, ridge: np.ndarray) -> Fit:
        return weighted_regression(kernel, y, np.ones(len(y)), checked_ridge(ridge), intercept)

    return Fit(*on_host(solve, (y.shape, y.shape[1:]), kernel, y, floats(ridge, "ridge")))


def gradient_flow(
    kernel: Any, y: Any, test_kernel: Any, times: Any, *, initial: tuple[Any, Any] | None = None
) -> Floats:
    """What a linearised network predicts after a time of gradient flow on the mean squared error.

    The loss is mean((f - y)²), the trainer's, so t is the learning rate times the steps of
    full-batch gradient descent: f_t = f_0 + K* K⁺ (I - exp(-2 t K / N)) (y - f_0). There is no
    free intercept; a network's biases are part of its NTK. Precision is as in `fit_regression`.

    Args:
        kernel: `(N, N)` on the training inputs.
        y: `(N,)`, or `(N, D)` for D separate networks.
        test_kernel: `(M, N)`.
        times: A time or an array of them, 0 or more. Infinity gives the end of training.
        initial: The network's outputs at time 0, on the training and on the test inputs; or zeros.

    Returns:
        `(*times.shape, M)` or `(*times.shape, M, D)`.

    Raises:
        InputError: As `fit_regression` does.
    """
    kernel, y = checked_problem(kernel, y)
    test_kernel = _against(test_kernel, len(y))
    shape = (len(test_kernel), *y.shape[1:])
    before = [floats(f, "initial") for f in initial or (np.zeros(y.shape), np.zeros(shape))]
    require(
        [f.shape for f in before] == [y.shape, shape],
        f"initial must be two arrays, of the shapes {y.shape} and {shape}",
    )
    times = floats((jnp if is_traced(times) else np).minimum(times, 1e30), "times")

    def flow(kernel: Any, y: Any, test_kernel: Any, times: Any, train: Any, test: Any) -> list[Any]:
        require(times.min() >= 0, "times must not be negative")
        values, vectors = _spectrum(kernel.astype(float), _noise(kernel))
        gains = -np.expm1(-2 / len(y) * np.multiply.outer(times, values)) / values
        modes = vectors.T @ (y - train.astype(float)).reshape(len(y), -1)
        change = test_kernel @ vectors @ (gains[..., None] * modes)
        return [test + change.reshape(*times.shape, *shape)]

    return on_host(flow, [(*times.shape, *shape)], kernel, y, test_kernel, times, *before)[0]


def checked_problem(kernel: Any, y: Any) -> tuple[Floats, Floats]:
    """A square kernel and targets that match it."""
    y = floats(y, "y")
    require(
        y.ndim in (1, 2) and y.size and np.shape(kernel) == (len(y), len(y)),
        f"the kernel must be (N, N) and y (N,) or (N, D), not {np.shape(kernel)} and {y.shape}",
    )
    require_room(np.shape(kernel), 8 * 4, "fit_structured, or ntk_vector_product with cg")
    return floats(kernel, "the kernel"), y


def checked_ridge(ridge: Any) -> float:
    """A ridge as a number."""
    require(np.ndim(ridge) == 0 and 0 <= ridge < np.inf, f"ridge must be 0 or more, not {ridge}")
    return float(ridge)


def weighted_regression(
    kernel: np.ndarray, y: np.ndarray, counts: np.ndarray, ridge: float, intercept: bool = True
) -> Fit:
    """`fit_regression`, where each row stands for `counts` equal ones."""
    roots = np.sqrt(counts)
    system = kernel * np.outer(roots, roots)
    noise = _noise(system, kernel.dtype)
    targets = y.reshape(len(y), -1) * roots[:, None]
    unit = roots / np.linalg.norm(roots)
    if intercept:
        # The intercept fits the constant direction. That is projected out, and given an eigenvalue
        # of its own, so that it does not make the system singular.
        image = system @ unit
        image -= (unit @ image + np.trace(system) / len(y)) / 2 * unit
        system -= np.outer(image, unit)
        system -= np.outer(unit, image)
        targets = targets - np.outer(unit, unit @ targets)
    solution = _solve(system, targets, ridge, noise)
    if intercept:
        solution -= np.outer(unit, unit @ solution)
    coefficients = (roots[:, None] * solution).reshape(y.shape)
    offset = np.average(y - kernel @ coefficients, axis=0, weights=counts)
    return Fit(coefficients, offset if intercept else np.zeros_like(offset))


def features_of(kernel: np.ndarray) -> np.ndarray:
    """`(N, rank)` features whose inner products are the kernel."""
    values, vectors = _spectrum(kernel.astype(float), _noise(kernel))
    return vectors * np.sqrt(values)


def _solve(system: np.ndarray, targets: np.ndarray, ridge: float, noise: float) -> np.ndarray:
    """By Cholesky if no eigenvalue is near the noise, since that is far faster."""
    shifted = system.copy()
    shifted.flat[:: len(system) + 1] += ridge
    factor, failed = scipy.linalg.lapack.dpotrf(shifted.T, overwrite_a=True, clean=False)
    # With a norm of 1, LAPACK's estimate is a lower bound on the smallest eigenvalue, or near one.
    if not failed and scipy.linalg.lapack.dpocon(factor, 1.0)[0] > noise:
        return scipy.linalg.cho_solve((factor, False), targets, check_finite=False)
    del shifted, factor
    values, vectors = _spectrum(system, noise)
    return vectors @ (vectors.T @ targets / (values + ridge)[:, None])


def _spectrum(system: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvalues that are not rounding error, and their vectors."""
    values, vectors = scipy.linalg.eigh(system, check_finite=False, driver="evd")
    require(
        values[0] >= -max(1e-3 * values[-1], noise),
        f"the kernel is not positive semi-definite: it has the eigenvalue {values[0]:.3g}; pass "
        "inner products, and not distances",
    )
    # A negative eigenvalue shows how much noise there is, if the dtype does not.
    kept = values > max(noise, -4 * values[0])
    return values[kept], vectors[:, kept]


def _noise(kernel: np.ndarray, dtype: Any = None) -> float:
    """How far rounding can move an eigenvalue. It also checks that the kernel is symmetric."""
    probe = np.cos(np.arange(len(kernel)))
    size = float(np.sqrt(np.einsum("ij,ij->", kernel, kernel, dtype=float)))
    require(
        np.linalg.norm(kernel @ probe - probe @ kernel) <= 1e-4 * size,
        "the kernel is not symmetric; pass the one between the training inputs and themselves",
    )
    return size * max(float(np.finfo(dtype or kernel.dtype).eps), 1e-14)


def _against(kernel: Any, rows: int) -> Floats:
    kernel = floats(kernel, "the test kernel")
    require(
        kernel.ndim == 2 and kernel.shape[1] == rows,
        f"the test kernel needs a column for each training row: (M, {rows}), not {kernel.shape}",
    )
    return kernel
