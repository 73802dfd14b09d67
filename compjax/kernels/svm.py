"""The hard-margin support vector machine: libsvm finds the support, and a solve makes it exact."""

import warnings
from typing import Any

import numpy as np
import scipy.optimize

from compjax.errors import InputError, listing, require
from compjax.kernels.precision import on_host
from compjax.kernels.regression import Fit, checked_problem, features_of, weighted_regression

_COST = 1e10
_ITERATIONS = 10**7


class InseparableError(InputError):
    """No function of the kernel has the signs of all labels.

    Attributes:
        rows: The positions of some that are to blame.
        cause: What is wrong with them.
    """

    def __init__(self, rows: Any, cause: str = "") -> None:
        self.rows = np.sort(rows)
        same = "have the same inputs, as far as the kernel can tell, but different labels"
        self.cause = cause or (same if len(rows) == 2 else "conflict under this kernel")
        super().__init__(
            f"the labels are inseparable: rows {listing(self.rows, 8)} {self.cause}; mend them, "
            "add a little to the kernel's diagonal for a soft margin, or use regression"
        )


def fit_svm(kernel: Any, y: Any) -> Fit:
    """The function of least norm, with a free intercept, for which y f ≥ 1 on every training row.

    Gradient descent on the logistic loss tends to it in direction. The kernel may be singular.
    Precision, `jit` and `vmap` are as in `fit_regression`.

    Args:
        kernel: `(N, N)`, positive semi-definite.
        y: `(N,)` labels of ±1, or `(N, D)` for D separate problems.

    Raises:
        InputError: If the labels are not ±1 or cannot be separated, or as `fit_regression` does.
    """
    kernel, y = checked_problem(kernel, y)
    return Fit(*on_host(_solve, (y.shape, y.shape[1:]), kernel, y))


def _solve(kernel: np.ndarray, y: np.ndarray) -> Fit:
    labels = y.reshape(len(y), -1).astype(float)
    require(
        (np.abs(labels) == 1).all() and np.ptp(labels, axis=0).all(),
        "the SVM needs labels of -1 and +1, and some of each; recode them, or use fit_regression",
    )
    # On labels that cannot be separated libsvm would not stop, so that is settled first.
    fitted = weighted_regression(kernel, labels, np.ones(len(y)), 0).predict(kernel)
    doubtful = (labels * fitted).min(axis=0) < 1e-3
    if doubtful.any():
        features = features_of(kernel)
        for column in labels.T[doubtful]:
            _require_separable(features, column)
    fits = [_binary(kernel, column) for column in labels.T]
    coefficients, intercepts = (np.stack(parts, axis=-1) for parts in zip(*fits, strict=True))
    return Fit(coefficients.reshape(y.shape), intercepts.reshape(y.shape[1:]))


def _require_separable(features: np.ndarray, y: np.ndarray) -> None:
    """Looks for a point in the convex hulls of both classes."""
    basis = features / np.linalg.norm(features, axis=0)
    system = np.vstack([basis.T * y, y / len(y), np.ones(len(y))])
    wanted = np.append(np.zeros(len(system) - 1), 1)
    weights, distance = scipy.optimize.nnls(system, wanted, maxiter=100 * len(y))
    if distance < 1e-7:
        raise InseparableError(np.flatnonzero(weights > 1e-6))


def _binary(kernel: np.ndarray, y: np.ndarray) -> Fit:
    from sklearn.exceptions import ConvergenceWarning  # Slow to import.
    from sklearn.svm import SVC

    # libsvm holds kernel values in float32, so what the intercept absorbs is taken out first.
    means = kernel.mean(axis=0, dtype=float)
    centered = kernel - means
    centered -= (means - means.mean())[:, None]
    scale = centered.diagonal().mean()
    centered /= scale
    machine = SVC(C=_COST, kernel="precomputed", tol=1e-6, max_iter=_ITERATIONS, cache_size=500)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        machine.fit(centered, y)
    del centered

    support, rough = machine.support_, np.zeros(len(y))
    rough[support] = machine.dual_coef_[0] / scale
    scores = kernel @ rough
    approximate = Fit(rough, -(scores[y > 0].min() + scores[y < 0].max()) / 2)
    on_margin = weighted_regression(
        kernel[np.ix_(support, support)], y[support], np.ones(len(support)), 0
    )
    exact = Fit(np.zeros(len(y)), on_margin.intercept)
    exact.coefficients[support] = on_margin.coefficients

    # Any α ≥ 0 with Σ α y = 0 bounds the least squared norm from below.
    bound = np.abs(rough).sum() ** 2 / (rough @ scores)
    for fit in (exact, approximate):
        outputs = fit.predict(kernel)
        if (y * outputs).min() > 1 - 1e-3 and fit.coefficients @ outputs < (1 + 1e-3) * bound:
            return fit
    hardest = np.argsort(-np.abs(rough))[:4]
    raise InseparableError(hardest, "lie so close to the other class that the SVM did not converge")
