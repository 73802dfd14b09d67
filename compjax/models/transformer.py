"""A Transformer over token ids `(B, L)`: post-norm or GPT-2 style."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from compjax.errors import require
from compjax.models.activations import Activation
from compjax.models.blocks import Block, View
from compjax.models.parts import Bias, Dropout, check_options, linear, norm
from compjax.models.sites import Site


class Transformer(nn.Module):
    """Maps token ids `(B, L)` to `(B, num_outputs)`, or `(B, L, num_outputs)` by `readout`.

    Sites: `input`; under each `block_i/`: `attention/scores` and `attention/weights`
    `(B, H, Q, L)`, `attention/output`, `middle`, `mlp/hidden`, `mlp/output` and `output`
    `(B, Q, ...)`; then `final` and `output`. Q is L, except in the last block under
    `readout="last"`, which computes only the position that is read. The parameters do not
    depend on `readout`, so `model.clone(readout="all")` shows every position.

    Attributes:
        num_outputs: Classes, or regression targets.
        vocab_size: Rows of the token table.
        max_length: Rows of the learned position table.
        width: Size of the residual stream.
        depth: Blocks.
        heads: Attention heads.
        head_size: Size of a head; by default `width / heads`.
        mlp_width: Hidden units of each MLP; by default `2 * width`.
        norm: `pre` is GPT-2's layout, with a final norm. `post` normalises after each residual
            sum. `pre_query` is `pre` with keys and values read from the raw stream, as in the
            code of arXiv 2501.08537.
        activation: The MLP's non-linearity.
        bias: Whether attention and MLP layers have biases. The output layer always has one.
        bias_init: `zeros`, or PyTorch's `uniform` on ±fan_in ** -0.5.
        causal: Whether a position sees only itself and earlier ones.
        readout: Predict at the `last` position or at `all`.
        dropout: Rate on the embeddings and on each residual branch.
    """

    num_outputs: int
    vocab_size: int
    max_length: int
    width: int = 64
    depth: int = 2
    heads: int = 4
    head_size: int | None = None
    mlp_width: int | None = None
    norm: Literal["pre", "post", "pre_query"] = "pre"
    activation: Activation = "gelu"
    bias: bool = True
    bias_init: Bias = "zeros"
    causal: bool = True
    readout: Literal["last", "all"] = "last"
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_options(self, width=1, depth=1, heads=1, head_size=1, mlp_width=1)
        require(
            self.head_size or self.width % self.heads == 0,
            f"model.width ({self.width}) is not a multiple of model.heads ({self.heads}); "
            "change one, or set model.head_size",
        )
        super().__post_init__()

    @nn.compact
    def __call__(self, tokens_BL: jax.Array, train: bool = False) -> jax.Array:
        require(
            tokens_BL.ndim == 2 and tokens_BL.shape[1] <= self.max_length,
            f"the Transformer takes token ids of shape (batch, at most {self.max_length}), "
            f"not {tokens_BL.shape}; reshape the inputs or raise model.max_length",
        )
        length = tokens_BL.shape[1]
        h = nn.Embed(self.vocab_size, self.width, name="tokens")(tokens_BL)
        h += nn.Embed(self.max_length, self.width, name="positions")(jnp.arange(length)[None])
        h = Dropout(self.dropout, deterministic=not train)(Site(name="input")(h))
        for i in range(self.depth):
            block = Block(
                heads=self.heads,
                head_size=self.head_size or self.width // self.heads,
                mlp_width=self.mlp_width or 2 * self.width,
                layout=self.norm,
                activation=self.activation,
                bias=self.bias_init if self.bias else None,
                dropout=self.dropout,
                train=train,
                name=f"block_{i}",
            )
            queries = 1 if self.readout == "last" and i == self.depth - 1 else length
            visible = jnp.tri(queries, length, length - queries, dtype=bool)[None, None]
            h = block(h, View(visible if self.causal else None), last=queries)
        if self.readout == "last":
            h = h[:, -1]
        h = Site(name="final")(h if self.norm == "post" else norm(h, "final_norm"))
        return Site(name="output")(linear(h, self.num_outputs, self.bias_init, "head"))
