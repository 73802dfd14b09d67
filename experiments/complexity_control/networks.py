"""The study's own networks: a Transformer with routed experts, and the authors' U-Net.

Shape letters: B batch, L length, D width.
"""

import dataclasses
import math
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from chex import ArrayTree

from compjax.analysis import with_sites
from compjax.models import Site, UNet, from_functions
from compjax.models.blocks import Attention, FeedForward, View
from compjax.models.model import Model
from compjax.models.parts import linear, norm
from compjax.tasks.task import BoundModel, Context, Task

EXPERTS, CHOSEN = 4, 2
_BALANCE = 0.01
# How the authors give each value of a concept: the shape one-hot, the colour as RGB and the size as
# one number. Zeros fill each to three numbers, and do not count in its layer's fan-in.
_CODES = (((1, 0, 0), (0, 1, 0)), ((0.9, 0.1, 0.1), (0.1, 0.1, 0.9)), ((2.6, 0, 0), (1.6, 0, 0)))
_CODE_SIZES = {"concept_0_in": 2, "concept_2_in": 1}


class Experts(nn.Module):
    """Four MLPs, of which a router picks two for each token.

    Sites, each `(B, L, experts)`: `router`, the probabilities, and `gates`, the weights used.
    """

    width: int

    @nn.compact
    def __call__(self, x_BLD: jax.Array) -> jax.Array:
        chances = Site(name="router")(jax.nn.softmax(linear(x_BLD, EXPERTS, None, "route")))
        beaten_by = (chances[..., None, :] > chances[..., None]).sum(axis=-1)
        gates = chances * (beaten_by < CHOSEN)
        gates = Site(name="gates")(gates / gates.sum(axis=-1, keepdims=True))
        # At this size, computing all experts costs less than sorting tokens to them.
        experts = [
            FeedForward(self.width, "gelu", "zeros", name=f"expert_{i}") for i in range(EXPERTS)
        ]
        return jnp.einsum("ebld,ble->bld", jnp.stack([f(x_BLD) for f in experts]), gates)


class ExpertTransformer(nn.Module):
    """Two causal pre-norm blocks with `Experts` for MLPs; token ids `(B, L)` to the last logits."""

    vocab_size: int
    width: int
    heads: int
    mlp_width: int

    @nn.compact
    def __call__(self, tokens_BL: jax.Array) -> jax.Array:
        length = tokens_BL.shape[1]
        h = nn.Embed(self.vocab_size, self.width, name="tokens")(tokens_BL)
        h += nn.Embed(length, self.width, name="positions")(jnp.arange(length)[None])
        for i, queries in enumerate((length, 1)):
            attend = Attention(self.heads, self.width // self.heads, "zeros", name=f"attention_{i}")
            causal = View(jnp.tri(queries, length, length - queries, dtype=bool)[None, None])
            x = norm(h, f"attention_norm_{i}")
            h = h[:, -queries:] + attend(x[:, -queries:], x, causal)
            h += Experts(self.mlp_width, name=f"experts_{i}")(norm(h, f"experts_norm_{i}"))
        final = Site(name="final")(norm(h[:, -1], "final_norm"))
        return linear(final, self.vocab_size, "zeros", "head")


def imbalance(sites: Mapping[str, jax.Array]) -> jax.Array:
    """The load-balancing loss of arXiv 2101.03961, averaged over layers; 1 if all is even."""
    losses = []
    for name in (name for name in sites if name.endswith("/router")):
        shares = (sites[name.replace("router", "gates")] > 0).mean(axis=(0, 1)) / CHOSEN
        losses.append(EXPERTS * shares @ sites[name].mean(axis=(0, 1)))
    return jnp.mean(jnp.stack(losses))


def balanced(task: Task) -> Task:
    """The task, with the routers' `imbalance` added to its loss."""

    def loss(model: BoundModel, batch: ArrayTree, context: Context) -> jax.Array:
        losses, sites = with_sites(task.loss)(model, batch, context)
        return losses + _BALANCE * imbalance(sites)

    return dataclasses.replace(task, loss=loss)


def authors_unet(width: int, depth: int, gamma: float) -> Model:
    """A `UNet` with the authors' codes, whose weights and biases are uniform on ±fan_in ** -γ."""
    unet = UNet(width, depth)

    def coded(x: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return {**x, "concepts": jnp.einsum("bkv,kvd->bkd", x["concepts"], jnp.array(_CODES))}

    def init(key: jax.Array, x: Mapping[str, jax.Array]) -> ArrayTree:
        params = unet.init(key, coded(x))["params"]
        for i, (name, layer) in enumerate(params.items()):
            if "kernel" in layer:
                bound = _CODE_SIZES.get(name, math.prod(layer["kernel"].shape[:-1])) ** -gamma
                keys = jax.random.split(jax.random.fold_in(key, i))
                for own, (kind, w) in zip(keys, layer.items(), strict=True):
                    layer[kind] = jax.random.uniform(own, w.shape, w.dtype, -bound, bound)
        return params

    return from_functions(init, lambda params, x: unet.apply({"params": params}, coded(x)))
