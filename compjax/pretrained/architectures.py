"""From a checkpoint's config to a module, and to the stored name of each of its parameters."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from compjax.errors import InputError, listing, require
from compjax.models.activations import Activation
from compjax.models.language import GPT2, Bert
from compjax.pretrained.files import Files

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
# Options that would change what is computed, with the one value of each that is supported.
_FIXED = {
    "add_cross_attention": False,
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "quantization_config": None,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
}
_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_PROJECTIONS = ("query", "key", "value")

# Each of our layers and its stored name; `#` is a block's number.
_GPT2 = {
    "tokens": "wte",
    "positions": "wpe",
    "block_#/attention_norm": "h.#.ln_1",
    **{f"block_#/attention/{name}": "h.#.attn.c_attn" for name in _PROJECTIONS},
    "block_#/attention/out": "h.#.attn.c_proj",
    "block_#/mlp_norm": "h.#.ln_2",
    "block_#/mlp/in": "h.#.mlp.c_fc",
    "block_#/mlp/out": "h.#.mlp.c_proj",
    "final_norm": "ln_f",
    "head": "lm_head",
}
_EMBEDDINGS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "types": "embeddings.token_type_embeddings",
    "input_norm": "embeddings.LayerNorm",
}
_BERT = _EMBEDDINGS | {
    **{f"block_#/attention/{n}": f"encoder.layer.#.attention.self.{n}" for n in _PROJECTIONS},
    "block_#/attention/out": "encoder.layer.#.attention.output.dense",
    "block_#/attention_norm": "encoder.layer.#.attention.output.LayerNorm",
    "block_#/mlp/in": "encoder.layer.#.intermediate.dense",
    "block_#/mlp/out": "encoder.layer.#.output.dense",
    "block_#/mlp_norm": "encoder.layer.#.output.LayerNorm",
}
_DISTILBERT = _EMBEDDINGS | {
    **{f"block_#/attention/{n}": f"transformer.layer.#.attention.{n[0]}_lin" for n in _PROJECTIONS},
    "block_#/attention/out": "transformer.layer.#.attention.out_lin",
    "block_#/attention_norm": "transformer.layer.#.sa_layer_norm",
    "block_#/mlp/in": "transformer.layer.#.ffn.lin1",
    "block_#/mlp/out": "transformer.layer.#.ffn.lin2",
    "block_#/mlp_norm": "transformer.layer.#.output_layer_norm",
}


class Stored(NamedTuple):
    """Where a parameter lies: in a tensor that may be transposed, or in a `third` of one."""

    name: str
    transposed: bool
    third: int | None


class Architecture(NamedTuple):
    """A module, its layers' stored names, and what stands before those if the model has a head."""

    model: GPT2 | Bert
    layers: Mapping[str, str]
    prefix: str

    def stored(self, path: str) -> Stored:
        """For a path such as `block_0/mlp/in/kernel`."""
        layer, _, leaf = path.rpartition("/")
        number = re.sub(r"\D", "", layer)
        name = self.layers[re.sub(r"\d+", "#", layer)].replace("#", number)
        third = _PROJECTIONS.index(layer.split("/")[-1]) if name.endswith("c_attn") else None
        # GPT-2's blocks store (in, out), as Flax does; every other dense layer (out, in).
        transposed = leaf == "kernel" and not name.startswith("h.")
        return Stored(f"{name}.{'bias' if leaf == 'bias' else 'weight'}", transposed, third)


@dataclasses.dataclass(frozen=True)
class _Config:
    files: Files
    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None, kind: Any = int) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        require(
            isinstance(value, kind),
            f"the config.json of {self.files.name} has no usable {key} ({value!r}); get a new copy",
        )
        return value

    def activation(self, key: str, default: str) -> Activation:
        name = self.get(key, default, str)
        require(
            name in _ACTIVATIONS,
            f"{self.files.name} has the activation {name!r}; supported: {listing(_ACTIVATIONS)}",
        )
        return _ACTIVATIONS[name]


def read_architecture(files: Files) -> Architecture:
    """What `config.json`, and the files of a sentence-transformers model, describe.

    Raises:
        InputError: If the architecture, or one of its options, is not supported.
    """
    config = _Config(files, files.json("config.json"))
    kind = config.get("model_type", kind=str)
    require(
        kind in _BUILDERS,
        f"{files.name} has the architecture {kind!r}, which is not supported; choose a model "
        f"whose model_type is one of {listing(_BUILDERS)}",
    )
    for key, value in (_FIXED | ({} if kind == "gpt2" else {"is_decoder": False})).items():
        require(
            config.values.get(key) in (None, value),
            f"{files.name} sets {key} to {config.values.get(key)!r}, which is not supported; "
            f"choose a plain {kind} model",
        )
    return _BUILDERS[kind](config)


def _gpt2(config: _Config) -> Architecture:
    model = GPT2(
        vocab_size=config.get("vocab_size"),
        max_length=config.get("n_positions"),
        width=config.get("n_embd"),
        depth=config.get("n_layer"),
        heads=config.get("n_head"),
        mlp_width=config.get("n_inner", 4 * config.get("n_embd")),
        activation=config.activation("activation_function", "gelu_new"),
        epsilon=config.get("layer_norm_epsilon", 1e-5, float),
        tied=config.get("tie_word_embeddings", True, bool),
    )
    return Architecture(model, _GPT2, "transformer.")


def _bert(config: _Config) -> Architecture:
    is_roberta = config.values["model_type"] != "bert"
    first_position = config.get("pad_token_id", 1) + 1 if is_roberta else 0
    model = Bert(
        vocab_size=config.get("vocab_size"),
        max_length=config.get("max_position_embeddings") - first_position,
        width=config.get("hidden_size"),
        depth=config.get("num_hidden_layers"),
        heads=config.get("num_attention_heads"),
        mlp_width=config.get("intermediate_size"),
        activation=config.activation("hidden_act", "gelu"),
        epsilon=config.get("layer_norm_eps", 1e-12, float),
        token_types=config.get("type_vocab_size", 2),
        first_position=first_position,
        pooling=_pooling(config.files),
    )
    return Architecture(model, _BERT, "roberta." if is_roberta else "bert.")


def _distilbert(config: _Config) -> Architecture:
    model = Bert(
        vocab_size=config.get("vocab_size"),
        max_length=config.get("max_position_embeddings"),
        width=config.get("dim"),
        depth=config.get("n_layers"),
        heads=config.get("n_heads"),
        mlp_width=config.get("hidden_dim"),
        activation=config.activation("activation", "gelu"),
        epsilon=1e-12,
        token_types=0,
        pooling=_pooling(config.files),
    )
    return Architecture(model, _DISTILBERT, "distilbert.")


def _pooling(files: Files) -> Any:
    """That of a sentence-transformers model; any other takes the mean."""
    modes = ["mean"]
    for module in files.json("modules.json", []):
        kind = str(module.get("type")).rpartition(".")[2]
        if kind == "Pooling":
            options = files.json(f"{module.get('path')}/config.json")
            flags = [key for key, on in options.items() if key.startswith("pooling_mode_") and on]
            names = [flag.removeprefix("pooling_mode_") for flag in flags]
            modes = [_POOLINGS.get(name, name) for name in names] or [options.get("pooling_mode")]
        elif kind not in ("Transformer", "Normalize"):
            raise InputError(
                f"{files.name} ends in a {kind} module, which is not supported; choose a model "
                "that only pools, or remove modules.json from a copy to load its encoder alone"
            )
    require(
        len(modes) == 1 and modes[0] in _POOLINGS.values(),
        f"{files.name} pools by {listing(modes)}; supported: one of {listing(_POOLINGS.values())}",
    )
    return modes[0]


_BUILDERS: dict[str, Callable[[_Config], Architecture]] = {
    "gpt2": _gpt2,
    "bert": _bert,
    "distilbert": _distilbert,
    "roberta": _bert,
    "xlm-roberta": _bert,
}
