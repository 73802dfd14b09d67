"""A group's task and model, rebuilt on first use from its record or the user's code."""

import functools
from collections.abc import Callable
from pathlib import Path

import chex
import jax
from ml_collections import ConfigDict

from compjax.errors import InputError, blame, listing, require, warn
from compjax.models.calling import compiled
from compjax.models.model import Model, Variables
from compjax.presets.defaults import as_config
from compjax.presets.fields import Fields, with_values
from compjax.runs.data import data_facts, same_data
from compjax.runs.manifest import GroupRecord
from compjax.runs.readings import changed
from compjax.runs.texts import text_facts
from compjax.sweep.answering import Answerer
from compjax.sweep.spec import Choice, ModelSource, TaskSource, own_model, own_task
from compjax.tasks import Task
from compjax.tasks.parts import mask_task
from compjax.training.behaviour import observe_model
from compjax.training.bound import Bound
from compjax.training.recipe import Recipe


class Rebuilt:
    """One group of a run."""

    def __init__(
        self,
        config: Fields,
        record: GroupRecord,
        model: ModelSource | None,
        task: TaskSource | None,
    ) -> None:
        self.record, self._config, self._model, self._task = record, config, model, task

    @classmethod
    def of(cls, record: GroupRecord, recipe: Recipe) -> "Rebuilt":
        """From a sweep's own objects, whose config need not survive JSON."""
        group = cls({}, record, None, None)
        group._found, group.model = recipe.task, recipe.model
        return group

    @functools.cached_property
    def task(self) -> Task:
        if not same_data(data_facts(self._found), self.record.task):
            warn("the task's data is not what this run trained on")
        return self._found

    @functools.cached_property
    def answerer(self) -> Answerer:
        """Raises `InputError` unless new rows would be encoded as the training rows were."""
        facts = self.record.task
        require(
            "encoding" in facts,
            f"the task {facts['name']} of this run has no transcript, so it cannot read new rows; "
            "apply the model to arrays with run.apply_fn(member)",
        )
        needs = "answering needs the files that the run trained on, for their vocabulary"
        remedy = "Put them back as they were"
        if self._task is None and "data" in facts:
            remedy += f" in {facts['data']}, or repeat the sweep with their new place in task.data"
        try:
            task = self._found
        except InputError as error:
            if self._task is None and not facts["builtin"]:
                raise
            raise InputError(f"{needs}, and cannot read them: {error}. {remedy}") from error
        require(
            text_facts(task).get("encoding") == facts["encoding"],
            f"{needs}, and they have changed. {remedy}",
        )
        return Answerer(task, self.model, self.record.settings)

    @functools.cached_property
    def model(self) -> Model:
        if self._model is not None:
            model = own_model(self._model, self._own_config(), lambda: self.task)
            self._check(model)
            return model
        require(self.record.model["builtin"], _needs_code("model"))
        return Choice(self.record.model["name"], self.record.model["options"]).model({})

    @functools.cached_property
    def apply(self) -> Callable[[Variables, chex.ArrayTree, chex.ArrayTree], chex.ArrayTree]:
        model, precision = self.model, self.record.settings["train.matmul_precision"]

        def apply(state: Variables, params: chex.ArrayTree, x: chex.ArrayTree) -> chex.ArrayTree:
            return Bound(model, params, state, jax.random.key(0), train=False)(x)

        program = compiled(apply)

        def held(state: Variables, params: chex.ArrayTree, x: chex.ArrayTree) -> chex.ArrayTree:
            # A precision that the caller has chosen wins over the one that training used.
            chosen = jax.config.values["jax_default_matmul_precision"] or precision
            with jax.default_matmul_precision(chosen):
                return program(state, params, x)

        return held

    @functools.cached_property
    def _found(self) -> Task:
        """The task as its files or code now give it."""
        settings = self.record.settings
        if self._task is not None:
            task = own_task(self._task, self._own_config())
        else:
            require(self.record.task["builtin"], _needs_code("task"))
            options = {p.removeprefix("task."): v for p, v in settings.items() if p[:5] == "task."}
            # A relative path still serves if the whole project has moved.
            place = self.record.task.get("data")
            if place and (Path(place).exists() or not Path(options["data"]).expanduser().exists()):
                options["data"] = place
            task = Choice(settings["task.name"], options).task()
        masks = self.record.given.get("masks")
        if masks and not same_data(data_facts(task), self.record.task):
            task = mask_task(task, masks["split"])
        return task

    def _own_config(self) -> ConfigDict:
        return as_config(with_values(self._config, self.record.values))

    def _check(self, model: Model) -> None:
        behaviour = self.record.behaviour
        if behaviour and behaviour["inputs"]:
            with blame(f"the model {model.name} failed on inputs like this run's"):
                aspects = changed(behaviour["readings"], observe_model(model, behaviour["inputs"]))
            require(not aspects, edited_model(aspects))


def edited_model(aspects: list[str]) -> str:
    """Why a model that differs in these aspects is refused."""
    return (
        f"this is not the model that the run was trained with: it has other {listing(aspects)}; "
        "give the code as it was, or apply yours to run.variables(member)"
    )


def _needs_code(what: str) -> str:
    return (
        f"a run folder holds no code, and this {what} is your own; use load_run(dir, {what}=...), "
        "or --config FILE"
    )
