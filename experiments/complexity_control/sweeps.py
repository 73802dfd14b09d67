"""The study's configs. Within a comparison, members differ only along the grid.

Rates and step counts were chosen on training and in-distribution accuracy.
"""

import math
from pathlib import Path

import pandas as pd
from ml_collections import ConfigDict

from compjax.models.model import Model
from compjax.tasks import Task
from experiments.complexity_control.networks import ExpertTransformer, authors_unet, balanced
from experiments.edge_transformer import stand_ins
from experiments.study import LEAN, Changes, Scale, Sweep, configure, seeds, task_of, with_problem

Sweeps = dict[str, Sweep]

QUERY, BLOCKS = "block_0/attention/query/kernel", "block_*"
# The γ of experts 0 and 1, and of experts 2 and 3.
EXPERT_ARMS = {
    "small": (0.8, 0.8),
    "large": (0.3, 0.3),
    "between": (0.55, 0.55),
    "mixed": (0.3, 0.8),
}

_TINY = {"train.steps": 4, "train.batch_size": 8, "eval.every": 2, "eval.batch_size": 64}
_TINY_ANCHOR = _TINY | {"task.train_rows": 64, "task.id_rows": 64, "task.ood_rows": 64}
# Grids of any size then share their compiled programs.
_TINY_ANCHOR |= {"execution.devices": 1, "execution.chunk": 2}
_TINY_MODEL = {"model.width": 8, "model.depth": 1, "model.heads": 1}


# The authors' two-layer model with one head, at a sixth of its width. The decay shrinks its
# weights over the run as much as theirs does.
_MODEL_S = {
    "model.width": 64,
    "model.heads": 1,
    "model.head_size": 32,
    "model.mlp_width": 192,
    "model.norm": "post",
    "model.activation": "relu",
    "model.bias": False,
    "model.bias_init": "uniform",
}
_LONGER = {"train.steps": 3000, "grid.weight_decay": 0.03, "eval.every": 3000}
_MANY_ROWS = 64_000


def _anchor(scale: Scale, *changes: Changes, paper: str = "anchor_paper_s") -> ConfigDict:
    """The `anchor` preset, or one of the paper's models."""
    tiny = _TINY_ANCHOR | _TINY_MODEL if scale == "smoke" else {}
    return configure(paper if scale == "paper" else "anchor", LEAN, *changes, tiny)


def departure(table: pd.DataFrame) -> str | None:
    """How an anchor task left the authors' protocol, from the table's column `rows`."""
    rows = int(table.rows.max())
    return f"it has {rows:,} training rows of five tokens" if rows < 100_000 else None


def phases(scale: Scale, out: Path) -> Sweeps:
    """The full diagram, with the stable ranks monitored."""
    grid: Changes = {"monitor.measures": ("stable_rank",)} | seeds(scale, 8)
    if scale == "cpu":
        grid["grid.gamma"] = (0.3, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7, 0.8)
        grid |= {"grid.weight_decay": (0.01, 0.1, 1.0), "eval.every": 50, "eval.rows": 256}
    return {"phases": Sweep(_anchor(scale, grid, paper="anchor_paper_g"))}


def authors(scale: Scale, out: Path) -> Sweeps:
    """The authors' small model with plenty of data, on both variants of the task."""
    changes: Changes = {"grid.axes.task.variant": ("main", "non_inferential")} | seeds(scale, 10)
    if scale != "paper":
        changes |= _MODEL_S | _LONGER | {"task.train_rows": _MANY_ROWS}
        changes["grid.gamma"] = (0.2, 0.5, 0.8)
    return {"authors": Sweep(_anchor(scale, changes))}


def mechanisms(scale: Scale, out: Path) -> Sweeps:
    """The authors' model of each phase."""
    arms = {1: (0.2, "main"), 2: (0.5, "non_inferential"), 3: (0.8, "main")}
    sweeps = {}
    for phase, (gamma, variant) in arms.items():
        changes: Changes = {"grid.gamma": gamma, "task.variant": variant} | seeds(scale, 20)
        if scale != "paper":
            changes |= _MODEL_S | {"task.train_rows": _MANY_ROWS, "grid.learning_rate": 1e-3}
            # Under the authors' decay, a model this small seldom reaches phase 3.
            changes["grid.weight_decay"] = 0.3 if phase == 3 else 0.04
            changes |= {"train.steps": 5000, "eval.every": 5000}
        sweeps[f"phase_{phase}"] = Sweep(_anchor(scale, changes))
    return sweeps


def solution_map(scale: Scale, out: Path) -> Sweeps:
    """The non-inferential variant over the rows and the rate, in two shapes of model."""
    grid: Changes = _LONGER | {"task.variant": "non_inferential", "grid.gamma": (0.5, 0.8)}
    grid |= seeds(scale) | {"grid.learning_rate": (2e-3, 6e-3)}
    grid["grid.axes.task.train_rows"] = (64,) if scale == "smoke" else (4000, 16_000, _MANY_ROWS)
    shapes: dict[str, Changes] = {"map_preset": {}, "map_authors": _MODEL_S}
    # The cell in which the weaker of the claim's two halves is strongest.
    best = {"grid.axes": {}, "task.train_rows": _MANY_ROWS, "grid.learning_rate": 2e-3}
    shapes["map_fresh"] = best | seeds(scale, 40, first=10)
    return {name: Sweep(_anchor(scale, grid, shape)) for name, shape in shapes.items()}


def complexity(scale: Scale, out: Path) -> Sweeps:
    """More and more pairs have a false offset."""
    changes: Changes = {
        "task.variant": "complexity",
        "grid.gamma": (0.3, 0.8),
        "grid.weight_decay": 0.01,
    }
    changes["grid.axes.task.complexity"] = {
        "smoke": (0, 5),
        "cpu": (0, 1, 3, 5),
        "paper": range(7),
    }[scale]
    if scale == "cpu":
        # Under a falling rate, γ = 0.3 would fit only as training ends, whatever the data.
        changes |= {"optimizer.schedule": "constant", "optimizer.warmup": 0.06, "train.steps": 2500}
        changes |= {"eval.every": 25, "eval.rows": 256}
    if scale == "paper":
        changes |= {"task.train_rows": 90_000, "train.batch_size": 300, "train.steps": 63_000}
        changes |= {"grid.learning_rate": 1e-4, "eval.every": 300}
    return {"complexity": Sweep(_anchor(scale, changes, seeds(scale, 6)))}


def equal_gamma(scale: Scale, out: Path) -> Sweeps:
    """Members of one γ that end in different phases: in the diagram, and in the authors' model."""
    changes: Changes = {"grid.gamma": (0.5, 0.8), "grid.weight_decay": (0.01, 0.3)}
    sized = {} if scale == "paper" else _MODEL_S | _LONGER
    few_rows = Sweep(_anchor(scale, sized, changes, seeds(scale, 8)))
    return phases(scale, out) | {"few_rows": few_rows}


def penalties(scale: Scale, out: Path) -> Sweeps:
    """Condensation forbidden in a phase-3 setting, and a low rank enforced in a phase-2 one."""

    def sweep(name: str, parameters: str, gamma: float, strengths: tuple[float, ...]) -> Sweep:
        changes: Changes = {"penalty.name": name, "penalty.parameters": (parameters,)}
        changes |= {
            "grid.gamma": gamma,
            "grid.weight_decay": 0.01,
            "grid.scalars.penalty": strengths,
        }
        return Sweep(_anchor(scale, changes, seeds(scale, 8)))

    return {
        "spread_query": sweep("condensation", QUERY, 0.8, (0, 1, 100)),
        "spread_blocks": sweep("condensation", BLOCKS, 0.8, (0, 1, 100)),
        "squeeze_blocks": sweep("stable_rank", BLOCKS, 0.5, (0, 0.1, 1)),
    }


def _memory(scale: Scale, *changes: Changes) -> ConfigDict:
    sized = {"task.train_rows": 6000, "train.steps": 3000} if scale == "cpu" else {}
    facts = {"task.name": "anchor_facts", "eval.predictions": False}
    return _anchor(scale, sized, seeds(scale, 6), facts, *changes)


def experts(scale: Scale, out: Path) -> Sweeps:
    """Shared weights start small in every arm."""

    def model(config: ConfigDict, task: Task) -> ExpertTransformer:
        width, heads = config.model.width, config.model.heads or 4
        return ExpertTransformer(
            task.sizes["vocab_size"], width, heads, config.model.mlp_width or width
        )

    grid = {"grid.gamma": 0.8, "grid.weight_decay": 0.3}
    return {
        f"experts_{arm}": Sweep(
            _memory(scale, grid, {"init.overrides": {"*/expert_[01]/*": a, "*/expert_[23]/*": b}}),
            lambda config: balanced(task_of(config)),
            model,
        )
        for arm, (a, b) in EXPERT_ARMS.items()
        if scale != "smoke" or arm in ("between", "mixed")
    }


def retrieval(scale: Scale, out: Path) -> Sweeps:
    """Plain Transformers on the same mixture."""
    grid = {"grid.gamma": (0.3, 0.8), "grid.weight_decay": (0.01, 0.6, 1.0)}
    return {"facts": Sweep(_memory(scale, grid))}


def _arms(large: float, small: float) -> Changes:
    """The paper's two arms, by their γ, and the usual initialisation."""
    arms = (large, 0.0), (0.5, 0.0), (small, 0.1)
    return {"grid.points": [{"gamma": gamma, "weight_decay": decay} for gamma, decay in arms]}


def _transfer(scale: Scale, steps: int, rate: float, batch: int, *changes: Changes) -> ConfigDict:
    common: Changes = _arms(0.3, 0.8)
    common |= {"optimizer.clip_norm": 1.0, "optimizer.schedule": "linear", "optimizer.warmup": 0.1}
    common |= {"train.steps": steps, "grid.learning_rate": rate, "train.batch_size": batch}
    common |= {
        "eval.every": steps // 4,
        "eval.rows": 128,
        "eval.batch_size": 64,
        "train.buckets": 3,
    }
    tiny = _TINY | {"train.buckets": 1} if scale == "smoke" else {}
    return configure(None, common, LEAN, seeds(scale), *changes, tiny)


def _decoder(width: int, depth: int, heads: int) -> Changes:
    sizes = {"model.width": width, "model.depth": depth, "model.heads": heads}
    return {"model.name": "decoder_seq2seq", **sizes}


def _gpt2(*changes: Changes) -> Sweep:
    """GPT-2 small from scratch, at a constant rate. The paper gives no number of steps."""
    published = _arms(0.3, 0.7) | {"optimizer.schedule": "constant", "optimizer.warmup": 0.0}
    model = _decoder(768, 12, 12) | {"model.mlp_width": 4 * 768}
    return Sweep(_transfer("paper", 50_000, 5e-5, 140, published, model, *changes))


def scan(scale: Scale, out: Path) -> Sweeps:
    """`turn left` is seen only alone."""
    task: Changes = {"task.name": "scan", "task.split": "addprim_turn_left", "task.decode": False}
    if scale == "paper":
        return {"scan": _gpt2(task, {"grid.axes.task.train_rows": (2000, 5000, 10_000, 20_000)})}
    task["task.train_rows"], sizes = 8000, (48, 2, 4)
    if scale == "smoke":
        task |= {
            "task.data": stand_ins.write_scan(out / "stand_ins", turning=True),
            "task.train_rows": None,
        }
        task["task.validation_rows"], sizes = 2, (8, 1, 1)
    return {"scan": Sweep(_transfer(scale, 4000, 3e-3, 32, task, _decoder(*sizes)))}


def cogs(scale: Scale, out: Path) -> Sweeps:
    """Logical forms at `paper` scale; below it the same meanings as tags, which train sooner."""
    if scale == "paper":
        sizes = {"grid.axes.task.train_rows": (2000, 5000, 10_000, 20_000)}
        return {"cogs": _gpt2({"task.name": "cogs", "task.decode": False}, sizes)}
    changes: Changes = {
        "task.name": "cogs_tags",
        "model.name": "transformer_tagger",
        "model.width": 32,
    }
    # At γ = 0.3 this model does not fit its training set.
    changes |= _arms(0.4, 0.8) | {"eval.predictions": False}
    if scale == "smoke":
        changes |= _TINY_MODEL | {"task.data": stand_ins.write_cogs(out / "stand_ins")}
    return {"cogs": Sweep(_transfer(scale, 3000, 3e-3, 32, changes))}


def addition(scale: Scale, out: Path) -> Sweeps:
    """Two layers and one head; two digits, or the paper's three."""
    digits, train_rows, test_rows, width, steps = {
        "smoke": (1, 40, 9, 8, 4),
        "cpu": (2, 4000, 1000, 64, 5000),
        "paper": (3, 200_000, 10_000, 400, 50_000),
    }[scale]
    task = {"task.name": "sums", "task.digits": digits, "task.decode": False}
    task |= {"task.train_rows": train_rows, "task.test_rows": test_rows}
    rate, model = 1e-3 / math.sqrt(width / 64), _decoder(width, 2, 1)
    return {"addition": Sweep(_transfer(scale, steps, rate, 64, task, model))}


def diffusion(scale: Scale, out: Path) -> Sweeps:
    """The authors' split, sampler and initialisation, without decay. They do not give their γ."""
    changes: Changes = {"task.sampler": "ddpm", "grid.gamma": None, "grid.weight_decay": 0.0}
    changes |= {"task.samples": 16, "train.steps": 8000, "eval.every": 8000}
    if scale == "paper":
        changes |= {"task.size": 64, "task.rows_per_cell": 280, "task.samples": 64}
        changes |= {"model.width": 256, "grid.learning_rate": 1e-4, "optimizer.warmup": 0.0}
        changes |= {"train.steps": 300 * 5000 // 64, "train.batch_size": 64}
    if scale == "smoke":
        changes |= _TINY | {"task.size": 8, "task.rows_per_cell": 4, "task.samples": 2}
        changes |= {"model.width": 4, "model.depth": 1, "task.sampler": "ddim"}
    changes["grid.axes"] = {"problem.gamma": (0.3, 0.8)}
    config = with_problem(configure("concepts", LEAN, seeds(scale, 10), changes), gamma=0.5)

    def model(config: ConfigDict, task: Task) -> Model:
        return authors_unet(config.model.width or 16, config.model.depth or 2, config.problem.gamma)

    return {"diffusion": Sweep(config, model=model)}
