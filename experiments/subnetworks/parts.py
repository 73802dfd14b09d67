"""The study's parts: one for each held-out pattern, and one beyond the paper."""

import functools

from experiments.study import Part
from experiments.subnetworks import claims, sweeps
from experiments.subnetworks.figures import story
from experiments.subnetworks.measure import measure

PARTS = {
    pattern: Part(
        functools.partial(sweeps.of_pattern, pattern),
        claims.findings,
        functools.partial(story, pattern, sweeps.TARGETS.values()),
        measure,
    )
    for pattern in sweeps.PATTERNS
} | {
    "complexity": Part(
        sweeps.complexity,
        claims.complexity,
        functools.partial(story, "complexity", sweeps.RECIPES.values()),
        functools.partial(measure, dynamics=False),
    )
}
