"""Where each member of a run folder goes on from."""

import collections
import functools
import warnings
from collections.abc import Sequence

from compjax import hosts
from compjax.errors import RunWarning
from compjax.runs.arrays import DamagedError
from compjax.runs.checkpoints import Checkpoint, find_checkpoints
from compjax.runs.ledger import Ledger
from compjax.training.settings import Settings

_VERIFY_AT_ONCE = 1 << 28  # bytes


def starting_points(
    ledger: Ledger, members: Sequence[int], settings: Settings, state_bytes: int
) -> dict[Checkpoint | None, list[int]]:
    """The members that have work left, by the checkpoint to resume from (None: the beginning).

    Checkpoints are read in full to be sure of them. A damaged one is passed over with a warning,
    and a finished member whose last checkpoint is damaged or lost trains its last stretch again.
    """

    @functools.cache
    def intact(checkpoint: Checkpoint) -> bool:
        return hosts.lead(lambda: _reads_whole(checkpoint, state_bytes))

    found = find_checkpoints(ledger, members)
    seen = [[str(c.folder) for c in checkpoints] for checkpoints in found.values()]
    hosts.agree(seen, f"see different checkpoints in {ledger.root}; use a shared file system")
    points = collections.defaultdict(list)
    for member, checkpoints in found.items():
        block = ledger.latest(member)
        if block and block.finished:
            last = [c for c in checkpoints if c.step == block.step]
            # With none at all, the user has cleared them away, which is no reason to train.
            missing = checkpoints and not last and settings.checkpoint_steps()
            if not missing and all(map(intact, last)):
                continue
        usable = (c for c in reversed(checkpoints) if c.step and intact(c) and c.has("optimizer"))
        points[next(usable, None)].append(member)
    return points


def _reads_whole(checkpoint: Checkpoint, state_bytes: int) -> bool:
    held, size = checkpoint.block.members, max(1, _VERIFY_AT_ONCE // state_bytes)
    try:
        for first in range(0, len(held), size):
            checkpoint.read("weights", held[first : first + size])
            if checkpoint.has("optimizer"):
                checkpoint.read("optimizer", held[first : first + size])
    except DamagedError as error:
        message = f"checkpoint {checkpoint.folder} is damaged ({error}); training over it"
        warnings.warn(message, RunWarning, stacklevel=2)
        return False
    return True
