"""Stacks of arrays on disk, one row per member. The only module that knows Orbax.

Orbax writes them. It restores whole arrays only, so rows are read through TensorStore from the
layout that is fixed here (OCDBT, Zarr 2). Neither checks array contents, hence the checksums.
"""

import contextlib
import json
import logging
import re
import tempfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorstore

from compjax.errors import first_line
from compjax.runs.files import write_json

_INDEX = "index.json"
_CHUNK_BYTES = 1 << 16  # Smaller arrays share a chunk between members: fewer, larger writes.


class DamagedError(Exception):
    """Saved arrays are missing, unreadable, or not what was written."""


def save_stack(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes named arrays that share their first axis into a new folder, and waits.

    Raises:
        OSError: If anything could not be written.
    """
    import orbax.checkpoint as ocp  # Slow to import, and readers do without it.

    keys = {name: f"{i}_{re.sub(r'[^0-9A-Za-z]', '_', name)}" for i, name in enumerate(arrays)}
    stored = {keys[name]: array for name, array in arrays.items() if array.size}
    chunks = {
        key: ocp.SaveArgs(chunk_byte_size=max(array[0].nbytes, _CHUNK_BYTES), shard_axes=(0,))
        for key, array in stored.items()
    }
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, use_compression=False)
    logging.getLogger("absl").addFilter(_not_about_chunk_size)
    try:
        with _url_safe(folder) as path, ocp.Checkpointer(handler) as checkpointer:
            checkpointer.save(path, args=ocp.args.PyTreeSave(stored, save_args=chunks))
    except ValueError as error:  # How TensorStore reports a full disk.
        raise OSError(str(error)) from error

    checksums = [0] * len(next(iter(arrays.values())))
    for array in stored.values():
        checksums = _extend(checksums, array)
    entries = {
        name: {"key": keys[name], "shape": array.shape[1:], "dtype": array.dtype.name}
        for name, array in arrays.items()
    }
    write_json(folder / _INDEX, {"arrays": entries, "crc32": checksums})


def read_stack(folder: Path, rows: Sequence[int]) -> dict[str, np.ndarray]:
    """Reads some rows of every array, and nothing else.

    Raises:
        DamagedError: If they cannot be read or fail their checksums.
    """
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        arrays = _read(folder, index["arrays"], list(rows))
        expected = [index["crc32"][row] for row in rows]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise DamagedError(first_line(error)[:120]) from error
    checksums = [0] * len(rows)
    for array in arrays.values():
        checksums = _extend(checksums, array)
    if checksums != expected:
        raise DamagedError("its checksum is wrong")
    return arrays


def _read(folder: Path, entries: Mapping[str, Any], rows: list[int]) -> dict[str, np.ndarray]:
    context = tensorstore.Context()
    base = {"driver": "file", "path": f"{folder}/"}
    stores = {
        name: tensorstore.open(
            {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": base, "path": entry["key"]}},
            read=True,
            context=context,
        )
        for name, entry in entries.items()
        if 0 not in entry["shape"]
    }
    reads = {name: store.result()[rows].read() for name, store in stores.items()}
    return {
        name: reads[name].result()
        if name in reads
        else np.empty((len(rows), *entry["shape"]), jnp.dtype(entry["dtype"]))
        for name, entry in entries.items()
    }


@contextlib.contextmanager
def _url_safe(folder: Path) -> Iterator[Path]:
    """Orbax reads a path as a URL, and would write elsewhere for `a%20b`. A link hides that."""
    if not re.search(r"[%#?|]", str(folder)):
        yield folder
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "parent").symlink_to(folder.parent)
        yield Path(scratch, "parent", folder.name)


def _not_about_chunk_size(record: logging.LogRecord) -> bool:
    # Orbax advises larger chunks for every array; small ones are what lets a member be read alone.
    return "target_byte_size too small" not in str(record.msg)


def _extend(checksums: list[int], array: np.ndarray) -> list[int]:
    return [zlib.crc32(row.tobytes(), crc) for row, crc in zip(array, checksums, strict=True)]
