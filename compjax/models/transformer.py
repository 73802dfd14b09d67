"""A Transformer over token ids: post-norm or GPT-2 style.

Shape letters: B batch, L length, Q query positions (L, or only the last), D width,
H heads, C head size.
"""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange

from compjax.errors import require
from compjax.models.activations import ACTIVATIONS, Activation
from compjax.models.parts import Bias, check_options, linear, norm
from compjax.models.sites import Site


class Attention(nn.Module):
    """Multi-head attention of the last Q positions over all L."""

    heads: int
    head_size: int
    bias: Bias | None
    causal: bool

    @nn.compact
    def __call__(self, x_BQD: jax.Array, context_BLD: jax.Array) -> jax.Array:
        def project(x: jax.Array, name: str) -> jax.Array:
            y = linear(x, self.heads * self.head_size, self.bias, name)
            return rearrange(y, "b l (h c) -> b l h c", h=self.heads)

        q_BQHC = project(x_BQD, "query")
        k_BLHC, v_BLHC = project(context_BLD, "key"), project(context_BLD, "value")
        scores = jnp.einsum("bqhc,blhc->bhql", q_BQHC, k_BLHC) * self.head_size**-0.5
        if self.causal:
            queries, length = scores.shape[-2:]
            visible = jnp.tri(queries, length, length - queries, dtype=bool)
            scores = jnp.where(visible[None, None], scores, jnp.finfo(scores.dtype).min)
        weights = Site(name="weights")(jax.nn.softmax(Site(name="scores")(scores)))
        mixed = rearrange(jnp.einsum("bhql,blhc->bqhc", weights, v_BLHC), "b q h c -> b q (h c)")
        return Site(name="output")(linear(mixed, x_BQD.shape[-1], self.bias, "out"))


class FeedForward(nn.Module):
    """The position-wise two-layer MLP."""

    width: int
    activation: Activation
    bias: Bias | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        hidden = ACTIVATIONS[self.activation](linear(x, self.width, self.bias, "in"))
        hidden = Site(name="hidden")(hidden)
        return Site(name="output")(linear(hidden, x.shape[-1], self.bias, "out"))


class Block(nn.Module):
    """Attention and an MLP on a residual stream, computed for the last `queries` positions."""

    heads: int
    head_size: int
    mlp_width: int
    norm: str
    activation: Activation
    bias: Bias | None
    causal: bool
    dropout: float

    @nn.compact
    def __call__(self, h_BLD: jax.Array, queries: int, train: bool) -> jax.Array:
        attend = Attention(self.heads, self.head_size, self.bias, self.causal, name="attention")
        mlp = FeedForward(self.mlp_width, self.activation, self.bias, name="mlp")
        drop = nn.Dropout(self.dropout, deterministic=not train)
        h = h_BLD[:, -queries:]
        if self.norm == "post":
            h = Site(name="middle")(norm(h + drop(attend(h, h_BLD)), "attention_norm"))
            return Site(name="output")(norm(h + drop(mlp(h)), "mlp_norm"))
        normed = norm(h_BLD, "attention_norm")
        context = h_BLD if self.norm == "pre_query" else normed
        h = Site(name="middle")(h + drop(attend(normed[:, -queries:], context)))
        return Site(name="output")(h + drop(mlp(norm(h, "mlp_norm"))))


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
        h = nn.Dropout(self.dropout, deterministic=not train)(Site(name="input")(h))
        for i in range(self.depth):
            block = Block(
                heads=self.heads,
                head_size=self.head_size or self.width // self.heads,
                mlp_width=self.mlp_width or 2 * self.width,
                norm=self.norm,
                activation=self.activation,
                bias=self.bias_init if self.bias else None,
                causal=self.causal,
                dropout=self.dropout,
                name=f"block_{i}",
            )
            only_last = self.readout == "last" and i == self.depth - 1
            h = block(h, 1 if only_last else length, train)
        if self.readout == "last":
            h = h[:, -1]
        h = Site(name="final")(h if self.norm == "post" else norm(h, "final_norm"))
        return Site(name="output")(linear(h, self.num_outputs, self.bias_init, "head"))
