"""A learner that trains masks over frozen networks, in place of their weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from compjax.models import masks
from compjax.models.calling import flatten, unflatten
from compjax.tasks.rows import take_rows
from compjax.tasks.task import Context, Hyper
from compjax.training.bound import Bound
from compjax.training.learner import Learner, Shared, State, Values, first_state

BASE = "base"  # The scalar that says which network a member masks.
FIRST_SCORE = "first_score"  # The scalar at which continuous sparsification starts.

Method = Literal["hard_concrete", "continuous"]


class Masking(NamedTuple):
    """What makes a sweep a search for masks. The manifest records it.

    Attributes:
        parameters: The masked paths.
        split: The one that the masks solve.
        origins: Each base's member and step, if it has them. An untrained network may follow.
        method: How the gates are trained.
    """

    parameters: tuple[str, ...]
    split: str
    origins: Sequence[tuple[int | None, int | None]]
    method: Method


@dataclasses.dataclass
class _Masked(Bound):
    density: Any = None


def density_penalty(model: Any, batch: Any, context: Context) -> jax.Array:
    """The `penalty` of a `MaskLearner`."""
    return model.density


@dataclasses.dataclass(frozen=True, eq=False)
class MaskLearner(Learner):
    """A member's trained parameters are scores, and its task sees only the masked weights.

    The networks are stacked along a first axis, so that all share one compilation: their `params`
    in `frozen`, and their other collections in `initial`.

    Attributes:
        masked: The paths of the parameters that have scores.
        method: How the gates are trained.
    """

    masked: tuple[str, ...] = ()
    method: Method = "hard_concrete"

    @property
    def scalars(self) -> dict[str, float]:
        own = {FIRST_SCORE: 0.05} if self.method == "continuous" else {}
        return super().scalars | {BASE: 0.0} | own

    @property
    def given_weights(self) -> dict[str, dict[str, Any]]:
        return {"base": flatten(take_rows({"params": self.frozen, **self.initial}, 0))}

    def all_params(self, trained: dict[str, Any]) -> dict[str, Any]:
        return take_rows(self.frozen, 0)

    def init(self, values: Values, initial: dict[str, Any]) -> State:
        scores = unflatten(masks.init_scores(take_rows(self.frozen, 0), self.masked))
        if self.method == "continuous":
            scores = jax.tree.map(lambda s: jnp.full_like(s, values[FIRST_SCORE]), scores)
        opt_state = self.optimizer(Hyper(values)).init(scores)
        return first_state(scores, _own(initial, values), opt_state)

    def _bind(
        self,
        state: State,
        values: Values,
        shared: Shared,
        step: jax.Array,
        key: jax.Array,
        train: bool,
    ) -> tuple[Bound, Context]:
        model_key, task_key, gate_key = jax.random.split(key, 3)
        gates, density = self._gates(state.params, step, gate_key)
        gates = gates if train else masks.hard_masks(state.params)
        params = masks.apply_masks(_own(shared.frozen, values), gates)
        # Batch statistics are frozen too, and only evaluation mode leaves them so.
        mode = train and not state.model_state
        own = state.model_state, model_key, mode, self._compute_dtype(train)
        return _Masked(self.model, params, *own, density=density), Context(
            task_key, step, Hyper(values)
        )

    def _gates(self, scores: Any, step: jax.Array, key: jax.Array) -> tuple[Any, jax.Array]:
        """Those of a training step, and their density."""
        if self.method == "hard_concrete":
            return masks.sample_masks(key, scores), masks.expected_density(scores)
        gates = masks.soft_masks(scores, step / max(1, self.settings.train.steps - 1))
        sums = jnp.stack([gate.sum() for gate in gates.values()])
        return gates, sums.sum() / sum(gate.size for gate in gates.values())


def _own(stacked: Any, values: Values) -> Any:
    index = jnp.asarray(values[BASE], jnp.int32)
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], stacked)
