"""The three image networks, against the directions that the theory predicts."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import compjax
from compjax import kernels
from compjax.report.style import draw_spreads
from compjax.tasks.rows import take_rows
from experiments.drawing import spread
from experiments.evidence import Claim, at_least, beats, by_seed, exceeds, mean, number
from experiments.kernel_theory import sweeps
from experiments.study import Part, Runs, Scale

NAMES = {"convnet": "ConvNet", "resnet": "ResNet", "vit": "ViT"}

_IMAGES_PER_CELL = 10
# On seen cells, a little under what the authors' networks reach: accuracy, and slope.
_LEARNT = {"ConvNet": (0.9, 0.5), "ResNet": (0.7, 0.3), "ViT": (0.65, 0.25)}


def part(model: str) -> Part:
    """One network's sweeps, claims and figure."""
    return Part(
        functools.partial(sweeps.images, model),
        functools.partial(_claims, NAMES[model]),
        lambda table: {model: _figure(NAMES[model], table)},
        _measure,
    )


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    rows = []
    for name, run in runs.items():
        for _, result in run.results.iterrows():
            values = run.member(result.member).values
            row = {
                "task": name.partition("_")[2],
                "distance": values.get("task.distance", 0),
                "variant": values.get("task.held_out", len(values.get("task.anchors", ()))),
                **result.filter(regex="^(seed|(id|ood)_(accuracy|r2))$"),
            }
            rows.append(row | (_of_member(run, result.member) if result.status == "ok" else {}))
    return pd.DataFrame(rows).assign(scale=scale)


def _of_member(run: compjax.Run, member: int) -> dict[str, float]:
    task, splits = run.member(member).task, ("id", "ood")
    cells = [pd.DataFrame(task.components[split]) for split in splits]
    outputs = [run.predictions(member, split).prediction.to_numpy() for split in splits]
    test = kernels.additivity_test(cells[0], outputs[0], cells[1], outputs[1])
    found = {"additivity": test.r2, "noise": test.baseline}
    if "context" in cells[0]:
        return found | {"context": test.coefficients[0,].abs().mean()}
    if not task.name.startswith("addition"):
        return found
    for split, own in zip(splits, outputs, strict=True):
        found[f"{split}_slope"] = np.polyfit(task.rows[split][1], own, 1)[0]
    if isinstance(run.member(member).model, compjax.models.ConvNet):
        few = [own.groupby(list(own.columns)).head(_IMAGES_PER_CELL) for own in cells]
        parts = zip(splits, few, strict=True)
        x = np.concatenate([task.inputs(take_rows(task.rows[s], own.index)) for s, own in parts])
        start = run.apply_fn(member, 0), run.params(member, 0)
        kernel = kernels.feature_kernel(*start, x, site="conv_3", progress=False)
        found["salience"] = kernels.measure_saliences(kernel, pd.concat(few))[0]
    return found


def _claims(name: str, table: pd.DataFrame) -> Iterator[Claim]:
    def of(column: str, task: str, variant: int, distance: int = 0) -> pd.Series:
        return by_seed(table, column, task=task, variant=variant, distance=distance)

    def easier(claim: str, first: pd.Series, second: pd.Series) -> Claim:
        return beats(claim, first, second, worth=0.03)

    slope, score = (functools.partial(of, f"ood_{metric}") for metric in ("slope", "accuracy"))
    one, far = slope("addition", 1), int(table.distance.max())
    # Misread images shrink all predictions, so the slope on seen cells is the control.
    seen = of("id_slope", "addition", 1)
    addition = [
        exceeds("addition's slope is higher on seen cells than on new ones", seen, one, 0.05),
        exceeds("a second anchor raises it on new cells", slope("addition", 2), one, 0.05),
        at_least(
            "addition is additive, by test R²", mean(of("additivity", "addition", 1)), 0.85, number
        ),
    ]
    weights = (of("context", "context", k) for k in (3, 2))
    context = [
        at_least(
            "CD-3 is additive, by test R²", mean(of("additivity", "context", 3)), 0.85, number
        ),
        easier(
            "new cells are easier in CD-2 than in CD-3", score("context", 2), score("context", 3)
        ),
        easier("they are easier in CD-1 than in CD-2", score("context", 1), score("context", 2)),
        exceeds(
            "the context alone weighs more in CD-3 than in CD-2", next(weights), next(weights), 0.1
        ),
    ]
    if far:
        apart, salience = f"digits {far} apart", functools.partial(of, "salience", "addition", 1)
        addition += [
            exceeds(f"{apart} raise S(1; 2) before training", salience(far), salience(), 0.02),
            exceeds(f"{apart} raise addition's slope", slope("addition", 1, far), one, 0.05),
        ]
        helped = {"CD-1": ("context", 1), "CD-2": ("context", 2), "equivalence": ("equivalence", 0)}
        context += [
            easier(f"{apart} help {k}", score(*v, far), score(*v)) for k, v in helped.items()
        ]
        context.append(easier(f"{apart} harm CD-3", score("context", 3), score("context", 3, far)))

    fits = table.id_accuracy[table.task == "context"].mean(), seen.mean()
    departure = None if set(table.scale) == {"paper"} else "the network and its data are smaller"
    for claims, fit, least in zip((context, addition), fits, _LEARNT[name], strict=True):
        for claim in claims:
            named = claim._replace(claim=f"{name}: {claim.claim}").departing(departure)
            yield named.given(fit >= least, f"on seen cells it reaches only {fit:.2f}")


def _figure(name: str, table: pd.DataFrame) -> Figure:
    panels: list[tuple[str, str, str, str, str]] = [
        ("addition", "slope", "anchors", "Addition", "slope of the predictions"),
        ("context", "accuracy", "k of CD-k", "Context dependence", "accuracy"),
    ]
    distances = sorted(set(table.distance))
    figure = Figure((10.5 if distances[1:] else 7.5, 3.4), layout="constrained")
    axes: Any = figure.subplots(1, 3 if distances[1:] else 2)

    for ax, (task, metric, xlabel, title, ylabel) in zip(axes, panels, strict=False):
        own = table[table.task == task]
        seen = "seen cells, 0 apart" if distances[1:] else "seen cells"
        lines = {seen: spread(own[own.distance == 0][f"id_{metric}"], own.variant)}
        for d in distances:
            label = f"new cells, {d} apart" if distances[1:] else "new cells"
            lines[label] = spread(own[own.distance == d][f"ood_{metric}"], own.variant)
        draw_spreads(ax, list(lines.values()), list(lines))
        ax.set(xticks=sorted(set(own.variant)), xlabel=xlabel, ylabel=ylabel, title=title)
    if distances[1:]:
        draw_spreads(axes[2], [spread(table.salience.dropna(), table.distance)], [""])
        axes[2].set(xticks=distances, xlabel="distance between the digits", ylabel="S(1; 2)")
        axes[2].set_title("Fourth ReLU, before training")
    handles, labels = axes[0].get_legend_handles_labels()
    title = f"{name}: median and range of seeds"
    figure.legend(handles, labels, loc="outside upper center", ncols=len(labels), title=title)
    return figure
