"""Whether the paper's instruments tell the phases apart, and whether they do so at equal γ."""

import functools
from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

import compjax
from compjax.analysis import anchors
from compjax.analysis.weights import measure_weights
from compjax.report.axes import at
from experiments.complexity_control import sweeps
from experiments.evidence import Claim, all_of, auroc, by_seed, exceeds, jackknife, number, positive
from experiments.study import Part, Runs, Scale

_MASKINGS = {"key_masked": anchors.key_masked, "anchor_masked": anchors.anchor_masked}
# What the paper expects more of in phase 3, and how much more is worth having.
_SIGNS = {
    "anchor_masked": ("equal sums merge, with the second anchor masked", 0.1),
    "anchor_masked_unmasked": ("equal sums merge, with no mask", 0.1),
    "condensation": ("the first queries condense", 0.05),
    "rank_lost": ("the first queries lose stable rank", 0.1),
    "embedding_order": ("the keys' embeddings are ordered", 0.1),
}


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    """A row for each member, at its last step. The columns `..._before` are from its first."""
    tables = []
    for name, run in runs.items():
        last = run.map(_instruments, steps=-1).set_index("member")
        first = run.map(_before, steps=0).set_index("member")
        found = last.join(first.filter(like="_before")).join(run.results.phase)
        found = found.assign(rank_lost=1 - found.stable_rank / found.stable_rank_before, run=name)
        found["rows"] = run.member(0).task.size("train")
        tables.append(found.drop(columns="step"))
    return pd.concat(tables)


def _instruments(snapshot: compjax.Snapshot) -> dict[str, float]:
    row = measure_weights(snapshot, ["stable_rank", "condensation"], sweeps.QUERY)[sweeps.QUERY]
    row |= measure_weights(snapshot, ["embedding_order"], "tokens/embedding")["tokens/embedding"]
    for name, design in _MASKINGS.items():
        masking = design(snapshot.task)
        row |= {name: masking.score(snapshot), f"{name}_unmasked": masking.score(snapshot, False)}
    return row


def _before(snapshot: compjax.Snapshot) -> dict[str, float]:
    rank = measure_weights(snapshot, ["stable_rank"], sweeps.QUERY)[sweeps.QUERY]["stable_rank"]
    merged = anchors.key_masked(snapshot.task).score(snapshot)
    return {"stable_rank_before": rank, "key_masked_before": merged}


def _authors_claims(table: pd.DataFrame) -> Iterator[Claim]:
    def of(phase: int, column: str) -> pd.Series:
        # A seed that ends in another phase is not the model that the authors describe.
        return by_seed(at(table, phase=phase, run=f"phase_{phase}"), column)

    merged, departure = of(2, "key_masked"), sweeps.departure(table)
    claim = "With the key masked, swapped anchors merge in the phase-2 model"
    yield all_of(
        claim,
        exceeds("Against phase 1", merged, of(1, "key_masked"), 0.1),
        exceeds("Against itself before training", merged, of(2, "key_masked_before"), 0.1),
    ).departing(departure)
    for column, (words, worth) in _SIGNS.items():
        claim = f"In the phase-3 model more than in the phase-2 one, {words}"
        yield exceeds(claim, of(3, column), of(2, column), worth).departing(departure)


def _equal_gamma_claims(table: pd.DataFrame) -> Iterator[Claim]:
    def lead(column: str, rows: pd.DataFrame) -> float:
        return auroc(rows[column], rows.phase == 3, rows.gamma) - 0.5

    for run, model in {"phases": "the diagram's model", "few_rows": "the authors' model"}.items():
        rows = table[(table.run == run) & table.phase.isin([2, 3])]
        for column, (words, _) in _SIGNS.items():
            claim = f"At equal γ, in {model}: in phase 3 more than in phase 2, {words}"
            found = positive(claim, jackknife(rows, functools.partial(lead, column)), 0.2, number)
            yield found.noting("that is the AUROC within a γ, less 0.5")


def _pictures(runs: Runs) -> dict[str, Figure]:
    """The cosines behind the masking scores, of each phase's median member."""
    medians = {}
    for phase, run in enumerate(runs.values(), 1):
        members = run.results[run.results.phase == phase].sort_values("ood_accuracy").member
        if len(members):
            medians[phase] = run.snapshot(members.iloc[len(members) // 2])
    return {"masking": _cosines(medians)} if medians else {}


def _cosines(snapshots: dict[int, compjax.Snapshot]) -> Figure:
    figure = Figure((10, 2.3 * len(snapshots) + 0.7), layout="constrained")
    axes = figure.subplots(len(snapshots), 4, squeeze=False)
    panels = [(name, masked) for name in _MASKINGS for masked in (True, False)]
    for row, (phase, snapshot) in zip(axes, snapshots.items(), strict=True):
        row[0].set_ylabel(f"phase {phase}: member {snapshot.member}")
        for ax, (name, masked) in zip(row, panels, strict=True):
            means = _MASKINGS[name](snapshot.task).cosines(snapshot, masked)
            image = ax.imshow(means, cmap="RdBu_r", vmin=-1, vmax=1, interpolation="nearest")
            order = (
                "pairs, each beside its swap"
                if name == "key_masked"
                else "rows, by key + first anchor"
            )
            ax.set(xticks=[], yticks=[], xlabel=order)
            ax.set_title(name.replace("_", " ") if masked else "control: no mask")
    figure.colorbar(
        image, ax=axes, label="mean cosine of the centred logits", shrink=0.6, ticks=[-1, 0, 1]
    )
    return figure


PARTS = {
    "mechanisms": Part(sweeps.mechanisms, _authors_claims, measure=_measure, pictures=_pictures),
    "equal_gamma": Part(sweeps.equal_gamma, _equal_gamma_claims, measure=_measure),
}
