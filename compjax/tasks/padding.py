"""How a task's rows are padded, so that the trainer can batch them by length."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class Padding:
    """Lets the trainer put rows of similar length together and cut off their padding.

    Both functions run on the host. The loss and the evaluation must not depend on the padding.

    Attributes:
        lengths: `lengths(rows)` gives each row's real length, `(rows,)`; or `(rows, K)` if it has
            several, such as a source's and a target's.
        crop: `crop(rows, *lengths)` cuts the padded axes down to K lengths that all rows fit in.
    """

    lengths: Callable[[Any], np.ndarray]
    crop: Callable[..., Any]


def crop_axis(tree: Any, length: int) -> Any:
    """Cuts the second axis of every array that has one."""
    return jax.tree.map(lambda leaf: leaf[:, :length] if leaf.ndim > 1 else leaf, tree)
