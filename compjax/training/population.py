"""The members of one block, on the devices."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from compjax import hosts
from compjax.models.calling import flatten, unflatten
from compjax.runs.checkpoints import Part, Stack
from compjax.tasks.rows import take_rows
from compjax.training.engine import Engine
from compjax.training.evaluation import PerExample
from compjax.training.grid import as_arrays
from compjax.training.learner import State, is_key
from compjax.training.streaming import Stream


class Population:
    """Any number of members, cut into slabs that take turns in one compiled program.

    The last slab is filled with copies of the last member, which no method reports.

    Attributes:
        own: The positions of the members that this process answers for; with one process, all.
    """

    def __init__(self, engine: Engine, members: Sequence[Mapping[str, Any]]) -> None:
        self.engine, self.size, slab = engine, len(members), engine.plan.slab
        places = np.arange(-(-self.size // slab) * slab).reshape(-1, slab)
        self._positions = places.clip(max=self.size - 1)
        self.own: list[int] = [p for p in places[:, engine.owned].ravel().tolist() if p < self.size]
        self._host_values = as_arrays(members)
        self.values = [engine.scatter(self._host_values, rows) for rows in self._positions]
        self.states: list[State] = []

    def initialize(self) -> None:
        """Puts every member at step 0."""
        self.states = [self.engine.init(v, self.engine.learner.initial) for v in self.values]

    def restore(self, read: Callable[[Part, list[int]], Stack], like: State) -> None:
        """Takes the members' state from what `export` gave.

        Args:
            read: Gives a part's rows at some positions.
            like: The shapes of one member's state.
        """
        needed = np.unique(self._positions[:, self.engine.held])
        parts = dict(read("weights", needed.tolist())), dict(read("optimizer", needed.tolist()))
        slabs = (self.engine.scatter(parts, r) for r in needed.searchsorted(self._positions))
        self.states = [_as_state(weights, optimizer, like) for weights, optimizer in slabs]

    def export(self, optimizer: bool) -> dict[Part, Stack]:
        """The state of the `own` members on the host, as named `(members, ...)` arrays."""
        weights = [flatten({"params": s.params, **s.model_state}) for s in self.states]
        parts: dict[Part, Stack] = {"weights": self._fetch(weights)}
        if optimizer:
            parts["optimizer"] = self._fetch([_optimizer_arrays(s) for s in self.states])
        return parts

    def advance(self, start: int, stop: int) -> None:
        """Trains every member from step `start` to `stop`, and waits for it."""
        engine = self.engine
        marks = range(start, stop + 1) if engine.plan.stepwise else (start, stop)
        for i, values in enumerate(self.values):
            if engine.stream:
                self._feed(i, engine.stream, start, stop)
            else:
                for span in itertools.pairwise(map(np.int32, marks)):
                    self.states[i] = engine.advance(self.states[i], values, engine.shared, *span)
            if i:  # One slab runs and one waits; a longer queue would only hold memory.
                self.states[i - 1].objective.block_until_ready()
        self.states[-1].objective.block_until_ready()

    def objectives(self) -> list[float]:
        """The loss of each `own` member on its latest batch."""
        return self._fetch([state.objective for state in self.states]).tolist()

    def diverged_steps(self) -> list[int | None]:
        """The step at which each `own` member diverged, or None."""
        steps = self._fetch([state.diverged_step for state in self.states]).tolist()
        return [None if step < 0 else step for step in steps]

    def evaluate(self, splits: Mapping[str, Any], step: int) -> Iterator[dict[str, PerExample]]:
        """The per-example values of each `own` member, by split; a slab is held at a time."""
        for i, first in enumerate(self._positions[:, 0]):
            slab = {name: self._evaluate(i, name, rows, step) for name, rows in splits.items()}
            for row in np.flatnonzero(first + self.engine.owned < self.size):
                yield {name: take_rows(values, row) for name, values in slab.items()}

    def _feed(self, slab: int, stream: Stream, start: int, stop: int) -> None:
        engine, values = self.engine, take_rows(self._host_values, self._positions[slab])
        for step, (rows, positions) in enumerate(stream.batches(values, start, stop), start):
            batch = engine.scatter(rows, positions)  # While the devices take the step before.
            self.states[slab].objective.block_until_ready()
            own = self.states[slab], self.values[slab], batch
            self.states[slab] = engine.feed(*own, engine.shared, np.int32(step))

    def _evaluate(self, slab: int, split: str, rows: Any, step: int) -> PerExample:
        engine = self.engine
        args = self.states[slab], self.values[slab], engine.shared, np.int32(step)
        return engine.learner.batcher.per_example(engine.evaluate[split], args, rows)

    def _fetch(self, slabs: Sequence[Any]) -> Any:
        def join(*arrays: jax.Array) -> np.ndarray:
            return hosts.own_rows(*arrays)[: len(self.own)]

        return jax.tree.map(join, *slabs)


def _optimizer_arrays(state: State) -> dict[str, jax.Array]:
    leaves = [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(state.opt_state)]
    counters = {"objective": state.objective, "diverged_step": state.diverged_step}
    return counters | {str(i): leaf for i, leaf in enumerate(leaves)}


def _as_state(weights: Mapping[str, Any], optimizer: Mapping[str, Any], like: State) -> State:
    shapes, structure = jax.tree.flatten(like.opt_state)
    leaves = [
        jax.random.wrap_key_data(optimizer[str(i)]) if is_key(shape) else optimizer[str(i)]
        for i, shape in enumerate(shapes)
    ]
    variables = unflatten(weights)
    return State(
        params=variables.pop("params"),
        model_state=variables,
        opt_state=jax.tree.unflatten(structure, leaves),
        objective=optimizer["objective"],
        diverged_step=optimizer["diverged_step"],
    )
