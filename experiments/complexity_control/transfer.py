"""The effect of γ and λ away from the anchor task: SCAN, COGS, addition and diffusion."""

import functools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from einops import rearrange
from matplotlib.figure import Figure

import compjax
from compjax.tasks.concepts import CONCEPTS
from experiments.complexity_control import sweeps
from experiments.evidence import Claim, beats, by_seed
from experiments.study import Part, Runs

_SHOWN, _FITTED = 4, 0.9
# By run: its name in a claim, its score, and the in-distribution score that controls for fit.
_SCORES = {
    "scan": ("SCAN with turn left held out", "test_accuracy", "validation_accuracy"),
    "cogs": ("COGS", "gen_accuracy", "dev_accuracy"),
    "addition": ("Addition", "ood_accuracy", "id_accuracy"),
    "diffusion": ("Diffusion", "ood_accuracy", "id_accuracy"),
}


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    name = table.run.iloc[0]
    title, score, fit = _SCORES[name]
    table = table.assign(gamma=table.get("problem.gamma", table.gamma))
    sizes = table.groupby("task.train_rows") if "task.train_rows" in table else [(0, table)]
    for size, rows in sizes:
        *rivals, small = sorted(rows.gamma.unique())
        for rival in rivals:
            decay = rows.weight_decay[rows.gamma == small].max()
            claim = f"{title}{f', {size:,} rows' * bool(size)}: γ = {small:g}"
            claim += f"{f' with λ = {decay:g}' * bool(decay)} beats γ = {rival:g} without decay"
            fits = [by_seed(rows, fit, gamma=gamma).mean() for gamma in (small, rival)]
            yield (
                beats(claim, by_seed(rows, score, gamma=small), by_seed(rows, score, gamma=rival))
                .noting("in distribution {:.1%} and {:.1%}".format(*fits))
                # Beating a model that fails in distribution says nothing of generalization.
                .given(min(fits) >= _FITTED, "one has not fitted")
                .departing("the model tags words" if "gen_token_accuracy" in rows else None)
            )


def _pictures(runs: Runs) -> dict[str, Figure]:
    return {"diffusion_samples": _samples(runs["diffusion"])}


def _samples(run: compjax.Run) -> Figure:
    """For each γ, the first samples of every class from the member with the median OOD score."""
    results = run.results[run.results.status == "ok"]
    cells = results.groupby("problem.gamma")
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
    "scan": Part(sweeps.scan, _claims),
    "cogs": Part(sweeps.cogs, _claims),
    "addition": Part(sweeps.addition, _claims),
    "diffusion": Part(sweeps.diffusion, _claims, pictures=_pictures),
}
