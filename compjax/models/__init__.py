"""Flax Linen models with named sites, and γ-initialisation for any Linen model."""

from compjax.models.gamma import gamma_init
from compjax.models.graph import EdgeTransformer, RelationTransformer
from compjax.models.layers import layer_fan_ins
from compjax.models.mlp import MLP
from compjax.models.sites import Site, with_sites
from compjax.models.transformer import Transformer

__all__ = [
    "MLP",
    "EdgeTransformer",
    "RelationTransformer",
    "Site",
    "Transformer",
    "gamma_init",
    "layer_fan_ins",
    "with_sites",
]
