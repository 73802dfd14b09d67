"""The host loop: between compiled stretches it evaluates, saves, reports and obeys signals."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from compjax import hosts
from compjax.models.calling import unflatten
from compjax.runs.checkpoints import Checkpoint, Part, Stack, prune, save_checkpoint
from compjax.runs.ledger import Block, Ledger
from compjax.runs.manifest import Manifest
from compjax.runs.predictions import save_predictions
from compjax.runs.results import write_tables
from compjax.tasks import Task
from compjax.tasks.rows import take_rows
from compjax.training.engine import Engine
from compjax.training.evaluation import PerExample, monitored_rows, summarize
from compjax.training.interrupts import StopRequest
from compjax.training.learner import Learner
from compjax.training.plan import Plan
from compjax.training.population import Population
from compjax.training.preflight import Traced
from compjax.training.settings import Settings

Callback = Callable[[dict[str, Any]], object]
# From a member's id, step, axis values and variables to more columns of its metrics.
Monitor = Callable[[int, int, dict[str, Any], dict[str, Any]], Mapping[str, float]]

# The longest that a signal or the progress display waits. Stretches do not affect results.
_STRETCH_SECONDS = 1.0
# How stale the metrics on disk, and the CSV files, may be while a sweep runs.
_LOG_SECONDS, _TABLE_SECONDS = 2.0, 30.0


class Progress(Protocol):
    """Receives what a sweep has to say."""

    def note(self, text: str) -> None:
        """Something happened."""

    def advance(self, member_steps: int) -> None:
        """This much more is trained."""


@dataclasses.dataclass
class Trainer:
    """Trains members into a run folder that the caller has claimed.

    Each process evaluates and saves its own members. The leader keeps the ledger and the tables.
    """

    manifest: Manifest
    ledger: Ledger
    progress: Progress
    stop: StopRequest
    callback: Callback | None
    _tables_written: float = -math.inf

    def train_group(
        self,
        learner: Learner,
        traced: Traced,
        plan: Plan,
        points: Mapping[Checkpoint | None, Sequence[int]],
        monitor: Monitor | None = None,
    ) -> None:
        """Takes members from their starting points to the end, a block at a time.

        Raises:
            Interrupted: After saving, if a signal came.
        """
        engine = Engine(learner, plan)
        waves = [
            (checkpoint, members[first : first + plan.block])
            for checkpoint, members in points.items()
            for first in range(0, len(members), plan.block)
        ]
        for wave, (checkpoint, members) in enumerate(waves):
            population = Population(engine, [self.manifest.members[m].values for m in members])
            if wave == 0:
                self.stop.check()
                began = time.monotonic()
                engine.compile(traced.state, population.values[0])
                self.progress.note(f"Compiled in {time.monotonic() - began:.1f} s.")
            self.stop.check()
            if checkpoint:
                population.restore(functools.partial(_read, checkpoint, members), traced.state)
            else:
                population.initialize()
            block = self.ledger.begin(members, checkpoint.step if checkpoint else 0)
            self._train_block(population, block, monitor)

    def _train_block(self, population: Population, block: Block, monitor: Monitor | None) -> None:
        learner = population.engine.learner
        settings, task, last = learner.settings, learner.task, learner.settings.train.steps
        evaluations, checkpoints = settings.eval_steps(), settings.checkpoint_steps()
        if block.start:  # The block that this one continues has done that step's chores.
            evaluations -= {block.start} - {last}
            checkpoints -= {block.start}
        monitored = {name: monitored_rows(r, settings.eval.rows) for name, r in task.rows.items()}
        pace, logged = _Pace(), -math.inf

        for target in sorted(s for s in evaluations | checkpoints if s >= block.start):
            while block.step < target:
                if self.stop.came():
                    self._save_and_stop(population, block)
                steps = pace.run(population, block.step, target)
                block.step += steps
                self.progress.advance(steps * population.size)
            diverged, rows = population.diverged_steps(), []
            if target in evaluations:
                splits = task.rows if target == last else monitored
                rows = self._evaluate(population, block, splits, diverged)
                if monitor:
                    self._monitor(monitor, population, block, rows)
            rows = _pool(population, block, diverged, rows)
            if target in checkpoints:
                self._save(population, block)
            elif time.monotonic() - logged > _LOG_SECONDS:
                self._log(block)
                logged = time.monotonic()
            if target == last:
                block.finished = True
                self._log(block)
                self.prune(block.members, settings)
            self._publish(rows)

    def _evaluate(
        self,
        population: Population,
        block: Block,
        splits: Mapping[str, Any],
        diverged: list[int | None],
    ) -> list[dict[str, Any]]:
        """The metrics of this process's members. It adds to their `diverged` steps."""
        learner = population.engine.learner
        final = block.step == learner.settings.train.steps
        objectives, rows = population.objectives(), []
        for i, values in enumerate(population.evaluate(splits, block.step)):
            if diverged[i] is not None:
                continue
            member = block.members[population.own[i]]
            row = {"member": member, "step": block.step, "objective": objectives[i]}
            for split in splits:
                row |= summarize(learner.task, split, values[split], splits[split])
            # The last update has no next loss in which its damage would show.
            if final and not math.isfinite(row.get("train_loss", 0.0)):
                diverged[i] = block.step
                continue
            if final and learner.settings.eval.predictions:
                save_predictions(self.ledger.root, member, _with_ids(learner.task, values))
            rows.append(row)
        return rows

    def _monitor(
        self, monitor: Monitor, population: Population, block: Block, rows: list[dict[str, Any]]
    ) -> None:
        weights = population.export(optimizer=False)["weights"]
        places = {block.members[position]: i for i, position in enumerate(population.own)}
        for row in rows:
            member = row["member"]
            variables = unflatten(take_rows(weights, places[member]))
            row |= monitor(member, block.step, self.manifest.values(member), variables)

    def _save(self, population: Population, block: Block) -> None:
        settings = population.engine.learner.settings
        # The log goes first, so that the metrics up to any checkpoint are on disk.
        self._log(block)
        # Step 0 is never resumed from: initialising again is quicker.
        resumable = 0 < block.step < settings.train.steps
        optimizer = resumable or not settings.checkpoint.weights_only
        save_checkpoint(self.ledger.root, block, population.export(optimizer), population.own)
        self.prune(block.members, settings)

    def _save_and_stop(self, population: Population, block: Block) -> None:
        scheduled = population.engine.learner.settings.checkpoint_steps()
        if block.step > block.start and block.step not in scheduled:
            _pool(population, block, population.diverged_steps(), [])
            block.temporary.append(block.step)
            self._save(population, block)
        self.stop.check()

    @hosts.leader_only
    def _log(self, block: Block) -> None:
        self.ledger.save(block)

    @hosts.leader_only
    def _publish(self, rows: list[dict[str, Any]]) -> None:
        if time.monotonic() - self._tables_written > _TABLE_SECONDS:
            write_tables(self.ledger.root, self.manifest, self.ledger)
            self._tables_written = time.monotonic()
        if self.callback:
            for row in rows:
                self.callback({"member": row["member"]} | self.manifest.values(row["member"]) | row)

    @hosts.leader_only
    def prune(self, members: Sequence[int], settings: Settings) -> None:
        """Applies the retention settings to these members' checkpoints."""
        prune(self.ledger, members, settings.checkpoint.keep, settings.checkpoint.weights_only)


class _Pace:
    """Sizes stretches to take about `_STRETCH_SECONDS` each."""

    def __init__(self) -> None:
        self._steps = 1

    def run(self, population: Population, start: int, target: int) -> int:
        """Trains one stretch towards `target`, and returns its length."""
        steps, began = min(self._steps, target - start), time.monotonic()
        population.advance(start, start + steps)
        rate = steps / max(time.monotonic() - began, 1e-6)
        # With many slabs a short stretch is mostly dispatch, so each slab gets a minimum of time.
        seconds = max(_STRETCH_SECONDS, 0.02 * len(population.states))
        self._steps = min(hosts.gather(max(1, int(rate * seconds))))
        return steps


def _pool(
    population: Population, block: Block, diverged: list[int | None], rows: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Enters what each process found of its own members in the block; gives all the new rows."""
    pooled = []
    for own, steps, theirs in hosts.gather((population.own, diverged, rows)):
        pooled += theirs
        for position, step in zip(own, steps, strict=True):
            block.diverged[position] = step
    pooled.sort(key=lambda row: row["member"])
    block.metrics += pooled
    return pooled


def _read(
    checkpoint: Checkpoint, members: Sequence[int], part: Part, positions: list[int]
) -> Stack:
    return checkpoint.read(part, [members[position] for position in positions])


def _with_ids(task: Task, values: Mapping[str, PerExample]) -> dict[str, PerExample]:
    return {
        split: {"row": np.asarray(task.row_ids.get(split, np.arange(task.size(split))))}
        | {name: array for name, array in arrays.items() if not name.startswith("_")}
        for split, arrays in values.items()
    }
