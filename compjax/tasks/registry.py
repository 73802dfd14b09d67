"""The tasks that `task.name` selects. A function's keywords are its config options."""

from collections.abc import Callable
from pkgutil import resolve_name

from compjax.tasks import cells
from compjax.tasks.cell_inputs import configurable
from compjax.tasks.task import Task

# As `module:function`, within this package.
_FUNCTIONS = {
    "anchor": "anchor:anchor_task",
    "anchor_facts": "facts:facts_task",
    "hyperteacher": "hyperteacher:hyperteacher_task",
    "sums": "sums:sums_task",
    "concepts": "concepts:concepts_task",
    "relations": "relations:relations_task",
    "clutrr": "public.clutrr:clutrr_task",
    "cogs_tags": "public.cogs:cogs_tags_task",
    "cogs": "public.cogs:cogs_task",
    "scan": "public.scan:scan_task",
    "cfq": "public.cfq:cfq_task",
    "cfq_dependencies": "public.cfq:cfq_dependencies_task",
    "grammar": "grammar.task:grammar_task",
    "cg_interp": "public.aligned:cg_interp_task",
}
# Each gives a `CellSplit`, and goes by its own name.
_SPLITS = (
    cells.addition,
    cells.context_dependence,
    cells.transitive_equivalence,
    cells.transitive_ordering,
    cells.invariance,
    cells.partial_exposure,
)

TASKS: dict[str, Callable[..., Task]] = {
    **{name: resolve_name(f"compjax.tasks.{where}") for name, where in _FUNCTIONS.items()},
    **{split.__name__: configurable(split) for split in _SPLITS},
}
