"""Which solution a model prefers when the data allows two, and what irregular data costs it."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from compjax.report.axes import at
from experiments.complexity_control import sweeps
from experiments.drawing import draw_against
from experiments.evidence import Claim, beats, by_seed, factor, mean, positive
from experiments.study import Part, Runs, Scale, results

_LEARNED = 0.1
_SLOWER = float(np.log10(1.1))


def _measure(runs: Runs, scale: Scale) -> pd.DataFrame:
    rows = [run.member(m).task.size("train") for run in runs.values() for m in run.results.member]
    return results(runs, scale).drop(columns="task.train_rows", errors="ignore").assign(rows=rows)


def _preferences(setting: str, rows: pd.DataFrame) -> Iterator[Claim]:
    def share(answer: str, gamma: float) -> pd.Series:
        return by_seed(rows, answer, gamma=gamma)

    copies, composes, departure = "ood_symmetric_accuracy", "ood_accuracy", sweeps.departure(rows)
    claim = f"{setting}: γ = 0.5 copies the swapped pair's false answer more than it composes"
    yield beats(claim, share(copies, 0.5), share(composes, 0.5)).departing(departure)
    claim = f"{setting}: γ = 0.8 composes the two anchors more than it copies"
    yield beats(claim, share(composes, 0.8), share(copies, 0.8)).departing(departure)
    claim = f"{setting}: γ = 0.8 composes more than γ = 0.5"
    yield beats(claim, share(composes, 0.8), share(composes, 0.5)).departing(departure)


def _solution_claims(table: pd.DataFrame) -> Iterator[Claim]:
    rows = table[table["task.variant"] == "non_inferential"]
    yield from _preferences("The authors' model, with plenty of data", rows)


def _map_claims(table: pd.DataFrame) -> Iterator[Claim]:
    yield from _preferences(
        "The best setting of the map, on fresh seeds", at(table, run="map_fresh")
    )


def _map_figures(table: pd.DataFrame) -> dict[str, Figure]:
    cells = table[table.run != "map_fresh"].groupby(["gamma", "run", "learning_rate"])
    figure = Figure((11, 5.2), layout="constrained")
    axes = figure.subplots(2, len(cells) // 2, sharex=True, sharey=True)
    for ax, ((gamma, run, rate), rows) in zip(axes.flat, cells, strict=True):
        answers = {"copies": rows.ood_symmetric_accuracy, "composes": rows.ood_accuracy}
        draw_against(ax, rows, "rows", answers)
        shape = {"map_authors": "authors' model", "map_preset": "anchor preset"}[run]
        ax.set(title=f"{shape}, rate {rate:g}", xlabel="training rows", ylabel=f"γ = {gamma}")
        ax.label_outer()
    title = "share of the held-out pair's answers: median and range of seeds"
    figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=2, title=title)
    return {"solution_map": figure}


def _learning_times(runs: Runs, scale: Scale) -> pd.DataFrame:
    """The first recorded step with a training loss below 0.1, if there is one."""
    run = runs["complexity"]
    first = run.metrics[run.metrics.train_loss < _LEARNED].groupby("member").step.min()
    found = {"k": run.results["task.complexity"], "time": run.results.member.map(first)}
    return run.results[["seed", "gamma"]].assign(**found, rows=run.member(0).task.size("train"))


def _complexity_claims(table: pd.DataFrame) -> Iterator[Claim]:
    def slowing(gamma: float) -> pd.Series:
        irregular, regular = (by_seed(table, "time", gamma=gamma, k=k) for k in (5, 0))
        return np.log10(irregular / regular)

    small, large = slowing(0.8), slowing(0.3)
    for claim, effect in [
        ("At γ = 0.8, five irregular pairs take longer to fit than none", small),
        ("They slow γ = 0.8 by a larger factor than γ = 0.3", small - large),
    ]:
        found = positive(claim, mean(effect), _SLOWER, factor).departing(sweeps.departure(table))
        yield found.given(effect.notna().all(), "some members never fitted")


def _complexity_figures(table: pd.DataFrame) -> dict[str, Figure]:
    figure = Figure((5.5, 3.6), layout="constrained")
    ax = figure.subplots()
    draw_against(ax, table, "k", {f"γ = {g}": rows.time for g, rows in table.groupby("gamma")})
    ax.set(xlabel="irregular pairs", ylabel="steps to a loss of 0.1: median and range")
    ax.set_ylim(0, None)
    figure.legend(loc="outside upper center", ncols=2)
    return {"complexity": figure}


PARTS = {
    "solutions": Part(sweeps.authors, _solution_claims, measure=_measure),
    "solution_map": Part(
        sweeps.solution_map, _map_claims, _map_figures, _measure, scales=("smoke", "cpu")
    ),
    "complexity": Part(sweeps.complexity, _complexity_claims, _complexity_figures, _learning_times),
}
