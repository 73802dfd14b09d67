"""Sentences as labelled graphs: each token has a parent, and tags on itself or on that arc."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from compjax.errors import require
from compjax.ops.decoding import PAD, UNKNOWN
from compjax.tasks.padding import Padding, crop_axis, padded_length
from compjax.tasks.rows import ByRows
from compjax.tasks.targets import accuracy_by_group
from compjax.tasks.task import BoundModel, Context, Task
from compjax.tasks.vocabulary import Vocabulary, Words

# The tag that is read from the edge to a token's parent, and not from the token.
ARC = "arc"

# Tokens, the labels by name, and cases: on the host, and in a step.
_Rows = tuple[np.ndarray, dict[str, np.ndarray], np.ndarray]
_Batch = tuple[jax.Array, dict[str, jax.Array], jax.Array]


class Tagged(NamedTuple):
    """One sentence.

    Attributes:
        tokens: Its words.
        parents: Each token's parent's position, or -1 for none.
        tags: By name, one tag per token.
        case: The number of the group that it is also scored in.
    """

    tokens: Words
    parents: Sequence[int]
    tags: Mapping[str, Words]
    case: int = -1


def tagging_task(
    splits: Mapping[str, Sequence[Tagged]],
    groups: Mapping[str, Sequence[int]] | None = None,
    function_arcs: Callable[[str], bool] | None = None,
    **fields: Any,
) -> Task:
    """A task for the tagger models. A split is `(tokens, labels, case)`.

    `accuracy` counts sentences with every parent and tag right, and `token_accuracy` such tokens.

    Args:
        splits: The sentences.
        groups: Name to case numbers; each adds `accuracy_NAME`.
        function_arcs: Which `ARC` tags `content_accuracy` overlooks, if it is wanted.
        **fields: Of the `Task`.
    """
    tokens = {split: [s.tokens for s in sentences] for split, sentences in splits.items()}
    words = Vocabulary(tokens["train"])
    tags = {
        name: Vocabulary(s.tags[name] for s in splits["train"]) for name in splits["train"][0].tags
    }
    lengths = {split: list(map(len, sentences)) for split, sentences in tokens.items()}
    length = padded_length(lengths, fields.get("row_ids", {}), arrays=2 + len(tags))
    notes = words.unseen("words", tokens, "They are read as one unknown word.")
    for name, vocabulary in tags.items():
        values = {split: [s.tags[name] for s in sentences] for split, sentences in splits.items()}
        notes += vocabulary.unseen(f"{name} tags", values, "They count as wrong.")

    def arrays(sentences: Sequence[Tagged]) -> _Rows:
        labels = {n: v.encode([s.tags[n] for s in sentences], length) for n, v in tags.items()}
        labels["parent"] = np.zeros((len(sentences), length), np.int32)
        for row, sentence in enumerate(sentences):
            own = [i if parent < 0 else parent for i, parent in enumerate(sentence.parents)]
            labels["parent"][row, : len(own)] = own
        ids = words.encode([s.tokens for s in sentences], length)
        return ids, labels, np.array([s.case for s in sentences])

    minor = None if function_arcs is None else tuple(map(function_arcs, tags[ARC].words))
    scorer = _Scorer(
        {name: len(vocabulary) for name, vocabulary in tags.items()},
        minor,
        float(np.mean(lengths["train"])),
    )
    return Task(
        splits={name: arrays(sentences) for name, sentences in splits.items()},
        loss=ByRows(scorer.loss),
        evaluate=scorer.evaluate,
        summarize=functools.partial(_summarize, groups or {}),
        sizes={"vocab_size": len(words), **scorer.outputs},
        model_options={"tag_sizes": tuple(len(v) for name, v in tags.items() if name != ARC)},
        padding=Padding(_lengths, crop_axis),
        notes=notes,
        vocabularies={"tokens": words.words} | {name: v.words for name, v in tags.items()},
        **fields,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _Scorer:
    classes: Mapping[str, int]
    is_function_arc: tuple[bool, ...] | None
    mean_length: float

    @property
    def outputs(self) -> dict[str, int]:
        arcs = self.classes.get(ARC, 0)
        return {"token_outputs": sum(self.classes.values()) - arcs, "pair_outputs": 1 + arcs}

    def loss(self, model: BoundModel, batch: _Batch, context: Context) -> jax.Array:
        """Summed over the parent and the tags. Every token weighs the same, in any bucket."""
        losses = self._token_losses(self._outputs(model, batch[0]), batch)
        return losses.sum(axis=1) / self.mean_length

    def evaluate(self, model: BoundModel, batch: _Batch, context: Context) -> dict[str, jax.Array]:
        tokens, labels, _ = batch
        outputs, real = self._outputs(model, tokens), tokens != PAD
        parents = self._logits(outputs, real, labels["parent"])["parent"].argmax(axis=-1)
        guesses = {n: x.argmax(axis=-1) for n, x in self._logits(outputs, real, parents).items()}
        right = real & (parents == labels["parent"])
        for name in self.classes:
            right &= (guesses[name] == labels[name]) & (labels[name] != UNKNOWN)
        values = {
            "loss": self._token_losses(outputs, batch).sum(axis=1) / real.sum(axis=1),
            "accuracy": (right == real).all(axis=1),
            "_right_tokens": right.sum(axis=1),
        }
        if self.is_function_arc:
            overlooked = ~real | jnp.array(self.is_function_arc)[labels[ARC]]
            values["content_accuracy"] = (right | overlooked).all(axis=1)
        return values | {f"prediction_{name}": guess * real for name, guess in guesses.items()}

    def _outputs(self, model: BoundModel, tokens: jax.Array) -> Mapping[str, jax.Array]:
        outputs = model(tokens)
        tags, pairs = self.outputs.values()
        needed = {"pairs": (*tokens.shape, tokens.shape[1], pairs)}
        needed |= {"tokens": (*tokens.shape, tags)} if tags else {}
        shapes = jax.tree.map(jnp.shape, outputs)
        require(
            isinstance(outputs, Mapping) and all(shapes.get(n) == s for n, s in needed.items()),
            f"this task needs a tagger, whose output has the shapes {needed}, not {shapes}; "
            "use model.name=edge_tagger, or give your module these outputs",
        )
        return outputs

    def _logits(
        self, outputs: Mapping[str, jax.Array], real: jax.Array, parents: jax.Array
    ) -> dict[str, jax.Array]:
        """`(B, N, classes)` by name. Arc tags are read on the edges to these parents."""
        pairs, first = outputs["pairs"], 0
        logits = {"parent": jnp.where(real[:, None], pairs[..., 0], jnp.finfo(pairs.dtype).min)}
        for name, classes in self.classes.items():
            if name == ARC:
                logits[name] = jnp.take_along_axis(pairs, parents[..., None, None], 2)[:, :, 0, 1:]
            else:
                logits[name] = outputs["tokens"][..., first : first + classes]
                first += classes
        return logits

    def _token_losses(self, outputs: Mapping[str, jax.Array], batch: _Batch) -> jax.Array:
        tokens, labels, _ = batch
        logits = self._logits(outputs, tokens != PAD, labels["parent"])
        entropy = optax.softmax_cross_entropy_with_integer_labels
        return sum(entropy(x, labels[name]) for name, x in logits.items()) * (tokens != PAD)


def _summarize(
    groups: Mapping[str, Sequence[int]], values: Mapping[str, np.ndarray], rows: _Rows
) -> dict[str, float]:
    tokens = {"token_accuracy": values["_right_tokens"].sum() / _lengths(rows).sum()}
    return tokens | accuracy_by_group(groups, values, rows)


def _lengths(rows: _Rows) -> np.ndarray:
    return (rows[0] != PAD).sum(axis=1)
