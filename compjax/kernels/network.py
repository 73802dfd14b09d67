"""A user's `(apply_fn, params)` as one pytree, and the checks that a kernel needs of it."""

import contextlib
import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import ModifyScopeVariableError
from jax.extend import core
from jax.tree_util import Partial

from compjax.errors import InputError, RunWarning, blame, require
from compjax.models import with_sites
from compjax.models.calling import path_of
from compjax.tasks.rows import as_rows, count_rows, take_rows
from compjax.training.jaxprs import equations

ApplyFn = Callable[[Any, Any], Any]

_STATIC = {"static": True}
_INTERACTION = (
    "the model's examples interact: one's output depends on the rest of its batch, as with batch "
    "norm or dropout in training mode, so it has no kernel; apply it in evaluation mode"
)


class _Same:
    """Objects that equal only themselves, as part of a compiled program's key."""

    def __init__(self, objects: Iterable[Any]) -> None:
        self.objects = tuple(objects)
        self._ids = tuple(map(id, self.objects))

    def __hash__(self) -> int:
        return hash(self._ids)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._ids == other._ids


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    """A function from weights and a batch to `(N, O)` numbers.

    Attributes:
        apply: The user's function. The arrays that a `Partial` binds are data, so functions that
            differ only in those share a compilation.
        weights: The floating-point leaves of the parameters.
        paths: Their names.
        site: The activation to give in place of the outputs.
        structure: Of the parameters.
        others: Their other leaves, with None for each weight.
        captured: What the function reads from around it. When a notebook rebinds `model`, this
            changes, and the function is traced again.
    """

    apply: Partial
    weights: list[jax.Array]
    paths: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    site: str | None = dataclasses.field(metadata=_STATIC)
    structure: Any = dataclasses.field(metadata=_STATIC)
    others: _Same = dataclasses.field(metadata=_STATIC)
    captured: _Same = dataclasses.field(metadata=_STATIC)

    @classmethod
    def of(cls, apply_fn: ApplyFn, params: Any, site: str | None = None) -> "Network":
        """Raises `InputError` if these are not a function and real parameters."""
        require(
            callable(apply_fn) and not hasattr(apply_fn, "apply"),
            "apply_fn must be a function of (params, x), such as "
            'lambda params, x: model.apply({"params": params}, x)',
        )
        if site is None and isinstance(params, Mapping) and "batch_stats" in params:
            message = "batch_stats counts as a parameter here; bind it inside apply_fn instead"
            warnings.warn(message, RunWarning, stacklevel=3)
        keyed, structure = jax.tree.flatten_with_path(params)
        weights = [(path_of(keys), jnp.asarray(leaf)) for keys, leaf in keyed if _is_inexact(leaf)]
        for path, weight in weights:
            require(
                not jnp.iscomplexobj(weight), f"{path} is complex; split it into two real parts"
            )
        bound = isinstance(apply_fn, Partial) and all(
            isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(apply_fn)
        )
        apply = apply_fn if bound and isinstance(apply_fn, Partial) else Partial(apply_fn)
        return cls(
            apply,
            [weight for _, weight in weights],
            tuple(path for path, _ in weights),
            site,
            structure,
            _Same(None if _is_inexact(leaf) else leaf for _, leaf in keyed),
            _Same(_captured(apply.func if bound else apply_fn, set())),
        )

    def __call__(self, weights: list[jax.Array], x: Any) -> jax.Array:
        """`(N, O)`: all floating-point outputs of each example, side by side."""
        supply = iter(weights)
        leaves = [next(supply) if other is None else other for other in self.others.objects]
        params, rows = jax.tree.unflatten(self.structure, leaves), count_rows(x)
        with blame("apply_fn failed on (params, x)"), jax.default_matmul_precision("highest"):
            try:
                outputs = self._outputs(params, x)
            except ModifyScopeVariableError as error:
                raise InputError(f"{_INTERACTION} ({str(error).partition(' (')[0]})") from error
        arrays = [jnp.asarray(leaf) for leaf in jax.tree.leaves(outputs) if _is_inexact(leaf)]
        require(arrays, "apply_fn gives no floating-point output; return logits, not classes")
        for array in arrays:
            require(
                # A model that squeezes its output loses the axis of a batch of one.
                (rows == 1 or array.shape[:1] == (rows,)) and not jnp.iscomplexobj(array),
                f"apply_fn gives {array.dtype}{list(array.shape)} for {rows} examples; return real "
                "outputs with a row for each, without batch statistics, and in evaluation mode",
            )
        return jnp.hstack([array.reshape(rows, -1) for array in arrays])

    def on_row(self, weights: list[jax.Array], row: Any) -> jax.Array:
        """`(O,)` for one example."""
        return self(weights, take_rows(row, None))[0]

    def _outputs(self, params: Any, x: Any) -> Any:
        if self.site is None:
            return self.apply(params, x)
        return with_sites(self.apply, {self.site: lambda value: value})(params, x)[1][self.site]


def is_traced(tree: Any) -> bool:
    """Whether any leaf belongs to a JAX transformation in progress."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def checked_rows(x: Any, name: str) -> Any:
    """A batch of inputs, on the host unless it is traced."""
    return x if is_traced(x) else as_rows(x, name)


def row_shapes(x: Any) -> Any:
    """The shapes of one example."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), x)


def check_independence(network: Network, x: Any) -> int:
    """Requires a few examples to give the same outputs together as alone, and returns O.

    It runs at once even under `jit`, with made-up values for those that are traced.
    """

    def few(leaf: Any) -> np.ndarray:
        if isinstance(leaf, jax.core.Tracer):
            return _made_up(jax.ShapeDtypeStruct((4, *leaf.shape[1:]), leaf.dtype))
        rows = leaf[np.linspace(0, len(leaf) - 1, 4).astype(int)]
        # Equal rows could hide that they interact.
        return rows + _made_up(rows) / 8 if _is_inexact(rows) else rows

    def both(network: Network, x: Any) -> tuple[jax.Array, jax.Array]:
        alone = jax.vmap(network.on_row, (None, 0))
        return network(network.weights, x), alone(network.weights, x)

    known = jax.tree.map(lambda leaf: _made_up(leaf) if is_traced(leaf) else leaf, network)
    # A layer that starts at zero would hide everything before it.
    weights = [w if np.asarray(w).any() else _made_up(w) for w in known.weights]
    arguments = dataclasses.replace(known, weights=weights), jax.tree.map(few, x)
    program, shapes = jax.make_jaxpr(both, return_shape=True)(*arguments)
    require(shapes[0].shape == shapes[1].shape, _INTERACTION)
    if not is_traced(program.consts):  # Otherwise `apply_fn` closes over a traced value.
        with jax.core.eval_context():
            results = jax.jit(core.jaxpr_as_fun(program))(*jax.tree.leaves(arguments))
        eps = max(float(jnp.finfo(aval.dtype).eps) for aval in _floats(program.jaxpr))
        together, alone = (np.asarray(result, np.float64) for result in results)
        require(_agree(together, alone, eps), _INTERACTION)
    return shapes[0].shape[1]


def _agree(together: np.ndarray, alone: np.ndarray, eps: float) -> bool:
    # Masked logits are huge or infinite, and say nothing.
    usable = (np.abs(together) < 1e8).all(axis=0)
    together, alone = together[:, usable], alone[:, usable]
    rounding = 4 * math.sqrt(eps) * np.linalg.norm(together - together.mean(axis=0))
    return bool(np.linalg.norm(together - alone) <= rounding + 64 * eps * np.linalg.norm(together))


def _floats(jaxpr: Any) -> Iterator[Any]:
    return (v.aval for eqn in equations(jaxpr) for v in eqn.outvars if _is_inexact(v.aval))


def _made_up(like: Any) -> np.ndarray:
    rng = np.random.default_rng(like.size)
    if not _is_inexact(like):
        return rng.integers(2, size=like.shape).astype(like.dtype)
    if like.ndim < 2:  # It may be a variance.
        return np.asarray(rng.uniform(0.5, 1, like.shape), like.dtype)
    return (rng.normal(size=like.shape) / math.sqrt(math.prod(like.shape[:-1]))).astype(like.dtype)


def _is_inexact(leaf: Any) -> bool:
    return isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", int), jnp.inexact)


def _captured(function: Any, seen: set[int]) -> Iterator[Any]:
    """The objects that a function, and those of its module that it calls, name around them."""
    if isinstance(function, functools.partial):
        function = function.func
    if not inspect.isfunction(function) or id(function) in seen:
        return
    seen.add(id(function))
    values = [function.__globals__.get(name) for name in _names(function.__code__)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            values.append(cell.cell_contents)
    for value in values:
        yield value
        if isinstance(value, dict):
            yield from value.values()
        if getattr(value, "__globals__", None) is function.__globals__:
            yield from _captured(value, seen)


def _names(code: Any) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
