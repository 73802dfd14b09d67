"""`report.html`: one page, with nothing fetched and no script."""

import collections
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import matplotlib as mpl
import pandas as pd

from compjax.errors import InputError, RunWarning
from compjax.report import style
from compjax.report.curves import curve_names, curves_figure, monitored_names
from compjax.report.diagnosis import diagnosis_section
from compjax.report.diagram import diagram_figure
from compjax.report.exposure import audit_sections
from compjax.report.findings import analysis_figures, score_tables
from compjax.report.html import Image, render
from compjax.report.lengths import lengths_figure
from compjax.report.panels import MOST_ANALYSED_PANELS, Panel, label, split_panels
from compjax.report.pivots import pivots_figure
from compjax.runs.analysis import Analysis
from compjax.runs.diagnosis import read_diagnosis
from compjax.runs.exposure import read_exposure
from compjax.runs.files import write_file
from compjax.runs.manifest import Manifest
from compjax.runs.pivots import read_pivots

_MOST_CURVE_PANELS, _MOST_ROWS = 24, 2000
T = TypeVar("T")


def write_report(
    root: Path,
    manifest: Manifest,
    results: pd.DataFrame,
    metrics: pd.DataFrame,
    fresh: Analysis | None = None,
) -> Path:
    """Writes `phase_diagram.png`, `phase_diagram.pdf` and `report.html`; returns the last.

    The page shows the folder's analysis, audit and diagnosis, if it has them. Given a `fresh`
    analysis, only the page is written, into that one's folder.
    """
    pivots, panels = _saved(read_pivots, root), split_panels(manifest)
    analysis = fresh or _saved(Analysis.read, root)
    exposure, diagnosis = _saved(read_exposure, root), _saved(read_diagnosis, root)
    with mpl.rc_context(style.RC):
        figure = diagram_figure(results, panels)
        png = style.render(figure)
        if not fresh:
            write_file(root / "phase_diagram.png", png)
            write_file(root / "phase_diagram.pdf", style.render(figure, "pdf"))
        analysed = collections.defaultdict(list)
        for kind, title, drawn in (
            analysis_figures(analysis, panels, results, metrics) if analysis else ()
        ):
            analysed[kind].append(Image.of(drawn, title))
        images = {
            "diagram": Image.of(figure, png=png),
            "curves": [
                Image.of(curves_figure(panel.of(metrics), names), panel.title)
                for panel in panels[:_MOST_CURVE_PANELS]
                if (names := curve_names(panel, metrics))
            ],
            "monitored": [
                Image.of(curves_figure(panel.of(metrics), names), panel.title)
                for panel in panels[:MOST_ANALYSED_PANELS]
                if (names := monitored_names(panel.of(metrics)))
            ],
            "lengths": Image.of(lengths) if (lengths := lengths_figure(results, panels)) else None,
            "pivots": pivots and Image.of(pivots_figure(pivots), f"Member {pivots[0].member}"),
            "commutativity": _commutativity(results, panels),
        }

    page = render(
        "page",
        name=root.name,
        manifest=manifest,
        diagnosis=diagnosis and diagnosis_section(diagnosis),
        subjects=dict.fromkeys(f"{g.model['name']} on {g.task['name']}" for g in manifest.groups),
        notes=dict.fromkeys(note for g in manifest.groups for note in g.task.get("notes", ())),
        statuses=results.status.value_counts().to_dict(),
        has_phases=any(panel.phases for panel in panels),
        hidden_panels=max(0, len(panels) - _MOST_CURVE_PANELS),
        columns=list(results.columns),
        rows=_cells(results.head(_MOST_ROWS), axes=list(manifest.values(0))),
        settings=_settings(manifest),
        analysis=analysis,
        outdated=analysis and analysis.trained != results.step.tolist(),
        analysed=analysed,
        audits=audit_sections(exposure["audits"]) if exposure else [],
        audit_outdated=exposure and exposure["trained"] != results.step.tolist(),
        scores=score_tables(analysis, panels, results) if analysis else [],
        most_analysed=MOST_ANALYSED_PANELS if len(panels) > MOST_ANALYSED_PANELS else None,
        **images,
    )
    path = (fresh.path if fresh else root) / "report.html"
    write_file(path, page)
    return path


def _saved(read: Callable[[Path], T], root: Path) -> T | None:
    try:
        return read(root)
    except InputError as error:  # The rest of the page, and a sweep that ends with it, still count.
        warnings.warn(str(error), RunWarning, stacklevel=4)
        return None


def _commutativity(results: pd.DataFrame, panels: list[Panel]) -> Image | None:
    if "ood_commutativity" not in results:
        return None
    return Image.of(diagram_figure(results, panels, "ood_commutativity"))


def _cells(table: pd.DataFrame, axes: list[str]) -> list[list[str]]:
    def text(column: str, value: Any) -> str:
        if column in axes:
            return label(value)
        return "" if pd.isna(value) else f"{value:.4g}" if isinstance(value, float) else str(value)

    return [[text(*cell) for cell in row.items()] for row in table.to_dict("records")]


def _settings(manifest: Manifest) -> dict[str, str]:
    """The grid, then each resolved field with the values that it takes over the groups."""
    grid = manifest.config["grid"]
    values = {f"grid.{k}": v for k, v in grid.items() if isinstance(v, list)}
    values |= {f"grid.scalars.{name}": v for name, v in grid["scalars"].items()}
    for group in manifest.groups:
        for path, value in group.settings.items():
            values.setdefault(path, []).append(value)
    return {path: ", ".join(dict.fromkeys(map(label, v))) for path, v in values.items()}
