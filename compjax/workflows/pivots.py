"""Reads a trained Edge Transformer's pivots while its task is at hand, for the report."""

import contextlib
from typing import Any

import jax
import numpy as np

from compjax.errors import InputError
from compjax.runs.pivots import FILE_NAME, Pivots, save_pivots
from compjax.tasks.rows import take_rows
from compjax.workflows.run import Run


def record_pivots(run: Run) -> None:
    """Saves those of the first finished `edge` model on a built-in task, if none are saved."""
    for member in run.results.member[run.results.status == "ok"]:
        group = run.manifest.groups[run.manifest.members[member].group]
        is_edge = group.model["builtin"] and group.model["name"] == "edge" and group.task["builtin"]
        if is_edge and group.settings["model.attention"] in ("triangular", "fused"):
            if not (run.path / FILE_NAME).exists():
                with contextlib.suppress(InputError):  # Checkpoints may be off.
                    save_pivots(run.path, _examples(run, member))
            return


def _examples(run: Run, member: int) -> list[Pivots]:
    """For the shortest, a middle and the longest chain length of the task's last split.

    Each example is the first of its length with the most nodes, whatever the model answers.
    """
    params, model, task = run.params(member), run.member(member).model, run.member(member).task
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
        title = (
            f"{hops[row]} hops\n{classes[answer] if answer < len(classes) else answer}: {verdict}"
        )
        names = ["start", *(relations[label] for label in list(reached.values())[1:])]
        examples.append(Pivots(member, title, names, attention.mean(axis=1)[:, list(reached)]))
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
