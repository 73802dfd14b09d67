"""From a spec to groups that are built and checked, and ready to train."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path

import chex
import jax
import numpy as np

from compjax import hosts, jaxprs
from compjax.analysis.penalties import weight_penalty
from compjax.devices import Hardware
from compjax.errors import InputError, blame, listing, require, unknown, warn
from compjax.models.layers import unguessed_axes
from compjax.models.trees import flatten, layout_of, unflatten
from compjax.presets.sections import Settings
from compjax.runs.checkpoints import Part
from compjax.runs.data import data_facts
from compjax.runs.files import jsonable
from compjax.runs.manifest import GroupRecord
from compjax.runs.predictions import output_texts
from compjax.runs.readings import changed
from compjax.runs.results import RESERVED_COLUMNS
from compjax.runs.texts import text_facts
from compjax.sweep.describe import describe_value
from compjax.sweep.plan import Footprint, Plan, choose_plan, footprint_of
from compjax.sweep.selection import Criterion
from compjax.sweep.spec import Choice, GroupSpec, Spec, own_task
from compjax.tasks import Phases, Task
from compjax.tasks.rows import ByRows, fingerprint
from compjax.tasks.task import BoundModel, Context
from compjax.training import preflight
from compjax.training.behaviour import observe
from compjax.training.direct import Direct, as_variables
from compjax.training.evaluation import Shapes, metric_names
from compjax.training.hyper import DEFAULTS, PENALTY, WARMUP_STEPS, Numbers, as_values
from compjax.training.optimizers import optimizer_factory
from compjax.training.recipe import Recipe
from compjax.training.state import State

_LARGE_STEP_BYTES = 1 << 27


@dataclasses.dataclass(frozen=True)
class Group:
    """Members that compile together.

    Attributes:
        members: Their hyperparameters.
        state: The shapes of one member's state.
        footprint: The memory that it needs.
        unread: The hyperparameters that change nothing.
        record: What the manifest says of the group.
        criterion: What selects a member's step, if anything does.
    """

    recipe: Recipe
    settings: Settings
    members: list[Numbers]
    state: State
    footprint: Footprint
    unread: set[str]
    record: GroupRecord
    criterion: Criterion | None = None

    @property
    def gains_from_cores(self) -> bool:
        """Whether a CPU needs a device for each core. XLA shares large operations out by itself."""
        return len(self.members) > 1 and self.footprint.training < _LARGE_STEP_BYTES

    @property
    def resumed_parts(self) -> list[Part]:
        """What a checkpoint must have, for its members to go on from there."""
        return ["weights", "optimizer", "best"] if self.criterion else ["weights", "optimizer"]

    def plan(self, members: int, hardware: Hardware) -> Plan:
        """How to train so many of them. See `choose_plan`."""
        return choose_plan(members, self.footprint, hardware, self.settings.execution)


def build_groups(spec: Spec) -> list[Group]:
    """Builds and checks every group, without compiling any.

    Raises:
        InputError: With the first mistake in the config, data or model.
    """
    grid, groups = spec.grid, list(map(_Builder(spec).group, spec.groups))
    require(
        len({json.dumps(group.record.settings) for group in groups}) == len(groups),
        f"two values of {listing(grid.axes)} come to the same setting; remove one",
    )
    declared = {name for group in groups for name in group.recipe.scalars}
    for name in sorted(set.intersection(*(group.unread for group in groups))):
        if name in grid.scalar_names and name not in declared:
            require(name != PENALTY, "grid.scalars.penalty has nothing to scale; set penalty.name")
            known = sorted({*DEFAULTS, *declared, WARMUP_STEPS})
            raise InputError(f"nothing reads the {unknown('scalar', name, known)}")
        if len(grid.values(name)) > 1:
            warn(f"{name} has several values, but nothing in this sweep depends on it")
    return groups


def with_behaviour(group: Group) -> Group:
    """The group with its behaviour in its record, if any of its code is the user's own.

    Raises:
        InputError: If the processes of a sweep on many hosts run different code.
    """
    if not group.record.has_own_code:
        return group
    with blame("the model, the task or the optimizer failed on a few rows"):
        first, *others = hosts.gather(describe_value(observe(group.recipe, group.members[0])))
    require(
        not any(changed(first["readings"], other["readings"]) for other in others),
        "the processes differ in the code of the model, the task or the optimizer; start all alike",
    )
    return dataclasses.replace(group, record=dataclasses.replace(group.record, behaviour=first))


def with_location(group: Group) -> Group:
    """The group with the absolute path of its data in its record, which may differ by host."""
    data = group.record.settings.get("task.data")
    if not (group.record.task["builtin"] and data):
        return group
    task = group.record.task | {"data": str(Path(data).expanduser().resolve())}
    return dataclasses.replace(group, record=dataclasses.replace(group.record, task=task))


class _Builder:
    """Builds groups, sharing the tasks and weights that they have in common."""

    def __init__(self, spec: Spec) -> None:
        self.given = spec.given
        gammas, given = spec.grid.values("gamma"), spec.given
        self.direct = Direct(
            initial=as_variables(given.initial, "initial"),
            frozen=as_variables(given.frozen, "frozen").get("params", {}),
            overrides={},
            keeps=None in gammas,
            redraws=gammas != [None],
        )
        weights = given.parametrization or self.direct
        arrays = {"initial": weights.initial, "frozen": weights.frozen}
        self.facts: dict[str, object] = {
            role: fingerprint(tree) if jax.tree.leaves(tree) else None
            for role, tree in arrays.items()
        }
        self.facts |= {name: getattr(given, name) is not None for name in ("optimizer", "penalty")}
        self.facts |= describe_value(given.facts)
        self._tasks: dict[str, Task] = {}
        self._text_facts = functools.cache(text_facts)

    def group(self, spec: GroupSpec) -> Group:
        recipe = self._recipe(spec)
        members = spec.grid.members(recipe.scalars)
        for name in members[0].keys() & RESERVED_COLUMNS:
            raise InputError(f"the scalar {name!r} has a reserved name; rename it")
        preflight.check_model(recipe)
        values = as_values(members[0])
        state, training = preflight.trace_training(recipe, values)
        evaluations, shapes = preflight.trace_evaluations(recipe, state, values)
        if self.given.task is not None or self.given.penalty is not None:
            for train in (True, False):
                preflight.check_broadcasts(recipe, state, values, train)

        unread = preflight.unread(values, [*training, *evaluations])
        if flatten({"params": state.params}).keys() <= flatten(self.direct.initial).keys():
            unread.add("gamma")
        footprint = footprint_of(recipe, state, training[-1], evaluations, shapes)
        facts = _task_facts(recipe.task, shapes, members[0]) | self._text_facts(recipe.task)
        criterion = Criterion.parse(spec.settings.train, recipe.task, shapes)
        if criterion:
            facts["selection"] = {k: getattr(criterion, k) for k in ("metric", "split", "higher")}
            copy = jaxprs.tree_bytes((state.params, state.model_state))
            footprint = dataclasses.replace(footprint, state=footprint.state + copy)
        record = self._record(spec, recipe, state, facts)
        return Group(recipe, spec.settings, members, state, footprint, unread, record, criterion)

    def _recipe(self, spec: GroupSpec) -> Recipe:
        given, settings, task = self.given, spec.settings, self._task(spec)

        @ByRows
        def on_weights(model: BoundModel, batch: chex.ArrayTree, context: Context) -> jax.Array:
            name, patterns = settings.penalty.name, settings.penalty.parameters
            return weight_penalty(str(name), patterns, model.params, recipe.axes)

        direct = dataclasses.replace(self.direct, overrides=settings.init.overrides)
        recipe = Recipe(
            task=task,
            model=spec.build_model(task),
            optimizer=optimizer_factory(given.optimizer, settings.optimizer, settings.train.steps),
            train=settings.train,
            parametrization=given.parametrization or direct,
            penalty=given.penalty or (on_weights if settings.penalty.name else None),
            eval_batch_size=settings.eval.batch_size,
        )
        return recipe

    def _task(self, spec: GroupSpec) -> Task:
        if not isinstance(spec.task, Choice):
            task = own_task(spec.task, spec.config)
        elif repr(spec.task) in self._tasks:
            task = self._tasks[repr(spec.task)]
        else:
            task = self._tasks[repr(spec.task)] = spec.task.task()
        return self.given.derive_task(task) if self.given.derive_task else task

    def _record(
        self, spec: GroupSpec, recipe: Recipe, state: State, task: dict[str, object]
    ) -> GroupRecord:
        model, shapes = recipe.model, recipe.shapes
        settings = spec.recorded(self.given, recipe.task, model)
        return GroupRecord(
            values={path: settings[path] for path in spec.values},
            settings=settings,
            task={"builtin": self.given.task is None} | task,
            model={
                "builtin": self.given.model is None,
                "name": spec.model.name if isinstance(spec.model, Choice) else model.name,
                "options": describe_value(model.options),
                "parameters": sum(math.prod(w.shape) for w in jax.tree.leaves(state.params)),
            },
            given=self.facts,
            axes=jsonable(unguessed_axes(shapes["params"], recipe.axes)),
            layout=None if unflatten(flatten(shapes)) == shapes else layout_of(shapes),
        )


def _task_facts(task: Task, shapes: Mapping[str, Shapes], member: Numbers) -> dict[str, object]:
    """What the manifest says of a task. Its metrics must have names of their own in the tables."""
    columns: list[str] = []
    for split in task.rows:
        with blame(f"the evaluation of split {split!r} failed"):
            columns += metric_names(task, split, shapes[split])
        if task.transcript is not None and (like := shapes[split].get("prediction")) is not None:
            # A fault in it would otherwise show only after the last step.
            output_texts(task.transcript, np.zeros((2, *like.shape[1:]), like.dtype))
    require(columns, "the task's evaluation gives no metric; return at least one value to average")
    # A user's own loss may leave no accuracy for the automatic phases of `from_arrays`.
    lacks_accuracy = not any(column.endswith("_accuracy") for column in columns)
    automatic = task.phases and task.phases.id_metric == Phases.id_metric
    phases = None if automatic and lacks_accuracy else task.phases

    named = [phases.id_metric, phases.ood_metric] if phases else []
    for column in filter(None, [*named, task.headline]):
        if column not in columns:
            raise unknown("metric in the task's phases or headline:", column, columns)
    for column in columns:
        require(
            column not in (*DEFAULTS, *RESERVED_COLUMNS, *member) and columns.count(column) == 1,
            f"two results would be named {column!r}; rename the split or the metric",
        )
    return {
        "name": task.name,
        **data_facts(task),
        "notes": list(task.notes),
        "rows": {split: task.size(split) for split in task.rows},
        "metrics": columns,
        "headline": task.headline or columns[-1],
        "phases": jsonable(dataclasses.asdict(phases)) if phases else None,
        "ordered_tokens": [int(token) for token in task.ordered_tokens],
    }
