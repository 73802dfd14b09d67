"""A group's task and model, rebuilt on first use from its record or the user's code."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

from compjax.errors import RunWarning, require
from compjax.presets.fields import with_values
from compjax.runs.manifest import GroupRecord
from compjax.tasks import Task
from compjax.tasks.parts import mask_task
from compjax.training.bound import Bound
from compjax.training.learner import Learner
from compjax.workflows.describe import describe_value, module_fields
from compjax.workflows.groups import (
    ModelSource,
    TaskSource,
    builtin_model,
    builtin_task,
    own_model,
    own_task,
)


class Rebuilt:
    """One group of a run."""

    def __init__(
        self,
        config: dict[str, Any],
        record: GroupRecord,
        model: ModelSource | None,
        task: TaskSource | None,
    ) -> None:
        self.record, self._config, self._model, self._task = record, config, model, task

    @classmethod
    def of(cls, record: GroupRecord, learner: Learner) -> "Rebuilt":
        """From a sweep's own objects, whose config need not survive JSON."""
        group = cls({}, record, None, None)
        group.task, group.model = learner.task, learner.model
        return group

    @functools.cached_property
    def task(self) -> Task:
        settings = self.record.settings
        if self._task is not None:
            task = own_task(self._task, with_values(self._config, self.record.values))
        else:
            require(self.record.task["builtin"], _needs_code("task"))
            options = {p.removeprefix("task."): v for p, v in settings.items() if p[:5] == "task."}
            task = builtin_task(settings["task.name"], options)
        masks = self.record.given.get("masks")
        if masks and task.fingerprint != self.record.task["fingerprint"]:
            task = mask_task(task, masks["split"])
        if task.fingerprint != self.record.task["fingerprint"]:
            warnings.warn(
                "the task's data is not what this run trained on", RunWarning, stacklevel=4
            )
        return task

    @functools.cached_property
    def model(self) -> nn.Module:
        if self._model is not None:
            fields = with_values(self._config, self.record.values)
            model = own_model(self._model, fields, lambda: self.task)
            if describe_value(module_fields(model)) != self.record.model["options"]:
                warnings.warn(
                    "the model's fields are not those it trained with", RunWarning, stacklevel=4
                )
            return model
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


def _needs_code(what: str) -> str:
    return (
        f"a run folder holds no code, and this {what} is your own; use load_run(dir, {what}=...), "
        "or --config FILE"
    )
