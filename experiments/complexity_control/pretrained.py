"""Whether pretrained language models have the low ranks and parallel neurons of phase 3."""

import functools
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import pandas as pd
from chex import ArrayTree
from matplotlib.figure import Figure

import compjax
from compjax.analysis import condensation, stable_rank, weight_matrices
from compjax.models.language import GPT2
from compjax.pretrained import load
from compjax.pretrained.files import Files
from compjax.report import style
from experiments.evidence import Claim, exceeds
from experiments.study import Part, Scale, no_sweeps

_MODELS = ("distilbert/distilgpt2", "openai-community/gpt2")
_NAMES: dict[Scale, tuple[str, ...]] = {
    "smoke": (),
    "cpu": _MODELS,
    "paper": (*_MODELS, "openai-community/gpt2-medium", "openai-community/gpt2-large"),
}
_MEASURES = {"stable_rank": stable_rank, "condensation": condensation}
_DRAWS = 3


def _weights(scale: Scale) -> Iterator[tuple[str, ArrayTree]]:
    if scale == "smoke":
        model = GPT2(16, 4, 8, 2, 2, 16, "gelu_tanh", 1e-5)
        yield "random", compjax.jit(model.init)(jax.random.key(0), np.zeros((1, 1), int))["params"]
    for name in _NAMES[scale]:
        yield name.partition("/")[2], load(name).params


@functools.cache
def _at_random(shape: tuple[int, ...]) -> dict[str, float]:
    """GPT-2 starts from normal entries, and neither measure depends on their scale."""
    draws = [np.random.default_rng(seed).standard_normal(shape) for seed in range(_DRAWS)]
    return {name: np.median(list(map(measure, draws))) for name, measure in _MEASURES.items()}


def _work(scale: Scale, out: Path) -> pd.DataFrame:
    rows = []
    for model, params in _weights(scale):
        for path, matrix in weight_matrices(jax.device_get(params), "block_*").items():
            block, *_, kind, _ = path.split("/")
            # The same entries in other places: large ones alone could lower a rank.
            shuffled = np.random.default_rng(0).permutation(matrix.ravel()).reshape(matrix.shape)
            row = {"model": model, "layer": int(block.removeprefix("block_"))}
            row["matrix"] = f"MLP {kind}" if "/mlp/" in path else kind
            for name, measure in _MEASURES.items():
                row |= {name: measure(matrix), f"{name}_shuffled": measure(shuffled)}
                row[f"{name}_random"] = _at_random(matrix.shape)[name]
            rows.append(row)
    return pd.DataFrame(rows)


def _claims(table: pd.DataFrame) -> Iterator[Claim]:
    for model, own in table.groupby("model", sort=False):
        # There is one such model, so its blocks are the units.
        blocks = own.set_index("layer").rename_axis("block")
        ranks = blocks.filter(like="stable_rank").div(blocks.stable_rank_random, axis=0)
        ranks = ranks.groupby("block").mean()
        claim = f"Shuffling {model}'s entries raises its stable ranks, as shares of random ones"
        yield exceeds(claim, ranks.stable_rank_shuffled, ranks.stable_rank, 0.1)
        means = blocks.filter(like="condensation").groupby("block").mean()
        claim = f"{model} is more condensed than its entries shuffled, by 0.05"
        yield exceeds(claim, means.condensation, means.condensation_shuffled, 0.05)


def _figures(table: pd.DataFrame) -> dict[str, Figure]:
    models = table.groupby("model", sort=False)
    figure = Figure((4.8 * len(models), 5.8), layout="constrained")
    grid = figure.subplots(2, len(models), sharey="row", sharex="col", squeeze=False)
    for (ranks, condensed), (model, own) in zip(grid.T, models, strict=True):
        kinds = own.sort_values("layer", kind="stable").groupby("matrix", sort=False)
        for (kind, rows), color, marker in zip(
            kinds, style.shades(len(kinds)), style.MARKERS, strict=False
        ):
            look = {"color": color, "marker": marker, "markersize": 4, "label": kind}
            ranks.plot(rows.layer, rows.stable_rank / rows.stable_rank_random, **look)
            condensed.plot(rows.layer, rows.condensation, **look)
        for ax, level in ((ranks, 1), (condensed, 0)):
            ax.axhline(level, color="grey", ls=":", label="random initialisation")
        ranks.set(title=model, ylim=(0, 1.05))
        condensed.set(xlabel="block", xticks=np.unique(own.layer)[:: -(-len(own) // 72)])
    grid[0, 0].set_ylabel("stable rank, over that at random")
    grid[1, 0].set_ylabel("condensation")
    figure.legend(*ranks.get_legend_handles_labels(), loc="outside upper center", ncols=7)
    return {"pretrained": figure}


def _prepare(scale: Scale) -> None:
    for name in _NAMES[scale]:
        Files.find(name).weights()


PART = Part(no_sweeps, _claims, _figures, work=_work, prepare=_prepare)
