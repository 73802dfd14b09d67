"""The tasks that `task.name` selects. A function's keywords are its config options."""

from collections.abc import Callable

from compjax.tasks import cells
from compjax.tasks.anchor import anchor_task
from compjax.tasks.cell_inputs import configurable
from compjax.tasks.concepts import concepts_task
from compjax.tasks.facts import facts_task
from compjax.tasks.grammar.task import grammar_task
from compjax.tasks.hyperteacher import hyperteacher_task
from compjax.tasks.public.aligned import cg_interp_task
from compjax.tasks.public.cfq import cfq_dependencies_task, cfq_task
from compjax.tasks.public.clutrr import clutrr_task
from compjax.tasks.public.cogs import cogs_tags_task, cogs_task
from compjax.tasks.public.scan import scan_task
from compjax.tasks.relations import relations_task
from compjax.tasks.sums import sums_task
from compjax.tasks.task import Task

TASKS: dict[str, Callable[..., Task]] = {
    "anchor": anchor_task,
    "anchor_facts": facts_task,
    "hyperteacher": hyperteacher_task,
    "sums": sums_task,
    "concepts": concepts_task,
    "relations": relations_task,
    "clutrr": clutrr_task,
    "cogs_tags": cogs_tags_task,
    "cogs": cogs_task,
    "scan": scan_task,
    "cfq": cfq_task,
    "cfq_dependencies": cfq_dependencies_task,
    "grammar": grammar_task,
    "cg_interp": cg_interp_task,
    "addition": configurable(cells.addition),
    "context_dependence": configurable(cells.context_dependence),
    "transitive_equivalence": configurable(cells.transitive_equivalence),
    "transitive_ordering": configurable(cells.transitive_ordering),
    "invariance": configurable(cells.invariance),
    "partial_exposure": configurable(cells.partial_exposure),
}
