"""Random checkpoints in the hub's file format, for the `smoke` scale and the tests."""

import collections
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from compjax.pretrained.files import require_extra
from compjax.runs.files import write_file

WIDTH, HEADS, HIDDEN, DEPTH, POSITIONS = 16, 2, 24, 2, 130

Shapes = dict[str, tuple[int, ...]]


def write_checkpoint(folder: Path, kind: str, texts: Iterable[str] = (), seed: int = 0) -> Path:
    """A `gpt2`, `bert`, `roberta` or `distilbert`, whose tokenizer knows the words of `texts`."""
    require_extra()
    from safetensors.numpy import save

    words = collections.Counter(w for text in texts for w in re.findall("[A-Za-z]+", text))
    tokenizer = _byte_level(words) if kind == "gpt2" else _word_piece(words, kind)
    size = len(tokenizer["model"]["vocab"])
    config, shapes = {"gpt2": _gpt2, "distilbert": _distilbert}.get(kind, _bert)(kind, size)
    generator, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        is_gain = len(shape) == 1 and name.endswith("weight")
        tensors[name] = is_gain + 0.3 * generator.standard_normal(shape, np.float32)
    write_file(
        folder / "config.json", json.dumps({"model_type": kind, "vocab_size": size} | config)
    )
    write_file(folder / "tokenizer.json", json.dumps(tokenizer))
    write_file(folder / "model.safetensors", save(tensors))
    return folder


def _layers(prefix: str, weights: Shapes, bias_axis: int) -> Shapes:
    """Each layer's weight and bias, in every block."""
    return {
        f"{prefix}.{i}.{name}.{part}": shape
        for i in range(DEPTH)
        for name, whole in weights.items()
        for part, shape in (("weight", whole), ("bias", (whole[bias_axis],)))
    }


def _gpt2(kind: str, size: int) -> tuple[dict[str, Any], Shapes]:
    config = {"n_embd": WIDTH, "n_head": HEADS, "n_inner": HIDDEN, "n_layer": DEPTH}
    block: Shapes = {"ln_1": (WIDTH,), "ln_2": (WIDTH,)}
    block |= {"attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    block |= {"mlp.c_fc": (WIDTH, HIDDEN), "mlp.c_proj": (HIDDEN, WIDTH)}
    shapes: Shapes = {"wte.weight": (size, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    shapes |= {"ln_f.weight": (WIDTH,), "ln_f.bias": (WIDTH,), "h.0.attn.bias": (1, 1, 4, 4)}
    return config | {"n_positions": POSITIONS}, shapes | _layers("h", block, -1)


def _embeddings(size: int) -> Shapes:
    return {
        "embeddings.word_embeddings.weight": (size, WIDTH),
        "embeddings.position_embeddings.weight": (POSITIONS, WIDTH),
        "embeddings.LayerNorm.weight": (WIDTH,),
        "embeddings.LayerNorm.bias": (WIDTH,),
    }


def _bert(kind: str, size: int) -> tuple[dict[str, Any], Shapes]:
    config = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "intermediate_size": HIDDEN}
    config |= {"num_hidden_layers": DEPTH, "max_position_embeddings": POSITIONS}
    square = ("self.query", "self.key", "self.value", "output.dense")
    block: Shapes = {f"attention.{name}": (WIDTH, WIDTH) for name in square}
    block |= {"intermediate.dense": (HIDDEN, WIDTH), "output.dense": (WIDTH, HIDDEN)}
    block |= {"attention.output.LayerNorm": (WIDTH,), "output.LayerNorm": (WIDTH,)}
    shapes = _embeddings(size) | {"embeddings.token_type_embeddings.weight": (2, WIDTH)}
    shapes |= {"pooler.dense.weight": (WIDTH, WIDTH)}
    return config, shapes | _layers("encoder.layer", block, 0)


def _distilbert(kind: str, size: int) -> tuple[dict[str, Any], Shapes]:
    config = {"dim": WIDTH, "n_heads": HEADS, "hidden_dim": HIDDEN, "n_layers": DEPTH}
    block: Shapes = {f"attention.{name}_lin": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    block |= {"ffn.lin1": (HIDDEN, WIDTH), "ffn.lin2": (WIDTH, HIDDEN)}
    block |= {"sa_layer_norm": (WIDTH,), "output_layer_norm": (WIDTH,)}
    shapes = _embeddings(size) | _layers("transformer.layer", block, 0)
    return config | {"max_position_embeddings": POSITIONS}, shapes


def _byte_level(words: Iterable[str]) -> dict[str, Any]:
    """Each byte as GPT-2 writes it, where Ġ is a space; and whole words, without any merges."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256), *range(256, 324)]
    tokens = [*map(chr, shown), *(space + word for word in words for space in ("Ġ", ""))]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": _numbered(tokens), "merges": [], "ignore_merges": True}
    return {"version": "1.0", "pre_tokenizer": level, "decoder": level, "model": model}


def _word_piece(words: Iterable[str], kind: str) -> dict[str, Any]:
    marks = ["[CLS]", "[PAD]"] if kind == "roberta" else ["[PAD]", "[CLS]"]
    letters = [start + chr(code) for code in range(33, 127) for start in ("", "##")]
    ids = _numbered([*marks, "[SEP]", "[UNK]", *letters, *map(str.lower, words)])
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    ends = {name: [f"[{name.upper()}]", ids[f"[{name.upper()}]"]] for name in ("cls", "sep")}
    model = {"type": "WordPiece", "vocab": ids, "unk_token": "[UNK]"}
    return {
        "version": "1.0",
        # As in MiniLM's file, which would cut every text short by itself.
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "normalizer": {"type": "BertNormalizer", "strip_accents": None} | cleaning,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing"} | ends,
        "model": model | {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
    }


def _numbered(tokens: Iterable[str]) -> dict[str, int]:
    return {token: i for i, token in enumerate(dict.fromkeys(tokens))}
