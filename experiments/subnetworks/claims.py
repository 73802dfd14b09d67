"""The paper's four findings, each beside its controls; and the effect of γ and λ."""

from collections.abc import Iterator

import pandas as pd

from compjax.report.axes import at
from experiments.evidence import (
    WORTH,
    Claim,
    all_of,
    at_least,
    beats,
    by_seed,
    exceeds,
    mean,
    percent,
)
from experiments.subnetworks import sweeps

KINDS = ("constituency", "dependency")
# In exact match: a fitted model, "much better", and more than "about nothing".
_FITTED, _MUCH, _SOME = 0.95, 0.2, 0.1
_ERASED = 0.9  # Of a constant probe's loss.
_DEPARTURE = "the sentences come from this project's grammar"


def scores(
    rows: pd.DataFrame, network: str, concept: str = "none", erased: str = "nothing"
) -> pd.DataFrame:
    """One row for each seed and checkpoint."""
    return at(rows, network=network, concept=concept, erased=erased)


def _of(rows: pd.DataFrame, column: str, *which: str) -> pd.Series:
    return by_seed(scores(rows, *which), column)


def findings(table: pd.DataFrame) -> Iterator[Claim]:
    """For each target."""
    for (pattern, target), rows in table.groupby(["held_out", "target"]):
        last = rows[(rows.step == rows.step.max()) | rows.step.isna()]
        fitted = _of(last, "test", "base").mean() >= _FITTED
        for claim in [
            *(_needs(last, kind) for kind in KINDS),
            *(_needs(last, f"{kind}:pp") for kind in KINDS),
            _spares_others(last, f"dependency:{pattern}"),
            _generalises(last),
            _has_shortcut(last, f"dependency:{pattern}"),
            _is_slower(rows),
            _is_early(rows, f"dependency:{pattern}"),
        ]:
            named = claim._replace(claim=f"{sweeps.TARGETS[str(target)]}: {claim.claim}")
            yield named.departing(_DEPARTURE).given(fitted, "the model has not fitted")


def complexity(table: pd.DataFrame) -> Iterator[Claim]:
    """Whether small initial weights with strong decay help here."""
    usual, controlled = (rows for _, rows in table.groupby("run", sort=False))
    recipe = sweeps.RECIPES["controlled"]
    fitted = min(_of(rows, "test", "base").mean() for rows in (usual, controlled)) >= _FITTED
    for network in ("base", "subnetwork"):
        pair = (_of(rows, "gen", network) for rows in (controlled, usual))
        found = beats(f"{recipe} makes the {network} generalise better", next(pair), next(pair))
        yield found.given(fitted, "one has not fitted")


def _words(concept: str) -> str:
    kind, _, limit = concept.partition(":")
    return kind + {"": " as a whole", "pp": " of PPs"}.get(limit, " of the held-out phrase")


def _erased(rows: pd.DataFrame, network: str, concept: str) -> bool:
    return bool(_of(rows, "probe", network, concept, "concept").mean() >= _ERASED)


def _needs(rows: pd.DataFrame, concept: str) -> Claim:
    random, erased = (_of(rows, "test", "base", concept, how) for how in ("random", "concept"))
    claim = f"erasing the {_words(concept)} harms the model more than a random erasure"
    found = beats(claim, random, erased)
    return found.given(found.holds or _erased(rows, "base", concept), "the concept survives")


def _spares_others(rows: pd.DataFrame, concept: str) -> Claim:
    """The paper's check that an erasure takes its own concept, and not syntax at large."""
    claim = f"erasing the {_words(concept)} leaves that of a PP on the object decodable"
    kept = _of(rows, "other_kept", "base", concept, "concept")
    found = at_least(claim, mean(kept), 0.8).noting("that is what a probe keeps of its gain")
    return found.given(_erased(rows, "base", concept), "the concept itself survives")


def _generalises(rows: pd.DataFrame) -> Claim:
    found = _of(rows, "gen", "subnetwork")
    return all_of(
        "a subnetwork generalises much better than its model",
        beats("Against the model", found, _of(rows, "gen", "base"), _MUCH),
        # All bases share the one untrained network.
        at_least("Its lead over masks on an untrained one", mean(found - _untrained(rows)), _MUCH),
    )


def _untrained(rows: pd.DataFrame) -> float:
    return scores(rows, "untrained").gen.max()


def _has_shortcut(rows: pd.DataFrame, concept: str) -> Claim:
    """A compositional solver would fall to about nothing without the held-out phrase's syntax."""
    erased, random = (_of(rows, "gen", "subnetwork", concept, e) for e in ("concept", "random"))
    claim = f"the subnetwork solves {_SOME:.0%} of gen without the {_words(concept)}"
    found = at_least(claim, mean(erased), _SOME)
    found = found.noting(f"after a random erasure {random.mean():.1%}")
    if found.holds:
        return found.given(_erased(rows, "subnetwork", concept), "the concept survives")
    return found.given(random.mean() >= 2 * _SOME, "any erasure leaves too little")


def _progress(rows: pd.DataFrame, split: str) -> pd.DataFrame:
    """By seed and checkpoint, the accuracy over that at the last."""
    by_step = rows.pivot(index="seed", columns="step", values=split)
    last = by_step.iloc[:, -1]
    return by_step.div(last.where(last >= _SOME), axis=0)


def _is_slower(rows: pd.DataFrame) -> Claim:
    base, found = (
        _progress(scores(rows, network), split).iloc[:, :-1].mean(axis=1)
        for network, split in (("base", "test"), ("subnetwork", "gen"))
    )
    claim = "along training, the model nears its last test accuracy before a subnetwork its gen"
    return exceeds(claim, base, found, WORTH, percent)


def _is_early(rows: pd.DataFrame, concept: str) -> Claim:
    shares = _progress(scores(rows, "subnetwork", concept, "concept"), "gen")
    step = max(
        shares.columns[shares.columns <= shares.columns.max() / 4], default=shares.columns[0]
    )
    claim = (
        f"half of what it solves without the {_words(concept)} is there by a quarter of training"
    )
    return at_least(claim, mean(shares[step]), 0.5)
