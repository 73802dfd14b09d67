"""`Pretrained`: a module with its weights and its tokenizer."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from chex import Array, ArrayTree

from compjax import compiler
from compjax.errors import require, require_known, warn
from compjax.models.calling import compiled
from compjax.models.language import GPT2, Bert
from compjax.pretrained.tokens import Ids, Tokenizer, as_texts, length_batches, padded, rounded

Texts = str | Iterable[str]


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    """What `load` gives. Any instrument takes its `apply_fn` and `params`, and `tokenize(texts)`.

    Attributes:
        name: As it was given to `load`.
        model: The Linen module.
        params: Its `params` collection.
        tokenizer: Its `decode(ids)` gives a row's text.
        max_length: The most tokens of a text: the model's stated limit.
        prompts: An encoder's, by name; `query` and `document` are always among them.
        max_lengths: Any limits that it states for a `query` or a `document` alone.
    """

    name: str
    model: GPT2 | Bert
    params: dict[str, ArrayTree] = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    max_length: int
    prompts: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    max_lengths: Mapping[str, int] = dataclasses.field(default_factory=dict, repr=False)

    @property
    def apply_fn(self) -> Callable[[ArrayTree, Array], Array]:
        """`(params, tokens) -> outputs`: GPT-2's logits, or an encoder's vectors, in float32."""
        return _apply_fn(self.model)

    def replace(
        self, *, params: ArrayTree | None = None, max_length: int | None = None, **options: Any
    ) -> "Pretrained":
        """A copy with other weights, another limit, or options of the module such as `readout`.

        Raises:
            InputError: If the module has no positions for so many tokens.
        """
        limit = self.max_length if max_length is None else max_length
        require(
            0 < limit <= self.model.max_length,
            f"max_length is {limit}, but {self.name} reads 1 to {self.model.max_length} tokens",
        )
        params = self.params if params is None else jax.tree.map(jnp.asarray, params)
        limits = self.max_lengths if max_length is None else {}
        model = self.model.clone(**options)
        return Pretrained(self.name, model, params, self.tokenizer, limit, self.prompts, limits)

    def prompted(self, name: str) -> "Pretrained":
        """A copy that reads each text as a `query`, a `document` or with another of its `prompts`.

        Raises:
            InputError: If it has no prompt of that name.
        """
        require_known(f"prompt of {self.name}:", name, self.prompts)
        tokenizer = self.tokenizer.with_prompt(self.prompts[name])
        limit = self.max_lengths.get(name, self.max_length)
        return dataclasses.replace(self, tokenizer=tokenizer, max_length=limit)

    def tokenize(self, texts: Texts) -> np.ndarray:
        """Token ids `(N, longest)`, padded on the right with −1. It warns of texts that it cuts."""
        return padded(self._rows(texts))

    def embed(self, texts: Texts) -> np.ndarray:
        """An encoder's vectors `(N, E)`, which have length 1 if its similarity is the cosine.

        It warns of texts that it cuts.

        Raises:
            InputError: If this is a language model.
        """
        self.require_kind(Bert, "embedding")
        rows = self._rows(texts)
        found: dict[int, np.ndarray] = {}
        for places, tokens in length_batches(rows, self.max_length):
            found |= dict(zip(places, np.asarray(self.apply_fn(self.params, tokens)), strict=False))
        return np.stack([found[place] for place in range(len(rows))])

    def log_probability(self, contexts: Texts, continuations: Texts) -> np.ndarray:
        """`(N,)`: ln P(continuation | context), summed over its tokens. One of either serves all.

        The two are joined as they are, so the space between words may be in either. A context that
        is too long loses its start, with a warning.

        Raises:
            InputError: If this is an encoder, a text is empty, or the counts differ.
        """
        self.require_kind(GPT2, "a text's probability")
        firsts, seconds = as_texts(contexts, "contexts"), as_texts(continuations, "continuations")
        count = max(len(firsts), len(seconds))
        require(
            {len(firsts), len(seconds)} <= {1, count},
            f"there are {len(firsts)} contexts and {len(seconds)} continuations; give as many "
            "of each",
        )
        firsts, seconds = (texts * (count // len(texts)) for texts in (firsts, seconds))
        firsts, seconds = map(list, zip(*map(_space_moved, firsts, seconds), strict=True))
        starts, ends = self.tokenizer.encode(firsts), self.tokenizer.encode(seconds, marks=False)
        require(
            all(map(len, starts + ends)), "a context or a continuation is empty; give it a word"
        )
        require(
            max(map(len, ends)) < self.max_length,
            f"a continuation must have fewer than {self.max_length} tokens; shorten it",
        )
        rows = [np.r_[start, end] for start, end in zip(starts, ends, strict=True)]
        self._warn(sum(len(row) > self.max_length for row in rows), count)
        return ending_log_probs(self, [r[-self.max_length :] for r in rows], list(map(len, ends)))

    def require_kind(self, kind: type[GPT2 | Bert], job: str) -> None:
        """Raises `InputError` unless the module is of the kind that a job needs."""
        needed = "a language model, such as distilbert/distilgpt2"
        if kind is Bert:
            needed = "an encoder, such as sentence-transformers/all-MiniLM-L6-v2"
        require(isinstance(self.model, kind), f"{job} needs {needed}; {self.name} is none")

    def truncation(self, cut: int, count: int, what: str = "texts") -> list[str]:
        """A note on the texts that were cut, if any were."""
        return [f"{cut:,} of {count:,} {what} were cut to {self.max_length} tokens."] * bool(cut)

    def _rows(self, texts: Texts) -> list[np.ndarray]:
        rows, cut = self.tokenizer.encode_within(as_texts(texts, "texts"), self.max_length)
        self._warn(cut, len(rows))
        return rows

    def _warn(self, cut: int, count: int) -> None:
        for note in self.truncation(cut, count):
            warn(note)


def ending_log_probs(lm: Pretrained, rows: Sequence[Ids], counts: Sequence[int]) -> np.ndarray:
    """`(N,)`: the log-probability of so many last tokens of each row, given those before."""
    totals = np.zeros(len(rows))
    for places, tokens in length_batches(rows, lm.max_length):
        wanted = np.resize(np.take(counts, places), len(tokens))[:, None]
        back = np.arange(rounded(int(wanted.max())))[None]
        at = np.maximum((tokens >= 0).sum(axis=1, keepdims=True) - 2 - back, 0)
        found = np.asarray(_next_log_probs(lm.model, lm.params, tokens, at), np.float64)
        totals[places] = found.sum(axis=1, where=back < wanted)[: len(places)]
    return totals


def _space_moved(context: str, continuation: str) -> tuple[str, str]:
    """A space belongs to the token of the next word. After one alone, any word is unlikely."""
    if context[1:].endswith(" ") and continuation[:1].strip():
        return context[:-1], f" {continuation}"
    return context, continuation


@functools.partial(compiler.jit, static_argnums=0)
def _next_log_probs(model: GPT2, params: ArrayTree, tokens: jax.Array, at: jax.Array) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        logits = model.apply({"params": params}, tokens, at=at)
    following = jnp.take_along_axis(tokens, at + 1, axis=1)
    return -optax.softmax_cross_entropy_with_integer_labels(logits, following)


@functools.cache
def _apply_fn(model: GPT2 | Bert) -> Callable[[ArrayTree, Array], Array]:
    def apply(params: ArrayTree, tokens: jax.Array) -> Array:
        with jax.default_matmul_precision("highest"):
            return model.apply({"params": params}, tokens)

    # One pytree for equal modules, so that instruments compile once for any weights.
    return jax.tree_util.Partial(compiled(apply))
