"""The study's parts: the paper's claims, their transfer, and its open questions."""

from experiments.complexity_control import (
    experts,
    forecast,
    mechanisms,
    penalties,
    phases,
    pretrained,
    retrieval,
    solutions,
    transfer,
)

PARTS = {
    "phases": phases.PART,
    **solutions.PARTS,
    **mechanisms.PARTS,
    **transfer.PARTS,
    "penalties": penalties.PART,
    "forecast": forecast.PART,
    "experts": experts.PART,
    "retrieval": retrieval.PART,
    "pretrained": pretrained.PART,
}
