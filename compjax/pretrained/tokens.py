"""From texts to token ids, and from those to batches of a few fixed shapes."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from compjax.errors import blame, require
from compjax.models.language import PADDING

Ids = Sequence[int] | np.ndarray

_BATCH_TOKENS, _SHORTEST = 2048, 8
_TEXTS_AT_ONCE = 4096


class Tokenizer:
    """A `tokenizer.json`, without the padding and truncation that the file may ask for.

    Attributes:
        size: One more than the largest id.
        pad_id: The id of its own padding token; −1 if it has none.
    """

    def __init__(self, content: Mapping[str, Any], name: str, lower: bool = False) -> None:
        import tokenizers

        with blame(f"the tokenizer.json of {name} cannot be used; get a new copy"):
            plain = json.dumps({**content, "padding": None, "truncation": None})
            built = tokenizers.Tokenizer.from_str(plain)
            self._inner = built.compile() if hasattr(built, "compile") else built  # From 1.0 on.
        ids, self._lower = self._inner.get_vocab(), lower
        self.size = max(ids.values()) + 1
        self.pad_id: int = ids.get("[PAD]", ids.get("<pad>", PADDING))
        (marked,), (bare,) = (self.encode(["a"], marks) for marks in (True, False))
        self._marks = len(marked) - len(bare)
        self._closing = list(marked[::-1]).index(bare[-1]) if self._marks else 0

    def encode(self, texts: Sequence[str], marks: bool = True) -> list[np.ndarray]:
        """Each text's ids, whole; with `marks`, between those such as [CLS] and [SEP]."""
        rows = []
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            some = [t.lower() if self._lower else t for t in texts[first : first + _TEXTS_AT_ONCE]]
            found = self._inner.encode_batch(some, add_special_tokens=marks)
            rows += [np.array(encoding.ids, np.int32) for encoding in found]
        return rows

    def encode_within(self, texts: Sequence[str], limit: int) -> tuple[list[np.ndarray], int]:
        """Each text's first ids and its closing mark, and how many texts had more than `limit`."""
        require(limit > self._marks, f"max_length must be above {self._marks}, not {limit}")
        rows, end = self.encode(texts), self._closing
        cut = [r if len(r) <= limit else np.r_[r[: limit - end], r[len(r) - end :]] for r in rows]
        return cut, sum(len(row) > limit for row in rows)

    def decode(self, ids: Ids) -> str:
        """The text of one row of ids, without its padding and marks."""
        return str(self._inner.decode([int(i) for i in ids if i >= 0]))


def as_texts(texts: str | Iterable[str], what: str) -> list[str]:
    """One text or several, as a list.

    Raises:
        InputError: If there are none, or one is no string.
    """
    found = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    require(found, f"{what} is empty; give at least one")
    for i, text in enumerate(found):
        require(isinstance(text, str), f"{what}[{i}] is {text!r}; give strings only")
    return found


def padded(rows: Sequence[Ids], length: int | None = None) -> np.ndarray:
    """`(N, length)`, filled up on the right; by default to the longest."""
    array = np.full((len(rows), length or max(1, *map(len, rows))), PADDING, np.int32)
    for i, row in enumerate(rows):
        array[i, : len(row)] = row
    return array


def length_batches(rows: Sequence[Ids], limit: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The places of some rows, and their ids; longest first, and never padded beyond `limit`.

    A batch may have more rows than places: the surplus repeats the others.
    """
    order, first = np.argsort([-len(row) for row in rows], kind="stable").tolist(), 0
    while first < len(order):
        length = min(limit, rounded(max(_SHORTEST, len(rows[order[first]]))))
        size = min(max(1, _BATCH_TOKENS // length), rounded(len(order)))
        places, first = order[first : first + size], first + size
        yield np.array(places), padded([rows[i] for i in np.resize(places, size)], length)


def rounded(size: int) -> int:
    """The next of 1, 2, 3, 4, 6, 8, 12, ...: few shapes to compile, and at most a third wasted."""
    power = 1 << (size - 1).bit_length()
    return 3 * power // 4 if 4 * size <= 3 * power else power
