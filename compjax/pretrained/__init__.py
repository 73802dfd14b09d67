"""GPT-2 and BERT-family checkpoints as Flax modules with named sites.

Loading needs the `pretrained` extra. Nothing from a checkpoint is ever run as code.
"""

from compjax.pretrained.loading import load
from compjax.pretrained.model import Pretrained

__all__ = ["Pretrained", "load"]
