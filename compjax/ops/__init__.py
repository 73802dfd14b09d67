"""Array operations, each tuned form beside a plain reference."""

from compjax.ops.decoding import greedy_decode
from compjax.ops.triangular import triangular_attention

__all__ = ["greedy_decode", "triangular_attention"]
