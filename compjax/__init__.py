"""A JAX lab bench for research on compositional generalization.

Names load on first use, so that importing the package is instant and starts no JAX back end.
"""

import importlib
from typing import TYPE_CHECKING, Any

from compjax._version import __version__

if TYPE_CHECKING:
    from compjax.analysis.snapshot import Snapshot
    from compjax.errors import InputError
    from compjax.exposure import audit
    from compjax.presets import get_config
    from compjax.tasks import Phases, Task
    from compjax.training.devices import use_all_cores
    from compjax.workflows.analyze import analyze
    from compjax.workflows.audit import audit_run
    from compjax.workflows.diagnose import diagnose
    from compjax.workflows.predict import predict
    from compjax.workflows.priming import prime
    from compjax.workflows.retrieval import tune_retriever
    from compjax.workflows.run import Run, load_run
    from compjax.workflows.scrub import scrub
    from compjax.workflows.subnetworks import find_subnetworks
    from compjax.workflows.sweep import run_sweep

__all__ = [
    "InputError",
    "Phases",
    "Run",
    "Snapshot",
    "Task",
    "__version__",
    "analyze",
    "audit",
    "audit_run",
    "diagnose",
    "find_subnetworks",
    "get_config",
    "load_run",
    "predict",
    "prime",
    "run_sweep",
    "scrub",
    "tune_retriever",
    "use_all_cores",
]

_HOMES = {
    "InputError": "errors",
    "Phases": "tasks",
    "Run": "workflows.run",
    "Snapshot": "analysis.snapshot",
    "Task": "tasks",
    "analyze": "workflows.analyze",
    "audit": "exposure",
    "audit_run": "workflows.audit",
    "diagnose": "workflows.diagnose",
    "find_subnetworks": "workflows.subnetworks",
    "get_config": "presets",
    "load_run": "workflows.run",
    "predict": "workflows.predict",
    "prime": "workflows.priming",
    "run_sweep": "workflows.sweep",
    "scrub": "workflows.scrub",
    "tune_retriever": "workflows.retrieval",
    "use_all_cores": "training.devices",
}
_SUBPACKAGES = (
    "analysis",
    "exposure",
    "kernels",
    "models",
    "ops",
    "pretrained",
    "priming",
    "report",
    "retrieval",
    "tasks",
)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"compjax.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"compjax.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'compjax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBPACKAGES]
