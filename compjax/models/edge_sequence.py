"""The Edge Transformer on token sequences: a tagger and an encoder-decoder.

Tokens sit on the diagonal of the edge states, and every edge knows how far apart its ends are.
Shape letters: B batch, N nodes, S source and T target length, D width.
"""

import functools
from collections.abc import Sequence

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp

from compjax.errors import at_least
from compjax.models.edge_layer import Attention, EdgeLayer
from compjax.models.parts import head, word_table
from compjax.models.sequence import EncoderDecoder, Tagger
from compjax.models.sites import Site
from compjax.models.stack import Cache, Stack
from compjax.ops.decoding import PAD


class EdgeStack(Stack, kw_only=True):
    """Edge layers over the nodes of embedded tokens, after any that are already encoded."""

    attention: Attention
    max_distance: int

    @nn.compact
    def __call__(
        self,
        tokens_BTD: jax.Array,
        real_BN: jax.Array,
        train: bool,
        source_BSSD: jax.Array | None = None,
        caches: Sequence[Cache] | None = None,
        position: jax.Array | None = None,
    ) -> jax.Array:
        """The states of all edges; or, for the one token at `position`, see `EdgeAttention`.

        With a source, which has the first S nodes, the rest attend causally.
        """
        reach, init = self.max_distance, nn.initializers.xavier_uniform()
        table = nn.Embed(2 * reach + 3, self.width, embedding_init=init, name="distances")
        first = 0 if source_BSSD is None else source_BSSD.shape[1]
        i, j = jnp.indices(real_BN.shape[1:] * 2)
        newest = None if position is None else first + position
        if newest is None:
            tokens = jnp.pad(tokens_BTD, ((0, 0), (first, 0), (0, 0)))[:, :, None]
        else:
            i, j = (jnp.stack([index[newest], index[:, newest]]) for index in (i, j))
            tokens = tokens_BTD[:, :, None]

        # The table's last two rows are for edges from the source to the target, and back.
        across = [i < first, j < first], [2 * reach + 1, 2 * reach + 2]
        x = table(jnp.select(*across, reach + jnp.clip(j - i, -reach, reach))[None])
        x += (i == j)[None, :, :, None] * tokens
        if source_BSSD is not None and newest is None:
            x = x.at[:, :first, :first].set(source_BSSD)
        layer = functools.partial(EdgeLayer, self.heads, True, self.attention, self.dropout, train)
        causal_from = None if source_BSSD is None else first
        x = Site(name="input")(x)
        return self._repeat(layer, x, real_BN, causal_from, newest, train=train, caches=caches)


class EdgeTagger(Tagger, kw_only=True):
    """The Edge Transformer as a `Tagger`: tokens are read from X[i,i], and pairs from X[i,j].

    Attributes:
        attention: `triangular`, or one of the paper's ablations; see `EdgeAttention`.
        max_distance: Tokens farther apart than this share one relative position.
    """

    attention: Attention = "triangular"
    max_distance: int = 16

    @nn.compact
    def __call__(self, tokens_BN: jax.Array, train: bool = False) -> dict[str, jax.Array]:
        self._check(tokens_BN)
        return self._tag(tokens_BN, train)

    @nn.nowrap
    def _tag(self, tokens_BN: jax.Array, train: bool) -> dict[str, jax.Array]:
        embedded = word_table(self.vocab_size, self.width)(tokens_BN)
        x = _stack(self, "encoder")(embedded, tokens_BN != PAD, train)
        x = Site(name="final")(x)
        return self._outputs(_diagonal(x), head(x, self.pair_outputs, "pair_head"))


class EdgeSeq2Seq(EncoderDecoder, kw_only=True):
    """The Edge Transformer as an `EncoderDecoder`, which needs no cross-attention.

    The decoder's nodes are the source's and then the target's. It starts from the encoder's
    edges between source nodes, and predicts from the diagonal.

    Attributes:
        attention: `triangular`, or one of the paper's ablations; see `EdgeAttention`.
        max_distance: Tokens farther apart than this share one relative position.
    """

    attention: Attention = "triangular"
    max_distance: int = 32

    def setup(self) -> None:
        super().setup()
        self.encoder, self.decoder = _stack(self), _stack(self)
        self.starts = [
            self.param(f"{name}_start", nn.initializers.zeros, (self.width,))
            for name in ("encoder", "decoder")
        ]

    def _encode(self, source_BS: jax.Array, train: bool) -> jax.Array:
        embedded = self.tokens(source_BS).at[:, 0].add(self.starts[0][None])
        return self.encoder(embedded, source_BS != PAD, train)

    def _decode(
        self,
        encoded: jax.Array,
        real_BS: jax.Array,
        previous_BT: jax.Array,
        train: bool,
        caches: Sequence[Cache] | None = None,
        position: jax.Array | None = None,
    ) -> jax.Array:
        sources = real_BS.shape[1]
        positions = jnp.arange(previous_BT.shape[1]) + (0 if position is None else position)
        embedded = self.tokens(previous_BT) + jnp.outer(positions == 0, self.starts[1])[None]
        nodes = sources + len(positions)
        if caches is not None and position is not None:
            nodes = caches[0]["key"].shape[1]
        # Padding at the target's end needs no mask, since nothing before it can see it.
        real_BN = jnp.pad(real_BS, ((0, 0), (0, nodes - sources)), constant_values=True)
        x = self.decoder(embedded, real_BN, train, encoded, caches, position)
        return _diagonal(x)[:, sources:] if position is None else x[:, :1, sources + position]

    def _caches(self, encoded: jax.Array, real_BS: jax.Array, length: int) -> chex.ArrayTree:
        caches = self._empty_caches()
        self._decode(encoded, real_BS, jnp.zeros((len(real_BS), 0), int), False, caches)
        room = (0, 0), (0, length), (0, length), (0, 0), (0, 0)
        return jax.tree.map(lambda edges: jnp.pad(edges, room), caches)


def _stack(model: EdgeTagger | EdgeSeq2Seq, name: str | None = None) -> EdgeStack:
    at_least("model", model, max_distance=1)
    return EdgeStack(
        **model._options(), attention=model.attention, max_distance=model.max_distance, name=name
    )


def _diagonal(x_BNND: jax.Array) -> jax.Array:
    nodes = jnp.arange(x_BNND.shape[1])
    return x_BNND[:, nodes, nodes]
