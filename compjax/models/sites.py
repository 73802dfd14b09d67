"""Named activation sites: places in a model where values can be read or edited."""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax

from compjax.errors import unknown

Edit = Callable[[jax.Array], jax.Array]

# True inside `with_sites`. No value can leave a scan, so models unroll their layers then.
sites_wanted = contextvars.ContextVar("sites_wanted", default=False)


class Site(nn.Module):
    """The identity, under a name: `h = Site(name="hidden")(h)`. Its module path is the site."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def with_sites(
    apply_fn: Callable[..., Any], edits: Mapping[str, Edit] | None = None
) -> Callable[..., tuple[Any, dict[str, jax.Array]]]:
    """Makes a function that runs a model return its named activations too.

    The result composes with `jit`, `vmap` and `grad`. `apply_fn` itself must not be jitted,
    because sites are found while it is traced.

    Args:
        apply_fn: Any function that applies a Linen model, such as `run.apply_fn(member)`.
        edits: Site name to a function of its value. The rest of the model sees the result.

    Returns:
        A function with the same arguments that gives `(outputs, {site: value})`, in the order
        of computation. A site reached more than once keeps its last value.

    Raises:
        InputError: When called, if an edit names a site that the model does not reach.
    """
    edits = edits or {}

    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, jax.Array]]:
        values: dict[str, jax.Array] = {}

        def visit(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            value = method(*args, **kwargs)
            if isinstance(context.module, Site) and context.method_name == "__call__":
                name = "/".join(context.module.path)
                value = values[name] = edits[name](value) if name in edits else value
            return value

        token = sites_wanted.set(True)
        try:
            with nn.intercept_methods(visit):
                outputs = apply_fn(*args, **kwargs)
        finally:
            sites_wanted.reset(token)
        for name in edits.keys() - values.keys():
            raise unknown("site", name, values)
        return outputs, values

    return wrapped
