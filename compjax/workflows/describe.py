"""Users' settings as JSON that is equal for equal settings, in any process."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from ml_collections import ConfigDict

from compjax.presets.fields import flatten_fields
from compjax.runs.files import jsonable
from compjax.tasks.rows import fingerprint
from compjax.training.settings import NOT_OF_A_GROUP


def describe_value(value: Any) -> Any:
    """Plain values stay as they are; a function becomes its name, and a large array its hash."""
    if isinstance(value, nn.Module):
        return {type(value).__name__: describe_value(module_fields(value))}
    if isinstance(value, ConfigDict):  # A module may hold the whole config, and a grid may grow.
        fields = flatten_fields(value.to_dict()).items()
        value = {path: v for path, v in fields if not path.startswith(NOT_OF_A_GROUP)}
    if isinstance(value, Mapping):
        return {str(key): describe_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [describe_value(item) for item in value]
    if isinstance(value, np.ndarray | jax.Array):
        return jsonable(np.asarray(value)) if value.size <= 64 else fingerprint(value)
    if isinstance(value, float | np.floating) and not math.isfinite(value):
        return str(value)
    if isinstance(value, int | float | str | np.generic | None):
        return jsonable(value)
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))


def module_fields(model: nn.Module) -> dict[str, Any]:
    """The arguments that a Linen module was made with."""
    names = (field.name for field in dataclasses.fields(model) if field.init)
    return {name: getattr(model, name) for name in names if name not in ("parent", "name")}
