"""Tasks: data and pure functions, with no training loop of their own."""

from compjax.tasks.anchor import anchor_task
from compjax.tasks.padding import Padding
from compjax.tasks.phases import Phases
from compjax.tasks.task import Context, Task

__all__ = ["Context", "Padding", "Phases", "Task", "anchor_task"]
