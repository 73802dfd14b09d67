"""`empirical_ntk` against a Jacobian contraction, in plain JAX and in `torch.func`."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import torch

from compjax.kernels import empirical_ntk
from compjax.models import MLP, ConvNet, Transformer
from experiments.benchmarks import torch_kernels
from experiments.benchmarks.measure import Contender, hardware, race, ratios, spread

ROUNDS = 5


def cases() -> dict[str, tuple[nn.Module, np.ndarray]]:
    """Models with one output, and their inputs."""
    rng = np.random.default_rng(0)
    return {
        "MLP 3 × 512": (MLP(1, width=512, depth=3), rng.standard_normal((512, 64), "f")),
        "ConvNet": (ConvNet(1, batch_norm=False), rng.standard_normal((128, 28, 28, 2), "f")),
        "Transformer": (Transformer(1, 50, 16, width=256), rng.integers(50, size=(256, 16))),
    }


def jacobian_contraction(apply_fn: Callable[[Any, Any], Any], params: Any, x: Any) -> jax.Array:
    """Per-example gradients by `vmap`, and one matrix product for each parameter."""
    one = jax.jacrev(lambda params, row: apply_fn(params, row[None])[0])
    parts = jax.tree.leaves(jax.vmap(one, (None, 0))(params, x))
    flat = [part.reshape(len(x), -1) for part in parts]
    return sum(jax.numpy.matmul(j, j.T, precision="highest") for j in flat)  # type: ignore[return-value]


def kernels(model: nn.Module, x: np.ndarray) -> tuple[dict[str, Callable[[], Any]], int]:
    """The three ways, on the same weights; and how many weights there are."""
    params = jax.jit(model.init)(jax.random.key(0), x[:1])
    plain = jax.jit(functools.partial(jacobian_contraction, model.apply))
    ways = {
        "auto": lambda: empirical_ntk(model.apply, params, x, progress=False),
        "jax": lambda: plain(params, x),
        "torch": torch_kernels.kernel_of(model, params["params"], x),
    }
    return ways, sum(w.size for w in jax.tree.leaves(params))


def contender(kernel: Callable[[], Any], repeats: int) -> Contender:
    """Its units are kernels."""
    return lambda: len([np.asarray(kernel()) for _ in range(repeats)])


def main() -> None:
    """Prints the table of `docs/kernels.md`."""
    print(
        f"{hardware()}; PyTorch {torch.__version__}. "
        f"Median (range) of {ROUNDS} interleaved rounds.\n"
    )
    print(
        "| Model | Parameters | Inputs | `auto`, ms | Faster than plain JAX | Than `torch.func` |"
    )
    print("|---|---|---|---|---|---|")
    for name, (model, x) in cases().items():
        ways, size = kernels(model, x)
        ours, *others = (np.asarray(way()) for way in ways.values())
        for other in others:
            np.testing.assert_allclose(other, ours, atol=2e-3 * ours.max())
        rates = race(
            {n: contender(way, 5 if n == "auto" else 1) for n, way in ways.items()}, ROUNDS
        )
        gains = (spread(ratios(rates["auto"], rates[other]), 1, "×") for other in ("jax", "torch"))
        milliseconds = spread([1000 / rate for rate in rates["auto"]])
        print(f"| {name} | {size:,} | {len(x)} | {milliseconds} | {' | '.join(gains)} |")


if __name__ == "__main__":
    main()
