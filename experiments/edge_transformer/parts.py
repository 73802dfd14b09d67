"""The paper's claims, each computed from its runs' results."""

import functools
from collections.abc import Iterator

import pandas as pd

from experiments.edge_transformer import beyond, figures, sweeps
from experiments.evidence import Claim, beats, by_seed
from experiments.study import Part, Runs, Scale, results

_FITTED = 0.9
_BASELINES = ("Universal", "classical")


def _beats(claim: str, edge: pd.DataFrame, other: pd.DataFrame, metric: str) -> Claim:
    fits = edge.train_accuracy.mean(), other.train_accuracy.mean()
    found = beats(claim, by_seed(edge, metric), by_seed(other, metric))
    found = found.noting("on the training set {:.1%} and {:.1%}".format(*fits))
    # A model that has not fitted loses for another reason than the paper's.
    return found.given(min(fits) >= _FITTED, "one has not fitted")


def _clutrr(table: pd.DataFrame) -> Iterator[Claim]:
    models = figures.graph_models(table)
    edge = models.pop("edge")
    for name, other in models.items():
        claim = f"CLUTRR at 10 hops: the Edge Transformer beats {figures.NAMES[name]}"
        yield _beats(claim, edge, other, "accuracy_k10")


def _search(table: pd.DataFrame) -> Iterator[Claim]:
    # One length has too few rows to tell settings apart.
    table = table.assign(long=table.filter(regex=r"validation_accuracy_k([7-9]|10)$").mean(axis=1))
    plain, decayed = (by_seed(table, "long", gamma=0.8, weight_decay=d) for d in (0, 0.1))
    own, setting = by_seed(table, "long", gamma=None), "CLUTRR validation, 7 to 10 hops"
    yield beats(f"{setting}: without decay, γ = 0.8 beats the paper's initialisation", plain, own)
    yield beats(f"{setting}: at γ = 0.8, λ = 0.1 beats no decay", decayed, plain)


def _against_baselines(setting: str, table: pd.DataFrame, metric: str) -> Iterator[Claim]:
    kinds = table["model.name"].str.partition("_")[0]
    for name, kind in zip(_BASELINES, ("universal", "transformer"), strict=True):
        claim = f"{setting}: the Edge Transformer beats the {name} Transformer"
        yield _beats(claim, table[kinds == "edge"], table[kinds == kind], metric)


def _cogs(table: pd.DataFrame) -> Iterator[Claim]:
    return _against_baselines("COGS as tags", table, "gen_accuracy")


def _cfq(table: pd.DataFrame) -> Iterator[Claim]:
    for (run, split), rows in table.groupby(["run", "task.split"]):
        task = "semantic" if run == "cfq" else "dependency"
        yield from _against_baselines(f"CFQ {task} parsing, {split}", rows, "test_accuracy")


def _against_tuned(setting: str, table: pd.DataFrame, metric: str) -> Claim:
    claim = f"{setting}: the Edge Transformer beats a tuned Transformer that trains as long"
    is_edge = table.run.str.endswith("_edge")
    found = _beats(claim, table[is_edge], table[~is_edge], metric)
    return found.departing("this is not CFQ")


def _scan(table: pd.DataFrame) -> Iterator[Claim]:
    for split, rows in table.assign(split=table.get("task.split", "mcd1")).groupby("split"):
        yield _against_tuned(f"SCAN {split.upper()}", rows, "test_accuracy")


def _cogs_forms(table: pd.DataFrame) -> Iterator[Claim]:
    yield _against_tuned("COGS as logical forms", table, "gen_accuracy")


def _with_loss(runs: Runs, scale: Scale) -> pd.DataFrame:
    losses = pd.concat(run.results.validation_loss for run in runs.values())
    return results(runs, scale).assign(validation_loss=losses.to_numpy())


PARTS = {
    "clutrr": Part(sweeps.clutrr, _clutrr, figures.clutrr, pictures=figures.pivots),
    "cogs": Part(sweeps.cogs, _cogs, functools.partial(figures.cases, "cogs_cases")),
    "scan_search": Part(sweeps.scan_search, lambda _: (), measure=_with_loss, scales=("cpu",)),
    "scan": Part(sweeps.scan, _scan),
    "cogs_forms": Part(sweeps.cogs_forms, _cogs_forms),
    "cfq": Part(sweeps.cfq, _cfq, scales=("paper",)),
    "search": Part(sweeps.search, _search),
    **beyond.PARTS,
}
