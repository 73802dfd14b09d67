"""Picks examples of a graph task, and reads a trained Edge Transformer's pivots on them."""

from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import numpy as np

from compjax.errors import InputError
from compjax.report.pivots import Pivots
from compjax.runs.manifest import Manifest
from compjax.tasks import Task
from compjax.tasks.rows import take_rows

if TYPE_CHECKING:
    from compjax.workflows.run import Run


def pivots_of_run(run: "Run", manifest: Manifest) -> tuple[str, list[Pivots]] | None:
    """A caption and the examples, for the first finished Edge Transformer on a built-in task."""
    for member in run.results.member[run.results.status == "ok"]:
        group = manifest.groups[manifest.members[member].group]
        is_edge = group.settings.get("model.name") == "edge" and group.model["builtin"]
        if is_edge and group.task["builtin"] and group.settings["model.attention"] == "triangular":
            try:
                params, view = run.params(member), run.member(member)
                return f"This is member {member}.", query_pivots(view.model, params, view.task)
            except InputError as error:  # The rest of the report needs neither data nor weights.
                return f"It is not drawn: {error}", []
    return None


def query_pivots(model: nn.Module, params: Any, task: Task) -> list[Pivots]:
    """For the shortest, a middle and the longest chain length of the task's last split.

    Each example is the first of its length with the most nodes, whatever the model answers.
    """
    graphs, labels, hops = list(task.rows.values())[-1]
    lengths, sizes = np.unique(hops), graphs["real"].sum(axis=1)
    chosen = np.unique(lengths[[0, len(lengths) // 2, -1]])
    rows = [int(np.argmax(sizes * (hops == k))) for k in chosen]

    @jax.jit
    def read(variables: Any, batch: Any) -> tuple[Any, Any]:
        return model.apply(variables, batch), model.apply(variables, batch, method="pivots")

    logits, weights = jax.device_get(read({"params": params}, take_rows(graphs, np.array(rows))))
    classes, relations = task.vocabularies["classes"], task.vocabularies["edges"]
    examples = []
    for row, answer, attention in zip(rows, logits.argmax(axis=1), weights, strict=True):
        reached = _walk(take_rows(graphs, row))
        verdict = "right" if answer == labels[row] else f"not {classes[labels[row]]}"
        title = f"{hops[row]} hops\n{classes[answer]}: {verdict}"
        names = ["start", *(relations[label] for label in list(reached.values())[1:])]
        examples.append(Pivots(title, attention.mean(axis=1)[:, list(reached)], names))
    return examples


def _walk(graph: Any) -> dict[int, int]:
    """The nodes, breadth first from the query's start, with the edge label that reaches each."""
    queue, edges = [int(graph["query"][0])], graph["edges"]
    reached = {queue[0]: 0}
    for node in queue:
        new = {int(n): int(edges[node, n]) for n in edges[node].nonzero()[0] if n not in reached}
        reached |= new
        queue += new
    return reached | {int(n): 0 for n in graph["real"].nonzero()[0] if n not in reached}
