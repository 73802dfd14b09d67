"""Triangular attention, forward and backward, against the einsum form in PyTorch and in JAX."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch

from compjax.ops import triangular_attention
from experiments.benchmarks import measure, torch_edge
from experiments.benchmarks.measure import ROUNDS, Ratio, gain, milliseconds

TARGETS = {(32, 20, 4, 16): "10×", (400, 5, 4, 50): "5×", (4, 64, 4, 16): "5×"}  # (B, N, H, C)
FOR_THE_KERNEL = (4, 128, 4, 16)


def figures(rounds: int = ROUNDS) -> Iterator[Ratio]:
    """On a GPU, also the Pallas kernel against the faster of XLA's two forms."""
    for shape, target in TARGETS.items():
        rates = _race(shape, ("tiled", "reference", "torch"), rounds)
        for name, words in (("torch", "PyTorch"), ("reference", "JAX's einsum")):
            yield Ratio(
                f"Triangular attention at {shape}, against {words}",
                milliseconds(rates["tiled"]),
                milliseconds(rates[name]),
                gain(rates["tiled"], rates[name]),
                target * (name == "torch" and jax.default_backend() == "cpu"),
            )
    if jax.default_backend() == "gpu":
        yield against_xla(FOR_THE_KERNEL, rounds)


def against_xla(shape: tuple[int, ...], rounds: int) -> Ratio:
    """The Pallas kernel."""
    rates = _race(shape, ("pallas", "tiled", "reference"), rounds)
    best = list(map(max, rates["tiled"], rates["reference"]))
    times = milliseconds(rates["pallas"]), milliseconds(best)
    return Ratio(
        f"The Pallas kernel at {shape}, against XLA", *times, gain(rates["pallas"], best), "3×"
    )


@functools.partial(jax.jit, static_argnums=0)
def _both_passes(method: Any, cotangent: jax.Array, *arrays: jax.Array) -> Any:
    with jax.default_matmul_precision("highest"):
        out, back = jax.vjp(lambda *xs: triangular_attention(*xs, method=method), *arrays)
        return out, back(cotangent)


def _race(shape: tuple[int, ...], ways: tuple[str, ...], rounds: int) -> dict[str, list[float]]:
    arrays = np.random.default_rng(0).standard_normal((5, *shape[:2], *shape[1:]), np.float32)
    on_device, device = jax.device_put(list(arrays)), measure.torch_device()
    cotangent, *tensors = (torch.tensor(x, device=device, requires_grad=True) for x in arrays)

    def run(way: str) -> Any:
        if way != "torch":
            return jax.block_until_ready(_both_passes(way, *on_device))
        out = torch_edge.attention(*tensors)
        gradients = torch.autograd.grad(out, tensors, cotangent.detach())
        if device == "cuda":
            torch.cuda.synchronize()
        return out.detach(), gradients

    first, *others = (jax.tree.leaves(run(way)) for way in ways)
    for other in others:  # All do the same work.
        for ours, theirs in zip(first, other, strict=True):
            theirs = theirs.cpu() if isinstance(theirs, torch.Tensor) else theirs
            np.testing.assert_allclose(ours, theirs, atol=2e-3)
    return measure.race({w: measure.repeated(functools.partial(run, w), 3) for w in ways}, rounds)
