"""The full phase diagram over γ × λ."""

from collections.abc import Iterator

from matplotlib.figure import Figure

from compjax.report.diagram import diagram_figure
from compjax.report.panels import at, split_panels
from experiments.complexity_control import sweeps
from experiments.evidence import Claim, higher, number, percent
from experiments.study import Part, Runs, Scale

_COMMUTES = 0.7


def _claims(runs: Runs, scale: Scale) -> Iterator[Claim]:
    run = runs["phases"]
    results, thresholds = run.results, run.task.phases
    assert thresholds
    weak = at(results, weight_decay=0.01)
    medians = weak.groupby("gamma")[["id_accuracy", "ood_accuracy"]].median().fillna(0)
    along = {gamma: thresholds.classify(*scores) or 0 for gamma, scores in medians.iterrows()}
    yield Claim(
        "Phases: at λ = 0.01, a rising γ passes through phases 1, 2 and 3 in turn",
        ", ".join(f"{phase} at {gamma}" for gamma, phase in along.items()),
        sorted(along.values()) == [*along.values()] and set(along.values()) == {1, 2, 3},
    )
    standard = at(weak, gamma=0.5).ood_accuracy
    yield higher(
        "Phases: γ = 0.8 raises OOD accuracy over 0.5, at λ = 0.01",
        at(weak, gamma=0.8).ood_accuracy,
        standard,
    )
    decayed = at(results, gamma=0.5, weight_decay=1.0).ood_accuracy
    yield higher("Phases: λ = 1 raises OOD accuracy over 0.01, at γ = 0.5", decayed, standard)

    second = results[results.phase.eq(2).fillna(False)]
    commuting = second.ood_commutativity >= _COMMUTES
    yield Claim(
        "Phases: phase 2 has members that commute and members that do not, a tenth or more of each",
        f"{commuting.sum()} of {len(second)} reach 70%; in all {percent(second.ood_commutativity)}",
        bool(0.1 <= commuting.mean() <= 0.9),
    )
    last = run.metrics.groupby("member").last()[f"monitor/stable_rank/{sweeps.QUERY}"]
    ranks = {phase: last[members] for phase, members in results.groupby("phase").member}
    for phase in (1, 2):
        claim = f"Phases: the first queries' stable rank is higher in phase {phase} than in phase 3"
        yield higher(claim, ranks.get(phase, last[:0]), ranks.get(3, last[:0]), number)


def _figures(runs: Runs) -> dict[str, Figure]:
    run = runs["phases"]
    return {"phases": diagram_figure(run.results, split_panels(run.manifest))}


PART = Part(sweeps.phases, _claims, _figures)
