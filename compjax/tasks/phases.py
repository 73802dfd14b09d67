"""The three phases of generalization (arXiv 2501.08537), with allowance for chance."""

import dataclasses
import math

from compjax.errors import require


@dataclasses.dataclass(frozen=True)
class Phases:
    """Sorts a model by its scores in and out of distribution.

    Phase 1 scores below the ID threshold. Phase 2 reaches it, but does not exceed the OOD
    threshold. Phase 3 passes both. A threshold lies `level` of the way from chance to 1, so that
    guessing never passes: with two balanced classes the defaults are 0.95 and 0.75.

    Attributes:
        id_level: The share of the gap between chance and 1 that ID must close.
        ood_level: The same for OOD.
        id_chance: The ID score of guessing.
        ood_chance: The OOD score of guessing.
        id_metric: The results column that holds the ID score.
        ood_metric: The results column that holds the OOD score.
    """

    id_level: float = 0.9
    ood_level: float = 0.5
    id_chance: float = 0.0
    ood_chance: float = 0.0
    id_metric: str = "id_accuracy"
    ood_metric: str = "ood_accuracy"

    def __post_init__(self) -> None:
        for name in ("id_level", "ood_level", "id_chance", "ood_chance"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"Phases.{name} must be between 0 and 1, not {value}")

    @property
    def id_threshold(self) -> float:
        """The lowest ID score of phases 2 and 3."""
        return round(self.id_chance + self.id_level * (1 - self.id_chance), 12)

    @property
    def ood_threshold(self) -> float:
        """The highest OOD score of phase 2."""
        return round(self.ood_chance + self.ood_level * (1 - self.ood_chance), 12)

    def classify(self, id_score: float, ood_score: float) -> int | None:
        """Returns 1, 2 or 3; None if a score is NaN."""
        if math.isnan(id_score) or math.isnan(ood_score):
            return None
        if id_score < self.id_threshold:
            return 1
        return 3 if ood_score > self.ood_threshold else 2
