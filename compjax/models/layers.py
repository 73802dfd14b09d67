"""What a model's layers reveal when it is traced: exact fan-ins, and the ids it embeds."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from compjax.models.calling import init_variables

_EMBEDDING = re.compile(r"embed|(^|_)(emb|pos|positions?|cls|tokens?|wte|wpe)(_|$)", re.IGNORECASE)
_NOT_A_WEIGHT = re.compile(r"(bias|scale|gain|gamma|beta)$", re.IGNORECASE)


def guess_fan_in(path: str, leaves: Mapping[str, Any]) -> int:
    """The fan-in that a parameter's name, shape and bias imply; 0 if it is not a weight."""
    *parents, name = path.split("/")
    shape = leaves[path].shape
    if len(shape) < 2 or _NOT_A_WEIGHT.search(name):
        return 0
    if _EMBEDDING.search(name):
        return shape[-1]
    bias = leaves.get("/".join((*parents, "bias")))
    if name == "kernel" and len(shape) > 2:
        # A bias has one entry per output, which settles attention and stacked layers alike.
        if bias is not None and bias.shape[-1:] == shape[-1:]:
            return math.prod(shape) // bias.size
        if len(shape) == 3 and parents and parents[-1] in ("query", "key", "value"):
            return shape[0]
    return math.prod(shape[:-1])


def layer_fan_ins(model: nn.Module, x: Any) -> dict[str, int]:
    """The fan-in of each of a model's parameters, by path; 0 for those that are not weights.

    A shape alone can be ambiguous: `(64, 4, 16)` may be a query projection, a 1-D convolution
    or a stack of scanned layers. This traces the model, without computing, and asks each layer.

    Args:
        model: Any Linen module.
        x: A batch of its inputs.

    Returns:
        `{"block_0/mlp/in/kernel": 64, ...}`, to pass to `gamma_init` as `fan_ins`. A sweep uses
        the same values.
    """
    fan_ins = {}

    def visit(layer: nn.Module, inputs: Any) -> None:
        # Seen from inside, a scanned layer's parameters have the shapes of one layer.
        params = nn.unbox(layer.variables.get("params", {}))
        own = {"/".join((*layer.path, n)): p for n, p in params.items() if hasattr(p, "shape")}
        fan_ins.update({path: guess_fan_in(path, own) for path in own})
        kernel = "/".join((*layer.path, "kernel"))
        if isinstance(layer, nn.DenseGeneral):
            fan_ins[kernel] = math.prod(inputs.shape[axis] for axis in np.atleast_1d(layer.axis))
        elif isinstance(layer, nn.Conv | nn.ConvLocal | nn.ConvTranspose):
            channels = inputs.shape[-1] // getattr(layer, "feature_group_count", 1)
            fan_ins[kernel] = int(np.prod(layer.kernel_size)) * channels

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
        result = method(*args, **kwargs)
        if context.method_name == "__call__" and context.module.scope is not None:
            visit(context.module, args[0] if args else kwargs.get("inputs"))
        return result

    with nn.intercept_methods(intercept):
        init_variables(model, jax.random.key(0), x)
