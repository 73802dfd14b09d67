"""Depth: one layer applied again and again, or separate layers."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn

from compjax.models.sites import Site


def repeat(
    make_layer: Callable[..., nn.Module],
    state: Any,
    *constants: Any,
    depth: int,
    tied: bool,
    scan: bool,
) -> Any:
    """Runs `state = layer(state, *constants)` `depth` times, inside an `nn.compact` method.

    A tied layer is named `layer`, and untied ones `layer_0`, `layer_1`, ... With `scan`, a tied
    layer compiles once. Otherwise the state after each step is a site: `state_0`, `state_1`, ...
    """
    if tied and scan:
        loop = nn.scan(
            lambda layer, state, _: (layer(state, *constants), None),
            variable_broadcast="params",
            split_rngs={"params": False, "dropout": True},
            length=depth,
        )
        return loop(make_layer(name="layer"), state, None)[0]
    shared = make_layer(name="layer") if tied else None
    for i in range(depth):
        layer = shared or make_layer(name=f"layer_{i}")
        state = Site(name=f"state_{i}")(layer(state, *constants))
    return state
