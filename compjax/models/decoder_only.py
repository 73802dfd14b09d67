"""A GPT-2-style Transformer for the tasks from one sequence to another."""

from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp

from compjax.errors import require
from compjax.models.transformer import Transformer
from compjax.ops.decoding import PAD


class DecoderOnly(nn.Module):
    """Reads the source, its end mark and then the answer as one text, as GPT-2 does.

    It maps `{"source": (B, S), "target": (B, T)}` to the answer's logits `(B, T, vocab_size)`.
    The options are those of `Transformer`, and so are the sites, under `body/`. `max_length` is
    that of both sides together.
    """

    vocab_size: int
    max_length: int = 256
    width: int = 64
    depth: int = 2
    heads: int = 4
    mlp_width: int | None = None
    dropout: float = 0.0

    @nn.compact
    def __call__(self, pair: Mapping[str, jax.Array], train: bool = False) -> jax.Array:
        require(
            isinstance(pair, Mapping) and {"source", "target"} <= pair.keys(),
            "decoder_seq2seq takes {'source': ids, 'target': ids}, as tasks such as scan give, "
            f"not {jax.tree.map(jnp.shape, pair)}",
        )
        body = Transformer(
            num_outputs=self.vocab_size,
            vocab_size=self.vocab_size,
            max_length=self.max_length,
            width=self.width,
            depth=self.depth,
            heads=self.heads,
            mlp_width=self.mlp_width,
            readout="all",
            dropout=self.dropout,
            name="body",
        )
        source, target = pair["source"], pair["target"]
        starts = (source != PAD).sum(axis=1, keepdims=True)
        # Each answer moves up against its source, so that no position sees padding.
        place = jnp.arange(source.shape[1] + target.shape[1] - 1)[None]
        taken = jnp.where(place < starts, place, place - starts + source.shape[1])
        tokens = jnp.take_along_axis(jnp.hstack([source, target]), taken, axis=1, mode="clip")
        before = starts - 1 + jnp.arange(target.shape[1])[None]
        return jnp.take_along_axis(body(tokens, train), before[..., None], axis=1)
