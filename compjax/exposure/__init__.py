"""What a training set exposed: audits of splits, new splits, and computation graphs."""

from compjax.exposure.auditing import audit, audit_task
from compjax.exposure.divergent import split_by_divergence
from compjax.exposure.graphs import Graph, relative_information_gain, subgraph_exposure
from compjax.exposure.splits import split_by_coverage, split_with_exposures

__all__ = [
    "Graph",
    "audit",
    "audit_task",
    "relative_information_gain",
    "split_by_coverage",
    "split_by_divergence",
    "split_with_exposures",
    "subgraph_exposure",
]
