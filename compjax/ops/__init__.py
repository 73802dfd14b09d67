"""Array operations, each tuned form beside a plain reference."""

from compjax.ops.triangular import triangular_attention

__all__ = ["triangular_attention"]
