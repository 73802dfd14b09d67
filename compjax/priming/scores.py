"""How likely a keyword is before its text is learned, and how much likelier after."""

import os
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from compjax.errors import require, warn
from compjax.pretrained import Pretrained
from compjax.pretrained.loading import loaded
from compjax.pretrained.model import ending_log_probs
from compjax.pretrained.words import folded, is_unspaced
from compjax.priming.texts import Texts, filler_texts, read_texts
from compjax.tables.read import Source

THRESHOLD = 1e-3  # The paper's: keywords below it prime strongly.
_OTHER_KEYWORDS = 2


def risk(model: Pretrained | str | os.PathLike[str], texts: Source) -> pd.DataFrame:
    """Predicts, without training, which texts would spill their keyword into other contexts.

    Args:
        model: A language model, or its name or folder.
        texts: A table or its file, with the columns `text` and `keyword`.

    Returns:
        The table, with the keyword's `probability` after the words before it, its
        `log10_probability`, and a `risk` that is `high` below 1e-3 and otherwise `low`.

    Raises:
        InputError: If a keyword is not in its text; see also `compjax.pretrained.load`.
    """
    lm = loaded(model)
    found = read_texts(lm, texts)
    for note in found.notes:
        warn(note)
    return risk_table(lm, found)


def risk_table(lm: Pretrained, texts: Texts) -> pd.DataFrame:
    """`risk`, of texts that have been read."""
    rows = [ids[:stop] for ids, stop in zip(texts.ids, texts.stops, strict=True)]
    logs = ending_log_probs(lm, rows, (texts.stops - texts.starts).tolist())
    taken = ("probability", "log10_probability", "risk")
    return texts.table.rename(columns={name: f"{name} (given)" for name in taken}).assign(
        probability=np.exp(logs),
        log10_probability=logs / np.log(10),
        risk=np.where(logs < np.log(THRESHOLD), "high", "low"),
    )


class Scorer:
    """Compares other weights with the model's own, for one text at a time.

    Raises:
        InputError: If a prefix is too long for the model.
    """

    def __init__(self, lm: Pretrained, texts: Texts, prefixes: Sequence[Sequence[str]]) -> None:
        self._lm, self._texts, self._prefixes = lm, texts, prefixes
        self._filler = lm.tokenizer.encode_within(filler_texts("loss"), lm.max_length)[0]
        self._before: dict[tuple[bytes, int], float] = {}
        self._probes = [self._in_prefixes(text) for text in range(len(texts.ids))]

    def __call__(self, text: int, params: object) -> dict[str, float]:
        """Base-10 logarithms of the scores, and the change in the loss on held-out filler."""
        texts, after = self._texts, self._lm.replace(params=params)
        stop = texts.stops[text]
        rows, counts = self._probes[text]
        own = texts.ids[text][:stop], stop - texts.starts[text]
        gains = self._gains(after, [own[0], *rows], [own[1], *counts])
        ratios = gains[1:].reshape(-1, len(self._prefixes[text]))
        primed = (logsumexp(ratios, axis=1) - np.log(ratios.shape[1])) / np.log(10)
        lengths = [len(row) - 1 for row in self._filler]
        return {
            "priming": primed[0],
            "memorization": gains[0] / np.log(10),
            "other_keywords": primed[1:].mean() if len(primed) > 1 else np.nan,
            "filler_loss": -self._gains(after, self._filler, lengths).sum() / sum(lengths),
        }

    def _in_prefixes(self, text: int) -> tuple[list[np.ndarray], list[int]]:
        """Each prefix with the text's keyword; then with others of its theme that it lacks."""
        table, prefixes, tokenizer = self._texts.table, self._prefixes[text], self._lm.tokenizer
        peers = table.keyword[[others == prefixes for others in self._prefixes]]
        peers, own = peers[~peers.map(folded).duplicated()], folded(table.text[text])
        absent = [word for word in peers if folded(word) not in own]
        words = [table.keyword[text], *absent[:_OTHER_KEYWORDS]]
        ends = tokenizer.encode([w if is_unspaced(w) else f" {w}" for w in words], marks=False)
        starts = tokenizer.encode(prefixes)
        rows = [np.r_[start, end] for end in ends for start in starts]
        require(
            max(map(len, rows)) <= self._lm.max_length,
            f"a prefix and its keyword have over {self._lm.max_length} tokens; shorten the prefix",
        )
        return rows, [len(end) for end in ends for _ in starts]

    def _gains(self, after: Pretrained, rows: list[np.ndarray], counts: list[int]) -> np.ndarray:
        keys = [(row.tobytes(), count) for row, count in zip(rows, counts, strict=True)]
        if not all(key in self._before for key in keys):
            self._before |= zip(keys, ending_log_probs(self._lm, rows, counts), strict=True)
        return ending_log_probs(after, rows, counts) - [self._before[key] for key in keys]
