"""A tagger that reads rare words by their context, and asks a lexicon what that leaves open."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from compjax.errors import require
from compjax.models.edge_sequence import EdgeTagger
from compjax.ops.decoding import PAD

# Just under half, so that the context wins wherever it is sure.
_MOST_SHARE = 0.45
# A word that occurs once gets one update an epoch, which at the layers' rate would teach nothing.
_LEXICON_GAIN = 40.0


class LexiconEdgeTagger(EdgeTagger, kw_only=True):
    """An `EdgeTagger` for words that training showed only once or twice.

    In training, some words are replaced by words drawn evenly from the vocabulary. A rare word is
    then more often noise than itself, so the layers learn to tag it by its context alone. What
    context cannot tell, such as a verb's name, comes from a lexicon: a table from each word to its
    tags. `tokens` holds the log-probabilities of a mixture of the two, in which the lexicon's share
    is learnt for each tag.

    Attributes:
        tag_sizes: The classes of each tag, which sum to `token_outputs`; by default there is one.
        word_noise: The share of words that are replaced.
        max_distance: Tokens farther apart than this share one relative position.
    """

    tag_sizes: tuple[int, ...] | None = None
    word_noise: float = 0.03
    max_distance: int = 8

    def __post_init__(self) -> None:
        noise = self.word_noise
        require(0 <= noise < 1, f"model.word_noise must be in [0, 1), not {noise}")
        require(
            not self.tag_sizes or sum(self.tag_sizes) == self.token_outputs,
            f"model.tag_sizes must sum to model.token_outputs, {self.token_outputs}",
        )
        super().__post_init__()

    @nn.compact
    def __call__(self, tokens_BN: jax.Array, train: bool = False) -> dict[str, jax.Array]:
        self._check(tokens_BN)
        seen_BN = tokens_BN
        if train and self.word_noise:
            where, which = jax.random.split(self.make_rng("dropout"))
            replaced = jax.random.bernoulli(where, self.word_noise, tokens_BN.shape)
            others = jax.random.randint(which, tokens_BN.shape, PAD + 1, self.vocab_size)
            seen_BN = jnp.where(replaced & (tokens_BN != PAD), others, tokens_BN)
        outputs = self._tag(seen_BN, train)
        if not self.token_outputs:
            return outputs

        # As a vector it is no weight matrix, so it starts at zero under any γ.
        flat = self.param("lexicon", nn.initializers.zeros, (self.vocab_size * self.token_outputs,))
        by_word = self._by_tag(_LEXICON_GAIN * flat.reshape(self.vocab_size, -1)[tokens_BN])
        by_context = self._by_tag(outputs["tokens"])
        sizes = np.array(self.tag_sizes or [self.token_outputs])
        trust = _LEXICON_GAIN * self.param("trust", nn.initializers.zeros, sizes.shape)
        log_share = np.log(_MOST_SHARE) + jnp.repeat(jax.nn.log_sigmoid(trust), sizes)[None, None]
        mixed = jnp.logaddexp(by_word + log_share, by_context + jnp.log1p(-jnp.exp(log_share)))
        return outputs | {"tokens": jnp.where((seen_BN == tokens_BN)[..., None], mixed, by_context)}

    @nn.nowrap
    def _by_tag(self, logits: jax.Array) -> jax.Array:
        tags = jnp.split(logits, np.cumsum(self.tag_sizes or ())[:-1], axis=-1)
        return jnp.concatenate([jax.nn.log_softmax(tag) for tag in tags], axis=-1)
