"""What a traced program reveals before it is compiled: its memory and its identity."""

import collections
import hashlib
import math
from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

import jax
import numpy as np
from jax.extend import core


def tree_bytes(tree: Any) -> int:
    """The size of a tree of arrays or of their shapes."""
    return sum(_bytes(leaf) for leaf in jax.tree.leaves(tree))


def peak_bytes(jaxpr: core.Jaxpr) -> int:
    """The most memory that a program's own values hold at once, run in order and unfused.

    Fusion removes many of them, and a scheduler may keep others longer, so it is an estimate.
    """
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in _variables(eqn.invars)}
    last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))
    freed_after: dict[int, int] = collections.defaultdict(int)
    live = peak = 0
    for i, eqn in enumerate(jaxpr.eqns):
        made = sum(_bytes(v.aval) for v in eqn.outvars)
        peak = max(peak, live + max([made, *map(peak_bytes, core.jaxprs_in_params(eqn.params))]))
        for v in eqn.outvars:
            freed_after[last_use.get(v, i)] += _bytes(v.aval)
        live += made - freed_after.pop(i, 0)
    return peak


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation, nested ones included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in core.jaxprs_in_params(eqn.params):
            yield from equations(inner)


def digest(programs: Iterable[core.Jaxpr]) -> str:
    """A hash of operations, their wiring, shapes and scalar constants; names do not count."""
    sha = hashlib.sha256()
    for program in programs:
        made = (v for eqn in program.eqns for v in eqn.outvars)
        numbers = {v: i for i, v in enumerate((*program.constvars, *program.invars, *made))}
        for eqn in program.eqns:
            options = sorted((name, v) for name, v in eqn.params.items() if _is_numeric(v))
            shapes = [v.aval.str_short() for v in eqn.outvars]
            inner = digest(core.jaxprs_in_params(eqn.params))
            sha.update(
                repr(
                    (eqn.primitive.name, _named(eqn.invars, numbers), options, shapes, inner)
                ).encode()
            )
        sha.update(repr(_named(program.outvars, numbers)).encode())
    return sha.hexdigest()


def constants(program: core.ClosedJaxpr) -> Iterator[Any]:
    """The arrays that a program and its nested calls close over."""
    yield from program.consts
    for eqn in equations(program.jaxpr):
        for value in jax.tree.leaves(list(eqn.params.values())):
            yield from value.consts if isinstance(value, core.ClosedJaxpr) else ()


def reads(jaxpr: core.Jaxpr, argument: int) -> bool:
    """Whether a program does anything with one of its flattened arguments."""
    atoms = (*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars))
    return any(atom is jaxpr.invars[argument] for atom in atoms)


def _named(atoms: Any, numbers: dict[core.Var, int]) -> list[Any]:
    return [numbers[v] if isinstance(v, core.Var) else [np.asarray(v.val).tolist()] for v in atoms]


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, tuple) else isinstance(value, Real)


def _variables(atoms: Any) -> Iterator[core.Var]:
    return (atom for atom in atoms if isinstance(atom, core.Var))


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize if hasattr(array, "dtype") else 0
