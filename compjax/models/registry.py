"""The models that `model.name` selects. A class's fields are its config options."""

import flax.linen as nn

from compjax.models.convolutional import ConvNet, ResNet
from compjax.models.decoder_only import DecoderOnly
from compjax.models.edge_sequence import EdgeSeq2Seq, EdgeTagger
from compjax.models.graph import EdgeTransformer, RelationTransformer, UpdatingRelationTransformer
from compjax.models.mlp import MLP, OneHotMLP
from compjax.models.token_sequence import (
    TransformerSeq2Seq,
    TransformerTagger,
    UniversalSeq2Seq,
    UniversalTagger,
)
from compjax.models.transformer import Transformer
from compjax.models.unet import UNet
from compjax.models.vit import ViT

MODELS: dict[str, type[nn.Module]] = {
    "mlp": MLP,
    "one_hot_mlp": OneHotMLP,
    "transformer": Transformer,
    "edge": EdgeTransformer,
    "relation": RelationTransformer,
    "relation_updating": UpdatingRelationTransformer,
    "edge_tagger": EdgeTagger,
    "universal_tagger": UniversalTagger,
    "transformer_tagger": TransformerTagger,
    "edge_seq2seq": EdgeSeq2Seq,
    "universal_seq2seq": UniversalSeq2Seq,
    "transformer_seq2seq": TransformerSeq2Seq,
    "decoder_seq2seq": DecoderOnly,
    "convnet": ConvNet,
    "resnet": ResNet,
    "vit": ViT,
    "unet": UNet,
}
