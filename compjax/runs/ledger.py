"""The blocks of a run, and what they say about each member.

A block is a set of members that one process trained together, from one step onwards. No later
process trains it further: resuming starts a new block, of any size, which overrules whatever older
blocks hold for its members beyond its start. So members may stand at different steps, and a
damaged checkpoint is simply trained over. A block of no steps ends some members early, or takes
finished ones back to train on.
"""

import collections
import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from compjax.errors import warn
from compjax.runs.files import read_arrays, write_arrays, write_file

_FINALS = "selected"


@dataclasses.dataclass(eq=False)
class Block:
    """The contents of `blocks/NAME.json`, and of its files in `metrics/`.

    Attributes:
        name: A number that rises with time.
        members: Member ids, in the order of the rows of its checkpoints.
        start: The step it began at; 0 means a fresh initialisation.
        step: The step it has reached.
        finished: Whether its final metrics, predictions and checkpoint are all on disk.
        diverged: For each member, the step at which it diverged, or None.
        temporary: Checkpoint steps that were saved only to resume after a signal.
        metrics: A table for each file, with one row per member and evaluated step.
        unsaved: The tables that the next file will hold.
        selected: With `train.select`, once it has ended: each member's best step.
        finals: The metrics of those steps on whole splits, once it is finished.
    """

    name: str
    members: list[int]
    start: int
    step: int
    finished: bool
    diverged: list[int | None]
    temporary: list[int]
    metrics: list[pd.DataFrame]
    unsaved: list[pd.DataFrame] = dataclasses.field(default_factory=list)
    selected: list[int] | None = None
    finals: pd.DataFrame | None = None


# Every block that has held a member, oldest first.
History = tuple[Block, ...]


def lineage(history: History) -> Iterator[tuple[Block, float]]:
    """The blocks, newest first, each with the last step for which it still counts."""
    limit = math.inf
    for block in reversed(history):
        yield block, limit
        if block.start == 0:
            return
        limit = min(limit, block.start)


class Ledger:
    """All blocks of a run folder, as they were when it was read."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._blocks: list[Block] = []
        self._histories: dict[int, History] = {}
        paths = [path for path in (root / "blocks").glob("*.json") if path.stem.isdigit()]
        damaged = False
        for path in sorted(paths, key=lambda path: int(path.stem)):
            try:
                block = self._read(path)
            except (ValueError, TypeError, LookupError, FileNotFoundError):
                message, damaged = f"{path} or its metrics are damaged, so it is ignored", True
                warn(message)
                continue
            # One that goes on from a damaged block would leave a gap in its members' metrics.
            pasts = self.cohorts(block.members) if damaged else ()
            if all((past[-1].step if past else 0) >= block.start for past in pasts):
                self._add(block)
        others = *root.glob("checkpoints/*"), *root.glob("predictions/*-*")
        used = [path.stem.partition("-")[0] for path in (*paths, *others)]
        self._next = 1 + max((int(name) for name in used if name.isdigit()), default=-1)

    def begin(self, members: Sequence[int], start: int) -> Block:
        """Starts a block; it reaches the disk with the first `save`."""
        name, self._next = f"{self._next:04d}", self._next + 1
        block = Block(name, list(members), start, start, False, [None] * len(members), [], [])
        self._add(block)
        return block

    def save(self, block: Block) -> None:
        """Adds a file with the block's new metrics, and then replaces the file that counts them."""
        if block.unsaved:
            table = pd.concat(block.unsaved, ignore_index=True)
            self._write_table(block.name, len(block.metrics), table)
            block.metrics, block.unsaved = [*block.metrics, table], []
        if block.finals is not None:
            self._write_table(block.name, _FINALS, block.finals)
        fields = vars(block) | {"metrics": len(block.metrics)}
        del fields["unsaved"], fields["finals"]
        write_file(self.root / "blocks" / f"{block.name}.json", json.dumps(fields) + "\n")

    def history(self, member: int) -> History:
        """The last of its blocks says where a member stands."""
        return self._histories.get(member, ())

    def cohorts(self, members: Iterable[int]) -> dict[History, list[int]]:
        """The members by their history, so that work on a million need not be done for each."""
        cohorts = collections.defaultdict(list)
        for member in members:
            cohorts[self._histories.get(member, ())].append(member)
        return cohorts

    def latest_names(self) -> set[str]:
        """Of the blocks that are some member's last."""
        return {history[-1].name for history in self._histories.values()}

    def finished(self, members: Iterable[int]) -> list[int]:
        """Those whose status is `ok`."""
        return self._having(members, lambda s: s.status == "ok")

    def unscored(self, members: Iterable[int]) -> list[int]:
        """Those that have ended, but whose selected weights have not been scored."""
        return self._having(members, lambda s: (s.status == "unfinished") & s.selected_step.notna())

    def diverged(self, members: Iterable[int]) -> list[int]:
        """Those whose status is `diverged`."""
        return self._having(members, lambda s: s.status == "diverged")

    def reopen(self, members: Iterable[int], fork: int, last: int) -> list[int]:
        """Takes back to step `fork` those that have passed it, or reached `last`; returns them.

        Those that had stopped or diverged by then stay as they are.
        """

        def went_on(s: pd.DataFrame) -> pd.Series:
            return ((s.step > fork) | (s.step == last)) & (s.diverged_step > fork).fillna(True)

        if reopened := self._having(members, went_on):
            self.save(self.begin(reopened, fork))
        return reopened

    def standing(self, count: int) -> pd.DataFrame:
        """The `status`, `step`, `diverged_step` and `selected_step` of a run's `count` members."""
        status, step = np.full(count, "pending", object), np.zeros(count, int)
        diverged, selected = np.full((2, count), np.nan)
        for block in self._blocks:
            status[block.members] = "ok" if block.finished else "unfinished"
            step[block.members], diverged[block.members] = block.step, block.diverged
            selected[block.members] = block.selected or np.nan
        status[diverged >= 0], selected[diverged >= 0] = "diverged", np.nan
        steps = pd.DataFrame({"diverged_step": diverged, "selected_step": selected}, dtype="Int64")
        return pd.DataFrame({"status": status, "step": step}).join(steps)

    def finals(self) -> pd.DataFrame:
        """By member, the metrics of the selected steps that were scored last."""
        tables = [block.finals for block in self._blocks if block.finals is not None]
        table = pd.concat([pd.DataFrame({"member": []}, dtype=int), *tables])
        table = table.drop_duplicates("member", keep="last").set_index("member")
        return table.replace([np.inf, -np.inf], np.nan)

    def metrics(self) -> pd.DataFrame:
        """The rows that count, by member and step. What is not finite is NaN."""
        tables = [pd.DataFrame({"member": [], "step": []}, dtype=int)]
        for history, members in self.cohorts(self._histories).items():
            for block, limit in reversed([*lineage(history)]):
                if parts := block.metrics + block.unsaved:
                    table = pd.concat(parts)
                    tables.append(table[table.member.isin(members) & (table.step <= limit)])
        table = pd.concat(tables).drop_duplicates(["member", "step"], keep="last")
        table = table.sort_values(["member", "step"], ignore_index=True)
        return table.replace([np.inf, -np.inf], np.nan)

    def _having(
        self, members: Iterable[int], test: Callable[[pd.DataFrame], pd.Series]
    ) -> list[int]:
        found = self.standing(max(self._histories, default=0) + 1).loc[test]
        return sorted(set(members).intersection(found.index.tolist()))

    def _read(self, path: Path) -> Block:
        fields = json.loads(path.read_bytes())
        if isinstance(rows := fields["metrics"], list):  # Format 1 kept them here.
            tables = [pd.DataFrame(rows, dtype=float)] if rows else []
        else:
            tables = [self._read_table(path.stem, i) for i in range(rows)]
        if fields["finished"] and fields.get("selected"):
            fields["finals"] = self._read_table(path.stem, _FINALS)
        tables = [table.astype({"member": int, "step": int}) for table in tables]
        return Block(**fields | {"metrics": tables})

    def _read_table(self, block: str, name: int | str) -> pd.DataFrame:
        return pd.DataFrame(read_arrays(self.root / "metrics" / f"{block}-{name}.npz"))

    def _write_table(self, block: str, name: int | str, table: pd.DataFrame) -> None:
        columns = {column: table[column].to_numpy() for column in table}
        write_arrays(self.root / "metrics" / f"{block}-{name}.npz", columns)

    def _add(self, block: Block) -> None:
        self._blocks.append(block)
        for history, members in self.cohorts(block.members).items():
            self._histories |= dict.fromkeys(members, (*history, block))
