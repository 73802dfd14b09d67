"""The blocks of a run, and what they say about each member.

A block is a set of members that one process trained together, from one step onwards. No later
process changes it: resuming starts a new block, of any size, which overrules whatever older
blocks hold for its members beyond its start. So members may stand at different steps, and a
damaged checkpoint is simply trained over.
"""

import collections
import dataclasses
import json
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from compjax.errors import RunWarning
from compjax.runs.files import write_json


@dataclasses.dataclass
class Block:
    """The contents of `blocks/NAME.json`.

    Attributes:
        name: A number that rises with time.
        members: Member ids, in the order of the rows of its checkpoints.
        start: The step it began at; 0 means a fresh initialisation.
        step: The step it has reached.
        finished: Whether its final metrics, predictions and checkpoint are all on disk.
        diverged: For each member, the step at which it diverged, or None.
        temporary: Checkpoint steps that were saved only to resume after a signal.
        metrics: One row per member and evaluated step.
    """

    name: str
    members: list[int]
    start: int
    step: int
    finished: bool
    diverged: list[int | None]
    temporary: list[int]
    metrics: list[dict[str, Any]]


class Ledger:
    """All blocks of a run folder, as they were when it was read."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._blocks: dict[int, list[Block]] = collections.defaultdict(list)
        paths = [path for path in (root / "blocks").glob("*.json") if path.stem.isdigit()]
        for path in sorted(paths, key=lambda path: int(path.stem)):
            try:
                self._add(Block(**json.loads(path.read_bytes())))
            except (ValueError, TypeError):
                warnings.warn(f"{path} is damaged and is ignored", RunWarning, stacklevel=2)
        used = [path.stem for path in (*paths, *(root / "checkpoints").glob("*"))]
        self._next = 1 + max((int(name) for name in used if name.isdigit()), default=-1)

    def begin(self, members: Sequence[int], start: int) -> Block:
        """Starts a block; it reaches the disk with the first `save`."""
        name, self._next = f"{self._next:04d}", self._next + 1
        block = Block(name, list(members), start, start, False, [None] * len(members), [], [])
        self._add(block)
        return block

    def save(self, block: Block) -> None:
        """Replaces the block's file."""
        write_json(self.root / "blocks" / f"{block.name}.json", vars(block))

    def blocks(self, member: int) -> list[Block]:
        """Every block that has held a member, oldest first."""
        return self._blocks.get(member, [])

    def latest(self, member: int) -> Block | None:
        """The block that says where a member stands."""
        return next(reversed(self.blocks(member)), None)

    def lineage(self, member: int) -> Iterator[tuple[Block, float]]:
        """A member's blocks, newest first, each with the last step for which it still counts."""
        limit = math.inf
        for block in reversed(self.blocks(member)):
            yield block, limit
            if block.start == 0:
                return
            limit = min(limit, block.start)

    def metrics(self) -> list[dict[str, Any]]:
        """The rows that count, by member and step."""
        limits = {(b.name, m): limit for m in self._blocks for b, limit in self.lineage(m)}
        blocks = {block.name: block for held in self._blocks.values() for block in held}
        rows = {
            (row["member"], row["step"]): row
            for name in sorted(blocks, key=int)
            for row in blocks[name].metrics
            if row["step"] <= limits.get((name, row["member"]), -1)
        }
        return [rows[key] for key in sorted(rows)]

    def _add(self, block: Block) -> None:
        for member in block.members:
            self._blocks[member].append(block)
