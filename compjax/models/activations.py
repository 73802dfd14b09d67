"""Activation functions by name."""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp

Activation = Literal["relu", "gelu", "gelu_tanh", "silu", "tanh", "linear"]


def _gelu(x: jax.Array) -> jax.Array:
    # The exact form. `jax.nn.gelu` reaches it through erfc, which costs a CPU several times more.
    return 0.5 * x * (1 + jax.lax.erf(x * 2**-0.5))


ACTIVATIONS: dict[Activation, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": _gelu,
    "gelu_tanh": jax.nn.gelu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
    "linear": lambda x: x,
}
