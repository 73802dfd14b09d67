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
from experiments.evidence import Claim, compare, number, percent
from experiments.kernel_theory import sweeps
from experiments.study import Part, Runs, Scale

NAMES = {"convnet": "ConvNet", "resnet": "ResNet", "vit": "ViT"}

_IMAGES_PER_CELL = 10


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
    return pd.DataFrame(rows)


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


def _claims(name: str, table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    def rows(task: str, variant: int, distance: int = 0) -> pd.DataFrame:
        return table[
            (table.task == task) & (table.variant == variant) & (table.distance == distance)
        ]

    one, two = rows("addition", 1), rows("addition", 2)
    first, second, third = (rows("context", k) for k in (1, 2, 3))
    # Misread images shrink all predictions, so the slope on seen cells is the control.
    claim = f"{name}, addition with W = {{0}}: the slope is higher on seen cells than on new ones"
    yield compare(claim, one.id_slope, one.ood_slope, number)
    claim = f"{name}, addition: the slope on new cells is higher with two anchors than with one"
    yield compare(claim, two.ood_slope, one.ood_slope, number)
    for setting, found in {"addition with W = {0}": one, "CD-3": third}.items():
        yield Claim(
            f"{name}, {setting}: outputs are additive, with a test R² above 0.85",
            f"{number(found.additivity)}; noise scores {found.noise.median():.2f}",
            bool(found.additivity.median() > 0.85),
        )
    claim = f"{name}: new cells are easier in CD-2 than in CD-3"
    yield _with_fit(compare(claim, second.ood_accuracy, third.ood_accuracy), second, third)
    claim = f"{name}: new cells are easier in CD-1 than in CD-2"
    yield _with_fit(compare(claim, first.ood_accuracy, second.ood_accuracy), first, second)
    claim = f"{name}: the context alone has a larger coefficient in CD-3 than in CD-2"
    yield compare(claim, third.context, second.context, number)

    far = table.distance.max()
    if not far:
        return
    apart, setting = rows("addition", 1, far), f"{name}, digits {far} apart against 0"
    claim = f"{setting}: S(1; 2) after the fourth ReLU is higher before training"
    yield compare(claim, apart.salience, one.salience, number)
    claim = f"{setting}: the slope on new cells of addition is higher"
    yield compare(claim, apart.ood_slope, one.ood_slope, number)
    for label, task, variant in [
        ("CD-1", "context", 1),
        ("CD-2", "context", 2),
        ("equivalence", "equivalence", 0),
    ]:
        pair = rows(task, variant, far), rows(task, variant)
        found = compare(f"{setting}: {label} is easier", pair[0].ood_accuracy, pair[1].ood_accuracy)
        yield _with_fit(found, *pair)
    apart = rows("context", 3, far)
    claim = f"{name}, digits 0 apart against {far}: CD-3 is easier"
    yield _with_fit(compare(claim, third.ood_accuracy, apart.ood_accuracy), third, apart)


def _with_fit(claim: Claim, *sides: pd.DataFrame) -> Claim:
    """With the accuracy on seen cells, which says whether there was anything to generalize."""
    fits = " and ".join(percent(side.id_accuracy).partition(" ")[0] for side in sides)
    return claim._replace(measured=f"{claim.measured}; on seen cells {fits}")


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
