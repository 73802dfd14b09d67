"""A user's `(apply_fn, params)` as one pytree, which is also the key of its compiled programs."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax.errors import ModifyScopeVariableError
from jax.tree_util import Partial

from compjax.errors import InputError, RunWarning, blame, require
from compjax.models.calling import path_of
from compjax.models.sites import with_sites
from compjax.tasks.rows import as_rows, count_rows, fingerprint
from compjax.training import jaxprs

ApplyFn = Callable[[Any, Any], Any]

_STATIC = {"static": True}
INTERACTION = (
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
        copies: How often an example is repeated to make a batch of its own.
        programs: What the function computed when it was last traced. It may read a mask or a
            setting that a notebook has changed since, and then it must compile again.
    """

    apply: Partial
    weights: list[jax.Array]
    paths: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    site: str | None = dataclasses.field(metadata=_STATIC)
    structure: Any = dataclasses.field(metadata=_STATIC)
    others: _Same = dataclasses.field(metadata=_STATIC)
    copies: int = dataclasses.field(default=1, metadata=_STATIC)
    programs: tuple[Any, ...] = dataclasses.field(default=(), metadata=_STATIC)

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
        weights = [(path_of(keys), jnp.asarray(leaf)) for keys, leaf in keyed if is_inexact(leaf)]
        for path, weight in weights:
            require(
                not jnp.iscomplexobj(weight), f"{path} is complex; split it into two real parts"
            )
        arrays = all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(apply_fn))
        apply = apply_fn if isinstance(apply_fn, Partial) and arrays else Partial(apply_fn)
        return cls(
            apply,
            [weight for _, weight in weights],
            tuple(path for path, _ in weights),
            site,
            structure,
            _Same(None if is_inexact(leaf) else leaf for _, leaf in keyed),
        )

    def traced_on(self, rows: Sequence[Any]) -> tuple["Network", int]:
        """The network with its `programs` for examples of these shapes, and its O."""
        try:
            traces = [jax.make_jaxpr(lambda n, r: n.on_row(n.weights, r))(self, r) for r in rows]
        except InputError:
            if self.copies > 1:
                raise
            # A model that squeezes its activations cannot take a batch of one.
            return dataclasses.replace(self, copies=2).traced_on(rows)
        first, last = (trace.out_avals[0].size for trace in (traces[0], traces[-1]))
        require(
            first == last,
            f"an example of x1 has {first} outputs, but one of x2 has {last}; pad them alike",
        )
        held = [array for trace in traces for array in jaxprs.constants(trace)]
        programs = (
            jaxprs.digest(trace.jaxpr for trace in traces),
            _Same(array for array in held if isinstance(array, jax.Array)),
            fingerprint([np.asarray(array) for array in held if not isinstance(array, jax.Array)]),
        )
        return dataclasses.replace(self, programs=programs), first

    def __call__(self, weights: list[jax.Array], x: Any) -> jax.Array:
        """`(N, O)`: all floating-point outputs of each example, side by side."""
        supply = iter(weights)
        leaves = [next(supply) if other is None else other for other in self.others.objects]
        params, rows = jax.tree.unflatten(self.structure, leaves), count_rows(x)
        with blame("apply_fn failed on (params, x)"), jax.default_matmul_precision("highest"):
            try:
                outputs = self._outputs(params, x)
            except ModifyScopeVariableError as error:
                raise InputError(f"{INTERACTION} ({str(error).partition(' (')[0]})") from error
        arrays = [jnp.asarray(leaf) for leaf in jax.tree.leaves(outputs) if is_inexact(leaf)]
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
        return self(weights, jax.tree.map(lambda a: jax.lax.broadcast(a, (self.copies,)), row))[0]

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


def is_inexact(leaf: Any) -> bool:
    """Whether a leaf holds floating-point or complex numbers."""
    return isinstance(leaf, float) or jnp.issubdtype(getattr(leaf, "dtype", int), jnp.inexact)
