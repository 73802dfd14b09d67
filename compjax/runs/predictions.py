"""Final per-example results: one `.npz` file per member, with entries `SPLIT/NAME`."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compjax.errors import blame
from compjax.runs.files import write_file

PerExample = Mapping[str, Mapping[str, np.ndarray]]


def save_predictions(root: Path, member: int, splits: PerExample) -> None:
    """Writes one member's arrays, by split and name."""
    arrays: dict[str, Any] = {
        f"{split}/{name}": _portable(array)
        for split, values in splits.items()
        for name, array in values.items()
    }
    content = io.BytesIO()
    np.savez_compressed(content, **arrays)
    write_file(_path(root, member), content.getvalue())


def read_predictions(root: Path, member: int) -> dict[str, dict[str, np.ndarray]]:
    """One member's arrays, by split and name; empty if none were saved."""
    splits: dict[str, dict[str, np.ndarray]] = {}
    path = _path(root, member)
    if path.exists():
        with blame(f"{path} is damaged"), np.load(path, allow_pickle=False) as arrays:
            for key, array in arrays.items():
                split, _, name = key.partition("/")
                splits.setdefault(split, {})[name] = array
    return splits


def _path(root: Path, member: int) -> Path:
    return root / "predictions" / f"{member}.npz"


def _portable(array: np.ndarray) -> np.ndarray:
    """NumPy would pickle objects, and forget that bfloat16 is a number."""
    if array.dtype.kind == "O":
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.kind == "V" else array
