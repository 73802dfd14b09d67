"""`audit_run`: the exposure of a run's test rows, joined with its members' results."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import numpy as np
import pandas as pd

from compjax.errors import listing, require, unknown
from compjax.exposure.auditing import Audit, audit_task
from compjax.exposure.success import records, success_table
from compjax.instruments.audit.files import save_exposure
from compjax.report.panels import Panel, by_class, label, split_panels
from compjax.report.search import best_first
from compjax.runs.data import data_facts, same_data
from compjax.runs.files import require_writable
from compjax.runs.ledger import Ledger
from compjax.runs.predictions import Predictions
from compjax.sweep.run import Run, load_run

_USUAL_METRICS = ("accuracy", "mse", "loss")


class RunAudit(NamedTuple):
    """What `audit_run` found.

    Attributes:
        audits: One for each distinct task and split: its `title`, `split` and `Audit.to_json()`.
        queries: `exposure.csv`: the `Audit.queries` of all, each with the `audit` that it is of and
            its mean `score` over the members.
        success: `Audit.success()` for each `audit`, `panel` and set of `models`: those of one
            phase, or in a task without phases those of one γ.
    """

    audits: list[dict[str, Any]]
    queries: pd.DataFrame
    success: pd.DataFrame


def audit_run(
    run: Run | str | os.PathLike[str],
    splits: str | Sequence[str] | None = None,
    *,
    metric: str | None = None,
    view: str | Callable[[chex.ArrayTree], object] | None = None,
    max_order: int = 3,
    save: bool = True,
) -> RunAudit:
    """Audits a run's own task, and shows its members' scores against exposure in the report.

    Args:
        run: A run or its folder. For a task of your own, pass `load_run(path, task=...)`.
        splits: The queries; by default every split but `train`.
        metric: Of the per-example results; by default the accuracy, or else that of the headline.
        view: As for `compjax.exposure.audit_task`.
        max_order: Likewise.
        save: Whether to write `exposure.csv`, `exposure.json` and the report into the folder.

    Raises:
        InputError: If there is no such split or metric, the task's inputs have no components, or
            the folder cannot be written.

    Example:
        >>> import compjax
        >>> config = compjax.get_config()
        >>> config.task.name, config.model.width, config.train.steps = "addition", 8, 2
        >>> run = compjax.run_sweep(config, "runs/audited", progress=False, report=False)
        >>> compjax.audit_run(run, save=False).audits[0]["verdict"]
        'This split mostly tests composition: known values, in pairs that training lacks.'
    """
    run = run if isinstance(run, Run) else load_run(run)
    if save:
        require_writable(run.path, "use --out and --report, or save=False")
    by_task: dict[str, list[Panel]] = {}
    for panel in best_first(split_panels(run.manifest), run.results):
        by_task.setdefault(panel.fingerprint, []).append(panel)

    audits: list[dict[str, Any]] = []
    tables = []
    for panels in by_task.values():
        task = run.member(panels[0].members[0]).task
        require(
            same_data(data_facts(task), panels[0].group.task),
            "the task's data is not what this run trained on; give the task that it did",
        )
        held_out = [name for name in task.splits if name != "train"]
        require(splits or held_out, "this task has no split but train; there is nothing to audit")
        values = [panel.group.values for panel in panels]
        own = [f"{k} = {label(v)}" for k, v in values[0].items() if all(x[k] == v for x in values)]
        chosen = [splits] if isinstance(splits, str) else splits or held_out
        scores = _read_scores(run, panels, chosen, metric)
        for split in chosen:
            found = audit_task(task, split, view=view, max_order=max_order)
            title = "; ".join([split, *(own if len(by_task) > 1 else ())])
            joined, queries = _join(found, run, panels, scores[split])
            audits.append({"title": title} | joined)
            tables.append(queries.rename(columns={"audit": "audit (component)"}))

    titles = [each["title"] for each in audits]
    queries = pd.concat(tables, keys=titles, names=["audit", None]).reset_index(0)
    success = [{"audit": each["title"], **row} for each in audits for row in each["success"]]
    if save:
        save_exposure(run.path, queries, audits, run.results.step.tolist())
        run.write_report()
    return RunAudit(audits, queries.reset_index(drop=True), pd.DataFrame(success))


def join_by_position(
    found: Audit, run: Run, split: str | None, metric: str | None
) -> tuple[dict[str, Any], pd.DataFrame]:
    """An audit of files as JSON, and its queries, with the scores of a run on the same rows."""
    size, panels = len(found.queries), split_panels(run.manifest)
    require(
        len({panel.fingerprint for panel in panels}) == 1,
        f"{run.path} has several tasks; audit them all with `compjax audit {run.path}`",
    )
    sizes = panels[0].splits
    if split is not None and split not in sizes:
        raise unknown("split", split, sizes)
    fitting = [name for name, rows in sizes.items() if rows == size and split in (None, name)]
    require(
        len(fitting) == 1,
        f"there are {size:,} test rows, and the run's splits have "
        f"{listing(f'{name} {rows:,}' for name, rows in sizes.items())}; "
        + ("name the one that holds them (--split)" if fitting else "give the same rows to both"),
    )
    return _join(found, run, panels, _read_scores(run, panels, fitting, metric)[fitting[0]])


@dataclasses.dataclass
class _Scores:
    """One split's per-example values of a metric, for each member that has finite ones."""

    split: str
    metric: str | None
    members: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    blank: np.ndarray | bool = False


def _read_scores(
    run: Run, panels: list[Panel], splits: Sequence[str], metric: str | None
) -> dict[str, _Scores]:
    """For all splits at once, since a member's predictions are one file."""
    found = {split: _Scores(split, metric) for split in splits}
    predictions = Predictions(Ledger(run.path))
    for panel in panels:
        for member in panel.of(run.results[run.results.status == "ok"]).member:
            saved = predictions[member]
            for scores in (found[split] for split in found if split in saved):
                scores.metric = _metric(saved[scores.split], scores.metric, panel.scores[0])
                values = saved[scores.split][scores.metric].ravel()
                # Only a row whose labels are all padding has no accuracy.
                accuracy = saved[scores.split].get("accuracy", np.zeros(len(values)))
                scores.blank = np.isnan(accuracy).reshape(len(values), -1).all(axis=1)
                if (np.isfinite(values) | scores.blank).all():
                    scores.members[member] = values
    return found


def _join(
    found: Audit, run: Run, panels: list[Panel], scores: _Scores
) -> tuple[dict[str, Any], pd.DataFrame]:
    tables, total, labelled = [], np.zeros(len(found.queries)), np.logical_not(scores.blank)
    for panel in panels:
        for name, rows in by_class(panel.of(run.results)).items():
            if own := [scores.members[m] for m in rows.member if m in scores.members]:
                total += np.sum(own, axis=0)
                models = f"{name} (n = {len(own)})"
                scored = success_table(found.queries[labelled], np.array(own)[:, labelled])
                tables.append(scored.assign(panel=panel.title, models=models))

    joined = found.to_json() | {"split": scores.split}
    if left_out := sorted({m for panel in panels for m in panel.members} - scores.members.keys()):
        who = "Members {} have no" if len(left_out) > 1 else "Member {} has no"
        who = who.format(listing(left_out)) if tables else "No member has"
        reason = "unfinished, diverged, or without predictions, which the same sweep would make"
        joined["notes"] = [*found.notes, f"{who} per-example results: {reason}."]
    if not tables:
        return joined, found.queries
    queries = found.queries.rename(columns={"score": "score (component)"})
    success = {"metric": scores.metric, "success": records(pd.concat(tables))}
    return joined | success, queries.assign(score=total / len(scores.members))


def _metric(saved: dict[str, np.ndarray], chosen: str | None, headline: str) -> str:
    names = [
        name
        for name, values in saved.items()
        if values.size == len(values) and name != "row" and not name.startswith("prediction")
    ]
    if chosen is None:
        own = sorted((name for name in names if f"_{headline}".endswith(f"_{name}")), key=len)
        chosen = next((name for name in (*own[-1:], *_USUAL_METRICS, *names) if name in names), "")
    if chosen not in names:
        raise unknown("per-example metric", chosen, names)
    return chosen
