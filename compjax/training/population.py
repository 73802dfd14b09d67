"""The members of one block, on the devices."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from compjax.models.calling import flatten, unflatten
from compjax.runs.checkpoints import Part, Stack
from compjax.tasks.rows import take_rows
from compjax.training.engine import Engine
from compjax.training.evaluation import PerExample
from compjax.training.grid import as_arrays
from compjax.training.learner import State, is_key


class Population:
    """Any number of members, cut into slabs that take turns in one compiled program.

    The last slab is filled with copies of the last member, which no method reports.
    """

    def __init__(self, engine: Engine, members: Sequence[Mapping[str, Any]]) -> None:
        self.engine, self.size = engine, len(members)
        self.values = self._into_slabs(as_arrays(members))
        self.states: list[State] = []

    def initialize(self) -> None:
        """Puts every member at step 0."""
        self.states = [self.engine.init(v, self.engine.learner.initial) for v in self.values]

    def restore(self, weights: Stack, optimizer: Mapping[str, Any], like: State) -> None:
        """Takes the members' state from what `export` gave. `like` has one member's shapes."""
        shapes, structure = jax.tree.flatten(like.opt_state)
        leaves = [
            jax.random.wrap_key_data(optimizer[str(i)]) if is_key(shape) else optimizer[str(i)]
            for i, shape in enumerate(shapes)
        ]
        variables = unflatten(weights)
        state = State(
            params=variables.pop("params"),
            model_state=variables,
            opt_state=jax.tree.unflatten(structure, leaves),
            objective=optimizer["objective"],
            diverged_step=optimizer["diverged_step"],
        )
        self.states = self._into_slabs(state)

    def export(self, optimizer: bool) -> dict[Part, Stack]:
        """The members' state on the host, as named `(members, ...)` arrays."""
        weights = [flatten({"params": s.params, **s.model_state}) for s in self.states]
        parts: dict[Part, Stack] = {"weights": self._gather(weights)}
        if optimizer:
            parts["optimizer"] = self._gather([_optimizer_arrays(s) for s in self.states])
        return parts

    def advance(self, start: int, stop: int) -> None:
        """Trains every member from step `start` to `stop`, and waits for it."""
        engine = self.engine
        marks = range(start, stop + 1) if engine.plan.stepwise else (start, stop)
        for i, values in enumerate(self.values):
            for span in itertools.pairwise(map(np.int32, marks)):
                self.states[i] = engine.advance(self.states[i], values, engine.shared, *span)
            if i:  # One slab runs and one waits; a longer queue would only hold memory.
                self.states[i - 1].objective.block_until_ready()
        self.states[-1].objective.block_until_ready()

    def objectives(self) -> list[float]:
        """Each member's loss on its latest batch."""
        return self._gather([state.objective for state in self.states]).tolist()

    def diverged_steps(self) -> list[int | None]:
        """The step at which each member diverged, or None."""
        steps = self._gather([state.diverged_step for state in self.states]).tolist()
        return [None if step < 0 else step for step in steps]

    def evaluate(self, splits: Mapping[str, Any], step: int) -> Iterator[dict[str, PerExample]]:
        """Each member's per-example values on these rows, by split; a slab is held at a time."""
        for i, first in enumerate(range(0, self.size, self.engine.plan.slab)):
            slab = {name: self._evaluate(i, name, rows, step) for name, rows in splits.items()}
            for row in range(min(self.engine.plan.slab, self.size - first)):
                yield {name: take_rows(values, row) for name, values in slab.items()}

    def _evaluate(self, slab: int, split: str, rows: Any, step: int) -> PerExample:
        engine = self.engine
        args = self.states[slab], self.values[slab], engine.shared, np.int32(step)
        return engine.learner.batcher.per_example(engine.evaluate[split], args, rows)

    def _into_slabs(self, tree: Any) -> list[Any]:
        slab = self.engine.plan.slab
        rows = (np.arange(i, i + slab).clip(max=self.size - 1) for i in range(0, self.size, slab))
        return [self.engine.scatter(take_rows(tree, index)) for index in rows]

    def _gather(self, slabs: Sequence[Any]) -> Any:
        def join(*arrays: jax.Array) -> np.ndarray:
            # By shard, since JAX would keep an assembled host copy alive beside each array.
            shards = [np.asarray(shard.data) for a in arrays for shard in a.addressable_shards]
            return np.concatenate(shards)[: self.size]

        return jax.tree.map(join, *slabs)


def _optimizer_arrays(state: State) -> dict[str, jax.Array]:
    leaves = [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(state.opt_state)]
    counters = {"objective": state.objective, "diverged_step": state.diverged_step}
    return counters | {str(i): leaf for i, leaf in enumerate(leaves)}
