"""The study's claims, each computed from its runs' results."""

from collections.abc import Iterator, Sequence

import pandas as pd

from experiments.edge_transformer import figures, sweeps
from experiments.evidence import Claim, compare, percent
from experiments.study import Part, Runs, Scale


def _clutrr(runs: Runs, scale: Scale) -> Iterator[Claim]:
    models = figures.graph_models(runs)
    edge = models.pop("edge")
    for name, other in models.items():
        claim = f"CLUTRR at 10 hops: the Edge Transformer beats {figures.NAMES[name]}"
        yield _beats(claim, edge, other, "accuracy_k10")
    yield _reaches("CLUTRR at 10 hops", edge.accuracy_k10, 0.921, scale)


def _search(runs: Runs, scale: Scale) -> Iterator[Claim]:
    results = runs["search"].results
    # One length has too few rows to tell settings apart.
    long = results.filter(regex=r"validation_accuracy_k([7-9]|10)$").mean(axis=1)
    plain, decayed = (long[(results.gamma == 0.8) & (results.weight_decay == d)] for d in (0, 0.1))
    own = long[results.gamma.isna() & (results.weight_decay == 0)]
    setting = "CLUTRR validation, 7 to 10 hops"
    yield compare(f"{setting}: without decay, γ = 0.8 beats the paper's initialisation", plain, own)
    yield compare(f"{setting}: at γ = 0.8, λ = 0.1 beats no decay", decayed, plain)


def _cogs(runs: Runs, scale: Scale) -> Iterator[Claim]:
    results = runs["cogs"].results
    yield from _against_baselines("COGS labelling", results, sweeps.TAGGERS, "gen_accuracy")
    edge = results[results["model.name"] == sweeps.TAGGERS[0]]
    yield _reaches("COGS labelling", edge.gen_accuracy, 0.874, scale)


def _scan(runs: Runs, scale: Scale) -> Iterator[Claim]:
    setting = "SCAN's length split, standing in for semantic parsing"
    yield from _against_baselines(
        setting, runs["scan"].results, sweeps.TRANSLATORS, "test_accuracy"
    )


def _cfq(runs: Runs, scale: Scale) -> Iterator[Claim]:
    for name, setting, models in [
        ("cfq", "CFQ semantic parsing", sweeps.TRANSLATORS),
        ("cfq_dependencies", "CFQ dependency parsing", sweeps.TAGGERS),
    ]:
        if name not in runs:
            yield Claim(f"{setting}: the Edge Transformer beats both baselines")
            continue
        for split, results in runs[name].results.groupby("task.split"):
            yield from _against_baselines(f"{setting}, {split}", results, models, "test_accuracy")


def _against_baselines(
    setting: str, results: pd.DataFrame, models: Sequence[str], metric: str
) -> Iterator[Claim]:
    edge, *others = (results[results["model.name"] == name] for name in models)
    for name, other in zip(("Universal", "classical"), others, strict=True):
        claim = f"{setting}: the Edge Transformer beats the {name} Transformer"
        yield _beats(claim, edge, other, metric)


def _beats(claim: str, edge: pd.DataFrame, other: pd.DataFrame, metric: str) -> Claim:
    """With the training accuracies, since a model that has not fitted is a weak opponent."""
    found = compare(claim, edge[metric], other[metric])
    fits = f"{edge.train_accuracy.median():.1%} and {other.train_accuracy.median():.1%}"
    return found._replace(measured=f"{found.measured}; on the training set {fits}")


def _reaches(setting: str, scores: pd.Series, published: float, scale: Scale) -> Claim:
    claim = (
        f"{setting}: at the paper's size the Edge Transformer is within 2 points of {published:.1%}"
    )
    if scale != "paper":
        return Claim(claim)
    return Claim(claim, percent(scores), bool(scores.fillna(0).median() >= published - 0.02))


PARTS = {
    "clutrr": Part(sweeps.clutrr, _clutrr, figures.clutrr),
    "search": Part(sweeps.search, _search),
    "cogs": Part(sweeps.cogs, _cogs, figures.cogs),
    "scan": Part(sweeps.scan, _scan),
    "cfq": Part(sweeps.cfq, _cfq),
}
