"""The models that `model.name` selects. A class's fields are its config options."""

import flax.linen as nn

from compjax.models.graph import EdgeTransformer, RelationTransformer
from compjax.models.mlp import MLP
from compjax.models.transformer import Transformer

MODELS: dict[str, type[nn.Module]] = {
    "mlp": MLP,
    "transformer": Transformer,
    "edge": EdgeTransformer,
    "relation": RelationTransformer,
}
