import pandas as pd
import pytest

from experiments import claims
from experiments.evidence import Claim
from experiments.study import ROOT, read_table
from tests.experiments import made_up

PARTS = [(study, part) for study in claims.STUDIES for part in claims.parts_of(study)]


def verdicts(study, part, table):
    found = list(claims.parts_of(study)[part].claims(table))
    assert len({claim.claim for claim in found}) == len(found)
    return {claim.claim: claim.holds for claim in found}


@pytest.mark.parametrize(("study", "part"), PARTS)
def test_each_claim_can_hold_and_can_fail(study, part, monkeypatch):
    # As if under the authors' protocol, without which no claim is refuted.
    monkeypatch.setattr(Claim, "departing", lambda claim, how: claim)
    holding, failing = (
        pd.DataFrame([verdicts(study, part, made(holds)) for made in made_up.TABLES[study][part]])
        for holds in (True, False)
    )
    assert [claim for claim in holding if not holding[claim].eq(True).all()] == []
    assert [claim for claim in holding if not failing[claim].eq(False).any()] == []
    if (ROOT / study / "results" / f"{part}.csv").is_file():
        assert (
            len(verdicts(study, part, read_table(ROOT / study / "results", part)))
            <= holding.shape[1]
        )


@pytest.mark.parametrize(("study", "part"), PARTS)
def test_four_seeds_decide_nothing(study, part):
    for made in made_up.TABLES[study][part]:
        if "seed" in (table := made(True)):
            assert set(verdicts(study, part, table[table.seed < 4]).values()) == {None}


@pytest.mark.parametrize(
    ("change", "claim", "verdict"),
    [
        ({"untrained": 0.8}, "generalises much better", False),
        ({"probe": 0.3}, "solves 10% of gen", None),
        ({"probe": 0.3}, "decodable", None),
    ],
)
def test_a_control_overturns_a_finding(change, claim, verdict, monkeypatch):
    monkeypatch.setattr(Claim, "departing", lambda claim, how: claim)
    found = verdicts("subnetworks", "pp_on_subject", made_up.subnetworks(True, **change))
    assert [holds for name, holds in found.items() if claim in name] == [verdict] * 2  # Targets.


def test_experts_that_all_recall_every_fact_refute_nothing():
    found = verdicts("complexity_control", "experts", made_up.experts(True).assign(memory=1.0))
    assert [holds for name, holds in found.items() if "recall better" in name] == [None]


def test_retrieval_needs_both_halves_in_one_model(monkeypatch):
    monkeypatch.setattr(Claim, "departing", lambda claim, how: claim)
    found = verdicts("retrieval", "whole", made_up.retrieval(True).assign(rejected=1.0))
    assert [holds for name, holds in found.items() if "nDCG" in name] == [True, False]


def test_the_pages_of_claims_follow_from_the_kept_tables():
    stale = [path.name for path, text in claims.files().items() if path.read_text("utf-8") != text]
    assert not stale, "run make docs"
