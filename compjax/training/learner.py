"""One member's run, as pure functions of its traced values. Nothing here knows of a grid."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from compjax.models import gamma_init
from compjax.models.calling import flatten, init_variables, leaves_by_path, merge, unflatten
from compjax.models.layers import Axes, fan_in, layer_axes
from compjax.tasks.rows import count_rows, take_rows
from compjax.tasks.task import Context, Evaluate, Hyper, Loss, Task
from compjax.training.accumulation import accumulate
from compjax.training.batches import batch_indices, bucket_at
from compjax.training.bound import Bound
from compjax.training.buckets import Buckets
from compjax.training.evaluation import Batcher
from compjax.training.grid import PENALTY
from compjax.training.settings import Settings

Values = Mapping[str, jax.Array]
OptimizerFactory = Callable[[Hyper], optax.GradientTransformation]
# Tells the compiler how a batch's rows lie on devices. It changes no value.
Spread = Callable[[Any], Any]

# What is folded into a seed's key. Changing one changes every result.
_INIT, _GAMMA, _ORDER, _STEP, _SAMPLE, _EVAL = range(6)


class State(NamedTuple):
    """All that changes while a member trains.

    Attributes:
        params: The trained parameters.
        model_state: The model's other collections, such as `batch_stats`.
        opt_state: The optimiser's state.
        objective: The loss of the latest batch.
        diverged_step: The first step whose weights or loss were not finite, or -1.
    """

    params: dict[str, Any]
    model_state: dict[str, Any]
    opt_state: Any
    objective: jax.Array
    diverged_step: jax.Array


class Shared(NamedTuple):
    """What all members read: the training rows by bucket (none if sampled), and frozen weights."""

    data: tuple[Any, ...]
    frozen: dict[str, Any]


def _as_it_is(batch: Any) -> Any:
    return batch


@dataclasses.dataclass(frozen=True, eq=False)
class Learner:
    """A task, a model and an optimiser: what the members of a group have in common.

    Attributes:
        task: The problem.
        model: Any Linen module.
        optimizer: Makes a member's Optax transformation.
        settings: The group's config.
        gammas: The values that γ takes, so that only the initialisers in use are compiled.
        initial: Variables (`params`, ...) that replace those of the initialisation.
        frozen: Parameters that are shared and not trained.
        penalty: Added to the task's loss, times the member's `penalty`.
    """

    task: Task
    model: nn.Module
    optimizer: OptimizerFactory
    settings: Settings
    gammas: tuple[float | None, ...]
    initial: dict[str, Any]
    frozen: dict[str, Any]
    penalty: Loss | None = None

    @property
    def scalars(self) -> dict[str, float]:
        """The traced scalars beyond the grid's own, with their defaults."""
        return dict(self.task.scalars) | ({PENALTY: 1.0} if self.penalty else {})

    @property
    def given_weights(self) -> dict[str, dict[str, Any]]:
        """The user's variables by role and path, which must have the shapes of the model's."""
        return {"initial": flatten(self.initial), "frozen": flatten({"params": self.frozen})}

    def all_params(self, trained: dict[str, Any]) -> dict[str, Any]:
        """A tree with the shapes of the model's whole `params`."""
        return merge(trained, self.frozen)

    @functools.cached_property
    def buckets(self) -> Buckets:
        """How the training rows are batched by length."""
        train = self.settings.train
        rows = [self.task.rows["train"]]
        return Buckets.choose(self.task.padding, rows, train.buckets, train.batch_size)

    @functools.cached_property
    def batcher(self) -> Batcher:
        """How the splits are batched for evaluation."""
        return Batcher(self.task, self.settings.eval.batch_size, self.settings.train.buckets)

    @property
    def shared(self) -> Shared:
        """The shared arrays, on the host."""
        train = self.task.splits["train"]
        buckets = () if callable(train) else self.buckets.sort(train).values()
        return Shared(tuple(bucket.rows for bucket in buckets), self.frozen)

    @property
    def example(self) -> Any:
        """A small batch of model inputs."""
        return self.task.inputs(take_rows(self.task.rows["train"], slice(2)))

    @functools.cached_property
    def axes(self) -> dict[str, Axes | None]:
        """See `layer_axes`."""
        return layer_axes(self.model, self.example)

    def init(self, values: Values, initial: dict[str, Any]) -> State:
        """The state at step 0."""
        example = jax.tree.map(jnp.asarray, self.example)
        variables = init_variables(self.model, _key(values, _INIT), example)
        if any(gamma is not None for gamma in self.gammas):
            variables["params"] = self._rescaled(variables["params"], values)
        variables = merge(variables, initial)
        frozen = flatten(self.frozen)
        params = {p: w for p, w in flatten(variables.pop("params")).items() if p not in frozen}
        params = unflatten(params)
        return first_state(params, variables, self.optimizer(Hyper(values)).init(params))

    def advance(
        self,
        state: State,
        values: Values,
        shared: Shared,
        start: jax.Array,
        stop: jax.Array,
        single: bool = False,
        spread: Spread = _as_it_is,
    ) -> State:
        """Trains from step `start` to `stop`. Both are traced: one program serves any stretch.

        With `single` they must be one step apart, and the program holds no loop.
        """
        salt = _salt(values)

        def body(step: jax.Array, state: State) -> State:
            gradient = functools.partial(self._gradient, state, values, shared, step, spread)
            found = self._on_batch(gradient, values, shared, step, salt)
            return self._update(state, values, step, *found)

        with jax.default_matmul_precision(self.settings.train.matmul_precision):
            state = body(start, state) if single else jax.lax.fori_loop(start, stop, body, state)
        return _flag_weights(state, stop)

    def feed(
        self,
        state: State,
        values: Values,
        batch: Any,
        shared: Shared,
        step: jax.Array,
        spread: Spread = _as_it_is,
    ) -> State:
        """One step of `advance`, on the batch that `rows_at` names."""
        with jax.default_matmul_precision(self.settings.train.matmul_precision):
            found = self._gradient(state, values, shared, step, spread, batch)
            return _flag_weights(self._update(state, values, step, *found), step + 1)

    def rows_at(self, values: Values, step: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
        """A step's bucket; and for each bucket, the positions of the batch if it is that one."""
        counts, size = list(map(count_rows, self.shared.data)), self.settings.train.batch_size
        bucket, turn = bucket_at(step, counts, size)
        return bucket, [
            batch_indices(_salt(values), turn, count, size) if size < count else jnp.arange(count)
            for count in counts
        ]

    def evaluate(
        self,
        function: Evaluate,
        state: State,
        values: Values,
        shared: Shared,
        step: jax.Array,
        batch: Any,
        index: jax.Array,
        spread: Spread = _as_it_is,
    ) -> dict[str, jax.Array]:
        """A task's per-example values on the `index`-th batch of a split, in evaluation mode."""
        key = jax.random.fold_in(_key(values, _EVAL), index)
        model, context = self._bind(state, values, shared, step, key, train=False)
        with jax.default_matmul_precision(self.settings.train.matmul_precision):
            return dict(function(model, spread(batch), context))

    def _rescaled(self, own: dict[str, Any], values: Values) -> dict[str, Any]:
        gamma, overrides = values["gamma"], self.settings.init.overrides
        fan_ins = {p: fan_in(w.shape, self.axes[p]) for p, w in leaves_by_path(own).items()}
        drawn = gamma_init(_key(values, _GAMMA), own, gamma, overrides=overrides, fan_ins=fan_ins)
        if None not in self.gammas:
            return drawn
        return jax.tree.map(functools.partial(jnp.where, jnp.isnan(gamma)), own, drawn)

    def _on_batch(
        self,
        function: Callable[[Any], Any],
        values: Values,
        shared: Shared,
        step: jax.Array,
        salt: jax.Array,
    ) -> Any:
        """`function(batch)` on this step's batch. Only the step's own bucket is computed."""
        size = self.settings.train.batch_size
        if not shared.data:
            key = jax.random.fold_in(_key(values, _SAMPLE), step)
            return function(self.task.splits["train"](key, size))

        def on_bucket(rows: Any, turn: jax.Array) -> Any:
            if size < count_rows(rows):
                rows = take_rows(rows, batch_indices(salt, turn, count_rows(rows), size))
            return function(rows)

        bucket, turn = bucket_at(step, list(map(count_rows, shared.data)), size)
        return jax.lax.switch(bucket, [functools.partial(on_bucket, r) for r in shared.data], turn)

    def _gradient(
        self,
        state: State,
        values: Values,
        shared: Shared,
        step: jax.Array,
        spread: Spread,
        batch: Any,
    ) -> tuple[jax.Array, dict[str, Any], dict[str, Any]]:
        def objective(
            params: dict[str, Any], model_state: dict[str, Any], rows: Any, key: jax.Array
        ) -> tuple[jax.Array, dict[str, Any]]:
            trial, rows = state._replace(params=params, model_state=model_state), spread(rows)
            model, context = self._bind(trial, values, shared, step, key, train=True)
            loss = jnp.mean(self.task.loss(model, rows, context))
            if self.penalty:
                # It runs the model as the loss first did, and leaves batch statistics alone.
                again, _ = self._bind(trial, values, shared, step, key, train=True)
                loss += values[PENALTY] * jnp.mean(self.penalty(again, rows, context))
            return loss, _cast_like(model.state, model_state)

        gradient = functools.partial(jax.value_and_grad(objective, has_aux=True), state.params)
        key = jax.random.fold_in(_key(values, _STEP), step)
        (loss, model_state), grads = accumulate(
            gradient, state.params, state.model_state, batch, key, self.settings.train.microbatches
        )
        return loss, model_state, grads

    def _compute_dtype(self, train: bool) -> Any:
        """Evaluation keeps the weights' own type, so that metrics are those of the checkpoint."""
        return jnp.bfloat16 if train and self.settings.train.compute_dtype == "bfloat16" else None

    def _update(
        self,
        state: State,
        values: Values,
        step: jax.Array,
        loss: jax.Array,
        model_state: dict[str, Any],
        grads: dict[str, Any],
    ) -> State:
        optimizer = self.optimizer(Hyper(values))
        updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
        params = optax.apply_updates(state.params, updates)
        new = _cast_like(State(params, model_state, opt_state, loss, state.diverged_step), state)
        new = _flag(new, jnp.isfinite(loss), step)
        # In float32, since the square of a sound float16 gradient can overflow.
        norm = optax.tree.norm(optax.tree.cast(grads, jnp.float32))
        return _flag(new, jnp.isfinite(norm), step + 1)

    def _bind(
        self,
        state: State,
        values: Values,
        shared: Shared,
        step: jax.Array,
        key: jax.Array,
        train: bool,
    ) -> tuple[Bound, Context]:
        model_key, task_key = jax.random.split(key)
        params, dtype = merge(state.params, shared.frozen), self._compute_dtype(train)
        model = Bound(self.model, params, state.model_state, model_key, train, dtype)
        return model, Context(task_key, step, Hyper(values))


def first_state(params: dict[str, Any], model_state: dict[str, Any], opt_state: Any) -> State:
    """The state of a member that has taken no step."""
    state = State(params, model_state, opt_state, jnp.float32(jnp.nan), jnp.int32(-1))
    return _cast_like(state, state)


def _key(values: Values, purpose: int) -> jax.Array:
    return jax.random.fold_in(jax.random.key(values["seed"]), purpose)


def _salt(values: Values) -> jax.Array:
    return jax.random.bits(_key(values, _ORDER), dtype=jnp.uint32)


def _flag_weights(state: State, step: jax.Array) -> State:
    """Inside a loop a bad weight shows in the next loss; after the last step there is none."""
    finite = jnp.array([jnp.isfinite(w).all() for w in jax.tree.leaves(state.params)]).all()
    return _flag(state, finite, step)


def _flag(state: State, finite: jax.Array, step: jax.Array) -> State:
    first = ~finite & (state.diverged_step < 0)
    return state._replace(diverged_step=jnp.where(first, step, state.diverged_step))


def _cast_like(new: Any, old: Any) -> Any:
    """Keeps dtypes fixed and strong, so that a state fits the program that made it."""

    def cast(leaf: Any, like: Any) -> jax.Array:
        return leaf if is_key(leaf) else jax.lax.convert_element_type(leaf, jnp.result_type(like))

    return jax.tree.map(cast, new, old)


def is_key(leaf: Any) -> bool:
    """Whether a leaf is a typed PRNG key, as some optimisers keep."""
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
