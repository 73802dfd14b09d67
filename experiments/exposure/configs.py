"""What the parts' configs share."""

from ml_collections import ConfigDict

from experiments.study import LEAN, Changes, Scale, configure, with_problem

COSINE = {"optimizer.schedule": "cosine", "optimizer.warmup": 0.05, "optimizer.clip_norm": 1.0}
_SMOKE = {"train.steps": 4, "train.batch_size": 8, "eval.every": 4, "grid.seed": (0, 1)}


def part_config(scale: Scale, *changes: Changes, preset: str | None = None) -> ConfigDict:
    """As `configure`, with few checkpoints; and at `smoke` scale with a few steps."""
    return configure(preset, LEAN, *changes, _SMOKE if scale == "smoke" else {})


def problem_config(
    scale: Scale, problem: Changes, *changes: Changes, preset: str | None = None
) -> ConfigDict:
    """With a section `problem`, which the part's own task reads."""
    return with_problem(part_config(scale, *changes, preset=preset), **problem)
