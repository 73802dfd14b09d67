"""The study's calls of `prime`, at each scale."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import compjax
from compjax.pretrained.files import Files, require_extra
from compjax.priming import example_texts
from compjax.priming.updates import SHARE
from experiments.study import Scale, configure
from experiments.tiny_checkpoints import write_checkpoint

FEW = 3


class Size(NamedTuple):
    """A scale's two models, the exposures that teach a text, and its other settings."""

    models: tuple[str, str]
    exposures: int
    spacing: int
    changes: dict[str, Any]


SIZES: dict[Scale, Size] = {
    "smoke": Size(("", ""), 8, 3, {}),
    "cpu": Size(("distilbert/distilgpt2", "openai-community/gpt2"), 20, 9, {}),
    "paper": Size(
        ("openai-community/gpt2-large", "openai-community/gpt2-xl"),
        40,
        19,
        {"train.batch_size": 8, "grid.seed": (0, 1, 2)},
    ),
}


class Call(NamedTuple):
    """One run: its texts, the options of `prime`, changes to the config, and which model."""

    texts: pd.DataFrame
    options: dict[str, Any]
    changes: dict[str, Any]
    model: int = 0


def calls(scale: Scale) -> dict[str, Call]:
    """By folder. Later runs take another seed, and so other filler, than the first."""
    size, texts = SIZES[scale], example_texts()
    texts = texts[:10] if scale == "smoke" else texts
    one_each, odd, rewritten = (
        texts[texts.kind == "expected"],
        texts[texts.kind == "odd"],
        texts.dropna(),
    )
    fewer = texts[texts.groupby("theme").cumcount() < 10] if scale == "cpu" else texts
    many, steps = {"exposures": size.exposures}, {"train.steps": size.exposures}
    watched, other = {"eval.every": size.exposures // 4}, {"grid.seed": 1}
    return {
        "learned": Call(texts, many, watched),
        "filler": Call(one_each, {"exposures": 0}, steps | watched),
        "few": Call(texts, {"exposures": FEW}, {"eval.every": 1}),
        "few_filler": Call(one_each, {"exposures": 0}, {"train.steps": FEW, "eval.every": 1}),
        "spaced": Call(odd, {"exposures": FEW, "spacing": size.spacing}, steps),
        "topk": Call(rewritten, many | {"topk": SHARE}, other),
        "stones": Call(rewritten.assign(text=rewritten.stepping_stone), many, other),
        "larger": Call(fewer, many, other, model=1),
    }


def prepare(names: Sequence[str], scale: Scale) -> None:
    """Fetches the models of these runs."""
    require_extra()
    for model in {calls(scale)[name].model for name in names} if scale != "smoke" else ():
        Files.find(SIZES[scale].models[model]).weights()


def work(names: Sequence[str], scale: Scale, out: Path) -> pd.DataFrame:
    """The scores of these runs, told apart by `run`."""
    size, tables = SIZES[scale], {}
    for name in names:
        call = calls(scale)[name]
        model: str | Path = size.models[call.model]
        if scale == "smoke":
            words = example_texts().iloc[:, 3:].stack().dropna()
            model = write_checkpoint(out / f"model_{call.model}", "gpt2", words, call.model)
        config = configure("priming", call.changes, size.changes)
        found = compjax.prime(model, call.texts, out / name, config=config, **call.options)
        tables[name] = found.scores.drop(columns=["text", "stepping_stone"])
    return pd.concat(tables, names=["run", None]).reset_index(0)
