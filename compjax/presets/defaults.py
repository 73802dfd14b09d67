"""Every config field, with its default."""

from collections.abc import Callable, Mapping
from typing import Any

from ml_collections import ConfigDict

from compjax.models.registry import MODELS
from compjax.presets.options import option_types
from compjax.tasks.registry import TASKS

REGISTRIES: dict[str, Mapping[str, Callable[..., Any]]] = {"task": TASKS, "model": MODELS}


def default_config() -> ConfigDict:
    """One seed of the model's own initialisation, with AdamW at a constant rate."""
    return as_config(default_fields())


def default_fields() -> dict[str, dict[str, Any]]:
    """The defaults as plain dicts, by section."""
    return {
        "grid": {
            # Traced axes: one value or several each. All combinations share one compilation.
            "seed": (0,),
            "gamma": None,  # Weights have σ = fan_in ** -γ. None: the model's own initialisation.
            "weight_decay": (0.0,),
            "learning_rate": (1e-3,),  # The schedule's peak.
            "scalars": {},  # Further traced scalars of the task, or the penalty's coefficient.
            "axes": {},  # Any other fields: {"model.width": (64, 128)}. Each compiles apart.
        },
        "task": {"name": None} | _options(TASKS),
        "model": {"name": "mlp"} | _options(MODELS),
        "init": {"overrides": {}},  # Per-path rules; see `compjax.models.gamma_init`.
        "optimizer": {
            "name": "adamw",  # or "sgd"
            "b1": 0.9,
            "b2": 0.999,
            "eps": 1e-8,
            "momentum": 0.0,  # SGD only.
            "clip_norm": None,  # Of the global gradient norm.
            "schedule": "constant",  # or "cosine" or "linear", after the warm-up
            "warmup": 0.0,  # As a share of train.steps.
            "start_factor": 0.0,  # The first rate of the warm-up, as a share of the peak.
            "end_factor": 0.0,  # The last rate of the decay, likewise.
        },
        "penalty": {  # Added to the loss, times grid.scalars.penalty (by default 1).
            "name": None,  # "condensation", "stable_rank", "l1" or "l2"
            "parameters": None,  # Path patterns. None: every weight matrix.
        },
        "train": {
            "steps": 1000,
            "batch_size": 64,  # The size of the training set, or more, means full batch.
            "microbatches": 1,  # Parts of a batch that take turns, and add up their gradients.
            "buckets": 4,  # The most batch shapes, for a task whose rows differ in length.
            "checkpoint_every": 500,  # 0: none but checkpoint.log_spaced.
            "matmul_precision": "highest",  # or "high" or "default": faster on accelerators
            "compute_dtype": "float32",  # or "bfloat16"; weights stay in float32
        },
        "eval": {
            "every": None,  # Steps between recorded metrics. None: a tenth of the run.
            "rows": 512,  # Of each split, before the last step, which uses all. None: always all.
            "batch_size": 256,
            "predictions": True,  # Save the final per-example results.
        },
        "monitor": {  # Recorded with the metrics.
            "measures": None,  # Names, such as ("stable_rank", "condensation").
            "parameters": None,  # Path patterns. None: every weight matrix.
            "sites": None,  # For "probes". None: the last before the outputs.
        },
        "checkpoint": {
            "log_spaced": 0,  # This many more, from step 1 to the last.
            "keep": None,  # Keep only step 0 and the last so many.
            "weights_only": False,  # Drop optimiser state once it is not needed to resume.
        },
        "execution": {  # None: chosen for the machine.
            "devices": None,  # Of each process.
            "shards": None,  # Devices that share one member's batch.
            "stream": None,  # Whether the training rows stay on the host.
            "chunk": None,  # Members vmapped at once on a device.
            "block": None,  # Members in memory at once.
            "memory_gb": None,  # Of each accelerator, or of the host on a CPU.
        },
    }


def as_config(fields: Mapping[str, Any]) -> ConfigDict:
    """Locks sections into a `ConfigDict`.

    Types are checked when a sweep starts, so that an axis may be one value or several. Dicts
    inside a section stay dicts, since their keys hold dots.
    """
    config = ConfigDict(type_safe=False)
    for name, section in fields.items():
        if isinstance(section, Mapping):
            config[name] = ConfigDict(type_safe=False, convert_dict=False)
            for key, value in section.items():
                config[name][key] = value
        else:
            config[name] = section
    return config.lock()


def _options(registry: Mapping[str, Callable[..., Any]]) -> dict[str, None]:
    """The options of every entry. None leaves an option at the chosen entry's own default."""
    return {name: None for factory in registry.values() for name in option_types(factory)}
