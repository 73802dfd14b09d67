"""Classifiers of one query edge in a labelled graph: the Edge Transformer and its baseline.

Their input is a dict: `edges` `(B, N, N)` holds labels, with 0 for no edge; `real` `(B, N)` is
False on padding; and `query` `(B, 2)` names the two nodes whose relation is asked for.
"""

import functools
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange

from compjax.errors import require
from compjax.models.edge_layer import Attention, EdgeLayer
from compjax.models.parts import check_options, feed_forward, linear, norm, xavier
from compjax.models.sites import Site
from compjax.models.stack import repeat

Graph = Mapping[str, jax.Array]


class GraphClassifier(nn.Module):
    """What the graph models share. They map a graph to logits `(B, num_outputs)`.

    Sites: `input` (the embedded edges), `final` (what the classifier reads) and `output`; unless
    the layers are scanned, also `state_0`, `state_1`, ... after each.

    Attributes:
        num_outputs: Classes.
        edge_labels: Edge labels, the 0 of no edge included.
        width: Size of a state.
        depth: Applications of a layer. A tied model's parameters do not depend on it, so
            `model.clone(depth=12)` runs trained weights deeper.
        heads: Attention heads.
        tied: Whether all depths share one layer.
        scan: Whether a tied layer runs as a loop, which compiles once but hides its sites.
        dropout: Rate on the residual branches and inside the MLP.
    """

    num_outputs: int
    edge_labels: int
    width: int = 64
    depth: int = 6
    heads: int = 4
    tied: bool = True
    scan: bool = True
    dropout: float = 0.0

    def __post_init__(self) -> None:
        check_options(self, width=1, depth=1, heads=1)
        require(
            self.width % self.heads == 0,
            f"model.width ({self.width}) is not a multiple of model.heads ({self.heads})",
        )
        super().__post_init__()

    @nn.nowrap
    def _embed(self, graph: Graph) -> jax.Array:
        init = nn.initializers.xavier_uniform()
        table = nn.Embed(self.edge_labels, self.width, embedding_init=init, name="edges")
        return Site(name="input")(table(graph["edges"]))

    @nn.nowrap
    def _classify(self, x: jax.Array) -> jax.Array:
        x = Site(name="final")(x)
        hidden = nn.relu(linear(x, x.shape[-1], "uniform", "head_hidden", _PYTORCH_KERNEL))
        logits = linear(hidden, self.num_outputs, "uniform", "head", _PYTORCH_KERNEL)
        return Site(name="output")(logits)


_PYTORCH_KERNEL = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


class EdgeTransformer(GraphClassifier):
    """The Edge Transformer (arXiv 2112.00578), which classifies the query edge's last state.

    Attributes:
        attention: `triangular`, or one of the paper's ablations; see `EdgeAttention`.
    """

    attention: Attention = "triangular"

    @nn.compact
    def __call__(self, graph: Graph, train: bool = False) -> jax.Array:
        layer = functools.partial(EdgeLayer, self.heads, False, self.attention, self.dropout, train)
        x = self._embed(graph)
        x = repeat(layer, x, graph["real"], depth=self.depth, tied=self.tied, scan=self.scan)
        return self._classify(x[jnp.arange(len(x)), *graph["query"].T])


class RelationLayer(nn.Module):
    """A post-norm block over nodes, whose keys and values are shifted by the edge between them."""

    heads: int
    dropout: float
    train: bool

    @nn.compact
    def __call__(
        self, x_BND: jax.Array, key_BNND: jax.Array, value_BNND: jax.Array, real_BN: jax.Array
    ) -> jax.Array:
        def split(y: jax.Array) -> jax.Array:
            return rearrange(y, "... (h c) -> ... h c", h=self.heads)

        width, drop = x_BND.shape[-1], nn.Dropout(self.dropout, deterministic=not self.train)
        q = split(xavier(x_BND, width, "query"))
        k = split(xavier(x_BND, width, "key")[:, None] + key_BNND)
        v = split(xavier(x_BND, width, "value")[:, None] + value_BNND)
        scores = jnp.einsum("bihc,bijhc->bihj", q, k) * q.shape[-1] ** -0.5
        scores = jnp.where(real_BN[:, None, None], scores, jnp.finfo(scores.dtype).min)
        mixed = jnp.einsum("bihj,bijhc->bihc", jax.nn.softmax(scores), v).reshape(x_BND.shape)
        x = norm(x_BND + drop(xavier(mixed, width, "out")), "attention_norm")
        return norm(x + feed_forward(x, drop), "mlp_norm")


class RelationTransformer(GraphClassifier):
    """The paper's relation-aware baseline. Nodes start at zero; it classifies the query's two."""

    @nn.compact
    def __call__(self, graph: Graph, train: bool = False) -> jax.Array:
        edges = self._embed(graph)
        shifts = [xavier(edges, self.width, name) for name in ("edge_key", "edge_value")]
        layer = functools.partial(RelationLayer, self.heads, self.dropout, train)
        x = jnp.zeros_like(edges[:, :, 0])
        x = repeat(
            layer, x, *shifts, graph["real"], depth=self.depth, tied=self.tied, scan=self.scan
        )
        return self._classify(x[jnp.arange(len(x))[:, None], graph["query"]].reshape(len(x), -1))
