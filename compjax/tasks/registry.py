"""The tasks that `task.name` selects. A function's keywords are its config options."""

from collections.abc import Callable

from compjax.tasks.anchor import anchor_task
from compjax.tasks.public.cfq import cfq_dependencies_task, cfq_task
from compjax.tasks.public.clutrr import clutrr_task
from compjax.tasks.public.cogs import cogs_tags_task, cogs_task
from compjax.tasks.public.scan import scan_task
from compjax.tasks.relations import relations_task
from compjax.tasks.task import Task

TASKS: dict[str, Callable[..., Task]] = {
    "anchor": anchor_task,
    "relations": relations_task,
    "clutrr": clutrr_task,
    "cogs_tags": cogs_tags_task,
    "cogs": cogs_task,
    "scan": scan_task,
    "cfq": cfq_task,
    "cfq_dependencies": cfq_dependencies_task,
}
