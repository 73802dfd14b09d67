"""The `CONFIG` argument of the commands: a preset's name, or a user's Python file."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from compjax.errors import blame, require
from compjax.presets import get_config
from compjax.presets.fields import Fields, to_fields

# What a config file may define beside `get_config`, and the `run_sweep` argument it becomes.
_HOOKS = {
    "get_task": "task",
    "get_model": "model",
    "get_optimizer": "optimizer",
    "get_penalty": "penalty",
    "on_snapshot": "monitor",
    "on_metrics": "callback",
}


@dataclasses.dataclass(frozen=True)
class Source:
    """A config, its name, and the functions that came with it."""

    name: str
    fields: Fields
    hooks: dict[str, Callable[..., Any]]


def load_source(argument: str) -> Source:
    """Reads a preset, or runs a config file.

    Raises:
        InputError: If there is no such preset or file, or the file fails.
    """
    path = Path(argument).expanduser()
    if path.suffix != ".py" and len(path.parts) <= 1:
        return Source(argument, to_fields(get_config(argument)), {})
    require(path.is_file(), f"there is no config file {path}; give a .py file or a preset's name")
    module = _run_file(path.resolve())
    require(hasattr(module, "get_config"), f"{path} does not define get_config(); add it")
    hooks = {role: getattr(module, name) for name, role in _HOOKS.items() if hasattr(module, name)}
    with blame(f"get_config() in {path} failed"):
        return Source(path.stem, to_fields(module.get_config(), own=hooks), hooks)


def _run_file(path: Path) -> ModuleType:
    module = ModuleType("compjax_user_config")
    module.__file__ = str(path)
    # Dataclasses, and so Linen modules, look their module up by name.
    sys.modules[module.__name__] = module
    # As for a script, the files beside it can be imported.
    sys.path.insert(0, str(path.parent))
    with blame(f"the config file {path.name} failed"):
        # From source, so that no `__pycache__` appears beside the user's file.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
