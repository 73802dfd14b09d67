"""A task's metrics for weights and erasers that no sweep has evaluated."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from compjax.analysis.scrubbing import Erasers, scrubbed
from compjax.analysis.snapshot import Snapshot
from compjax.errors import unknown
from compjax.tasks.task import Context, Evaluate, Hyper
from compjax.training.bound import Bound
from compjax.training.evaluation import Batcher, summarize
from compjax.training.grid import TRACED_AXES, as_arrays


class Scorer:
    """Scores any snapshot of one group, in evaluation mode, with programs that compile once.

    Raises:
        InputError: If the task has no such split.
    """

    def __init__(self, like: Snapshot, splits: Sequence[str]) -> None:
        self._task, self._model, self._splits = like.task, like.model, splits
        for split in set(splits) - self._task.splits.keys():
            raise unknown("split", split, self._task.splits)
        settings = like.group.record.settings
        self._precision = settings["train.matmul_precision"]
        self._batcher = Batcher(
            self._task, settings["eval.batch_size"], settings.get("train.buckets", 1), splits
        )
        functions = set(map(self._task.evaluator, splits))
        self._programs = {function: self._program(function) for function in functions}

    def __call__(
        self, snapshot: Snapshot, params: Any = None, erasers: Erasers | None = None
    ) -> dict[str, float]:
        """The metrics, named as in `results.csv`, with these in place of its own parameters."""
        variables = snapshot.variables | ({} if params is None else {"params": params})
        names = (*TRACED_AXES, *self._task.scalars)
        values = {n: v[0] for n, v in as_arrays([{n: snapshot.values[n] for n in names}]).items()}
        args = jax.tree.map(jnp.asarray, (variables, dict(erasers or {}), values, snapshot.step))
        metrics: dict[str, float] = {}
        for split in self._splits:
            rows, program = self._task.rows[split], self._programs[self._task.evaluator(split)]
            found = {
                name: v[0] for name, v in self._batcher.per_example(program, args, rows).items()
            }
            metrics |= summarize(self._task, split, found, rows)
        return metrics

    def _program(self, evaluate: Evaluate) -> Any:
        def program(
            variables: Mapping[str, Any],
            erasers: Erasers,
            values: Mapping[str, jax.Array],
            step: jax.Array,
            batch: Any,
            index: np.int32,
        ) -> dict[str, jax.Array]:
            keys = jax.random.split(jax.random.fold_in(jax.random.key(values["seed"]), index))
            state = {name: tree for name, tree in variables.items() if name != "params"}
            model = Bound(self._model, variables["params"], state, keys[0], train=False)
            function = scrubbed(evaluate, erasers) if erasers else evaluate
            with jax.default_matmul_precision(self._precision):
                found = function(model, batch, Context(keys[1], step, Hyper(values)))
            return {name: value[None] for name, value in found.items()}

        return jax.jit(program)
