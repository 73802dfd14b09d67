"""An analysis as the parts of a page: for each panel, its figures and its table of scores."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from compjax.analysis.readings import OUTPUT
from compjax.report.analysis import condensation_figure, embedding_figure, ranks_figure
from compjax.report.panels import Panel, analysed_panels, by_class, cell_label
from compjax.runs.analysis import Analysis, Example

_MOST_SCORES = 40
_PICTURES = {
    "condensation": (condensation_figure, "condensation"),
    "embedding": (embedding_figure, "embedding_order"),
}


class Scores(NamedTuple):
    """One panel's table of the analyses that run the model, as text."""

    title: str
    columns: list[str]
    rows: list[list[str]]


def analysis_figures(
    analysis: Analysis, panels: Sequence[Panel], results: pd.DataFrame, metrics: pd.DataFrame
) -> Iterator[tuple[str, str, Figure]]:
    """`(kind, title, figure)`, where the kind is `ranks`, `condensation` or `embedding`."""
    for panel in analysed_panels(panels, analysis.weights):
        weights, own = panel.of(analysis.weights), panel.of(results)
        metric = panel.phases.ood_metric if panel.phases else panel.headline
        yield "ranks", panel.title, ranks_figure(weights, own, panel.of(metrics), metric)
        for kind, (draw, measure) in _PICTURES.items():
            if examples := [
                e for e in analysis.examples if e.kind == kind and e.member in panel.members
            ]:
                titles = [_title(example, own, weights, measure) for example in examples]
                title = "; ".join(filter(None, [panel.title, examples[0].parameter]))
                yield kind, title, draw(examples, titles)


def score_tables(
    analysis: Analysis, panels: Sequence[Panel], results: pd.DataFrame
) -> list[Scores]:
    """For each class of members, the median scores at their first and last steps."""
    tables = []
    for panel in analysed_panels(panels, analysis.activations):
        found = panel.of(analysis.activations)
        own = by_class(results[results.member.isin(found.member)])
        classes = {name: found[found.member.isin(rows.member)] for name, rows in own.items()}
        keys = found[["analysis", "site", "target"]].drop_duplicates().head(_MOST_SCORES)
        rows = [
            [_score_name(name, site, target)]
            + [
                _cell(t[(t.analysis == name) & (t.site == site) & (t.target == target)])
                for t in classes.values()
            ]
            for name, site, target in keys.itertuples(index=False)
        ]
        tables.append(Scores(panel.title, list(classes), rows))
    return tables


def _score_name(analysis: str, site: str, target: str) -> str:
    words = "probe" if analysis == "probes" else analysis.replace("_", " ")
    if target:
        return f"{words} for {target} at {site}"
    return words if site == OUTPUT else f"{words} at {site}"


def _cell(rows: pd.DataFrame) -> str:
    if rows.empty:
        return ""
    last = rows.loc[rows.groupby("member").step.idxmax()]
    untrained = rows.score[(rows.step == 0) & last.step.any()]
    start = f"{untrained.median():z.2f} → " if len(untrained) else ""
    control = f" ({last.control.median():z.2f})" if last.control.notna().any() else ""
    return f"{start}{last.score.median():z.2f}{control}"


def _title(example: Example, results: pd.DataFrame, weights: pd.DataFrame, measure: str) -> str:
    member = results[results.member == example.member].iloc[0]
    rows = weights[(weights.member == example.member) & (weights.step == example.step)]
    score = rows[rows.parameter == example.parameter][measure].mean()
    phase = "" if pd.isna(member.get("phase")) else f"Phase {member.phase}: "
    values = cell_label(member.gamma, member.weight_decay)
    return f"{phase}member {example.member}\n{values}\n{measure.split('_')[-1]} {score:z.2f}"
