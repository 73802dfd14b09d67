"""One layer of the Edge Transformer (arXiv 2112.00578), with the paper's ablations.

States are `(B, N, N, D)`. In einsums `i` and `j` are nodes, `l` the pivot, `h` the head and `c`
its channel.
"""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange

from compjax.errors import require
from compjax.models.parts import feed_forward, norm, xavier
from compjax.ops import triangular_attention
from compjax.ops.contraction import contract

Attention = Literal["triangular", "value_ablation", "score_ablation", "flat"]


class EdgeAttention(nn.Module):
    """Attention between edges. `real_BN` is False on padding; see `triangular_attention`.

    Attributes:
        heads: Attention heads.
        bias: Whether the projections have biases.
        kind: `value_ablation` mixes v1[i,l] alone. `score_ablation` scores q[i,l] · k[i,j].
            `flat` has no triangles: an edge attends to those that share its start or its end.
    """

    heads: int
    bias: bool = False
    kind: Attention = "triangular"

    @nn.compact
    def __call__(
        self, x: jax.Array, real_BN: jax.Array, causal_from: int | None = None
    ) -> jax.Array:
        require(
            causal_from is None or self.kind in ("triangular", "value_ablation"),
            f"{self.kind} attention has no causal form",
        )

        def project(name: str) -> jax.Array:
            y = xavier(x, x.shape[-1], name, self.bias)
            return rearrange(y, "b i j (h c) -> b i j h c", h=self.heads)

        q, k, v1 = project("query"), project("key"), project("value")
        if self.kind == "flat":
            mixed = _flat(q, k, v1, real_BN)
        elif self.kind == "score_ablation":
            weights = _softmax(jnp.einsum("bilhc,bijhc->bijhl", q, k), q.shape[-1], real_BN)
            mixed = contract("bijhl,bilhc,bljhc->bijhc", weights, v1, project("value2"))
        else:
            v2 = project("value2") if self.kind == "triangular" else jnp.ones_like(v1)
            pivots = real_BN[:, None, :, None]
            mixed = triangular_attention(q, k, v1, v2, pivots, causal_from=causal_from)
        return xavier(mixed.reshape(x.shape), x.shape[-1], "out", self.bias)


class EdgeLayer(nn.Module):
    """Attention, then an MLP. Unlike in a pre-norm block, each residual starts after its norm."""

    heads: int
    bias: bool = False
    attention: Attention = "triangular"
    dropout: float = 0.0
    train: bool = False

    @nn.compact
    def __call__(
        self, x: jax.Array, real_BN: jax.Array, causal_from: int | None = None
    ) -> jax.Array:
        attend = EdgeAttention(self.heads, self.bias, self.attention, name="attention")
        drop = nn.Dropout(self.dropout, deterministic=not self.train)
        h = norm(x, "attention_norm")
        h = norm(h + drop(attend(h, real_BN, causal_from)), "mlp_norm")
        return h + feed_forward(h, drop)


def _softmax(scores: jax.Array, head_size: int, keep_BL: jax.Array) -> jax.Array:
    lowest = jnp.finfo(scores.dtype).min
    return jax.nn.softmax(jnp.where(keep_BL[:, None, None, None], scores * head_size**-0.5, lowest))


def _flat(q: jax.Array, k: jax.Array, v: jax.Array, real_BN: jax.Array) -> jax.Array:
    """One softmax over the 2N edges (i, l) and (l, j)."""
    scores = [jnp.einsum(f"bijhc,b{edge}hc->bijhl", q, k) for edge in ("il", "lj")]
    keep = jnp.concatenate([real_BN, real_BN], axis=1)
    leaving, arriving = jnp.split(_softmax(jnp.concatenate(scores, -1), q.shape[-1], keep), 2, -1)
    return jnp.einsum("bijhl,bilhc->bijhc", leaving, v) + jnp.einsum(
        "bijhl,bljhc->bijhc", arriving, v
    )
