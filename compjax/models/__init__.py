"""Built-in models; adapters for NNX, Equinox and plain functions; and γ and masks for them all."""

from compjax.models import masks
from compjax.models.adapters import (
    from_equinox,
    from_functions,
    from_nnx,
    layer_axes,
    layer_fan_ins,
)
from compjax.models.composition import CompositionTable
from compjax.models.convolutional import ConvNet, ResNet
from compjax.models.edge_sequence import EdgeSeq2Seq, EdgeTagger
from compjax.models.gamma import gamma_init
from compjax.models.graph import EdgeTransformer, RelationTransformer, UpdatingRelationTransformer
from compjax.models.lexicon import LexiconEdgeTagger
from compjax.models.mlp import MLP, OneHotMLP
from compjax.models.sites import Site, site
from compjax.models.token_sequence import (
    TransformerSeq2Seq,
    TransformerTagger,
    UniversalSeq2Seq,
    UniversalTagger,
)
from compjax.models.transformer import Transformer
from compjax.models.unet import UNet
from compjax.models.vit import ViT

__all__ = [
    "MLP",
    "CompositionTable",
    "ConvNet",
    "EdgeSeq2Seq",
    "EdgeTagger",
    "EdgeTransformer",
    "LexiconEdgeTagger",
    "OneHotMLP",
    "RelationTransformer",
    "ResNet",
    "Site",
    "Transformer",
    "TransformerSeq2Seq",
    "TransformerTagger",
    "UNet",
    "UniversalSeq2Seq",
    "UniversalTagger",
    "UpdatingRelationTransformer",
    "ViT",
    "from_equinox",
    "from_functions",
    "from_nnx",
    "gamma_init",
    "layer_axes",
    "layer_fan_ins",
    "masks",
    "site",
]
