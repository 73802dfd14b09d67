"""`load_run`: a run folder as tables, weights and functions."""

import functools
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from compjax.errors import InputError, RunWarning, listing, require, unknown
from compjax.models.calling import merge, unflatten
from compjax.presets.fields import with_values
from compjax.runs.arrays import DamagedError
from compjax.runs.checkpoints import find_checkpoints, read_frozen
from compjax.runs.ledger import Ledger
from compjax.runs.manifest import GroupRecord, Manifest
from compjax.runs.predictions import read_predictions
from compjax.runs.results import metrics_table, results_table
from compjax.tasks import Task
from compjax.training.learner import Bound, Learner
from compjax.workflows.groups import (
    ModelSource,
    TaskSource,
    builtin_model,
    builtin_task,
    own_model,
    own_task,
)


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
        InputError: If the folder is not a run, or is of a newer format.
    """
    return Run(Path(path).expanduser().resolve(), model, task)


class Run:
    """A run folder as it was when `load_run` opened it. Weights are read only when asked for.

    Attributes:
        path: The folder.
    """

    def __init__(
        self,
        path: Path,
        model: ModelSource | None = None,
        task: TaskSource | None = None,
        built: Sequence[Learner] = (),
    ) -> None:
        self.path = path
        Manifest.read(path)  # Refuses a newer format before its blocks are read.
        # In this order, a sweep that grows meanwhile cannot show blocks of unknown members.
        self._ledger = Ledger(path)
        self._manifest = Manifest.read(path)
        self._groups = [_Group(self.config, r, model, task) for r in self._manifest.groups]
        # A sweep hands over its own objects, whose config need not survive JSON.
        for group, learner in zip(self._groups, built, strict=False):
            group.task, group.model = learner.task, learner.model

    @property
    def config(self) -> dict[str, Any]:
        """The config of the latest sweep on this folder, as plain dicts."""
        return self._manifest.config

    @functools.cached_property
    def results(self) -> pd.DataFrame:
        """One row per member: its values, status and final metrics."""
        return results_table(self._manifest, self._ledger)

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """One row per member and evaluated step."""
        return metrics_table(self._manifest, self._ledger)

    @property
    def steps(self) -> list[int]:
        """The checkpoint steps that every started member has. Raises where groups differ."""
        self._common("number of steps", lambda record: record.settings["train.steps"])
        found = find_checkpoints(self._ledger, range(len(self._manifest.members))).values()
        steps = [{checkpoint.step for checkpoint in member} for member in found if member]
        return sorted(set.intersection(*steps)) if steps else []

    @property
    def model(self) -> nn.Module:
        """The Linen module. Raises where groups differ, or if it is yours and was not given."""
        return self._common("model", lambda r: (r.model, _own_settings(r, "model"))).model

    @property
    def task(self) -> Task:
        """The task. Raises where groups differ, or if it is yours and was not given."""
        return self._common("task", lambda r: (r.task, _own_settings(r, "task"))).task

    def member(self, member: int) -> "RunMember":
        """One member's own model, task, steps and values."""
        return RunMember(self, self._checked(member))

    def params(self, member: int, step: int | None = None) -> dict[str, Any]:
        """One member's `params` collection, frozen parameters included. See `variables`."""
        return self.variables(member, step)["params"]

    def variables(self, member: int, step: int | None = None) -> dict[str, Any]:
        """One member's collections (`params`, `batch_stats`, ...), without reading the others'.

        Args:
            member: Its id.
            step: A checkpoint step. By default the latest; if that is damaged, the one before,
                with a warning.

        Raises:
            InputError: If there is no such member or step, or that checkpoint is damaged.
        """
        member = self._checked(member)
        checkpoints = find_checkpoints(self._ledger, [member])[member]
        require(checkpoints, f"member {member} has no checkpoints: they are off, or it has not run")
        chosen = [c for c in checkpoints if step is None or c.step == step]
        if not chosen:
            steps = listing(c.step for c in checkpoints)
            raise InputError(f"member {member} has no checkpoint at step {step}; it has {steps}")
        block = self._ledger.blocks(member)[-1]
        problem = "is missing" if block.finished and checkpoints[-1].step < block.step else None
        for checkpoint in reversed(chosen):
            try:
                weights = {p: w[0] for p, w in checkpoint.read("weights", [member]).items()}
            except DamagedError as error:
                if not checkpoint.folder.exists():  # A running sweep has just pruned it.
                    return self.variables(member, step)
                problem = f"is damaged ({checkpoint.folder}: {error})"
                continue
            if problem and step is None:
                message = (
                    f"member {member}'s last checkpoint {problem}; using step {checkpoint.step}"
                )
                warnings.warn(message, RunWarning, stacklevel=2)
            return jax.tree.map(jnp.asarray, merge(unflatten(weights), self._frozen))
        raise InputError(f"member {member}'s checkpoint {problem}; use another step")

    def apply_fn(self, member: int, step: int | None = None) -> Callable[[Any, Any], Any]:
        """`(params, x) -> outputs` in evaluation mode, with that step's batch statistics."""
        apply, state = self._group(member).apply, self.variables(member, step)
        del state["params"]
        # As a pytree, so that one compiled program can serve every member and step of a group.
        return jax.tree_util.Partial(apply, state)

    def predictions(
        self, member: int | Iterable[int] | None = None, split: str | None = None
    ) -> pd.DataFrame:
        """Final per-example results: `member`, `split`, `row` (its id), and the task's values.

        Args:
            member: One id or several; by default every member that has them.
            split: By default all.

        Raises:
            InputError: If a member has no saved predictions, or there is no such split.
        """
        finished = self.results.member[self.results.status == "ok"].tolist()
        ids = finished if member is None else member if isinstance(member, Iterable) else [member]
        frames = []
        for i in map(self._checked, ids):
            splits = read_predictions(self.path, i) if i in finished else {}
            if member is None and not splits:
                continue
            require(
                splits,
                f"member {i} has no predictions: it is unfinished or diverged, or "
                "eval.predictions was off",
            )
            if split is not None and split not in splits:
                raise unknown("split", split, splits)
            for name in splits if split is None else [split]:
                columns = {key: _column(array) for key, array in splits[name].items()}
                frames.append(pd.DataFrame({"member": i, "split": name} | columns))
        require(frames, "no member has predictions: none has finished, or eval.predictions was off")
        return pd.concat(frames, ignore_index=True)

    def write_report(self) -> Path:
        """Writes the phase diagram and `report.html`, and returns the page's path."""
        from compjax.report.page import write_report  # Matplotlib is slow to import.

        return write_report(self.path, self._manifest, self.results, self.metrics)

    def __repr__(self) -> str:
        counts = self.results.status.value_counts()
        return f"Run({str(self.path)!r}: {', '.join(f'{n} {s}' for s, n in counts.items())})"

    @functools.cached_property
    def _frozen(self) -> dict[str, Any]:
        if not self._manifest.groups[0].given["frozen"]:
            return {}
        try:
            return {"params": unflatten(read_frozen(self.path))}
        except DamagedError as error:
            raise InputError(
                f"{self.path / 'frozen'} is damaged ({error}); run the sweep again to rewrite it"
            ) from error

    def _checked(self, member: int) -> int:
        count = len(self._manifest.members)
        require(
            isinstance(member, numbers.Real) and member in range(count),
            f"there is no member {member}; the ids are 0 to {count - 1}",
        )
        return int(member)

    def _group(self, member: int) -> "_Group":
        return self._groups[self._manifest.members[self._checked(member)].group]

    def _common(self, what: str, aspect: Callable[[GroupRecord], Any]) -> "_Group":
        first, *others = self._groups
        require(
            all(aspect(other.record) == aspect(first.record) for other in others),
            f"the {what} differs along {listing(first.record.values)}; ask run.member(i) instead",
        )
        return first


class RunMember:
    """One member of a run.

    Attributes:
        id: Its row in `run.results`.
        values: Its value on every axis.
    """

    def __init__(self, run: Run, member: int) -> None:
        self._run, self.id, self.values = run, member, run._manifest.values(member)

    @property
    def model(self) -> nn.Module:
        """Its Linen module."""
        return self._run._group(self.id).model

    @property
    def task(self) -> Task:
        """Its task."""
        return self._run._group(self.id).task

    @property
    def steps(self) -> list[int]:
        """Its checkpoint steps."""
        return [c.step for c in find_checkpoints(self._run._ledger, [self.id])[self.id]]

    def __repr__(self) -> str:
        return f"RunMember({self.id}, {', '.join(f'{k}={v}' for k, v in self.values.items())})"


class _Group:
    """A group's task and model, rebuilt on first use from its record or the user's code."""

    def __init__(
        self,
        config: dict[str, Any],
        record: GroupRecord,
        model: ModelSource | None,
        task: TaskSource | None,
    ) -> None:
        self.record, self._config, self._model, self._task = record, config, model, task

    @functools.cached_property
    def task(self) -> Task:
        settings = self.record.settings
        if self._task is not None:
            task = own_task(self._task, with_values(self._config, self.record.values))
        else:
            require(self.record.task["builtin"], _needs_code("task"))
            options = {p.removeprefix("task."): v for p, v in settings.items() if p[:5] == "task."}
            task = builtin_task(settings["task.name"], options)
        if task.fingerprint != self.record.task["fingerprint"]:
            warnings.warn(
                "the task's data is not what this run trained on", RunWarning, stacklevel=4
            )
        return task

    @functools.cached_property
    def model(self) -> nn.Module:
        if self._model is not None:
            fields = with_values(self._config, self.record.values)
            return own_model(self._model, fields, lambda: self.task)
        require(self.record.model["builtin"], _needs_code("model"))
        return builtin_model(self.record.model["name"], self.record.model["options"])

    @functools.cached_property
    def apply(self) -> Callable[[Any, Any, Any], Any]:
        model, precision = self.model, self.record.settings["train.matmul_precision"]

        def apply(state: Any, params: Any, x: Any) -> Any:
            # A precision that the caller has chosen wins over the one that training used.
            chosen = jax.config.values["jax_default_matmul_precision"] or precision
            with jax.default_matmul_precision(chosen):
                return Bound(model, params, state, jax.random.key(0), train=False)(x)

        return apply


def _own_settings(record: GroupRecord, section: str) -> dict[str, Any]:
    """The axis values of one section; they may change a user's object without showing in it."""
    return {path: v for path, v in record.values.items() if path.startswith(f"{section}.")}


def _needs_code(what: str) -> str:
    return f"a run folder holds no code, and this {what} is your own; use load_run(dir, {what}=...)"


def _column(array: np.ndarray) -> Any:
    """One cell per example: a number, or an array."""
    if array.ndim == 1 or array[0].size == 1:
        return array.reshape(len(array))
    return list(array)
