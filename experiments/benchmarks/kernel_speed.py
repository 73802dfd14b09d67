"""`empirical_ntk` against a Jacobian contraction, in plain JAX and in `torch.func`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from compjax.kernels import empirical_ntk
from compjax.models import MLP, ConvNet, Transformer
from experiments.benchmarks import measure, torch_kernels
from experiments.benchmarks.measure import ROUNDS, Ratio, gain, milliseconds

_TARGETS = {("MLP 3 × 512", "jax"): "100×"}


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


def kernels(model: nn.Module, x: np.ndarray) -> dict[str, Callable[[], Any]]:
    """The three ways, on the same weights."""
    params = jax.jit(model.init)(jax.random.key(0), x[:1])
    plain = jax.jit(functools.partial(jacobian_contraction, model.apply))
    return {
        "auto": lambda: empirical_ntk(model.apply, params, x, progress=False).block_until_ready(),
        "jax": lambda: plain(params, x).block_until_ready(),
        "torch": torch_kernels.kernel_of(model, params["params"], x, measure.torch_device()),
    }


def figures(rounds: int = ROUNDS) -> Iterator[Ratio]:
    """`auto` is the bare call, with its checks and its trace."""
    for name, (model, x) in cases().items():
        ways = kernels(model, x)
        ours, *others = (np.asarray(way()) for way in ways.values())
        for theirs in others:
            np.testing.assert_allclose(theirs, ours, atol=2e-3 * ours.max())
        times = {"auto": 10 if isinstance(model, MLP) else 1}
        contenders = {n: measure.repeated(way, times.get(n, 1)) for n, way in ways.items()}
        rates = measure.race(contenders, rounds)
        for other, words in (("jax", "a Jacobian contraction"), ("torch", "`torch.func`")):
            yield Ratio(
                f"NTK of {len(x)} inputs, {name}, against {words}",
                milliseconds(rates["auto"]),
                milliseconds(rates[other]),
                gain(rates["auto"], rates[other]),
                _TARGETS.get((name, other), ""),
            )
