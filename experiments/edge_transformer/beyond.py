"""Two models of this project against the published figures. Each test is scored on fresh seeds."""

import functools
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from compjax.tasks.cases import LEXICAL
from experiments.edge_transformer import figures, stand_ins, sweeps
from experiments.evidence import Claim, at_least, by_seed, mean
from experiments.study import LEAN, Changes, Part, Scale, configure, seeds

_ONCE = LEAN | {"eval.every": 10**9}
# By run: its score, and the words and bounds of its claims.
_BOUNDS = {
    ("db9b8f04", "accuracy_k10"): (
        "CLUTRR at 10 hops",
        {"the Edge Transformer's published 92.1%": 0.921, "the best published, about 98%": 0.98},
    ),
    ("ab2918c7", "accuracy_k9"): ("CLUTRR from 2 and 3 hops to 9", {"90%": 0.9, "99%": 0.99}),
    ("relations", "ood_accuracy_k10"): ("Polygon relations at 10 hops", {"90%": 0.9}),
    ("relations", "ood_accuracy_k20"): ("Polygon relations at 20 hops", {"99%": 0.99}),
}
_CASE_SOLVED = 0.9


def _composition(scale: Scale, out: Path) -> sweeps.Sweeps:
    """The preset `graphs` as it stands, on all three data sets."""
    tasks: dict[str, Changes] = {
        name: {"task.name": "clutrr", "task.train_set": name, "task.validation_set": name}
        for name in ("db9b8f04", "ab2918c7")
    }
    tasks["relations"] = {"task.name": "relations", "task.test_hops": 20}
    if scale == "smoke":
        stories = {"1.2_train.csv": [stand_ins.story(2)] * 2}
        stories |= {f"1.{hops}_test.csv": [stand_ins.story(hops)] for hops in (9, 10)}
        for name, task in tasks.items():
            task |= {"train.steps": 2, "train.buckets": 1}
            if name != "relations":
                task["task.data"] = stand_ins.write_clutrr(out / "chains", stories, name)
        tasks["relations"] |= {"task.rows_per_hop": 4, "task.test_rows_per_hop": 1}
    return {name: configure("graphs", _ONCE, seeds(scale), task) for name, task in tasks.items()}


def _composition_claims(table: pd.DataFrame) -> Iterator[Claim]:
    for (run, score), (setting, bounds) in _BOUNDS.items():
        for words, bound in bounds.items():
            claim = f"{setting}: a composition table reaches {words}"
            yield at_least(claim, mean(by_seed(table, score, run=run)), bound)


def _lexicon(scale: Scale, out: Path) -> sweeps.Sweeps:
    """The preset `cogs_tags` as it stands."""
    sized = seeds(scale, first=10)
    if scale == "smoke":
        sized = sweeps.SMOKE | {"task.data": stand_ins.write_cogs(out / "stand_ins")}
    return {"lexicon": configure("cogs_tags", _ONCE, sized)}


def _lexicon_claims(table: pd.DataFrame) -> Iterator[Claim]:
    subject, gen = (
        "COGS as tags: with a lexicon, the Edge Transformer",
        by_seed(table, "gen_accuracy"),
    )
    yield at_least(f"{subject} reaches its published 87.4%", mean(gen), 0.874)
    cases = table.set_index("seed").filter([f"gen_accuracy_{case}" for case in LEXICAL])
    worst = cases.mean().idxmin()
    claim = f"{subject} reaches {_CASE_SOLVED:.0%} in every lexical case"
    found = at_least(claim, mean(cases[worst]), _CASE_SOLVED)
    yield found.noting(f"that is the worst, {worst.removeprefix('gen_accuracy_')}")
    yield at_least(f"{subject} reaches the best published, about 98%", mean(gen), 0.98)


PARTS = {
    "composition": Part(_composition, _composition_claims, scales=("smoke", "cpu")),
    "lexicon": Part(
        _lexicon,
        _lexicon_claims,
        functools.partial(figures.cases, "lexicon_cases"),
        scales=("smoke", "cpu"),
    ),
}
