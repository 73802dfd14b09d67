"""Pytrees of host arrays whose first axis counts rows."""

import hashlib
from typing import Any

import jax
import numpy as np

from compjax.errors import blame, require


def as_rows(tree: Any, what: str) -> Any:
    """Converts the leaves to NumPy arrays of JAX's dtypes; lists count as arrays.

    Raises:
        InputError: If the leaves are empty, not numeric, not finite or of unequal length.
    """

    def convert(keys: tuple[Any, ...], leaf: Any) -> np.ndarray:
        where = what + jax.tree_util.keystr(keys)
        with blame(f"{where} is not a rectangular array"):
            array = np.asarray(leaf)
            if array.dtype == object:  # What a data frame of mixed or nullable numbers gives.
                array = np.array(array.tolist())
        require(
            array.dtype.kind in "biufc" or array.dtype == jax.numpy.bfloat16,
            f"{where} holds text, missing values or other objects; encode it as numbers",
        )
        require(array.ndim and len(array), f"{where} has no rows; give at least one")
        with np.errstate(over="ignore"):
            cast = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        valid = cast == array if array.dtype.kind in "biu" else np.isfinite(cast)
        require(
            valid.all(),
            f"{where} holds NaN, infinity or a number too large for {cast.dtype} in row "
            f"{np.unravel_index(np.argmin(valid), valid.shape)[0]}; remove or replace it",
        )
        return cast

    rows = jax.tree.map_with_path(convert, tree, is_leaf=lambda node: isinstance(node, list))
    lengths = [len(leaf) for leaf in jax.tree.leaves(rows)]
    require(
        len(set(lengths)) == 1,
        f"the arrays of {what} have {lengths} rows; give each one row per example",
    )
    return rows


def count_rows(rows: Any) -> int:
    """The length of the first axis."""
    return jax.tree.leaves(rows)[0].shape[0]


def take_rows(rows: Any, index: Any) -> Any:
    """Indexes the first axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], rows)


def fingerprint(tree: Any) -> str:
    """A SHA-256 of the paths, shapes, dtypes and contents of a tree of arrays."""
    digest = hashlib.sha256()
    for keys, leaf in jax.tree.leaves_with_path(tree):
        array = np.ascontiguousarray(leaf)
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        digest.update(f"{path} {array.shape} {array.dtype}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
