"""The study's configs. Sizes and rates were chosen on `dev` and on `mask_validation`."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from experiments.study import LEAN, Scale, configure

TARGETS = {"japanese": "Into Japanese", "logical_form": "Into logical forms"}
PATTERNS = ("pp_on_recipient", "pp_on_subject")
# As in the paper: every block's matrices, and the norms after the encoder's sublayers.
MASKED = ("encoder/*/kernel", "decoder/*/kernel")
SITES = ("encoder/layer_?/middle", "encoder/layer_?/output")
# (γ, λ) of the usual recipe, and of small initial weights with strong decay.
_RECIPES = {"usual": (0.5, 0.0), "controlled": (0.8, 0.5)}
RECIPES = {name: "γ = {:g} with λ = {:g}".format(*pair) for name, pair in _RECIPES.items()}

_EPOCH = 83_000 // 256
_BASE: dict[Scale, dict[str, Any]] = {
    "smoke": {
        "task.train_rows": 64,
        "task.hint_rows": 4,
        "task.id_rows": 8,
        "task.ood_rows": 40,
        "task.scrub_rows": 96,
        "task.longest": 11,
        "task.lexicon_share": 0.05,
        "model.width": 8,
        "model.depth": 1,
        "model.heads": 1,
        "grid.seed": (0,),
        "train.steps": 4,
        "checkpoint.log_spaced": 2,
        "train.batch_size": 8,
        "train.buckets": 1,
    },
    "cpu": {
        "grid.seed": (0, 1, 2, 3, 4),
        "checkpoint.log_spaced": 13,  # Each has about twice the steps of the one before.
        "task.id_rows": 500,
        "task.ood_rows": 2500,
        "task.scrub_rows": 2000,
    },
    "paper": {
        "task.train_rows": 80_000,
        "task.hint_rows": 3000,
        "task.id_rows": 10_000,
        "task.ood_rows": 30_000,
        "task.scrub_rows": 10_000,
        "task.longest": None,
        "task.lexicon_share": 1.0,
        "model.width": 512,
        "model.depth": 3,
        "model.dropout": 0.1,
        "grid.seed": (0, 1, 2, 3, 4),
        "grid.learning_rate": 1e-4,
        "optimizer.clip_norm": None,
        "optimizer.schedule": "constant",
        "optimizer.warmup": 0.04,
        "train.steps": 500 * _EPOCH,
        "checkpoint.log_spaced": 19,
        "train.batch_size": 256,
        "eval.every": 20 * _EPOCH,
    },
}
_MASKS: dict[Scale, dict[str, Any]] = {
    "smoke": {
        "train.steps": 4,
        "grid.learning_rate": 1.0,
        "train.batch_size": 8,
        "train.buckets": 1,
    },
    "cpu": {"train.steps": 600, "train.batch_size": 32, "train.buckets": 2},
    "paper": {
        "train.steps": 17_700,
        "train.batch_size": 256,
        "grid.learning_rate": 5e-4,
        "grid.weight_decay": 0.01,
    },
}


def base(scale: Scale, pattern: str, target: str, *changes: dict[str, Any]) -> ConfigDict:
    """The `grammar` preset, with hints. One pass gives the exact match that decoding would."""
    task = {"task.held_out": pattern, "task.target": target, "task.decode": False}
    lean = LEAN | {"eval.predictions": False}
    return configure("grammar", _BASE[scale], task, lean, *changes)


def masks(scale: Scale) -> ConfigDict:
    """One mask for each base network, so that the spread is over those."""
    steps = _MASKS[scale]["train.steps"]
    sparse = {"eval.every": steps // 2, "eval.rows": 128, "train.checkpoint_every": steps // 2}
    return configure("masks", _MASKS[scale], sparse, {"grid.seed": 0, "eval.batch_size": 64})


def of_pattern(pattern: str, scale: Scale, out: Path) -> dict[str, ConfigDict]:
    """Translation and semantic parsing."""
    return {f"{pattern}_{target}": base(scale, pattern, target) for target in TARGETS}


def complexity(scale: Scale, out: Path) -> dict[str, ConfigDict]:
    """Translation under both recipes."""
    return {
        f"{name}_{PATTERNS[0]}": base(
            scale, PATTERNS[0], "japanese", {"grid.gamma": gamma, "grid.weight_decay": decay}
        )
        for name, (gamma, decay) in _RECIPES.items()
    }
