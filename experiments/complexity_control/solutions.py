"""Which solution a model prefers when the data allows two, and what irregular data costs it."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.figure import Figure

from compjax.report import style
from compjax.report.panels import at
from experiments.complexity_control import sweeps
from experiments.drawing import draw_against
from experiments.evidence import Claim, higher
from experiments.study import Part, Runs, Scale

_LEARNED = 0.1


def _solution_claims(runs: Runs, scale: Scale) -> Iterator[Claim]:
    standard, small = (at(runs["solutions"].results, gamma=gamma) for gamma in (0.5, 0.8))
    for claim, better, worse in [
        (
            "at γ = 0.5 the symmetric answer is commoner than the inferential",
            standard.ood_symmetric_accuracy,
            standard.ood_accuracy,
        ),
        (
            "at γ = 0.8 the inferential answer is commoner than the symmetric",
            small.ood_accuracy,
            small.ood_symmetric_accuracy,
        ),
        (
            "the inferential answer is commoner at γ = 0.8 than at 0.5",
            small.ood_accuracy,
            standard.ood_accuracy,
        ),
    ]:
        yield higher(f"Solutions: {claim}", better, worse)


def _solution_figures(runs: Runs) -> dict[str, Figure]:
    results, figure = runs["solutions"].results, Figure((5.5, 3.6), layout="constrained")
    ax = figure.subplots()
    answers = {
        "ID, as a control": results.id_accuracy,
        "symmetric": results.ood_symmetric_accuracy,
        "inferential": results.ood_accuracy,
    }
    draw_against(ax, results, "gamma", answers)
    ax.set(xlabel=style.GAMMA_LABEL, ylabel="share of answers: median and range")
    figure.legend(loc="outside upper center", ncols=3)
    return {"solutions": figure}


def _learning_times(runs: Runs) -> pd.DataFrame:
    """The first recorded step with a training loss below 0.1; else one more than there are."""
    results, metrics = runs["complexity"].results, runs["complexity"].metrics
    first = metrics[metrics.train_loss < _LEARNED].groupby("member").step.min()
    return results.assign(
        k=results["task.complexity"], time=results.member.map(first).fillna(results.step + 1)
    )


def _complexity_claims(runs: Runs, scale: Scale) -> Iterator[Claim]:
    times = _learning_times(runs).set_index("seed")
    small, large = ([at(times, gamma=gamma, k=k).time for k in (5, 0)] for gamma in (0.8, 0.3))

    def steps(values: pd.Series) -> str:
        never = (values > times.step.max()).sum()
        words = f"{values.median():.0f} steps ({values.min():.0f} to {values.max():.0f})"
        return words + f", of which {never} never fit" * bool(never)

    def factor(values: pd.Series) -> str:
        return f"{values.median():.2f}× ({values.min():.2f} to {values.max():.2f})"

    claim = "Complexity: at γ = 0.8, five irregular pairs take longer to fit than none"
    yield higher(claim, small[0], small[1], steps)
    claim = "Complexity: that slows γ = 0.8 by a larger factor than γ = 0.3"
    found = higher(claim, small[0] / small[1], large[0] / large[1], factor)
    fitted = all(values.max() <= times.step.max() for values in (*small, *large))
    measured = f"{found.measured}; γ = 0.3 takes {steps(large[0])} against {steps(large[1])}"
    yield Claim(claim, measured, found.holds if fitted else None)


def _complexity_figures(runs: Runs) -> dict[str, Figure]:
    times, figure = _learning_times(runs), Figure((5.5, 3.6), layout="constrained")
    ax = figure.subplots()
    draw_against(
        ax, times, "k", {f"γ = {gamma}": rows.time for gamma, rows in times.groupby("gamma")}
    )
    ax.set(
        xlabel="irregular pairs", ylabel="steps to a loss of 0.1: median and range", ylim=(0, None)
    )
    figure.legend(loc="outside upper center", ncols=2)
    return {"complexity": figure}


PARTS = {
    "solutions": Part(sweeps.solutions, _solution_claims, _solution_figures),
    "complexity": Part(sweeps.complexity, _complexity_claims, _complexity_figures),
}
