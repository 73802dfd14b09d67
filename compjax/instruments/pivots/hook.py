"""Reads a trained model's pivots while its code and its task are at hand, for the report."""

from collections.abc import Mapping

import chex
import flax.linen as nn
import jax
import numpy as np

from compjax import compiler
from compjax.analysis.matrices import exactly
from compjax.errors import InputError, first_line, warn
from compjax.instruments.pivots.files import FILE_NAME, Pivots, read_pivots
from compjax.runs.files import write_json
from compjax.sweep.run import Run
from compjax.tasks import Task
from compjax.tasks.graphs import NO_PATH
from compjax.tasks.rows import take_rows


def after_sweep(run: Run) -> None:
    """Saves those of the first finished model with a `pivots` method, unless they are current."""
    finished = run.results.member[run.results.status == "ok"]
    groups = finished.map(lambda member: run.manifest.members[member].group)
    for member in finished[~groups.duplicated()]:
        model, task = run.member(member).model, run.member(member).task
        if hasattr(model, "pivots") and not _are_current(run):
            try:
                examples = _examples(model, run.variables(member), task, member)
            except InputError:  # Checkpoints are off, or the model is set up without pivots.
                continue
            except Exception as error:  # The user's own code must not cost a sweep its report.
                warn(f"pivots were not read: {first_line(error)}")
            else:
                step = int(run.results.step[member])
                write_json(run.path / FILE_NAME, [e._asdict() | {"step": step} for e in examples])


def _are_current(run: Run) -> bool:
    """Whether some are saved, and their member has not trained on since."""
    try:
        saved = read_pivots(run.path) or []
    except InputError:
        return False
    return any(example.step == run.results.step.get(example.member) for example in saved)


def _examples(model: nn.Module, variables: chex.ArrayTree, task: Task, member: int) -> list[Pivots]:
    """For the shortest, a middle and the longest chain of the task's last split.

    Each example is the first of its length with the most nodes, whatever the model answers.
    """
    split = list(task.splits)[-1]
    graphs, labels, *_ = task.rows[split]
    sizes, known = graphs["real"].sum(axis=1), task.components.get(split, {})
    unit, lengths = ("hops", known["hops"]) if "hops" in known else ("nodes", sizes)
    distinct = np.unique(lengths)
    chosen = np.unique(distinct[[0, len(distinct) // 2, -1]])
    rows = [int(np.argmax(sizes * (lengths == k))) for k in chosen]

    def name(kind: str, number: int) -> str:
        words = task.vocabularies.get(kind, ())
        return words[number] if number < len(words) else str(number)

    @compiler.jit
    def read(variables: chex.ArrayTree, batch: chex.ArrayTree) -> chex.ArrayTree:
        with exactly():
            return model.apply(variables, batch), model.apply(variables, batch, method="pivots")

    logits, weights = jax.device_get(read(variables, take_rows(graphs, np.array(rows))))
    examples = []
    for row, answer, attention in zip(rows, logits.argmax(axis=1), weights, strict=True):
        reached = _walk(take_rows(graphs, row))
        verdict = "right" if answer == labels[row] else f"not {name('classes', labels[row])}"
        length = "no path" if lengths[row] == NO_PATH else f"{lengths[row]} {unit}"
        title = f"{length}\n{name('classes', answer)}: {verdict}"
        names = ["start", *(name("edges", label) for label in list(reached.values())[1:])]
        examples.append(Pivots(member, title, names, attention.mean(axis=1)[:, list(reached)]))
    return examples


def _walk(graph: Mapping[str, np.ndarray]) -> dict[int, int]:
    """The nodes, breadth first from the query's start, with the edge label that reaches each."""
    queue, edges = [int(graph["query"][0])], graph["edges"]
    edges = edges[..., 0] if edges.ndim == 3 else edges  # The first of parallel edges.
    reached = {queue[0]: 0}
    for node in queue:
        new = {int(n): int(edges[node, n]) for n in edges[node].nonzero()[0] if n not in reached}
        reached |= new
        queue += new
    return reached | {int(n): 0 for n in graph["real"].nonzero()[0] if n not in reached}
