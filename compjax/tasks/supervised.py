"""A supervised task's functions, from a kind of target and the user's own loss and metrics."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping

import chex
import jax
import jax.numpy as jnp
import numpy as np

from compjax import compiler
from compjax.errors import require, warn
from compjax.tasks import unlabelled
from compjax.tasks.broadcasts import aligned
from compjax.tasks.rows import OverMembers
from compjax.tasks.targets import Classification, Regression, row_means
from compjax.tasks.unlabelled import Metric, Trial, Way

_ADVICE = "return one value for each label, and compjax leaves the padding out"


@dataclasses.dataclass(frozen=True, eq=False)
class Supervised:
    """A task's three functions."""

    kind: Classification | Regression
    own_loss: Metric | None = None
    metrics: Mapping[str, Metric] = dataclasses.field(default_factory=dict)
    _trials: dict[object, Trial] = dataclasses.field(default_factory=dict, repr=False)

    def loss(
        self,
        model: Callable[[chex.ArrayTree], chex.ArrayTree],
        batch: chex.ArrayTree,
        context: object,
    ) -> jax.Array:
        """See `Task.loss`."""
        outputs, y = model(batch[0]), batch[1]
        if not self.own_loss:
            scores = self._scores(outputs, y)
            if not self.kind.padding:
                return scores["loss"]
            losses = self.kind.losses(outputs, y)
        elif (
            self._pads(outputs, y) and (trial := self._trial(self._loss, outputs, y)).reads_padding
        ):
            require(trial.way == Way.BY_POSITION, f"your loss reads padded positions; {_ADVICE}")
            losses = unlabelled.by_position(self._loss, outputs, y.clip(0))
        else:
            return self._loss(outputs, y)
        return jnp.where(y >= 0, losses, 0).sum() / jnp.maximum((y >= 0).sum(), 1)

    def evaluate(
        self,
        model: Callable[[chex.ArrayTree], chex.ArrayTree],
        batch: chex.ArrayTree,
        context: object,
    ) -> dict[str, jax.Array]:
        """See `Task.evaluate`."""
        outputs, y = model(batch[0]), batch[1]
        values, pads = self._scores(outputs, y), self._pads(outputs, y)
        count = (y >= 0).reshape(len(y), -1).sum(axis=1) if pads else y
        if pads and not self.own_loss:
            values["_count/loss"] = count
        for name, metric in self._own.items():
            way = self._trial(metric, outputs, y).way if pads else Way.AS_IT_IS
            require(way, f"the metric {name!r} counts padded positions; {_ADVICE}")
            value = None
            if way == Way.BY_POSITION:
                value = row_means(unlabelled.by_position(metric, outputs, y), y >= 0)
                values[f"_count/{name}"] = count
            elif way == Way.AS_IT_IS:
                value = _per_row(metric, outputs, y)
                if pads and value is not None:
                    value = jnp.where(count > 0, value, jnp.nan)
            if value is not None:
                values[name] = value
            else:  # It need not be a mean over rows, so it waits for the whole split.
                require(
                    isinstance(outputs, jax.Array),
                    f"the metric {name!r} counts padded positions; {_ADVICE}",
                )
                values.pop(name, None)
                values["_outputs"] = outputs
        return values

    @property
    def summary(self) -> Callable[..., Mapping[str, chex.Numeric]] | None:
        """`Task.summarize`, in the form that costs a sweep least."""
        if self._own:  # These may wait for one member's whole split.
            return self._summarize
        all_means = isinstance(self.kind, Classification) and not self.kind.padding
        return None if all_means else OverMembers(self._summarize)

    def _summarize(
        self, values: Mapping[str, chex.Array], rows: chex.ArrayTree
    ) -> dict[str, chex.Numeric]:
        """It can be traced, so that these metrics have derivatives."""
        y, summary = rows[1], {}
        if isinstance(self.kind, Regression) and "mse" in values:
            variance = float(y.astype(np.promote_types(y.dtype, float)).var(axis=0).mean())
            summary["r2"] = (
                1 - values["mse"].mean(axis=-1).astype(float) / variance if variance else math.nan
            )
        if "_labelled" in values:
            for name in (name for name in values if not name.startswith(("_", "prediction"))):
                weights = values.get(f"_count/{name}", values["_labelled"]).astype(float)
                counted = weights.__array_namespace__().where(weights > 0, values[name], 0)
                summary[name] = (counted * weights).sum(axis=-1) / weights.sum(axis=-1)
        for name, metric in self._own.items():
            if name not in values:
                outputs = values["_outputs"]
                way = self._trial(metric, outputs, y).way if "_labelled" in values else None
                if way == Way.POOLED:
                    value = unlabelled.pooled(metric, outputs, y)
                elif way == Way.BY_ROW:
                    value = unlabelled.by_row(metric, outputs, y)
                else:
                    value = compiler.jit(metric)(outputs, y)
                summary[name] = value.mean()
        return summary

    @functools.cached_property
    def _loss(self) -> Metric:
        assert self.own_loss
        return functools.partial(_guarded, self.own_loss)

    @functools.cached_property
    def _own(self) -> dict[str, Metric]:
        metrics: dict[str, Metric] = {
            name: functools.partial(_guarded, f) for name, f in self.metrics.items()
        }
        return {"loss": self._loss, **metrics} if self.own_loss else metrics

    def _trial(self, function: Metric, outputs: chex.ArrayTree, y: chex.Array) -> Trial:
        assert isinstance(self.kind, Classification)
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (outputs, y))
        key = function, str(jax.tree.map(lambda a: a.shape[1:], shapes))
        trial = Trial(function, shapes, self.kind.classes, self.kind.padding or -1)
        return self._trials.setdefault(key, trial)

    def _pads(self, outputs: chex.ArrayTree, y: jax.Array) -> bool:
        """Whether negative labels are padding. Under the user's own loss, −1 may be a value."""
        kind = self.kind
        if kind.padding != -1 or not self.own_loss or not isinstance(kind, Classification):
            return bool(kind.padding)
        logits = self._logits(outputs, y)
        if not self._trial(self._loss, outputs, y).reads_padding:
            return True
        require(
            kind.classes > 2 or (logits is not None and logits.shape[-1] != 3),
            "the label -1 beside 0 and 1 may be a value or padding, and your loss reads it; pad "
            "with -100, or number the classes from 0, or use float targets",
        )
        return logits is not None

    def _logits(self, outputs: chex.ArrayTree, y: jax.Array) -> jax.Array | None:
        """The one output that has an axis of classes, if it can be told."""
        assert isinstance(self.kind, Classification)
        if isinstance(outputs, Mapping) and "logits" in outputs:
            outputs = outputs["logits"]
        arrays = [leaf for leaf in jax.tree.leaves(outputs) if jnp.ndim(leaf)]
        fitting = [leaf for leaf in arrays if not self.kind.misfit(leaf.shape, y)]
        if len(arrays) > 1:
            fitting = [leaf for leaf in fitting if leaf.shape[-1] == self.kind.classes]
        return fitting[0] if len(fitting) == 1 else None

    def _scores(self, outputs: chex.ArrayTree, y: jax.Array) -> dict[str, jax.Array]:
        kind, is_array = self.kind, isinstance(outputs, jax.Array)
        require(
            self.own_loss or is_array,
            f"the model returns a {type(outputs).__name__}; return one array, or pass loss=",
        )
        misfit = kind.misfit(outputs.shape, y) if is_array else "it is not one array"
        require(self.own_loss or not misfit, f"the model's output does not fit the task: {misfit}")
        plain = {"prediction": outputs} if is_array else {}
        if not isinstance(kind, Classification):
            return plain if misfit else kind.scores(outputs, y)

        pads, logits = self._pads(outputs, y), self._logits(outputs, y)
        scores = {"_labelled": row_means(y >= 0) > 0} if pads else {}
        # Negative labels that are neither padding nor signs say nothing of the logits' order.
        if logits is not None and not kind.quantities:
            return kind.scores(logits, y) | scores
        if (prediction := self._two_classes(outputs, y)) is not None:
            return {"accuracy": kind.accuracy(prediction, y)} | plain | scores
        if "accuracy" not in self.metrics:
            remedy = "pass metrics={'accuracy': ...}"
            too_few = is_array and outputs.shape[:-1] == y.shape and outputs.shape[-1] > 1
            require(not (too_few and misfit), f"there can be no accuracy: {misfit}, or {remedy}")
            warn(
                "there is no accuracy, since the model's outputs cannot be read as classes; "
                f"{remedy}, or use float targets if they are quantities"
            )
        return plain | scores

    def _two_classes(self, outputs: chex.ArrayTree, y: jax.Array) -> jax.Array | None:
        """The labels, 0 or 1, that one output for each label stands for."""
        assert isinstance(self.kind, Classification)
        fitting = [leaf for leaf in jax.tree.leaves(outputs) if jnp.size(leaf) == y.size]
        if self.kind.classes > 2 or self.kind.quantities or len(fitting) != 1:
            return None
        scores = fitting[0].reshape(y.shape)
        if self.kind.one_hot:
            return jax.nn.one_hot(scores.argmax(axis=-1), y.shape[-1], dtype=y.dtype)
        if self.kind.signs:
            return scores > 0

        def loss_at(value: float) -> jax.Array:
            flat = jax.tree.map(
                lambda a: jnp.full_like(a, value) if a is fitting[0] else a, outputs
            )
            return self._loss(flat, jnp.zeros_like(y)).mean()

        # The loss tells a logit from a probability: only a logit gains by going below 0.
        return scores > jnp.where(loss_at(-1) < loss_at(0), 0, 0.5)


def _guarded(function: Metric, outputs: chex.ArrayTree, y: jax.Array) -> jax.Array:
    """Calls the user's function, never with shapes that would broadcast wrongly."""
    return jnp.asarray(function(*aligned(function, *jax.tree.map(jnp.asarray, (outputs, y)))))


def _per_row(metric: Metric, outputs: chex.ArrayTree, y: jax.Array) -> jax.Array | None:
    """None for a scalar of one array. That of several is taken on each row as a batch of one."""
    value = metric(outputs, y)
    if value.ndim:
        return row_means(value)
    if isinstance(outputs, jax.Array):
        return None

    def on_row(i: jax.Array) -> jax.Array:
        def pick(leaf: jax.Array) -> jax.Array:
            return leaf[i][None] if jnp.shape(leaf)[:1] == y.shape[:1] else leaf

        return metric(jax.tree.map(pick, outputs), pick(y))

    return jax.vmap(on_row)(jnp.arange(len(y)))
