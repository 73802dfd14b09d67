"""Classification and regression on `(x, y)` pairs: the parts behind `Task.from_arrays`."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from compjax.errors import listing, require
from compjax.tasks.phases import Phases
from compjax.tasks.rows import as_rows

Metric = Callable[[Any, jax.Array], jax.Array]


def _row_means(values: jax.Array) -> jax.Array:
    return values.reshape(len(values), -1).mean(axis=1)


def _row_by_row(metric: Metric, outputs: Any, y: jax.Array) -> jax.Array:
    """A scalar metric of several outputs, on each row as a batch of one."""

    def on_row(i: jax.Array) -> jax.Array:
        def pick(leaf: jax.Array) -> jax.Array:
            return leaf[i][None] if jnp.shape(leaf)[:1] == y.shape[:1] else leaf

        return metric(jax.tree.map(pick, outputs), pick(y))

    return jax.vmap(on_row)(jnp.arange(len(y)))


@dataclasses.dataclass(frozen=True)
class Classification:
    """Cross-entropy and accuracy for labels below `classes`."""

    classes: int

    def misfit(self, shape: tuple[int, ...], y: jax.Array) -> str | None:
        """Why outputs of this shape cannot be scored, or None."""
        if y.shape not in (shape[:-1], (*shape[:-1], 1)):
            return (
                f"labels of shape {y.shape} need logits of shape {(*y.shape, self.classes)}, "
                f"but the model gives {shape}; change its last layer, or use float targets "
                "for regression"
            )
        if shape[-1] < self.classes:
            return (
                f"label {self.classes - 1} is out of range for a model with {shape[-1]} outputs; "
                f"give it {self.classes} outputs, or renumber the labels from 0"
            )
        return None

    def scores(self, logits: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        """The loss, metrics and prediction of each row."""
        prediction, y = logits.argmax(axis=-1), y.reshape(logits.shape[:-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(float), y)
        right = (prediction == y).reshape(len(y), -1).all(axis=1)
        return {"loss": _row_means(losses), "accuracy": right, "prediction": prediction}


class Regression:
    """Mean squared error. Outputs have the targets' shape, or are flattened to `(N, D)`."""

    def misfit(self, shape: tuple[int, ...], y: jax.Array) -> str | None:
        """Why outputs of this shape cannot be scored, or None."""
        if y.shape in (shape, (*shape, 1)) or shape == (len(y), y.size // len(y)):
            return None
        return (
            f"float targets of shape {y.shape} need outputs of that shape, but the model gives "
            f"{shape}; change its last layer, or use integer labels for classification"
        )

    def scores(self, outputs: jax.Array, y: jax.Array) -> dict[str, jax.Array]:
        """The loss, metrics and prediction of each row."""
        prediction = outputs.reshape(y.shape)
        errors = _row_means(jnp.square(prediction - y))
        return {"loss": errors, "mse": errors, "prediction": prediction}


@dataclasses.dataclass(frozen=True, eq=False)
class Supervised:
    """A task's three functions, from a kind of target and the user's own loss and metrics."""

    kind: Classification | Regression
    own_loss: Metric | None = None
    metrics: Mapping[str, Metric] = dataclasses.field(default_factory=dict)

    def loss(self, model: Any, batch: Any, context: Any) -> jax.Array:
        """See `Task.loss`."""
        outputs, y = model(batch[0]), batch[1]
        if self.own_loss:
            return self._call(self.own_loss, outputs, y)
        return self._scores(outputs, y)["loss"]

    def evaluate(self, model: Any, batch: Any, context: Any) -> dict[str, jax.Array]:
        """See `Task.evaluate`."""
        outputs, y = model(batch[0]), batch[1]
        values = self._scores(outputs, y)
        for name, metric in self._own_metrics.items():
            value = self._call(metric, outputs, y)
            if value.ndim:
                values[name] = _row_means(value)
            elif not isinstance(outputs, jax.Array):
                values[name] = _row_by_row(metric, outputs, y)
            else:  # It need not be a mean over rows, so it waits for the whole split.
                values.pop(name, None)
                values["_outputs"] = outputs
        return values

    def summarize(self, values: Mapping[str, Any], rows: Any) -> dict[str, float]:
        """See `Task.summarize`."""
        y, summary = rows[1], {}
        if isinstance(self.kind, Regression) and "mse" in values:
            variance = float(y.var(axis=0, dtype=np.float64).mean())
            summary["r2"] = 1 - float(values["mse"].mean()) / variance if variance else math.nan
        for name, metric in self._own_metrics.items():
            if name not in values:
                summary[name] = float(self._call(metric, *jax.device_put((values["_outputs"], y))))
        return summary

    @property
    def _own_metrics(self) -> Mapping[str, Metric]:
        return {"loss": self.own_loss, **self.metrics} if self.own_loss else self.metrics

    def _call(self, function: Metric, outputs: Any, y: jax.Array) -> jax.Array:
        """Calls the user's function, without letting `(N, 1) - (N,)` broadcast to `(N, N)`."""
        fits = isinstance(outputs, jax.Array) and not self.kind.misfit(outputs.shape, y)
        if isinstance(self.kind, Regression) and fits and outputs.shape != y.shape:
            try:
                with jax.numpy_rank_promotion("raise"):  # It may deal with the shapes itself.
                    return jnp.asarray(function(outputs, y))
            except (ValueError, TypeError, AssertionError):
                outputs = outputs.reshape(y.shape)
        return jnp.asarray(function(outputs, y))

    def _scores(self, outputs: Any, y: jax.Array) -> dict[str, jax.Array]:
        if not isinstance(outputs, jax.Array):
            require(
                self.own_loss,
                f"the model returns a {type(outputs).__name__}; return one array, or pass loss=",
            )
            return {}
        misfit = self.kind.misfit(outputs.shape, y)
        if misfit is None:
            return self.kind.scores(outputs, y)
        # The user's own loss may read the outputs differently, say as one logit for two classes.
        require(self.own_loss, f"the model's output does not fit the task: {misfit}")
        return {"prediction": outputs}


def supervised_fields(
    pairs: Mapping[str, Any], loss: Metric | None, metrics: Mapping[str, Metric]
) -> dict[str, Any]:
    """The fields of the `Task` that `Task.from_arrays` describes."""
    require("train" in pairs, "a task needs a split named 'train': pass train=(x, y)")
    require(
        isinstance(metrics, Mapping) and all(map(callable, metrics.values())),
        "metrics must map names to functions of (outputs, y)",
    )
    for name, pair in pairs.items():
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        require(is_pair, f"split {name!r} must be a pair (x, y)")
    splits = {name: _as_arrays(name, pair, pairs["train"]) for name, pair in pairs.items()}
    train_x, train_y = splits["train"]
    for name, split in splits.items():
        require(
            _layout(split) == _layout(splits["train"]),
            f"split {name!r} holds {_layout(split)} but 'train' holds {_layout(splits['train'])}; "
            "give every split the same kinds of array",
        )

    kind: Classification | Regression
    phases = None
    if _is_integer(train_y):
        for name, (_, y) in splits.items():
            require(
                loss or y.min() >= 0,
                f"split {name!r} has label {y.min()}, which is out of range; number classes "
                "from 0, or use float targets for regression",
            )
        kind = Classification(max(2, *(int(y.max()) + 1 for _, y in splits.values())))
        sizes, metric = {"num_outputs": kind.classes}, "accuracy"
        if {"id", "ood"} <= splits.keys():
            id_chance, ood_chance = (_chance(splits[s][1], kind.classes) for s in ("id", "ood"))
            phases = Phases(id_chance=id_chance, ood_chance=ood_chance)
    else:
        kind = Regression()
        sizes, metric = {"num_outputs": math.prod(train_y.shape[1:])}, "r2"
    if isinstance(train_x, np.ndarray) and _is_integer(train_x):
        sizes["vocab_size"] = max(int(x.max()) + 1 for x, _ in splits.values())
        sizes["max_length"] = max(x.shape[-1] if x.ndim > 1 else 1 for x, _ in splits.values())

    functions = Supervised(kind, loss, metrics)
    held_out = "ood" if "ood" in splits else next(reversed([s for s in splits if s != "train"]), "")
    return {
        "splits": splits,
        "loss": functions.loss,
        "evaluate": functions.evaluate,
        "summarize": functions.summarize,
        "headline": f"{held_out or 'train'}_{next(iter(metrics), 'loss' if loss else metric)}",
        "phases": phases,
        "sizes": sizes,
    }


def _as_arrays(name: str, pair: Any, train: Any) -> tuple[Any, np.ndarray]:
    parts = list(pair)
    for i, (part, like) in enumerate(zip(pair, train, strict=True)):
        if hasattr(part, "columns") and hasattr(like, "columns"):  # Data frames match by name.
            odd = set(part.columns) ^ set(like.columns)
            require(not odd, f"split {name!r} and 'train' differ in the columns {listing(odd)}")
            parts[i] = part if part.columns.equals(like.columns) else part[like.columns]
    x, y = as_rows(tuple(parts), f"split {name!r}")
    require(isinstance(y, np.ndarray), f"the targets of split {name!r} must be one array")
    return x, y.astype(np.int32) if y.dtype.kind in "biu" else y


def _is_integer(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu"


def _layout(split: Any) -> Any:
    return jax.tree.map(lambda a: f"{a.ndim}-D {'integers' if _is_integer(a) else 'floats'}", split)


def _chance(y: np.ndarray, classes: int) -> float:
    """The accuracy of the best constant answer; of a uniform guess if only one answer occurs."""
    counts = np.unique(y, axis=0, return_counts=True)[1]
    return float(counts.max() / len(y)) if len(counts) > 1 else float(classes) ** -y[0].size
