"""The study's configs. Within a comparison all models get the same sizes, batches and steps."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from experiments.edge_transformer import stand_ins
from experiments.study import Scale, configure

Sweeps = dict[str, ConfigDict]

TAGGERS = ("edge_tagger", "universal_tagger", "transformer_tagger")
TRANSLATORS = ("edge_seq2seq", "universal_seq2seq", "transformer_seq2seq")
ABLATIONS = ("value_ablation", "score_ablation", "flat")
MCD = ("mcd1", "mcd2", "mcd3")

_SMOKE = {
    "grid.seed": (0,),
    "model.width": 8,
    "model.heads": 1,
    "model.depth": 1,
    "model.dropout": 0.0,
    "train.steps": 2,
    "train.buckets": 1,
}


def _published(sizes: tuple[int, int, int], rate: float, warmup: int, steps: int) -> dict[str, Any]:
    """Settings from the authors' code, with each model's own initialisation."""
    return {
        "grid.seed": tuple(range(5)),
        "grid.gamma": None,
        "grid.learning_rate": rate,
        **dict(zip(("model.width", "model.heads", "model.depth"), sizes, strict=True)),
        "optimizer.warmup": warmup / steps,
        "train.steps": steps,
    }


_CLUTRR_PAPER = _published((200, 4, 8), 1e-3, 100, 50 * 37) | {
    "grid.weight_decay": 0.0,
    "model.dropout": 0.2,
    "train.batch_size": 400,
}
_TAGGING_PAPER = _published((64, 4, 3), 5e-4, 1000, 200 * 241) | {
    "grid.weight_decay": 0.01,
    "model.dropout": 0.1,
    "train.batch_size": 100,
}


def clutrr(scale: Scale, out: Path) -> Sweeps:
    """The baselines and the ablations, each tested at the depth that it was trained at."""
    cpu = {"grid.seed": (0, 1, 2, 3), "model.width": 32, "model.depth": 6, "model.dropout": 0.2}
    sized = _clutrr_smoke(out) if scale == "smoke" else cpu | {"train.steps": 2000}
    base: dict[str, Any] = {"model.eval_depth": None, "task.validation_set": "db9b8f04"}
    base |= _CLUTRR_PAPER if scale == "paper" else sized
    updating: dict[str, Any] = {"model.name": "relation_updating"}
    if scale == "cpu":  # With the others' settings it does not learn at all.
        updating |= {"grid.gamma": 0.5, "grid.learning_rate": 1e-3, "model.dropout": 0.0}
    return {
        "clutrr": configure("clutrr", base, {"grid.axes.model.name": ("edge", "relation")}),
        "clutrr_updating": configure("clutrr", base, updating),
        "clutrr_ablations": configure("clutrr", base, {"grid.axes.model.attention": ABLATIONS}),
        "clutrr_untied": configure("clutrr", base, {"model.tied": False}),
    }


def search(scale: Scale, out: Path) -> Sweeps:
    """γ and λ around the `clutrr` preset, without its test set."""
    grid = {"task.test": False, "grid.gamma": (None, 0.5, 0.8), "grid.weight_decay": (0.0, 0.1)}
    if scale == "paper":
        grid["grid.gamma"] = (None, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
        grid |= {
            "grid.weight_decay": (0.0, 0.01, 0.03, 0.1, 0.3, 1.0),
            "grid.seed": tuple(range(5)),
        }
    elif scale == "cpu":
        grid |= {
            "grid.seed": (10, 11),
            "model.width": 32,
            "model.dropout": 0.35,
            "train.steps": 4000,
        }
    else:
        grid |= _clutrr_smoke(out) | {"model.eval_depth": 2}
    return {"search": configure("clutrr", grid)}


def cogs(scale: Scale, out: Path) -> Sweeps:
    """Graph labelling; at `cpu` scale the `cogs_tags` preset as it stands."""
    sized = _TAGGING_PAPER if scale == "paper" else {}
    if scale == "smoke":
        sized = _SMOKE | {"task.data": stand_ins.write_cogs(out / "stand_ins")}
    return {"cogs": configure("cogs_tags", sized, {"grid.axes.model.name": TAGGERS})}


def scan(scale: Scale, out: Path) -> Sweeps:
    """The length split. The paper has no SCAN, so `paper` takes its settings for CFQ."""
    sized: dict[str, Any] = {}
    if scale == "paper":
        sized = _published((256, 8, 4), 6e-4, 1000, 25_000)
        sized |= {"grid.weight_decay": 0.0, "model.dropout": 0.1, "train.batch_size": 64}
    if scale == "smoke":
        data = stand_ins.write_scan(out / "stand_ins", "length")
        sized = _SMOKE | {"task.data": data, "task.validation_rows": 2}
    models = {"grid.axes.model.name": TRANSLATORS, "task.decode": False}
    return {"scan": configure("scan", sized, models)}


def cfq(scale: Scale, out: Path) -> Sweeps:
    """Both CFQ tasks, at `paper` scale only. No settings are published for the second."""
    if scale != "paper":
        return {}
    splits = {"grid.axes.task.split": MCD}
    trees = {"task.name": "cfq_dependencies", "grid.axes.model.name": TAGGERS}
    return {
        "cfq": configure("cfq", splits, {"grid.axes.model.name": TRANSLATORS}),
        "cfq_dependencies": configure("cogs_tags", _TAGGING_PAPER, splits, trees),
    }


def _clutrr_smoke(out: Path) -> dict[str, Any]:
    for name in ("db9b8f04", "089907f8"):
        data = stand_ins.write_clutrr(out / "stand_ins", name=name)
    return _SMOKE | {"task.data": data}
