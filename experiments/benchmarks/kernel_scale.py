"""The largest kernel jobs, each in a process of its own so that its peak memory is known."""

import functools
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from compjax import kernels
from compjax.models import MLP
from experiments.benchmarks.measure import COMMAND_ROUNDS, Job, apart

ROWS = 10**6


def ntk() -> float:
    """Seconds, with compilation."""
    model, x = (
        MLP(1, width=512, depth=3),
        np.random.default_rng(0).standard_normal((10_000, 64), "f"),
    )
    params = model.init(jax.random.key(0), x[:1])
    began = time.perf_counter()
    kernels.empirical_ntk(model.apply, params, x, progress=False).block_until_ready()
    return time.perf_counter() - began


def regression(items: int, saliences: list[float], skewed: bool = False) -> float:
    """Seconds to fit distinct cells. Afterwards it checks that they are interpolated."""
    rng, shape = np.random.default_rng(0), (items,) * len(saliences)
    odds = 1 / np.arange(1, items + 1) if skewed else np.ones(items)
    drawn = rng.choice(items, (len(shape), 2 * ROWS), p=odds / odds.sum())
    distinct = np.unique(np.ravel_multi_index(tuple(drawn), shape))
    cells = np.column_stack(np.unravel_index(rng.choice(distinct, ROWS, replace=False), shape))
    y = rng.normal(size=items)[cells].sum(axis=1) + rng.normal(size=ROWS)
    del drawn, distinct
    began = time.perf_counter()
    model = kernels.fit_structured(cells, y, saliences)
    seconds = time.perf_counter() - began
    np.testing.assert_allclose(model.predict(cells[:1000]), y[:1000], atol=1e-6)
    return seconds


JOBS: dict[str, Callable[[], float]] = {
    "NTK of the MLP 3 × 512 on 10,000 inputs, with compilation": ntk,
    "Regression on 1,000,000 cells: 2 slots of 2,000 items": functools.partial(
        regression, 2000, [0.4, 0.2]
    ),
    "The same: 3 slots of 150 items": functools.partial(regression, 150, [0.2, 0.09, 0.13]),
    "The same: 3 slots of 1,000 items, with Zipf's frequencies": functools.partial(
        regression, 1000, [0.2, 0.09, 0.13], skewed=True
    ),
    "The same: 4 slots of 40 items": functools.partial(regression, 40, [0.1, 0.05, 0.04, 0.14]),
}


def jobs(rounds: int = COMMAND_ROUNDS) -> Iterator[Job]:
    """The table of `docs/kernels.md`."""
    for name, job in JOBS.items():
        yield Job(name, [apart(job) for _ in range(rounds)])
