"""A model with its weights, mode and random streams in place, as a task's functions see it."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from compjax.models.calling import mode_arguments, random_streams


@dataclasses.dataclass
class Bound:
    """A `BoundModel`. In training it collects the model's new state as the loss calls it.

    With a `dtype`, float32 weights and inputs are cast to it, and the outputs back. Linen's layers
    compute in the type that they are given, so the module needs no option of its own.
    """

    module: nn.Module
    params: dict[str, Any]
    state: dict[str, Any]
    key: jax.Array
    train: bool
    dtype: Any = None
    calls: int = 0

    def __call__(self, *args: Any, params: Any = None, **kwargs: Any) -> Any:
        self.calls += 1
        mutable = list(self.state) if self.train and self.state else False
        params = self.params if params is None else params
        if self.dtype:
            params, args = _recast((params, args), jnp.float32, self.dtype)
        result = self.module.apply(
            {**self.state, "params": params},
            *args,
            rngs=random_streams(jax.random.fold_in(self.key, self.calls)),
            mutable=mutable,
            **(kwargs if "method" in kwargs else mode_arguments(self.module, self.train) | kwargs),
        )
        if mutable:
            result, updated = result
            self.state = dict(updated)
        return _recast(result, self.dtype, jnp.float32) if self.dtype else result


def _recast(tree: Any, old: Any, new: Any) -> Any:
    return jax.tree.map(
        lambda x: jnp.asarray(x, new) if hasattr(x, "dtype") and x.dtype == old else x, tree
    )
