"""The models that `model.name` selects. A class's fields are its config options."""

from pkgutil import resolve_name

import flax.linen as nn

# As `module:class`, within this package.
_CLASSES = {
    "mlp": "mlp:MLP",
    "one_hot_mlp": "mlp:OneHotMLP",
    "transformer": "transformer:Transformer",
    "edge": "graph:EdgeTransformer",
    "relation": "graph:RelationTransformer",
    "relation_updating": "graph:UpdatingRelationTransformer",
    "composition": "composition:CompositionTable",
    "edge_tagger": "edge_sequence:EdgeTagger",
    "edge_lexicon_tagger": "lexicon:LexiconEdgeTagger",
    "universal_tagger": "token_sequence:UniversalTagger",
    "transformer_tagger": "token_sequence:TransformerTagger",
    "edge_seq2seq": "edge_sequence:EdgeSeq2Seq",
    "universal_seq2seq": "token_sequence:UniversalSeq2Seq",
    "transformer_seq2seq": "token_sequence:TransformerSeq2Seq",
    "decoder_seq2seq": "decoder_only:DecoderOnly",
    "convnet": "convolutional:ConvNet",
    "resnet": "convolutional:ResNet",
    "vit": "vit:ViT",
    "unet": "unet:UNet",
}

MODELS: dict[str, type[nn.Module]] = {
    name: resolve_name(f"compjax.models.{where}") for name, where in _CLASSES.items()
}
