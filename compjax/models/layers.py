"""What a model's layers reveal when it is traced: exact fan-ins, and the ids it embeds."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from compjax.models.calling import init_variables


def layer_fan_ins(model: nn.Module, x: Any) -> dict[str, int]:
    """Fan-ins of the kernels of Linen's dense, attention and convolution layers, by path.

    A shape alone can be ambiguous: `(64, 4, 16)` may be a query projection, a 1-D convolution
    or a stack of scanned layers. This traces the model, without computing, and asks each layer.

    Args:
        model: Any Linen module.
        x: A batch of its inputs.

    Returns:
        `{"block_0/mlp/in/kernel": 64, ...}`, to pass to `gamma_init` as `fan_ins`.
    """
    fan_ins = {}

    def visit(layer: nn.Module, inputs: Any) -> None:
        if isinstance(layer, nn.Dense):
            fan_in = inputs.shape[-1]
        elif isinstance(layer, nn.DenseGeneral):
            fan_in = math.prod(inputs.shape[axis] for axis in np.atleast_1d(layer.axis))
        elif isinstance(layer, nn.Conv | nn.ConvLocal | nn.ConvTranspose):
            channels = inputs.shape[-1] // getattr(layer, "feature_group_count", 1)
            fan_in = int(np.prod(layer.kernel_size)) * channels
        else:
            return
        fan_ins["/".join((*layer.path, "kernel"))] = fan_in

    jax.eval_shape(functools.partial(_visit_layers, model, visit), x)
    return fan_ins


def ids_out_of_range(model: nn.Module, batches: Iterable[Any]) -> list[tuple[str, int, int]]:
    """`(path, id, table size)` for each `nn.Embed` that these batches index out of range.

    Only what feeds the tables is computed; the compiler drops the rest of the model.
    """
    found = []

    def check(path: str, size: int, ids: np.ndarray) -> None:
        outside = ids[(ids < 0) | (ids >= size)]
        if outside.size:
            found.append((path, int(outside[0]), size))

    def visit(layer: nn.Module, ids: Any) -> None:
        if isinstance(layer, nn.Embed):
            path, size = "/".join(layer.path), layer.num_embeddings
            jax.debug.callback(lambda ids: check(path, size, np.asarray(ids)), ids)

    probe = jax.jit(functools.partial(_visit_layers, model, visit))
    for x in batches:
        probe(x)
    jax.effects_barrier()
    return found


def _visit_layers(model: nn.Module, visit: Callable[[nn.Module, Any], None], x: Any) -> None:
    def intercept(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name == "__call__":
            visit(context.module, args[0] if args else kwargs.get("inputs"))
        return method(*args, **kwargs)

    with nn.intercept_methods(intercept):
        init_variables(model, jax.random.key(0), x)
