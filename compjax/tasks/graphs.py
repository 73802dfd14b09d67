"""Tasks that ask for the relation between two nodes of a labelled graph.

A split is `(graph, label, hops)`: the dict that the graph models take, the class, and the length
of the chain that leads to the answer, or `NO_PATH`.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from compjax.tasks.padding import Padding, padded_length
from compjax.tasks.rows import ByRows
from compjax.tasks.supervised import Supervised
from compjax.tasks.targets import Classification, accuracy_by_group
from compjax.tasks.task import Task

Graphs = tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]

NO_PATH = -1


class Numbered(NamedTuple):
    """One row in numbers. `edges` holds distinct `(from, to, label)`, with labels from 1."""

    edges: Sequence[tuple[int, int, int]]
    nodes: int
    query: tuple[int, int]
    target: int
    hops: int


def graph_task(
    splits: Mapping[str, Graphs],
    classes: int,
    relations: int,
    lengths: Iterable[int],
    vocabularies: Mapping[str, Sequence[str]],
    **fields: Any,
) -> Task:
    """A classification task that also reports `accuracy_k7`, and so on, for each of `lengths`.

    Outside `train`, the label `classes` stands for an answer that the model cannot give.
    `vocabularies` names the `edges` and the `classes`.
    """
    functions = Supervised(Classification(classes))
    unseen = any(split[1].max() == classes for split in splits.values())
    groups = {"no_path" if k == NO_PATH else f"k{k}": [k] for k in lengths}
    return Task(
        splits=splits,
        loss=ByRows(functions.loss),
        evaluate=functools.partial(_with_unseen, functions) if unseen else functions.evaluate,
        summarize=functools.partial(accuracy_by_group, groups),
        sizes={"num_outputs": classes, "edge_labels": relations + 1},
        components={name: {"hops": split[2]} for name, split in splits.items()},
        padding=Padding(_nodes_of_rows, _crop_rows),
        vocabularies=vocabularies,
        model_options={"edge_names": vocabularies["edges"], "class_names": vocabularies["classes"]},
        **fields,
    )


def graph_splits(rows: Mapping[str, Mapping[Any, Numbered]], relations: int) -> dict[str, Graphs]:
    """The arrays of each split's rows, which are given by their ids. All are padded alike.

    Raises:
        InputError: Naming the largest graph, if they do not fit in memory.
    """
    dtype = np.min_scalar_type(-relations - 1)
    cells = {name: _cells(split.values()) for name, split in rows.items()}
    parallel = 1 + max(int(found[:, 3].max(initial=0)) for found in cells.values())
    sizes = {name: [row.nodes for row in split.values()] for name, split in rows.items()}
    per_node = max(map(max, sizes.values())) * parallel * dtype.itemsize
    ids = {name: list(split) for name, split in rows.items()}
    nodes = padded_length(sizes, ids, arrays=-(-per_node // 4))
    splits = {}
    for name, split in rows.items():
        _, real, query, target, hops = zip(*split.values(), strict=True)
        edges = np.zeros((len(split), nodes, nodes, parallel), dtype)
        edges[*cells[name].T[:4]] = cells[name][:, 4]
        graph = {
            "edges": edges if parallel > 1 else edges[..., 0],
            "real": np.arange(nodes) < np.array(real)[:, None],
            "query": np.array(query),
        }
        splits[name] = graph, np.array(target), np.array(hops)
    return splits


def _cells(rows: Iterable[Numbered]) -> np.ndarray:
    """`(edges, 5)`: each one's row, its two nodes, its place among their edges, and its label."""
    cells: list[tuple[int, ...]] = []
    for i, row in enumerate(rows):
        for a, b, label in sorted(row.edges):
            place = cells[-1][3] + 1 if cells and cells[-1][:3] == (i, a, b) else 0
            cells.append((i, a, b, place, label))
    return np.array(cells, int).reshape(-1, 5)


def _with_unseen(
    functions: Supervised, model: Callable[..., jax.Array], batch: Graphs, context: object
) -> dict[str, jax.Array]:
    def widened(graph: Mapping[str, jax.Array]) -> jax.Array:
        """One more class, as unlikely as any. Ties go to the first, so it is never chosen."""
        return jnp.pad(model(graph), ((0, 0), (0, 1)), mode="minimum")

    return functions.evaluate(widened, batch, context)


def _nodes(graph: Mapping[str, np.ndarray]) -> np.ndarray:
    return graph["real"].sum(axis=1)


def _crop(graph: dict[str, np.ndarray], nodes: int) -> dict[str, np.ndarray]:
    # XLA aborts on int8 labels in a batch that devices share unevenly.
    edges = graph["edges"][:, :nodes, :nodes].astype(np.int32)
    return graph | {"edges": edges, "real": graph["real"][:, :nodes]}


def _nodes_of_rows(rows: Graphs) -> np.ndarray:
    return _nodes(rows[0])


def _crop_rows(rows: Graphs, nodes: int) -> Graphs:
    return _crop(rows[0], nodes), *rows[1:]


INPUT_PADDING = Padding(_nodes, _crop)
