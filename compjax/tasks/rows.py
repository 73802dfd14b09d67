"""Pytrees of host arrays whose first axis counts rows."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from chex import Array, ArrayTree
from numpy.typing import ArrayLike

from compjax.errors import blame, require


@dataclasses.dataclass(frozen=True)
class ByRows:
    """Marks a loss as a mean of terms that each read one row, so that its parts add up."""

    function: Callable[..., jax.Array]

    def __call__(self, *args: object) -> jax.Array:
        return self.function(*args)


@dataclasses.dataclass(frozen=True)
class OverMembers:
    """Marks a `Task.summarize` that also takes many members' values, along a further first axis."""

    function: Callable[..., Mapping[str, Any]]

    def __call__(self, *args: object) -> Mapping[str, Any]:
        return self.function(*args)


def as_rows(tree: ArrayTree, what: str) -> ArrayTree:
    """Converts the leaves to NumPy arrays of JAX's dtypes; lists count as arrays.

    Raises:
        InputError: If the leaves are empty, not numeric, not finite or of unequal length, or if
            the conversion would make distinct whole numbers equal.
    """

    def convert(keys: jax.tree_util.KeyPath, leaf: ArrayLike) -> np.ndarray:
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
        if cast.dtype != array.dtype and cast.dtype.kind == "f":
            _check_whole_numbers(leaf, array, cast, where)
        return cast

    rows = jax.tree.map_with_path(convert, tree, is_leaf=lambda node: isinstance(node, list))
    lengths = [len(leaf) for leaf in jax.tree.leaves(rows)]
    require(
        len(set(lengths)) == 1,
        f"the arrays of {what} have {lengths} rows; give each one row per example",
    )
    return rows


def _check_whole_numbers(given: Any, array: np.ndarray, cast: np.ndarray, where: str) -> None:
    """Ids and time stamps become floats beside a float column, and float32 has 24 bits for them."""
    table, rounded = (a.reshape(-1, a.shape[-1] if a.ndim > 1 else 1) for a in (array, cast))
    sizes = abs(rounded).max(axis=0, initial=0)
    for i in np.flatnonzero(sizes >= 2 ** (np.finfo(cast.dtype).nmant + 1)):
        framed = hasattr(given, "columns")
        # A frame's own column, since even float64 may have rounded it.
        column = np.array(given.iloc[:, i].tolist()) if framed else table[:, i]
        # Every float64 beyond 2**53 is whole, whatever it measures.
        whole = column.dtype.kind in "iu" or ((column % 1 == 0) & (abs(column) <= 2**53)).all()
        require(
            not whole or len(np.unique(column)) == len(np.unique(rounded[:, i])),
            f"column {given.columns[i] if framed else int(i)!r} of {where} has whole numbers up to "
            f"{sizes[i]:.3g}, some of which {cast.dtype} would round together; renumber ids "
            "from 0, or centre and scale a quantity",
        )


def count_rows(rows: ArrayTree) -> int:
    """The length of the first axis."""
    return jax.tree.leaves(rows)[0].shape[0]


def take_rows(rows: ArrayTree, index: int | slice | Array) -> ArrayTree:
    """Indexes the first axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], rows)


def fingerprint(tree: ArrayTree) -> str:
    """A SHA-256 of the paths, shapes, dtypes and contents of a tree of arrays."""
    digest = hashlib.sha256()
    for keys, leaf in jax.tree.leaves_with_path(tree):
        array = np.ascontiguousarray(leaf)
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        digest.update(f"{path} {array.shape} {array.dtype}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
