"""Where each member of a run folder goes on from."""

import collections
import functools
from collections.abc import Container, Iterable, Sequence

from compjax import hosts
from compjax.errors import warn
from compjax.presets.sections import Settings
from compjax.runs.arrays import DamagedError
from compjax.runs.checkpoints import Checkpoint, Part, checkpoints_of
from compjax.runs.ledger import Ledger
from compjax.runs.predictions import Predictions
from compjax.sweep.groups import Group

_VERIFY_AT_ONCE = 1 << 28  # bytes


def starting_points(
    ledger: Ledger,
    members: Sequence[int],
    group: Group,
    lost: Container[int],
) -> dict[Checkpoint | None, list[int]]:
    """The members that have work left, by the checkpoint to resume from (None: the beginning).

    Checkpoints are read in full to be sure of them. A damaged one is passed over with a warning,
    and a finished member whose last checkpoint is damaged or lost trains its last steps again.
    So does one that has `lost` its predictions, if it has no last weights to make them from.
    """

    @functools.cache
    def intact(checkpoint: Checkpoint) -> bool:
        return hosts.lead(lambda: _reads_whole(checkpoint, group))

    def usable(checkpoint: Checkpoint, parts: Iterable[Part]) -> bool:
        return intact(checkpoint) and all(map(checkpoint.has, parts))

    cohorts, diverged = ledger.cohorts(members), set(ledger.diverged(members))
    found = {history: checkpoints_of(ledger.root, history) for history in cohorts}
    seen = [[str(c.folder) for c in checkpoints] for checkpoints in found.values()]
    hosts.agree(seen, f"see different checkpoints in {ledger.root}; use a shared file system")
    points: dict[Checkpoint | None, list[int]] = collections.defaultdict(list)
    for history, checkpoints in found.items():
        left = cohorts[history]
        if history and (history[-1].finished or history[-1].selected):
            left = [member for member in left if member not in diverged]
            last = [c for c in checkpoints if c.step == history[-1].step]
            # With none at all, the user has cleared them away, which is no reason to train.
            missing = checkpoints and not last and group.settings.checkpoint_steps()
            if (
                left
                and not missing
                and all(usable(c, ["best"] if group.criterion else []) for c in last)
            ):
                left = [] if last else [member for member in left if member in lost]
        if left:
            latest = (c for c in checkpoints[::-1] if c.step and usable(c, group.resumed_parts))
            points[next(latest, None)] += left
    return {checkpoint: sorted(left) for checkpoint, left in points.items()}


def lost_predictions(ledger: Ledger, members: Sequence[int], settings: Settings) -> set[int]:
    """The finished members whose predictions are wanted, but missing or damaged."""
    wanted = ledger.finished(members) if settings.eval.predictions else ()
    return set(hosts.lead(lambda: Predictions(ledger).lost(wanted)))


def _reads_whole(checkpoint: Checkpoint, group: Group) -> bool:
    held, size = checkpoint.block.members, max(1, _VERIFY_AT_ONCE // group.footprint.state)
    try:
        for first in range(0, len(held), size):
            for part in group.resumed_parts:
                if part == "weights" or checkpoint.has(part):
                    checkpoint.read(part, held[first : first + size])
    except DamagedError as error:
        warn(f"checkpoint {checkpoint.folder} is damaged ({error}); training over it")
        return False
    return True
