"""Accuracy on parts of a split, such as each chain length or each generalization case."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def accuracy_by_group(
    groups: Mapping[str, Sequence[int]], values: Mapping[str, np.ndarray], rows: Any
) -> dict[str, float]:
    """`accuracy_NAME` over the rows whose last array holds one of that group's numbers.

    With `groups` bound it is a `Task.summarize`. A group with no rows has no entry.
    """
    members = {name: np.isin(rows[-1], numbers) for name, numbers in groups.items()}
    return {f"accuracy_{n}": values["accuracy"][m].mean() for n, m in members.items() if m.any()}
