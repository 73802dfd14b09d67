"""The study's parts, each with the runs that it reads."""

import functools
from collections.abc import Callable
from typing import Any

from experiments.priming import claims, figures, runs
from experiments.study import Part, no_sweeps


def _part(judge: Callable[..., Any], draw: Callable[..., Any], *names: str) -> Part:
    work, prepare = (functools.partial(function, names) for function in (runs.work, runs.prepare))
    return Part(no_sweeps, judge, draw, work=work, prepare=prepare)


def _scatter(run: str, name: str) -> Callable[..., Any]:
    return functools.partial(figures.scatter, run, name)


_DOSES = ("learned", "filler", "few", "few_filler", "spaced")

PARTS = {
    "threshold": _part(claims.threshold, _scatter("learned", "threshold"), "learned", "filler"),
    "exposures": _part(claims.exposures, figures.exposures, *_DOSES),
    "mitigations": _part(claims.mitigations, figures.mitigations, "topk", "stones"),
    "size": _part(claims.size, _scatter("larger", "size"), "larger"),
}
