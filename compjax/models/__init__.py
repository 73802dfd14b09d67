"""Flax Linen models with named sites, and γ-initialisation and masks for any Linen model."""

from compjax.models import masks
from compjax.models.convolutional import ConvNet, ResNet
from compjax.models.edge_sequence import EdgeSeq2Seq, EdgeTagger
from compjax.models.gamma import gamma_init
from compjax.models.graph import EdgeTransformer, RelationTransformer, UpdatingRelationTransformer
from compjax.models.layers import layer_axes, layer_fan_ins
from compjax.models.mlp import MLP, OneHotMLP
from compjax.models.sites import Site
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
    "ConvNet",
    "EdgeSeq2Seq",
    "EdgeTagger",
    "EdgeTransformer",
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
    "gamma_init",
    "layer_axes",
    "layer_fan_ins",
    "masks",
]
