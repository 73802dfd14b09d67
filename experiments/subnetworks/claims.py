"""The paper's four findings, each beside its controls; and the effect of γ and λ."""

from collections.abc import Iterator

import pandas as pd

from compjax.report.panels import at
from experiments.evidence import Claim, higher, number, percent
from experiments.study import Scale
from experiments.subnetworks import sweeps

KINDS = ("constituency", "dependency")
# In exact match: a fitted model, a difference that matters, and more than "about nothing".
_FITTED, _GAP, _SOME = 0.95, 0.05, 0.1
_ERASED = 0.9  # Of a constant probe's loss.


def scores(
    rows: pd.DataFrame, network: str, concept: str = "none", erased: str = "nothing"
) -> pd.DataFrame:
    """One row for each seed and checkpoint."""
    return at(rows, network=network, concept=concept, erased=erased)


def findings(table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    """For each target."""
    for (pattern, target), rows in table.groupby(["held_out", "target"]):
        last = rows[(rows.step == rows.step.max()) | rows.step.isna()]
        fit = scores(last, "base").test
        for claim in [
            Claim("the base reaches 95% in distribution", percent(fit), fit.median() >= _FITTED),
            *(_needs(last, "base", kind, "test") for kind in KINDS),
            *(_needs(last, "base", f"{kind}:pp", "test") for kind in KINDS),
            _generalises(last),
            *(_needs(last, "subnetwork", kind, "gen") for kind in KINDS),
            *(_has_shortcut(last, f"{kind}:{pattern}") for kind in KINDS),
            _is_slower(rows),
            *(_is_early(rows, f"{kind}:{pattern}") for kind in KINDS),
        ]:
            yield claim._replace(claim=f"{pattern}, {target}: {claim.claim}")


def complexity(table: pd.DataFrame, scale: Scale) -> Iterator[Claim]:
    """Reliance is the accuracy that an erasure costs beyond its random control."""
    usual, controlled = (rows for _, rows in table.groupby("run", sort=False))
    recipe = "γ = {:g} with λ = {:g}".format(*sweeps.CONTROLLED)
    fitted = min(scores(rows, "base").test.median() for rows in (usual, controlled)) >= _FITTED
    for network, split in (("base", "test"), ("subnetwork", "gen")):
        pair = (scores(rows, network).gen for rows in (controlled, usual))
        claims = [higher(f"{recipe} makes the {network} generalise better", *pair)]
        claims += [
            _rests_more(f"{recipe} makes the {network}", controlled, usual, network, kind, split)
            for kind in KINDS
        ]
        yield from (claim if fitted else claim._replace(holds=None) for claim in claims)


def _rests_more(
    subject: str, rows: pd.DataFrame, rival: pd.DataFrame, network: str, kind: str, split: str
) -> Claim:
    random, erased = (
        [scores(r, network, f"{kind}:pp", how).set_index("seed")[split] for r in (rows, rival)]
        for how in ("random", "concept")
    )
    claim = f"{subject} rest more on the {kind} of PPs"
    found = higher(claim, random[0] - erased[0], random[1] - erased[1])
    sides = (
        f"{name} {percent(a)} against {percent(b)}"
        for name, (a, b) in (("erased", erased), ("random", random))
    )
    # A network that any erasure harms more has less left to lose to this one.
    comparable = abs(random[0].median() - random[1].median()) < 2 * _GAP
    return Claim(claim, "; ".join([found.measured, *sides]), found.holds if comparable else None)


def _needs(rows: pd.DataFrame, network: str, concept: str, split: str) -> Claim:
    whole, erased, random = (
        scores(rows, network, concept, e) for e in ("nothing", "concept", "random")
    )
    claim = f"{1 if network == 'base' else 3}. the {network} needs {concept} for {split}"
    found = higher(claim, random[split], erased[split])
    measured = (
        f"unscrubbed {percent(whole[split])}; at rank {erased['rank'].median():.1f}, random "
        f"against erased {found.measured}; probe loss over chance {number(erased.probe)}"
    )
    holds = bool(found.holds and random[split].median() - erased[split].median() >= _GAP)
    # If the control leaves nothing to lose, or the concept survives, a drop shows nothing.
    decided = holds or (random[split].median() >= _SOME and erased.probe.median() >= _ERASED)
    return Claim(claim, measured, holds if decided else None)


def _generalises(rows: pd.DataFrame) -> Claim:
    found = scores(rows, "subnetwork")
    rivals = {name: scores(rows, name).gen for name in ("untrained", "random mask", "complement")}
    better = higher("2. a subnetwork generalises much better", found.gen, scores(rows, "base").gen)
    best = max(values.median() for values in (scores(rows, "base").gen, *rivals.values()))
    controls = "; ".join(f"{name} {percent(values)}" for name, values in rivals.items())
    measured = (
        f"{better.measured}; {controls}; it keeps {percent(found.density)} of the weights, and "
        f"scores {percent(found.test)} in distribution"
    )
    return Claim(
        better.claim, measured, bool(better.holds and found.gen.median() - best >= 4 * _GAP)
    )


def _has_shortcut(rows: pd.DataFrame, concept: str) -> Claim:
    """A compositional solver would fall to about nothing without the held-out phrase's syntax."""
    erased, random = (scores(rows, "subnetwork", concept, e) for e in ("concept", "random"))
    measured = (
        f"erased {percent(erased.gen)}, random {percent(random.gen)}; probe loss over chance "
        f"{number(erased.probe)}"
    )
    holds = bool(erased.gen.median() >= _SOME)
    decided = erased.probe.median() >= _ERASED if holds else random.gen.median() >= 2 * _SOME
    claim = f"3. the subnetwork solves some of gen without {concept}"
    return Claim(claim, measured, holds if decided else None)


def _progress(rows: pd.DataFrame, split: str) -> pd.Series:
    """For each seed, the accuracy at the first checkpoint over that at the last."""
    by_step = rows.pivot(index="seed", columns="step", values=split)
    return (by_step.iloc[:, 0] / by_step.iloc[:, -1]).where(by_step.iloc[:, -1] >= _SOME).dropna()


def _is_slower(rows: pd.DataFrame) -> Claim:
    claim = "4. by the first checkpoint, test is nearer its final accuracy than a subnetwork's gen"
    return higher(
        claim, _progress(scores(rows, "base"), "test"), _progress(scores(rows, "subnetwork"), "gen")
    )


def _is_early(rows: pd.DataFrame, concept: str) -> Claim:
    claim = f"4. half of what is solved without {concept} is so by the first checkpoint"
    share = _progress(scores(rows, "subnetwork", concept, "concept"), "gen")
    if share.empty:
        return Claim(claim, "too little is solved without it at the end")
    return Claim(claim, percent(share), bool(share.median() >= 0.5))
