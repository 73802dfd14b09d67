"""Finding a checkpoint's files, in a folder or on the Hugging Face hub."""

import dataclasses
import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

from compjax.errors import InputError, first_line, listing, require
from compjax.tables.lines import reading

_EXTRA = ("huggingface_hub", "safetensors", "tokenizers")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL = ["config.json", "tokenizer.json", "modules.json", "sentence_bert_config.json", _INDEX]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclasses.dataclass(frozen=True)
class Files:
    """A checkpoint whose small files are at hand. Its weights are fetched only when asked for."""

    name: str
    folder: Path
    remote: bool = False
    revision: str | None = None

    @classmethod
    def find(cls, source: str | os.PathLike[str], revision: str | None = None) -> "Files":
        """A folder, if there is one of that name; or else the hub's model.

        Raises:
            InputError: If the extra is missing, or there is no such folder or model.
        """
        require_extra()
        require(isinstance(source, str | os.PathLike), "give a model's name, or its folder")
        name, path = str(source), Path(source).expanduser()
        if name and path.is_dir():
            require(revision is None, f"{path} is a folder, and has no revisions; remove revision")
            return cls(name, path)
        require(not path.is_file(), f"{path} is a file; give the folder that holds it")
        require(
            isinstance(source, str) and _HUB_NAME.fullmatch(name),
            f"{name!r} is neither a folder nor a name such as 'distilbert/distilgpt2'",
        )
        return cls(name, _fetch(name, revision, [*_SMALL, "*Pooling/config.json"]), True, revision)

    def json(self, name: str, default: Any = None) -> Any:
        """A file's content, of the type of `default`; without one, an object that must exist."""
        path = self.folder / name
        if default is not None and not path.is_file():
            return default
        require(path.is_file(), f"{self.name} has no {name}; save it again with save_pretrained")
        try:
            with reading(path):
                content = json.loads(path.read_text("utf-8-sig"))
        except json.JSONDecodeError as error:
            raise InputError(f"{path} is not valid JSON ({error}); get a new copy") from error
        kind = dict if default is None else type(default)
        require(isinstance(content, kind), f"{path} is not a model's {name}; get a new copy")
        return content

    def weights(self) -> list[Path]:
        """The safetensors files: one, or the shards that the index lists."""
        shards = self.json(_INDEX, {}).get("weight_map", {}).values()
        # By their names alone, so that an index cannot point outside the folder.
        names = sorted({Path(shard).name for shard in shards}) or [_WEIGHTS]
        folder = _fetch(self.name, self.revision, names) if self.remote else self.folder
        missing = [name for name in names if not (folder / name).is_file()]
        require(
            not missing,
            f"{self.name} has no {listing(missing)}. Only safetensors are read, since a pickle "
            "such as pytorch_model.bin can run code; save the model again with save_pretrained",
        )
        return [folder / name for name in names]


def require_extra() -> None:
    """Raises `InputError` unless the `pretrained` extra is installed."""
    missing = [name for name in _EXTRA if importlib.util.find_spec(name) is None]
    require(
        not missing,
        f"pretrained models need {listing(missing)}; install the extra: pip install "
        "'compjax[pretrained]', or in a clone '.[pretrained]'",
    )


def _fetch(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The hub's cache answers if the hub does not."""
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import tqdm

    class OnTerminal(tqdm):
        """A bar only for a download that takes a while."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 2, "disable": None})

    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, tqdm_class=OnTerminal
            )
        )
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{name} has no revision {revision!r}; check it") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{name!r} is no folder, and the Hugging Face hub has no such model that you may read; "
            "check the name, or log in with `hf auth login` if it is private or gated"
        ) from error
    except Exception as error:  # Each version of the client has its own errors of transport.
        raise InputError(
            f"{name!r} is no folder, and could not be fetched from the Hugging Face hub "
            f"({first_line(error.__cause__ or error)}); check the name and the connection, or "
            f"give a folder with config.json, tokenizer.json and {_WEIGHTS}"
        ) from error
