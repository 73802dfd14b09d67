"""The tasks that `task.name` selects. A function's keywords are its config options."""

from collections.abc import Callable

from compjax.tasks.anchor import anchor_task
from compjax.tasks.relations import relations_task
from compjax.tasks.task import Task

TASKS: dict[str, Callable[..., Task]] = {
    "anchor": anchor_task,
    "relations": relations_task,
}
