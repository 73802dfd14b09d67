"""Words as ids. A vocabulary holds only what training shows, and counts what it does not."""

import collections
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from compjax.errors import listing
from compjax.ops.decoding import END, PAD, UNKNOWN

Words = Sequence[str]


class Vocabulary:
    """Padding, the unknown word and the end mark as ids 0, 1 and 2; then the words, sorted.

    Attributes:
        words: By id.
    """

    def __init__(self, sentences: Iterable[Words]) -> None:
        known = sorted({word for sentence in sentences for word in sentence})
        self.words = ("[PAD]", "[UNK]", "[EOS]", *known)
        self._ids = {word: i for i, word in enumerate(known, END + 1)}

    def __len__(self) -> int:
        return len(self.words)

    def encode(self, sentences: Sequence[Words], length: int, end: bool = False) -> np.ndarray:
        """Ids `(rows, length)`, padded at the end; with `end`, after an end mark."""
        ids = np.full((len(sentences), length), PAD, np.int32)
        for row, sentence in enumerate(sentences):
            known = [self._ids.get(word, UNKNOWN) for word in sentence] + [END] * end
            ids[row, : len(known)] = known
        return ids

    def unseen(self, what: str, splits: Mapping[str, Sequence[Words]], fate: str) -> list[str]:
        """A note for each split that has unknown words, with their counts."""
        notes = []
        for split, sentences in splits.items():
            odd = [[word for word in sentence if word not in self._ids] for sentence in sentences]
            if counts := collections.Counter(word for words in odd for word in words):
                words = listing(f"{word} ({count})" for word, count in counts.most_common())
                notes.append(
                    f"{sum(map(bool, odd)):,} of the {len(odd):,} rows of {split} have {what} "
                    f"unseen in training: {words}. {fate}"
                )
        return notes
