"""Triangular attention, forward and backward, against the einsum form in PyTorch and in JAX.

python -m experiments.benchmarks.triangular_speed [--rounds 9]
"""

import argparse
import functools
from typing import Any

import jax
import numpy as np
import torch

from compjax.ops import triangular_attention
from experiments.benchmarks import measure

SHAPES = [(32, 20, 4, 16), (400, 5, 4, 50), (4, 64, 4, 16)]  # (B, N, H, C)
LARGE = (1, 256, 4, 16)


def torch_attention(q: Any, k: Any, v1: Any, v2: Any) -> Any:
    """The equations as einsums."""
    weights = (torch.einsum("bilhc,bljhc->biljh", q, k) * q.shape[-1] ** -0.5).softmax(dim=2)
    return torch.einsum("biljh,biljhc->bijhc", weights, torch.einsum("bilhc,bljhc->biljhc", v1, v2))


def main() -> None:
    """Prints the figures as Markdown."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds

    print(f"{measure.hardware()}; PyTorch {torch.__version__} on the CPU.")
    print(f"Median (range) of {rounds} interleaved rounds.\n")
    print("| (B, N, H, C) | PyTorch, ms | compjax is faster by | JAX einsum is faster by |")
    print("|---|---|---|---|")
    for shape in SHAPES:
        rates = measure.race(_contenders(shape), rounds)
        cells = [measure.spread([1e3 / rate for rate in rates["torch"]])]
        for method in ("tiled", "reference"):
            cells.append(measure.spread(measure.ratios(rates[method], rates["torch"]), 1, "×"))
        print(f"| {shape} | {' | '.join(cells)} |")

    ours, plain = _temporaries("tiled"), _temporaries("reference")
    print(f"\nTemporaries at {LARGE}: {ours / 1e9:.2f} GB; {plain / 1e9:.1f} GB for JAX einsum.")


@functools.partial(jax.jit, static_argnums=0)
def _both_passes(method: Any, cotangent: jax.Array, *arrays: jax.Array) -> Any:
    out, back = jax.vjp(lambda *xs: triangular_attention(*xs, method=method), *arrays)
    return out, back(cotangent)


def _temporaries(method: str) -> int:
    x = jax.ShapeDtypeStruct(_array_shape(LARGE), np.float32)
    memory: Any = _both_passes.lower(method, x, x, x, x, x).compile().memory_analysis()
    return memory.temp_size_in_bytes


def _array_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:2], *shape[1:])


def _contenders(shape: tuple[int, ...]) -> dict[str, measure.Contender]:
    arrays = np.random.default_rng(0).standard_normal((5, *_array_shape(shape)), np.float32)
    on_device = jax.device_put(list(arrays))
    cotangent, *tensors = (torch.tensor(array, requires_grad=True) for array in arrays)

    def in_torch() -> Any:
        out = torch_attention(*tensors)
        return out.detach(), torch.autograd.grad(out, tensors, cotangent.detach())

    def in_jax(method: str) -> Any:
        return jax.block_until_ready(_both_passes(method, *on_device))

    for ours, theirs in zip(*map(jax.tree.leaves, (in_jax("tiled"), in_torch())), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-2)  # All three do the same work.

    def thrice(run: Any, *args: str) -> float:
        for _ in range(3):
            run(*args)
        return 3

    methods = {name: functools.partial(thrice, in_jax, name) for name in ("tiled", "reference")}
    return {"torch": functools.partial(thrice, in_torch), **methods}


if __name__ == "__main__":
    main()
