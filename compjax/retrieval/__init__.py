"""Zero-shot retrieval: collections, rankers and nDCG, and sentences that differ only in structure.

`compjax.tune_retriever` joins them, to measure what noticing structure costs (arXiv 2604.16351).
"""

from compjax.retrieval.collection import Collection, read_collection
from compjax.retrieval.edits import structural_triplets
from compjax.retrieval.evaluation import evaluate

__all__ = ["Collection", "evaluate", "read_collection", "structural_triplets"]
