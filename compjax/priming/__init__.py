"""Keyword priming (arXiv 2504.09522): learning a text spills its keyword into other contexts.

`risk` needs no training; `compjax.prime` trains on each text and measures the spill.
"""

from compjax.priming.scores import risk
from compjax.priming.texts import example_texts
from compjax.priming.updates import ignore_topk

__all__ = ["example_texts", "ignore_topk", "risk"]
