"""`pivots.json`: a few examples of what an Edge Transformer's query edge attends to."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from compjax.errors import blame
from compjax.runs.files import write_json

FILE_NAME = "pivots.json"


class Pivots(NamedTuple):
    """The attention of one example's query edge.

    Attributes:
        member: Whose it is.
        title: Says which example, and the answer.
        nodes: A label for each node, from the query's start towards its end.
        weights: `(depth, nodes)`, averaged over heads.
    """

    member: int
    title: str
    nodes: Sequence[str]
    weights: np.ndarray


def save_pivots(root: Path, examples: Sequence[Pivots]) -> None:
    """Replaces the folder's examples."""
    write_json(root / FILE_NAME, [example._asdict() for example in examples])


def read_pivots(root: Path) -> list[Pivots]:
    """The folder's examples; none if the run has no such model."""
    path = root / FILE_NAME
    if not path.exists():
        return []
    with blame(f"{path} is damaged, so delete it and run the sweep again"):
        examples = json.loads(path.read_bytes())
        return [Pivots(**e | {"weights": np.array(e["weights"], float)}) for e in examples]
