"""The configs that test the paper's claims."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from compjax.tasks import Task
from compjax.tasks.public.cogs import read_splits
from compjax.tasks.sequences import lines_task
from experiments.edge_transformer import stand_ins
from experiments.study import LEAN, Changes, Scale, Sweep, configure, seeds

Sweeps = dict[str, ConfigDict]

TAGGERS = ("edge_tagger", "universal_tagger", "transformer_tagger")
TRANSLATORS = ("edge_seq2seq", "universal_seq2seq", "transformer_seq2seq")
ABLATIONS = ("value_ablation", "score_ablation", "flat")
MCD = ("mcd1", "mcd2", "mcd3")

SMOKE = {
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


_PARSING_PAPER = _published((256, 8, 4), 6e-4, 1000, 25_000) | {
    "grid.weight_decay": 0.0,
    "model.dropout": 0.1,
    "train.batch_size": 64,
}
_UNWATCHED = LEAN | {"eval.every": 10**9, "eval.predictions": False, "train.buckets": 3}
# A Transformer's step of 32 rows takes an eighth of the time of an Edge Transformer's step of 8.
_TRANSFORMER = {"model.name": "transformer_seq2seq", "train.batch_size": 32, "train.steps": 25_000}
_TRANSFORMER |= {"model.width": 64, "model.depth": 2, "eval.batch_size": 64}
_SHALLOW = {"model.depth": 2, "model.max_distance": 8, "train.steps": 4500}
# The lowest validation loss of each model in `scan_search`.
_TUNED: dict[str, Changes] = {
    "edge": {},
    "transformer": _TRANSFORMER | {"grid.gamma": 0.8, "grid.learning_rate": 1e-3},
}


def clutrr(scale: Scale, out: Path) -> Sweeps:
    """The baselines and the ablations, each tested at the depth that it was trained at."""
    sized = {"smoke": clutrr_smoke, "cpu": lambda _: seeds(scale), "paper": lambda _: _CLUTRR_PAPER}
    base = {"model.eval_depth": None, "task.validation_set": "db9b8f04"} | sized[scale](out)
    updating: Changes = {"model.name": "relation_updating"}
    if scale == "cpu":  # With the others' settings it does not learn at all.
        updating |= {"grid.gamma": 0.5, "grid.learning_rate": 1e-3, "model.dropout": 0.0}
    return {
        "clutrr": configure("clutrr", base, {"grid.axes.model.name": ("edge", "relation")}),
        "relation_updating": configure("clutrr", base, updating),
        "ablations": configure("clutrr", base, {"grid.axes.model.attention": ABLATIONS}),
        "untied": configure("clutrr", base, {"model.tied": False}),
    }


def search(scale: Scale, out: Path) -> Sweeps:
    """γ and λ around the `clutrr` preset, without its test set."""
    cells = (None, 0.0), (0.8, 0.0), (0.8, 0.1)
    grid: Changes = {"grid.points": [{"gamma": g, "weight_decay": decay} for g, decay in cells]}
    grid |= {"task.test": False} | seeds(scale, first=10)
    if scale == "cpu":
        grid |= {"model.width": 32, "model.dropout": 0.35, "train.steps": 4000}
    if scale == "smoke":
        grid |= clutrr_smoke(out) | {"model.eval_depth": 2}
    return {"search": configure("clutrr", grid)}


def cogs(scale: Scale, out: Path) -> Sweeps:
    """Graph labelling, by the paper's three taggers."""
    sized = _TAGGING_PAPER if scale == "paper" else seeds(scale)
    if scale == "smoke":
        sized = SMOKE | {"task.data": stand_ins.write_cogs(out / "stand_ins")}
    return {"cogs": configure("cogs_tags", _UNWATCHED, sized, {"grid.axes.model.name": TAGGERS})}


def cogs_forms(scale: Scale, out: Path) -> dict[str, Sweep]:
    """From sentence to logical form, at the settings for SCAN but with more steps."""
    task: Changes = {"task.name": "cogs", "task.split": None}
    if scale == "smoke":
        task["task.data"] = stand_ins.write_cogs(out / "stand_ins")
    configs = _translators("cogs_forms", scale, task)
    for config in configs.values() if scale == "cpu" else ():
        config.train.steps *= 2
    return {name: Sweep(config, _short_forms) for name, config in configs.items()}


def _short_forms(config: ConfigDict) -> Task:
    """COGS with a twentieth of `gen`, and without the marks that the rest of a form implies."""
    splits = read_splits(True, config.task.data, None)
    del splits["test"]
    splits["gen"] = dict(list(splits["gen"].items())[::20])
    marks = {"(", ")", ",", ".", "x", "_"}
    for rows in splits.values():
        for number, row in rows.items():
            rows[number] = row._replace(target=[w for w in row.target if w not in marks])
    return lines_task(splits, ["gen"], decode=False, name="cogs")


def scan(scale: Scale, out: Path) -> Sweeps:
    """Splits that were made as CFQ's were."""
    task: Changes = {"grid.axes.task.split": ("mcd1", "mcd2"), "task.split": None}
    if scale == "smoke":
        task = _scan_smoke(out)
    return _translators("scan", scale, task)


def scan_search(scale: Scale, out: Path) -> Sweeps:
    """Settings for both models, on rows held out of MCD1's training set."""
    task = _UNWATCHED | {"task.split": "mcd1", "task.test": False, "task.decode": False}
    # The Transformer has fitted by a fifth of its steps, and the Edge Transformer needs all.
    transformer = _TRANSFORMER | {"train.steps": 5000, "grid.gamma": (0.5, 0.8)}
    transformer |= {"grid.learning_rate": (1e-3, 3e-3), "grid.axes.model.tied": (False, True)}
    candidates: dict[str, Changes] = {"deep": {}, "shallow": _SHALLOW, "transformer": transformer}
    return {
        f"scan_search_{name}": configure("scan", task, {"grid.seed": 100}, changes)
        for name, changes in candidates.items()
    }


def _translators(part: str, scale: Scale, task: Changes) -> Sweeps:
    """The paper has neither task, so `paper` takes its settings for CFQ."""
    sized = {"smoke": SMOKE, "cpu": seeds(scale), "paper": _PARSING_PAPER}[scale]
    return {
        f"{part}_{name}": configure("scan", _UNWATCHED, tuned, sized, {"task.decode": False}, task)
        for name, tuned in _TUNED.items()
    }


def _scan_smoke(out: Path) -> Changes:
    data = stand_ins.write_scan(out / "stand_ins", "mcd1")
    return {"task.split": "mcd1", "task.data": data, "task.validation_rows": 2}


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


def clutrr_smoke(out: Path) -> Changes:
    """A few steps on stand-ins."""
    for name in ("db9b8f04", "089907f8"):
        data = stand_ins.write_clutrr(out / "stand_ins", name=name)
    return SMOKE | {"task.data": data}
