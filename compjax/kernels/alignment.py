"""How alike two kernels are."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from compjax.errors import require
from compjax.kernels.network import is_traced
from compjax.kernels.precision import Floats, floats


def kernel_alignment(first: Any, second: Any, *, center: bool = True) -> Floats:
    """The cosine between two `(N, N)` kernels on the same examples; with `center`, their CKA.

    For the alignment with a task, pass `np.outer(y, y)`. It is a float64, or traced if they are.

    Raises:
        InputError: If the shapes differ, or a kernel is not finite or has nothing to align.
    """
    kernels = [floats(first, "the first kernel"), floats(second, "the second kernel")]
    shape = kernels[0].shape
    require(
        shape == kernels[1].shape == shape[:1] * 2,
        f"both kernels must be (N, N), not {shape} and {kernels[1].shape}",
    )
    xp: Any = jnp if is_traced(kernels) else np
    units = []
    for kernel in kernels:
        kernel = xp.asarray(kernel, float)
        # Scaled first, since a rich network's initial kernel is small enough to underflow.
        kernel = kernel / xp.maximum(xp.abs(kernel).max(), xp.finfo(kernel.dtype).tiny)
        for axis in (0, 1) if center else ():
            kernel = kernel - kernel.mean(axis, keepdims=True)
        norm = xp.sqrt(xp.square(kernel).sum())
        require(
            xp is jnp or norm > 1e-14 * len(kernel),
            "a kernel is the same for all pairs of examples, so it has no alignment; if the "
            "weights are tiny, leave the last bias out of the NTK with parts='parameter'",
        )
        units.append(kernel / norm)
    return (units[0] * units[1]).sum()
