"""The full phase diagram over γ × λ."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from compjax.report.axes import at
from compjax.report.diagram import diagram_figure
from compjax.report.panels import split_panels
from experiments.complexity_control import sweeps
from experiments.evidence import (
    Claim,
    all_of,
    at_least,
    at_most,
    beats,
    by_seed,
    exceeds,
    jackknife,
    mean,
    positive,
)
from experiments.study import Part, Runs, Scale

_WEAK, _COMMUTES = 0.01, 0.7


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    run = runs["phases"]
    last = run.metrics.groupby("member").last()[f"monitor/stable_rank/{sweeps.QUERY}"]
    kept = ["seed", "gamma", "weight_decay", "phase", "id_accuracy", "ood_accuracy"]
    found = run.results[[*kept, "ood_commutativity"]]
    return found.assign(stable_rank=last, rows=run.task.size("train"))


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    return (claim.departing(sweeps.departure(table)) for claim in _findings(table))


def _findings(table: pd.DataFrame) -> Iterator[Claim]:
    weak = at(table, weight_decay=_WEAK)
    first, last = weak.gamma.min(), weak.gamma.max()
    lags = weak.groupby("seed").apply(lambda t: _crossing(t, "ood", 0.5) - _crossing(t, "id", 0.9))
    yield all_of(
        f"At λ = {_WEAK}, a rising γ passes through phases 1, 2 and 3 in turn",
        at_most(f"ID accuracy at {first}", mean(by_seed(weak, "id_accuracy", gamma=first)), 0.9),
        positive("The γ from ID at 90% to OOD at 50%", mean(lags), 0.02, lambda g: f"{g:z.3f}"),
        at_least(f"OOD accuracy at {last}", mean(by_seed(weak, "ood_accuracy", gamma=last)), 0.5),
    )
    standard = by_seed(weak, "ood_accuracy", gamma=0.5)
    small = by_seed(weak, "ood_accuracy", gamma=0.8)
    yield beats(f"At λ = {_WEAK}, γ = 0.8 gives a higher OOD accuracy than 0.5", small, standard)
    decayed = by_seed(table, "ood_accuracy", gamma=0.5, weight_decay=1.0)
    yield beats(f"At γ = 0.5, λ = 1 gives a higher OOD accuracy than {_WEAK}", decayed, standard)

    second = table[table.phase == 2]
    share = jackknife(second, lambda t: (t.ood_commutativity >= _COMMUTES).mean())
    yield all_of(
        "Phase 2 has members that commute, and members that do not",
        at_least("Those that do, over a tenth", share, 0.1),
        at_most("Under nine tenths", share, 0.9),
    )
    claim = "The first queries' stable rank is higher in phase 2 than in phase 3"
    ranks = {phase: by_seed(table, "stable_rank", phase=phase) for phase in (2, 3)}
    yield exceeds(claim, ranks[2], ranks[3], 1.0)


def _crossing(rows: pd.DataFrame, split: str, level: float) -> float:
    """The γ at which an accuracy first reaches a level, between the two nearest of the grid."""
    scores = rows.set_index("gamma")[f"{split}_accuracy"].sort_index().fillna(0).cummax()
    return float(np.interp(level, scores, scores.index))


def _pictures(runs: Runs) -> dict[str, Figure]:
    run = runs["phases"]
    return {"phases": diagram_figure(run.results, split_panels(run.manifest))}


PART = Part(sweeps.phases, _claims, measure=_measure, pictures=_pictures)
