"""`report.html`: a run's own results, and a section from each instrument that has one for it."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure

from compjax import registry
from compjax.errors import InputError, listing, warn
from compjax.escaping import printable
from compjax.report import curves, search, style
from compjax.report.axes import is_number, label, rounded
from compjax.report.diagram import diagram_figure
from compjax.report.html import document, render
from compjax.report.panels import Panel, diagram_panels, scored_at, split_panels
from compjax.runs.files import write_file
from compjax.runs.manifest import Manifest
from compjax.runs.results import count_stopped

_MOST_CURVE_PANELS, _MOST_MONITORED_PANELS, _MOST_SEARCH_PANELS, _MOST_ROWS = 24, 6, 8, 2000
_MOST_LISTED = 6


class Page(NamedTuple):
    """What an instrument's `section(page)` is given.

    Attributes:
        path: The run's folder.
        out: The folder of its analysis, which is the same unless the user has named another.
        results: As `Run.results`.
        metrics: As `Run.metrics`.
        panels: The sets of members that differ only in seed, γ and λ. In a search they differ only
            in seed, and the best come first.
        diagrams: The sets that the report's own figures show, over the axes that vary.
    """

    path: Path
    out: Path
    results: pd.DataFrame
    metrics: pd.DataFrame
    panels: list[Panel]
    diagrams: list[Panel]

    def figure(self, metric: str | None = None) -> Figure:
        """A column of the results over the axes that vary; by default the task's own scores."""
        if self.diagrams[0].scattered:
            shown = self.diagrams[:_MOST_SEARCH_PANELS]
            figure = search.search_figure(self.results, shown, self.panels, metric)
        else:
            figure = diagram_figure(self.results, self.diagrams, metric)
        # The figure is also a file, which travels without the page.
        if chosen := _selections(self.diagrams):
            names = listing(dict.fromkeys(printable(each["metric"]) for each in chosen))
            width, height = figure.get_size_inches()
            text = textwrap.fill(f"At the steps that {names} selected", int(13 * width))
            figure.suptitle(text, fontsize="small")
            figure.set_figheight(height + 0.25)
        return figure

    def lines(self, panel: Panel, table: pd.DataFrame) -> dict[str, curves.Lines]:
        """A panel's table by step, as the rows of its curves. A search has one, of its best."""
        if not panel.scattered:
            return curves.grid_rows(panel, table)
        best = search.best_settings(panel, self.panels, self.results)
        texts = search.best_labels(panel, best, self.results) if best else []
        lines = {text: own.of(table) for text, own in zip(texts, best, strict=True)}
        return {"": lines} if lines else {}


@mpl.rc_context(style.RC)
def write_report(
    root: Path,
    manifest: Manifest,
    results: pd.DataFrame,
    metrics: pd.DataFrame,
    out: Path | None = None,
    *,
    file: Path | None = None,
    log_steps: bool | None = None,
) -> Path:
    """Writes `phase_diagram.png`, `phase_diagram.pdf` and `report.html`; returns the last.

    Only the page is written if it is to go to another `file`, or beside an analysis in the folder
    `out`. `log_steps` is that of `plot_curves`.
    """
    panels = diagram_panels(manifest)
    ranked = search.best_first(split_panels(manifest), results)
    page, shown = (
        Page(root, out or root, results, metrics, ranked, panels),
        results.head(_MOST_ROWS),
    )
    diagram = page.figure()
    png = style.render(diagram)
    if not (out or file):
        write_file(root / "phase_diagram.png", png)
        write_file(root / "phase_diagram.pdf", style.render(diagram, "pdf"))
    is_search = panels[0].scattered
    most = _MOST_SEARCH_PANELS if is_search else _MOST_CURVE_PANELS
    log_steps = curves.is_log_spaced(metrics) if log_steps is None else log_steps
    lines = list(_lines(page, panels[:most]))
    body = render(
        __file__,
        manifest=manifest,
        sections=_sections(page),
        subjects=dict.fromkeys(f"{g.model['name']} on {g.task['name']}" for g in manifest.groups),
        notes=dict.fromkeys(note for g in manifest.groups for note in g.task["notes"]),
        statuses=results.status.value_counts().to_dict(),
        selections=_selections(panels),
        is_patient=any(group.settings.get("train.patience") for group in manifest.groups),
        stopped=count_stopped(manifest, results),
        when=scored_at(panels),
        has_phases=[bool(panel.phases) for panel in panels],
        best=[_best(page, panel) for panel in panels[:most]] if is_search else None,
        diagram=diagram,
        png=png,
        curves=[
            (panel.title, curves.curves_figure(panel, rows, names, log_steps))
            for panel, rows in lines
            for names in curves.curve_names(panel, metrics)
        ],
        log_steps=log_steps,
        is_ragged=any(
            rows.groupby("member").step.max().nunique() > 1
            for _, figure in lines
            for row in figure.values()
            for rows in row.values()
        ),
        hidden_panels=max(0, len(panels) - most),
        monitored=[
            (panel.title, curves.curves_figure(panel, rows, names, log_steps))
            for panel, rows in lines[:_MOST_MONITORED_PANELS]
            if (names := curves.monitored_names(panel.of(metrics)))
        ],
        rows=shown.assign(
            **{
                axis: shown[axis].map(rounded if is_search else label)
                for axis in manifest.values(0)
            }
        ),
        settings=_settings(manifest),
    )
    write_file(file := file or page.out / "report.html", document(root.name, body))
    return file


def _lines(page: Page, panels: Sequence[Panel]) -> Iterator[tuple[Panel, dict[str, curves.Lines]]]:
    for panel in panels:
        if rows := page.lines(panel, curves.with_outcomes(panel.of(page.metrics), page.results)):
            yield panel, rows


def _best(page: Page, panel: Panel) -> tuple[str, list[str], pd.DataFrame]:
    """A panel's title, what ranks its settings, and the table of the best."""
    best = search.best_settings(panel, page.panels, page.results)
    return panel.title, list(panel.ranking), search.best_table(panel, best, page.results)


def _selections(panels: Sequence[Panel]) -> list[dict[str, Any]]:
    return list({repr(p.selection): p.selection for p in panels if p.selection}.values())


def _sections(page: Page) -> dict[str, Markup]:
    """By `PLACE`: the `top`, the `middle` after the diagram, or the `end` before the results."""
    places = dict.fromkeys(("top", "middle", "end"), Markup())
    for module in registry.modules("section").values():
        try:
            places[getattr(module, "PLACE", "middle")] += module.section(page) or ""
        except InputError as error:  # The other sections, and a sweep that ends here, still count.
            warn(str(error))
    return places


def _settings(manifest: Manifest) -> dict[str, str]:
    """The grid, then each resolved field with the values that it takes over the groups."""
    grid = manifest.config["grid"]
    values = {f"grid.{k}": v for k, v in grid.items() if isinstance(v, list)}
    values |= {f"grid.scalars.{name}": v for name, v in grid["scalars"].items()}
    if points := grid.get("points"):
        named = dict.fromkeys(axis for point in points for axis in point)
        values["grid.points"] = [f"{len(points)}, which set {listing(named)}"]
        for axis in named.keys() & manifest.members[0].values.keys():
            path = f"grid.{axis}" if axis in grid else f"grid.scalars.{axis}"
            values[path] = [member.values[axis] for member in manifest.members]
    for group in manifest.groups:
        for path, value in group.settings.items():
            values.setdefault(path, []).append(value)
    return {path: _listed(own, bool(points)) for path, own in values.items()}


def _listed(values: Sequence[Any], in_brief: bool) -> str:
    distinct = {label(value): value for value in values}
    numbers = [value for value in distinct.values() if is_number(value)]
    if not in_brief or len(numbers) <= _MOST_LISTED:
        return ", ".join(distinct)
    span = f"{len(numbers)} values from {rounded(min(numbers))} to {rounded(max(numbers))}"
    return ", ".join([*(text for text, value in distinct.items() if not is_number(value)), span])
