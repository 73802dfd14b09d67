"""The study's configs. At `cpu` scale, learning rates were chosen by the `id` split alone."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from experiments.kernel_theory import stand_ins
from experiments.study import Scale, configure

Sweeps = dict[str, ConfigDict]

ANCHORS = ((0,), (-4, 4))

_CPU: dict[str, dict[str, Any]] = {
    "convnet": {
        "model.width": 8,
        "model.mlp_width": 128,
        "grid.learning_rate": 3e-3,
        "train.batch_size": 8,  # It has the most tasks, and the dearest steps.
    },
    "resnet": {"model.width": 8, "model.depth": 1, "grid.learning_rate": 3e-3},
    "vit": {
        "model.width": 64,
        "model.depth": 2,
        "model.heads": 4,
        "model.head_size": 16,
        "model.mlp_width": 64,
        "grid.learning_rate": 1e-3,
    },
}
_CPU_STEPS = 15_000  # The fewest that the authors take.
_PAPER: dict[str, dict[str, Any]] = {
    "convnet": {"optimizer.name": "sgd", "optimizer.momentum": 0.9, "grid.learning_rate": 1e-4},
    "resnet": {"grid.learning_rate": 1e-3},
    "vit": {"grid.learning_rate": 1e-4},
}


def regimes(scale: Scale, out: Path) -> Sweeps:
    """One hidden layer on transitive equivalence, from a tiny and from a standard start."""
    sizes = {"smoke": (16, 4, 1), "cpu": (2000, 4000, 24), "paper": (10_000, 10_000, 24)}
    width, steps, seeds = sizes[scale]
    settings = {
        "task.name": "transitive_equivalence",
        "grid.seed": tuple(range(seeds)),
        "model.width": width,
        "model.depth": 1,
        "optimizer.name": "sgd",
        "train.steps": steps,
        "train.checkpoint_every": steps,
        "checkpoint.log_spaced": min(steps, 30),
    }
    # The lazy network's kernel grows with its width, and a stable rate shrinks to match.
    starts = {"rich": (1e-6, 0.1), "lazy": (1.0, 1 / width)}
    return {
        name: configure(None, settings, {"model.init_scale": alpha, "grid.learning_rate": rate})
        for name, (alpha, rate) in starts.items()
    }


def images(model: str, scale: Scale, out: Path) -> Sweeps:
    """One network's tasks: the ConvNet's on MNIST, by digit distance, the others' on CIFAR-10."""
    tasks: dict[str, dict[str, Any]] = {
        "addition": {"task.name": "addition", "grid.axes.task.anchors": ANCHORS},
        "context": {"task.name": "context_dependence", "grid.axes.task.held_out": (1, 2, 3)},
    }
    base: dict[str, Any] = {"model.name": model, "task.inputs": "cifar10"}
    if model == "convnet":
        distances = {"smoke": (0, 2), "cpu": (0, 20), "paper": (0, 5, 10, 15, 20)}[scale]
        base |= {"task.inputs": "mnist", "grid.axes.task.distance": distances}
        tasks["equivalence"] = {
            "task.name": "transitive_equivalence",
            "task.items_per_class": 5,
            "task.anchors_per_class": 4,
        }
    return {
        f"{model}_{name}": configure(None, base, task, _sizes(model, name, scale, out))
        for name, task in tasks.items()
    }


def _sizes(model: str, task: str, scale: Scale, out: Path) -> dict[str, Any]:
    if scale == "paper":
        rows = 40_000 if model != "convnet" else 30_000 if task == "context" else 20_000
        epochs = 200 if model == "vit" else 150 if task == "equivalence" else 100
        return _PAPER[model] | {
            "grid.seed": tuple(range(10)),
            "train.batch_size": 128,
            "train.steps": epochs * (rows // 128),
            "train.checkpoint_every": 5000,
        }
    sizes: dict[str, Any] = {
        "grid.seed": (0, 1, 2, 3, 4),
        "task.train_rows": 10_000,
        "task.rows_per_cell": 50,
        "optimizer.schedule": "linear",
        "optimizer.warmup": 0.05,
        "train.batch_size": 32,
        "train.steps": _CPU_STEPS,
        "train.checkpoint_every": _CPU_STEPS // 3,
        "eval.every": _CPU_STEPS,
        "eval.batch_size": 32,
    } | _CPU[model]
    if scale == "cpu":
        return sizes
    if model == "vit":
        sizes |= {"model.depth": 1, "model.heads": 1, "model.head_size": 2, "model.mlp_width": 2}
    return sizes | {
        "grid.seed": (0,),
        "model.width": 2,
        "task.data": stand_ins.write_images(out / "stand_ins"),
        "task.train_rows": 100,
        "task.rows_per_cell": 2,
        "train.steps": 2,
    }
