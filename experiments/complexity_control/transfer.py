"""The effect of γ and λ away from the anchor task: SCAN, COGS, addition and diffusion."""

import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from einops import rearrange
from matplotlib.figure import Figure

import compjax
from compjax.report.diagram import diagram_figure
from compjax.report.panels import at, split_panels
from compjax.tasks.concepts import CONCEPTS
from experiments.complexity_control import sweeps
from experiments.evidence import Claim, higher
from experiments.study import Part, Runs, Scale

_SHOWN, _LEAST_GAP, _FITTED = 4, 0.05, 0.9
# By run: its name in a claim, its score, and the in-distribution score that controls for fit.
_SCORES = {
    "scan": ("SCAN, turn left", "test_accuracy", "validation_accuracy"),
    "cogs": ("COGS", "gen_accuracy", "dev_accuracy"),
    "addition": ("Addition", "ood_accuracy", "id_accuracy"),
    "diffusion_hard": ("Diffusion, hard split", "ood_accuracy", "id_accuracy"),
    "diffusion_easy": ("Diffusion, easy split", "ood_accuracy", "id_accuracy"),
}


def _claims(runs: Runs, scale: Scale) -> Iterator[Claim]:
    for name, run in runs.items():
        title, score, fit = _SCORES[name]
        for panel in split_panels(run.manifest):
            setting = ", ".join(filter(None, [title, panel.title]))
            for claim, better, worse in _contrasts(panel.of(run.results)):
                found = higher(f"{setting}: {claim}", better[score], worse[score])
                fits = better[fit].median(), worse[fit].median()
                gap = better[score].fillna(0).median() - worse[score].fillna(0).median()
                holds = bool(found.holds and gap >= _LEAST_GAP)
                # Beating a model that fails in distribution says nothing of generalization.
                yield Claim(
                    found.claim,
                    f"{found.measured}; in distribution {fits[0]:.1%} and {fits[1]:.1%}",
                    holds if min(fits) >= _FITTED else None,
                )


def _contrasts(results: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame]]:
    """The paper's two arms, then each knob alone against the usual γ = 0.5."""
    large, small = results.gamma.min(), results.gamma.max()
    weak, strong = results.weight_decay.min(), results.weight_decay.max()
    pairs = [
        ((small, strong), (large, weak)),
        ((small, weak), (0.5, weak)),
        ((0.5, strong), (0.5, weak)),
    ]
    for pair in pairs:
        better, worse = (at(results, gamma=gamma, weight_decay=decay) for gamma, decay in pair)
        if len(better) and len(worse):
            yield (
                " beats ".join(f"γ = {gamma:g}, λ = {decay:g}" for gamma, decay in pair),
                better,
                worse,
            )


def _figures(runs: Runs) -> dict[str, Figure]:
    figures = {
        n: diagram_figure(r.results, split_panels(r.manifest), _SCORES[n][1])
        for n, r in runs.items()
    }
    if "diffusion_hard" in runs:
        figures["diffusion_samples"] = _samples(runs["diffusion_hard"])
    return figures


def _samples(run: compjax.Run) -> Figure:
    """For each γ, the first samples of every class from the member with the median OOD score."""
    results = run.results[run.results.status == "ok"]
    cells = at(results, weight_decay=results.weight_decay.max()).groupby("gamma")
    figure = Figure((9.5, 1.15 * len(cells) + 1.2), layout="constrained")
    axes = figure.subplots(len(cells), 8, squeeze=False)
    for row, (gamma, rows) in zip(axes, cells, strict=True):
        member = rows.sort_values("ood_accuracy").iloc[len(rows) // 2]
        found = functools.partial(_by_class, run, member.member)
        for ax, (title, images) in zip(row, [*found("id"), *found("ood")], strict=True):
            tiles = np.pad(
                np.resize(images, (_SHOWN, *images.shape[1:])),
                [(0, 0), (0, 1), (0, 1), (0, 0)],
                constant_values=1,
            )
            ax.imshow(
                (rearrange(tiles, "(i j) h w c -> (i h) (j w) c", i=2)[:-1, :-1].clip(-1, 1) + 1)
                / 2
            )
            ax.set(xticks=[], yticks=[], frame_on=False)
            if ax.get_subplotspec().is_first_row():
                ax.set_title(
                    title, fontsize="small", weight="bold" if "held" in title else "normal"
                )
        row[0].set_ylabel(f"γ = {gamma}\nOOD {member.ood_accuracy:.0%}")
    return figure


def _by_class(run: compjax.Run, member: int, split: str) -> Iterator[tuple[str, np.ndarray]]:
    images, bits = np.stack(run.predictions(member, split).prediction), run.task.rows[split][1]
    for kind in np.unique(bits, axis=0):
        shape, colour, size = (
            words[bit] for words, bit in zip(CONCEPTS.values(), kind, strict=True)
        )
        title = f"{'trained' if split == 'id' else 'held out'}\n{size} {colour}\n{shape}"
        yield title, images[(bits == kind[None]).all(axis=1)]


PARTS = {
    "scan": Part(sweeps.scan, _claims, _figures),
    "cogs": Part(sweeps.cogs, _claims, _figures),
    "addition": Part(sweeps.addition, _claims, _figures),
    "diffusion": Part(sweeps.diffusion, _claims, _figures),
}
