"""`load`: a checkpoint's tensors, checked against the module that its config describes."""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from compjax.errors import InputError, first_line, listing, require
from compjax.models.calling import flatten, init_variables, unflatten
from compjax.models.language import Bert
from compjax.pretrained.architectures import Architecture, Stored, read_architecture
from compjax.pretrained.files import Files
from compjax.pretrained.model import Pretrained
from compjax.pretrained.tokens import Tokenizer

_FLOATS = ("F16", "BF16", "F32", "F64")
_BLOCK = re.compile(r"(?:h|encoder\.layer|transformer\.layer)\.(\d+)\.")

# By a tensor's name without any prefix: its open file, and its name there.
_Tensors = Mapping[str, tuple[Any, str]]


def load(source: str | os.PathLike[str], *, revision: str | None = None) -> Pretrained:
    """Loads a GPT-2, BERT, DistilBERT, RoBERTa or XLM-RoBERTa checkpoint, in float32.

    The head of an encoder, such as a classifier, is left out.

    Args:
        source: A Hugging Face name; or a folder with `config.json`, `tokenizer.json` and
            `model.safetensors`, whole or in shards.
        revision: A branch or commit on the hub.

    Raises:
        InputError: If the `pretrained` extra is missing, the hub does not answer, the architecture
            is not supported, or a weight is missing or has the wrong shape.
    """
    files = Files.find(source, revision)
    architecture = read_architecture(files)
    model, sentence = architecture.model, files.json("sentence_bert_config.json", {})
    lower = bool(sentence.get("do_lower_case"))
    tokenizer = Tokenizer(files.json("tokenizer.json"), files.name, lower)
    if isinstance(model, Bert):
        # Not the config's pad_token_id, which in some checkpoints is a real token's.
        model = model.clone(pad_id=tokenizer.pad_id)
    require(
        tokenizer.size <= model.vocab_size,
        f"the tokenizer of {files.name} has {tokenizer.size} ids, but the model only "
        f"{model.vocab_size}; use the tokenizer.json that it was trained with",
    )
    stated = sentence.get("max_seq_length") or model.max_length
    with _opened(files, architecture.prefix) as tensors:
        params = _read(files.name, architecture, tensors)
    return Pretrained(files.name, model, params, tokenizer, min(stated, model.max_length))


def loaded(model: Pretrained | str | os.PathLike[str]) -> Pretrained:
    """The model itself, or `load` of its name."""
    return model if isinstance(model, Pretrained) else load(model)


@contextlib.contextmanager
def _opened(files: Files, prefix: str) -> Iterator[_Tensors]:
    import safetensors

    with contextlib.ExitStack() as stack:
        tensors = {}
        for path in files.weights():
            try:
                file = stack.enter_context(safetensors.safe_open(path, "np"))
            except (safetensors.SafetensorError, OSError) as error:
                raise InputError(
                    f"{path} is truncated, damaged or only a Git LFS pointer "
                    f"({first_line(error)}); get a new copy"
                ) from error
            for key in file.keys():  # noqa: SIM118  (It is no dict.)
                # The first BERTs have TensorFlow's names for the parts of a norm.
                name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", key))
                tensors[name.removeprefix(prefix)] = file, key
        yield tensors


def _read(name: str, architecture: Architecture, tensors: _Tensors) -> dict[str, Any]:
    model, tokens = architecture.model, np.zeros((1, 1), np.int32)
    variables = jax.eval_shape(lambda: init_variables(model, jax.random.key(0), tokens))
    shapes = {path: leaf.shape for path, leaf in flatten(variables["params"]).items()}
    places = {path: architecture.stored(path) for path in shapes}
    _check(name, {places[p].name: _stored_shape(shapes[p], places[p]) for p in shapes}, tensors)
    deeper = [n for n in tensors if (block := _BLOCK.match(n)) and int(block[1]) >= model.depth]
    require(
        not deeper,
        f"{name} has weights beyond the {model.depth} layers of its config.json, such as "
        f"{listing(deeper[:1])}; use the config that it was saved with",
    )

    params = {}
    for path, place in places.items():
        file, key = tensors[place.name]
        array = file.get_tensor(key).astype(np.float32, copy=False)
        require(np.isfinite(array).all(), f"in {name}, {key} is not finite; get a sound copy")
        if place.third is not None:
            array = np.split(array, 3, axis=-1)[place.third]
        params[path] = jnp.asarray(array.T if place.transposed else array)
    return unflatten(params)


def _stored_shape(shape: tuple[int, ...], place: Stored) -> tuple[int, ...]:
    shape = shape if place.third is None else (*shape[:-1], 3 * shape[-1])
    return shape[::-1] if place.transposed else shape


def _check(name: str, wanted: Mapping[str, tuple[int, ...]], tensors: _Tensors) -> None:
    missing = [weight for weight in wanted if weight not in tensors]
    require(
        not missing,
        f"{name} lacks {len(missing)} of the {len(wanted)} weights that its config.json implies: "
        f"{listing(missing, 6)}; get a complete copy",
    )
    wrong = []
    for weight, shape in wanted.items():
        file, key = tensors[weight]
        tensor = file.get_slice(key)
        if tuple(tensor.get_shape()) != shape:
            wrong.append(f"{key} has shape {tuple(tensor.get_shape())} instead of {shape}")
        elif tensor.get_dtype() not in _FLOATS:
            wrong.append(f"{key} has type {tensor.get_dtype()} instead of floats")
    require(
        not wrong,
        f"the weights of {name} do not fit its config.json: {listing(wrong, 4)}; use unquantised "
        "weights, with the config that they were saved with",
    )
