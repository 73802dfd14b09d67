"""A trained member's answers to new rows, and which member to ask."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import chex
import jax
import numpy as np
import pandas as pd

from compjax import compiler, devices, jaxprs
from compjax.errors import InputError, blame, gigabytes, require, warn
from compjax.models.model import Model, Variables
from compjax.runs.predictions import output_texts
from compjax.runs.results import ranking
from compjax.tasks import Task
from compjax.tasks.rows import count_rows, take_rows
from compjax.tasks.transcript import NewRows, Transcript
from compjax.training.bound import Bound
from compjax.training.buckets import Buckets

_BATCH_BYTES = 1 << 28  # New rows may be far larger than any that the run has evaluated.
_MOST_BUCKETS, _ROWS_A_BUCKET = 4, 16  # Each is compiled, which a few rows do not repay.


class Answerer:
    """Answers for any member of one group, with programs that they share."""

    def __init__(self, task: Task, model: Model, settings: Mapping[str, Any]) -> None:
        assert task.transcript is not None
        self._transcript, self._batch_size = task.transcript, settings["eval.batch_size"]
        precision = settings["train.matmul_precision"]
        self._program = compiler.jit(functools.partial(_answer, task.transcript, model, precision))

    def __call__(self, variables: Variables, rows: NewRows) -> pd.DataFrame:
        """See `RunMember.answer`."""
        with blame("the task's transcript failed to read the new rows"):
            texts, inputs, notes, padding = self._transcript.questions(rows)
        require(len(texts), "there are no rows to answer; give at least one")
        for note in notes:
            warn(note)
        outputs = np.empty(len(texts), object)
        most = min(_MOST_BUCKETS, 1 + len(texts) // _ROWS_A_BUCKET)
        for positions, some in Buckets.choose(padding, [inputs], most).sort(inputs).values():
            with blame("the model failed on the new rows"):
                outputs[positions] = list(self._outputs(variables, some))
        return texts.assign(output=outputs.tolist()).reset_index(names="row")

    def _outputs(self, variables: Variables, inputs: chex.ArrayTree) -> Iterator[str]:
        count, size = count_rows(inputs), self._rows_at_once(variables, inputs)
        for first in range(0, count, size):
            # The last batch is filled from the start, so that one program serves all.
            batch = take_rows(inputs, np.arange(first, first + size) % count)
            predictions = np.asarray(self._program(variables, batch))
            yield from output_texts(self._transcript, predictions[: count - first])

    def _rows_at_once(self, variables: Variables, inputs: chex.ArrayTree) -> int:
        def needed(size: int) -> int:
            traced = self._program.trace(variables, take_rows(inputs, np.zeros(size, int)))
            return jaxprs.peak_bytes(traced.jaxpr.jaxpr)

        free = devices.free_memory()
        size = min(self._batch_size, 1 << (count_rows(inputs) - 1).bit_length())
        if (peak := needed(size)) > (most := min(_BATCH_BYTES, free)):
            size = max(1, size * most // peak)
            if (peak := needed(size)) > free:
                raise InputError(
                    f"the largest of the new rows needs about {gigabytes(peak)} of memory, but "
                    f"{gigabytes(free)} is free; shorten or remove it"
                )
        return size


def best_member(
    results: pd.DataFrame, selection: Mapping[str, Any] | None = None
) -> tuple[int, str]:
    """The finished one among these results that comes first by `ranking`.

    Returns:
        Its id, and the reason in words.

    Raises:
        InputError: If none has finished.
    """
    finished = results[results.status == "ok"].dropna(axis=1, how="all")
    require(len(finished), "no member has finished; run the sweep again to resume it")
    if len(finished) == 1:
        return int(finished.member.iloc[0]), "the only finished one"
    if order := ranking(finished.columns, selection):
        ranked = finished.sort_values(
            [*order], ascending=[not up for up in order.values()], kind="stable"
        )
        return int(ranked.member.iloc[0]), f"the best of {len(ranked):,} by {next(iter(order))}"
    return int(finished.member.iloc[0]), "the first finished one"


def _answer(
    transcript: Transcript,
    model: Model,
    precision: str,
    variables: Variables,
    inputs: chex.ArrayTree,
) -> jax.Array:
    state = {name: tree for name, tree in variables.items() if name != "params"}
    bound = Bound(model, variables["params"], state, jax.random.key(0), train=False)
    with jax.default_matmul_precision(precision):
        return transcript.answer(bound, inputs)
