"""A multilayer perceptron."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from compjax.models.activations import ACTIVATIONS, Activation
from compjax.models.parts import check_options
from compjax.models.sites import Site


class MLP(nn.Module):
    """Maps `(B, ...)` features or token ids to `(B, num_outputs)`.

    Sites: `input`, then `pre_0`, `hidden_0`, ... (before and after each activation), `output`.

    Attributes:
        num_outputs: Classes, or regression targets.
        vocab_size: If set, inputs are token ids, embedded to `width` and concatenated.
        width: Units per hidden layer.
        depth: Hidden layers; 0 is a linear model.
        activation: The non-linearity.
        bias: Whether layers have biases.
        batch_norm: Normalise before each activation.
        dropout: Rate after each activation.
    """

    num_outputs: int
    vocab_size: int | None = None
    width: int = 128
    depth: int = 2
    activation: Activation = "relu"
    bias: bool = True
    batch_norm: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_options(self, width=1, depth=0)
        super().__post_init__()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        if self.vocab_size is not None:
            x = nn.Embed(self.vocab_size, self.width, name="tokens")(x)
        h = Site(name="input")(jnp.reshape(x, (len(x), -1)))
        for i in range(self.depth):
            h = nn.Dense(self.width, use_bias=self.bias, name=f"layer_{i}")(h)
            if self.batch_norm:
                h = nn.BatchNorm(not train, momentum=0.9, name=f"norm_{i}")(h)
            h = ACTIVATIONS[self.activation](Site(name=f"pre_{i}")(h))
            h = nn.Dropout(self.dropout, deterministic=not train)(Site(name=f"hidden_{i}")(h))
        return Site(name="output")(nn.Dense(self.num_outputs, use_bias=self.bias, name="head")(h))
