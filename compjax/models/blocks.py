"""The Transformer block over token states, in its post-norm, pre-norm and T5 layouts.

Shape letters: B batch, L length, Q query positions (L, or only the last), D width,
H heads, C head size.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange

from compjax.models.activations import ACTIVATIONS, Activation
from compjax.models.parts import EPSILON, Bias, Dropout, linear, norm
from compjax.models.sites import Site
from compjax.models.stack import Cache

Layout = Literal["pre", "post", "pre_query", "t5"]


class View(NamedTuple):
    """What queries see of a sequence. Both arrays broadcast to `(B, H, Q, L)`.

    Attributes:
        keep: False where a position is hidden.
        offset: Added to the scores.
        position: When decoding with a cache, that of the one query.
    """

    keep: jax.Array | None = None
    offset: jax.Array | None = None
    position: jax.Array | None = None


class Attention(nn.Module):
    """Multi-head attention of Q positions over L.

    A `cache` is filled with the keys and values. At a view's `position` they come from it
    instead: self-attention first adds its one new token, and cross-attention has no context.
    """

    heads: int
    head_size: int
    bias: Bias | None
    scaled: bool = True

    @nn.compact
    def __call__(
        self,
        x_BQD: jax.Array,
        context_BLD: jax.Array | None,
        view: View,
        cache: Cache | None = None,
    ) -> jax.Array:
        def project(x: jax.Array, name: str, variance: float = 1.0) -> jax.Array:
            init = nn.initializers.variance_scaling(variance, "fan_in", "truncated_normal")
            y = linear(x, self.heads * self.head_size, self.bias, name, init)
            return rearrange(y, "b l (h c) -> b l h c", h=self.heads)

        # Without the scaling of the scores, small queries make up for it at the start.
        q_BQHC = project(x_BQD, "query", 1.0 if self.scaled else 1 / self.head_size)
        cache = {} if cache is None else cache
        if context_BLD is not None:
            for name in ("key", "value"):
                new = project(context_BLD, name)
                whole = view.position is None
                cache[name] = new if whole else cache[name].at[:, view.position].set(new[:, 0])
        scores = jnp.einsum("bqhc,blhc->bhql", q_BQHC, cache["key"])
        if self.scaled:
            scores *= self.head_size**-0.5
        if view.offset is not None:
            scores += view.offset
        if view.keep is not None:
            scores = jnp.where(view.keep, scores, jnp.finfo(scores.dtype).min)
        weights = Site(name="weights")(jax.nn.softmax(Site(name="scores")(scores)))
        mixed = jnp.einsum("bhql,blhc->bqhc", weights, cache["value"])
        mixed = rearrange(mixed, "b q h c -> b q (h c)")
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
    """Self-attention, attention to any `memory`, and an MLP, on a residual stream.

    With `last`, it computes only that many positions at the end.
    """

    heads: int
    head_size: int
    mlp_width: int
    layout: Layout
    activation: Activation
    bias: Bias | None
    dropout: float
    train: bool
    epsilon: float = EPSILON

    @nn.compact
    def __call__(
        self,
        h_BLD: jax.Array,
        view: View,
        memory: tuple[jax.Array, View] | None = None,
        last: int | None = None,
        cache: Cache | None = None,
    ) -> jax.Array:
        drop = Dropout(self.dropout, deterministic=not self.train)
        caches, queries = {} if cache is None else cache, slice(-last if last else None, None)

        def attend(name: str, x: jax.Array, context: jax.Array | None, view: View) -> jax.Array:
            layer = Attention(self.heads, self.head_size, self.bias, self.layout != "t5", name=name)
            return layer(x[:, queries], context, view, caches.setdefault(name, {}))

        def residual(
            name: str, h: jax.Array, branch: Callable[[jax.Array], jax.Array]
        ) -> jax.Array:
            if self.layout == "post":
                return norm(h[:, queries] + drop(branch(h)), f"{name}_norm", self.epsilon)
            normed = norm_of(self.layout, h, f"{name}_norm", self.epsilon)
            return h[:, queries] + drop(branch(normed))

        raw = self.layout == "pre_query"
        h = residual(
            "attention", h_BLD, lambda x: attend("attention", x, h_BLD if raw else x, view)
        )
        if memory is not None:
            context = memory[0] if view.position is None else None
            h = residual("cross", h, lambda x: attend("cross", x, context, memory[1]))
        mlp = FeedForward(self.mlp_width, self.activation, self.bias, name="mlp")
        return Site(name="output")(residual("mlp", Site(name="middle")(h), mlp))


def norm_of(layout: Layout, x: jax.Array, name: str, epsilon: float = EPSILON) -> jax.Array:
    """A layout's own kind of norm."""
    return nn.RMSNorm(name=name)(x) if layout == "t5" else norm(x, name, epsilon)
