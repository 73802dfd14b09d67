"""What an analysis that runs the model takes and gives. `behaviour` lists them by name."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from compjax.analysis.snapshot import Snapshot

OUTPUT = "output"


class Reading(NamedTuple):
    """One score of a snapshot. Within an analysis, the site and the target tell them apart.

    Attributes:
        site: Where it was read; `OUTPUT` for the model's outputs.
        target: What was looked for; it may be empty.
        score: The value.
        control: For masking, the same without the mask. For a probe, with shuffled labels.
        chance: A probe's score for a constant answer.
    """

    site: str
    target: str
    score: float
    control: float = math.nan
    chance: float = math.nan

    def path(self, analysis: str) -> str:
        """`ANALYSIS/SITE/TARGET`; for a plain score of the outputs, the analysis alone."""
        if self.site == OUTPUT and not self.target:
            return analysis
        return "/".join(filter(None, [analysis, self.site, self.target]))


Reader = Callable[[Snapshot], Iterator[Reading]]
Sites = Sequence[str] | None

# Called once for a group, with any of its snapshots and the patterns of the sites that the user
# chose. It raises `InputError` with the reason if the analysis does not apply.
Prepare = Callable[[Snapshot, Sites], Reader]
