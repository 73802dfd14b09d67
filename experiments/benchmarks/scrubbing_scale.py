"""The grammar's speed, and LEACE's time and memory on a stream. Each has a process of its own."""

import functools
import time
from collections.abc import Callable, Iterator

import numpy as np

from compjax.analysis import LeaceFitter
from compjax.tasks import grammar
from experiments.benchmarks.measure import COMMAND_ROUNDS, Job, apart

_WIDTH, _BATCH = 512, 10_000


def sentences() -> float:
    """The seconds for 100,000 checked trees, with their three readings."""
    began = time.perf_counter()
    sizes = {"train_rows": 80_000, "id_rows": 5000, "ood_rows": 10_000, "scrub_rows": 0}
    for trees in grammar.grammar_corpus(sizes).splits.values():
        for read in (grammar.english, grammar.japanese, grammar.logical_form):
            list(map(read, trees))
    return time.perf_counter() - began


def stream(rows: int) -> float:
    """The seconds of the fit, without those of drawing its rows."""
    rng, fitter, spent = np.random.default_rng(0), LeaceFitter(), 0.0
    for _ in range(rows // _BATCH):
        x = rng.standard_normal((_BATCH, _WIDTH), np.float32)
        began = time.perf_counter()
        fitter.update(x, x[:, :20] > 1)
        spent += time.perf_counter() - began
    began = time.perf_counter()
    assert fitter.eraser().rank == 20
    return spent + time.perf_counter() - began


JOBS: dict[str, Callable[[], float]] = {
    "100,000 sentences": sentences,
    **{f"LEACE on {n:,} × {_WIDTH}": functools.partial(stream, n) for n in (100_000, 1_000_000)},
}


def jobs(rounds: int = COMMAND_ROUNDS) -> Iterator[Job]:
    """The table of `docs/subnetworks.md`."""
    for name, job in JOBS.items():
        yield Job(name, [apart(job) for _ in range(rounds)])
