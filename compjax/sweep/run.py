"""`load_run`: a run folder as tables, weights and functions."""

import functools
import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import chex
import jax
import jax.numpy as jnp
import pandas as pd

from compjax.analysis.snapshot import Snapshot, snapshot_of
from compjax.errors import InputError, listing, require, warn
from compjax.models.adapters import is_model
from compjax.models.model import Variables
from compjax.models.trees import unflatten
from compjax.runs.arrays import DamagedError
from compjax.runs.checkpoints import find_checkpoints, read_frozen
from compjax.runs.examples import example_table
from compjax.runs.ledger import Ledger
from compjax.runs.manifest import GroupRecord, Manifest
from compjax.runs.results import RESERVED_COLUMNS, Tables
from compjax.runs.weights import member_weights
from compjax.sweep.describe import describe_value
from compjax.sweep.format_1 import is_confirmed
from compjax.sweep.mapping import Chosen, choose_checkpoints, map_snapshots, read_snapshots
from compjax.sweep.member import RunMember
from compjax.sweep.rebuilt import Rebuilt, edited_model
from compjax.sweep.spec import ModelSource, TaskSource
from compjax.tables.html import card
from compjax.tasks import Task
from compjax.tasks.rows import take_rows
from compjax.training.recipe import Recipe


def load_run(
    path: str | os.PathLike[str],
    *,
    model: ModelSource | None = None,
    task: TaskSource | None = None,
) -> "Run":
    """Opens a run folder, finished or not. It writes nothing, and runs no code from the folder.

    Args:
        path: The folder.
        model: The model, as given to `run_sweep`, if it was your own. Tables and parameters open
            without it. A function is called with the config as the manifest holds it, in JSON.
        task: Likewise for the task.

    Raises:
        InputError: If the folder is not a run, or is of a newer format; or if the model does not
            behave as the one that was trained.
    """
    run = Run(Path(path).expanduser().resolve(), model, task)
    if model is not None:
        run._check_model(model, task)
    return run


class Run:
    """A run folder as it was when `load_run` opened it. Weights are read only when asked for.

    Attributes:
        path: The folder.
        manifest: Its record of groups and members. Its layout is not a public interface.
    """

    def __init__(
        self,
        path: Path,
        model: ModelSource | None = None,
        task: TaskSource | None = None,
        built: Sequence[Recipe] = (),
    ) -> None:
        self.path = path
        Manifest.read(path)  # Refuses a newer format before its blocks are read.
        # In this order, a sweep that grows meanwhile cannot show blocks of unknown members.
        self._ledger = Ledger(path)
        self.manifest = Manifest.read(path)
        self._tables, records = Tables(self.manifest, self._ledger), self.manifest.groups
        self._groups = [Rebuilt.of(*pair) for pair in zip(records, built, strict=False)] or [
            Rebuilt(self.config, record, model, task) for record in records
        ]

    @property
    def config(self) -> dict[str, Any]:
        """The config of the latest sweep on this folder, as plain dicts."""
        return self.manifest.config

    @functools.cached_property
    def results(self) -> pd.DataFrame:
        """One row per member: its values, status and final metrics."""
        return self._tables.results

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """One row per member and evaluated step."""
        return self._tables.metrics

    @property
    def steps(self) -> list[int]:
        """The checkpoint steps that every started member has, unless it has diverged.

        Raises:
            InputError: If groups differ in their number of steps.
        """
        self._common("number of steps", lambda record: record.settings["train.steps"])
        sound = self.results.member[self.results.status != "diverged"].tolist()
        found = find_checkpoints(self._ledger, sound).values()
        steps = [{checkpoint.step for checkpoint in member} for member in found if member]
        return sorted(set.intersection(*steps)) if steps else []

    @property
    def model(self) -> Any:
        """The model. Raises where groups differ, or if it is yours and was not given."""
        return self._common("model", lambda r: (r.model, _own_settings(r, "model"))).model.module

    @property
    def task(self) -> Task:
        """The task. Raises where groups differ, or if it is yours and was not given."""
        return self._common("task", lambda r: (r.task, _own_settings(r, "task"))).task

    def member(self, member: int) -> RunMember:
        """One member's own model, task, steps and values, and its `answer` to new rows."""
        return RunMember(self, self._checked(member), self._group(member), self._ledger)

    def params(self, member: int, step: int | None = None) -> chex.ArrayTree:
        """One member's `params` collection, frozen parameters included. See `snapshot`."""
        return self.variables(member, step)["params"]

    def variables(self, member: int, step: int | None = None) -> Variables:
        """One member's collections (`params`, `batch_stats`, ...) on the device. See `snapshot`."""
        return jax.tree.map(jnp.asarray, self.snapshot(member, step).variables)

    def snapshot(self, member: int, step: int | None = None) -> Snapshot:
        """One member at one checkpoint, without reading the others.

        Args:
            member: Its id.
            step: A checkpoint step. By default the member's `selected_step`, if it has one. Else
                the latest; and if that is damaged, the one before, with a warning.

        Raises:
            InputError: If there is no such member or step, or that checkpoint is damaged.
        """
        member = self._checked(member)
        try:
            step, weights = member_weights(self._ledger, member, step)
        except InputError:
            self._require_same_length()
            raise
        values, own = self.manifest.values(member), unflatten(take_rows(dict(weights), 0))
        return snapshot_of(member, step, values, own, self._frozen, self._group(member))

    def apply_fn(
        self, member: int, step: int | None = None
    ) -> Callable[[chex.ArrayTree, chex.ArrayTree], chex.ArrayTree]:
        """`(params, x) -> outputs` in evaluation mode, with that step's batch statistics."""
        return self.snapshot(member, step).apply_fn

    def map(
        self,
        function: Callable[[Snapshot], object],
        members: Chosen = None,
        steps: Chosen = None,
        progress: bool = True,
    ) -> pd.DataFrame:
        """Applies a function to members × checkpoints. One snapshot is in memory at a time.

        Args:
            function: From a `Snapshot` to a number, or a dict of columns; or several rows, as a
                list or generator of dicts, or a DataFrame.
            members: Ids; by default all. Those that have diverged or have no checkpoint are left
                out, as is a damaged checkpoint, with a warning that names them.
            steps: Checkpoint steps, where −1 is each member's last or selected; by default all.
            progress: Whether to show progress on standard error, if it takes long.

        Returns:
            The columns `member`, each axis and `step`, then the function's; `value` for a number.

        Raises:
            InputError: Before any call, if a member or step does not exist; or if a call fails.
        """
        chosen = choose_checkpoints(self, members, steps, warn)
        return map_snapshots(function, read_snapshots(self, chosen, warn, progress))

    def predictions(
        self, member: int | Iterable[int] | None = None, split: str | None = None
    ) -> pd.DataFrame:
        """Final per-example results: `member`, `split`, `row` (its id), and the task's values.

        A task on your own files adds `input`, `target` and `output` as text; `output` is missing
        where a split has no `prediction`. The wrong rows then come first, or for numbers the
        largest errors, and `sort_index()` restores the order of the files.

        Args:
            member: One id or several; by default every member whose status is `ok`.
            split: By default all.

        Raises:
            InputError: If a member has no saved predictions, there is no such split, or the folder
                has trained on since it was opened.
        """
        finished = self.results.member[self.results.status == "ok"].tolist()
        ids = finished if member is None else member if isinstance(member, Iterable) else [member]
        members, is_ok = list(map(self._checked, ids)), set(finished)
        for i in members:
            require(i in is_ok, f"member {i} has no predictions: it is unfinished or diverged")
        self._require_same_length()
        return example_table(self.manifest, self._ledger, members, split)

    def write_report(
        self, out: str | os.PathLike[str] | None = None, *, log_steps: bool | None = None
    ) -> Path:
        """Writes the phase diagram and `report.html`, with any analysis; gives the page's path.

        Args:
            out: A file outside the run. Only the page is then written, and only there.
            log_steps: Whether steps are on a log scale; by default, if evaluations are log-spaced.

        Raises:
            InputError: If `out` is a folder, is inside the run, or holds other data than a page.
        """
        # Matplotlib is slow to import.
        from compjax.report.destination import page_path
        from compjax.report.page import write_report

        usual = out is None or Path(out).expanduser().resolve() == self.path / "report.html"
        file = None if usual else page_path(out or "", [self.path])
        tables = self.manifest, self.results, self.metrics
        return write_report(self.path, *tables, file=file, log_steps=log_steps)

    def __repr__(self) -> str:
        counts = self.results.status.value_counts()
        return f"Run({str(self.path)!r}: {', '.join(f'{n} {s}' for s, n in counts.items())})"

    def _repr_html_(self) -> str:
        results = self.results
        axes = [a for a in self.manifest.values(0) if a != "seed" and results[a].nunique(False) > 1]
        metrics = results.loc[:, "status":].filter(regex="(?<!_max)$")
        metrics = metrics.drop(columns=list(RESERVED_COLUMNS), errors="ignore")
        cells = results.groupby(axes or (lambda _: 0), dropna=False, sort=False)
        table = cells[list(metrics)].median().assign(seeds=cells.size()).reset_index(drop=not axes)
        return card(repr(self), "Medians over seeds; run.results has every member.", table)

    @functools.cached_property
    def _frozen(self) -> chex.ArrayTree:
        if not self.manifest.groups[0].given["frozen"]:
            return {}
        try:
            return unflatten(read_frozen(self.path))
        except DamagedError as error:
            raise InputError(
                f"{self.path / 'frozen'} is damaged ({error}); run the sweep again to rewrite it"
            ) from error

    def _require_same_length(self) -> None:
        """Training on replaces files that these tables stand for."""
        was, now = (m.config["train"]["steps"] for m in (self.manifest, Manifest.read(self.path)))
        require(
            was == now,
            f"{self.path} has trained on from {was} to {now} steps since this run was opened; "
            "open it again with load_run",
        )

    def _check_model(self, model: ModelSource, task: TaskSource | None) -> None:
        """Checks the first group now. The others are checked when their model is first used."""
        first = self._groups[0]
        has_task = task is not None or first.record.task["builtin"]
        if not has_task and not is_model(model):
            return  # The function that builds the model cannot be called.
        fields = describe_value(first.model.options)
        if first.record.behaviour:
            return
        last = [first.record.settings["train.steps"]]
        finished = self.results.member[self.results.status == "ok"] if has_task else ()
        for member in (m for m in finished if self._group(m) is first):
            if self.member(member).steps[-1:] == last and is_confirmed(
                self._ledger, self.snapshot(member)
            ):
                return
        require(fields == first.record.model["options"], edited_model(["fields"]))

    def _checked(self, member: int) -> int:
        count = len(self.manifest.members)
        require(
            isinstance(member, numbers.Real) and member in range(count),
            f"there is no member {member}; the ids are 0 to {count - 1}",
        )
        return int(member)

    def _group(self, member: int) -> Rebuilt:
        return self._groups[self.manifest.members[self._checked(member)].group]

    def _common(self, what: str, aspect: Callable[[GroupRecord], object]) -> Rebuilt:
        first, *others = self._groups
        require(
            all(aspect(other.record) == aspect(first.record) for other in others),
            f"the {what} differs along {listing(first.record.values)}; ask run.member(i) instead",
        )
        return first


def _own_settings(record: GroupRecord, section: str) -> dict[str, Any]:
    """The axis values of one section; they may change a user's object without showing in it."""
    return {path: v for path, v in record.values.items() if path.startswith(f"{section}.")}
