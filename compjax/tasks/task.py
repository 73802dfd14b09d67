"""`Task`: everything the trainer needs to know about a problem."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import chex
import jax
import numpy as np
from numpy.typing import ArrayLike

from compjax.errors import blame, require, unknown
from compjax.tasks.padding import Padding
from compjax.tasks.pairs import supervised_fields
from compjax.tasks.phases import Phases
from compjax.tasks.rows import as_rows, count_rows, fingerprint
from compjax.tasks.transcript import Transcript
from compjax.tasks.unlabelled import Metric


class Hyper(Mapping[str, jax.Array]):
    """One member's traced scalars, by key or attribute: `hyper.learning_rate`.

    It holds `seed`, `gamma` (NaN for none), `weight_decay`, `learning_rate`, and any further
    key of the trainer's `hyper` or of `grid.scalars`.
    """

    def __init__(self, values: Mapping[str, jax.Array]) -> None:
        self.__dict__.update({n: np.float32("nan") if v is None else v for n, v in values.items()})

    def __getitem__(self, name: str) -> jax.Array:
        return self.__dict__[name]

    def __getattr__(self, name: str) -> jax.Array:
        raise AttributeError(
            f"no hyperparameter {name!r}; there are {', '.join(self.__dict__)}. Give it in hyper "
            "or in grid.scalars"
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)


class Context(NamedTuple):
    """What a loss or an evaluation knows beyond the model and the batch.

    Attributes:
        key: A fresh PRNG key, which depends only on the seed and the step.
        step: Updates made so far. It is the same for all members, so `lax.switch` on it runs
            one branch.
        hyper: The member's traced scalars.
    """

    key: jax.Array
    step: jax.Array
    hyper: Hyper


class BoundModel(Protocol):
    """One member's model, with its weights, mode and random streams in place."""

    @property
    def module(self) -> Any:
        """The model as it was given: a Linen module, or an adapter's result."""

    @property
    def params(self) -> chex.ArrayTree:
        """The whole `params` collection, frozen parameters included."""

    def __call__(self, *args: Any, params: Any = None, **kwargs: Any) -> Any:
        """Applies the model, with other `params` if given. Other arguments go to the model."""


Loss = Callable[[BoundModel, chex.ArrayTree, Context], jax.Array]
Evaluate = Callable[[BoundModel, chex.ArrayTree, Context], Mapping[str, jax.Array]]
Summarize = Callable[[Mapping[str, chex.Array], chex.ArrayTree], Mapping[str, chex.Numeric]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Task:
    """Named splits, a loss and an evaluation. For plain `(x, y)` data use `Task.from_arrays`.

    Attributes:
        splits: Name to a pytree of arrays with one row per example, or to a pure function
            `sample(key, n)` that makes such a pytree. `train` is required.
        loss: `loss(model, batch, context)`, a scalar or an array whose mean is minimised.
        evaluate: `evaluate(model, batch, context)`, a dict of arrays with one row per example;
            or such a function for each split. The mean of entry `m` on split `s` is the metric
            `s_m`. Entries named `prediction...` are saved but not averaged, and entries named
            `_...` only reach `summarize`.
        summarize: `summarize(values, rows)` adds metrics that are not means, on the host, from
            one member's `evaluate` entries and the rows they belong to.
        inputs: Picks the model's argument from a batch, to initialise it. By default `batch[0]`.
        scalars: Defaults for further hyperparameters that the functions read from `context.hyper`.
            One that is always given, in `hyper` or `grid.scalars`, needs no entry.
        headline: The results column that the diagram shows when there are no phases; by
            default the last.
        phases: The phase thresholds, if the task has them.
        sizes: Options of built-in models that the data implies, such as `num_outputs`.
        components: Split to component name to one value per row, where examples have parts.
        row_ids: Split to one id per row, for the predictions. By default, positions from 0.
        sample_rows: How many rows of a sampled split are evaluated. They are drawn once, from a
            fixed key, and are the same for every member.
        name: Shown in the report.
        padding: How rows of unequal length are padded, if they should be batched by length.
        renames: Other names for metrics, as in `{"test_accuracy": "accuracy"}`.
        notes: What a user should know of the data. A sweep prints them, and the report shows them.
        vocabularies: For each kind of id in the rows and predictions, what each id stands for.
        ordered_tokens: The input ids that stand for evenly spaced quantities, in their order.
            `analyze` scores and draws their embeddings; by default, those of all ids.
        transcript: How rows and answers read as text, for a task on a user's files.
        model_options: Like `sizes`, for options that only some of the suitable models have.

    Raises:
        InputError: If `train` is missing, or a split is empty, ragged or not finite.
    """

    splits: Mapping[str, chex.ArrayTree | Callable[[jax.Array, int], chex.ArrayTree]]
    loss: Loss
    evaluate: Evaluate | Mapping[str, Evaluate]
    summarize: Summarize | None = None
    inputs: Callable[[chex.ArrayTree], chex.ArrayTree] = dataclasses.field(
        default=operator.itemgetter(0)
    )
    scalars: Mapping[str, float] = dataclasses.field(default_factory=dict)
    headline: str | None = None
    phases: Phases | None = None
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    components: Mapping[str, Mapping[str, np.ndarray]] = dataclasses.field(default_factory=dict)
    row_ids: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)
    sample_rows: int = 1024
    name: str = "custom"
    padding: Padding | None = None
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    vocabularies: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    ordered_tokens: Sequence[int] = ()
    transcript: Transcript | None = None
    model_options: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        require("train" in self.splits, "a task needs a split named 'train'")
        for name in self.splits:
            require("/" not in name, f"the split name {name!r} holds a slash; rename it")
        splits = {
            name: split if callable(split) else as_rows(split, f"split {name!r}")
            for name, split in self.splits.items()
        }
        object.__setattr__(self, "splits", splits)
        if isinstance(self.evaluate, Mapping):
            for name in splits.keys() - self.evaluate.keys():
                raise unknown("split in evaluate:", name, self.evaluate)
        for name, ids in self.row_ids.items():
            if name not in splits:
                raise unknown("split in row_ids:", name, splits)
            require(
                np.shape(ids) == (self.size(name),),
                f"split {name!r} has {self.size(name)} rows but row ids of shape {np.shape(ids)}; "
                "give one id per row",
            )

    @classmethod
    def from_arrays(
        cls,
        *,
        loss: Metric | None = None,
        metrics: Mapping[str, Metric] | None = None,
        phases: Phases | Literal["auto"] | None = "auto",
        row_ids: Mapping[str, ArrayLike] | None = None,
        name: str = "custom",
        **splits: tuple[chex.ArrayTree, ArrayLike],
    ) -> "Task":
        """A supervised task: `Task.from_arrays(train=(x, y), id=(x, y), ood=(x, y))`.

        Integer `y` of shape `(N, ...)` means classes: the model gives logits `(N, ..., K)`, the
        loss is cross-entropy, and `accuracy` counts rows that are wholly right. Float `y` means
        regression: the model gives `y`'s shape, the loss is `mse`, and `r2` is reported too.
        Negative labels, such as -1 and -100, are padding: the loss and every metric leave them out.

        Args:
            loss: `loss(outputs, y)`, a scalar or one value per row, in place of the default.
            metrics: More metrics, each `metric(outputs, y)`. One value per row is averaged; a
                scalar is computed on the whole split at once (row by row, and averaged, if the
                model returns several arrays).
            phases: By default, classification with `id` and `ood` splits has phases, with
                chance set to the accuracy of the best constant answer. If the outputs cannot
                be read as classes, they need an `accuracy` among `metrics`.
            row_ids: Split to one id per row, for the predictions.
            name: Shown in the report.
            **splits: `(x, y)` under any names; `train` is required. `x` is an array, or a dict
                or tuple of arrays, with N rows.

        Raises:
            InputError: If a split is empty, ragged, not finite, or unlike `train`; or its
                negative labels look like values rather than padding.

        Example:
            >>> import compjax, numpy as np
            >>> x = np.random.default_rng(0).integers(10, size=(100, 3))
            >>> y = x.max(axis=1)
            >>> compjax.Task.from_arrays(train=(x[:80], y[:80]), test=(x[80:], y[80:]))
            Task('custom', train=80, test=20)
        """
        fields = supervised_fields(splits, loss, metrics or {})
        if phases != "auto":
            fields["phases"] = phases
        return cls(**fields, row_ids=row_ids or {}, name=name)

    @functools.cached_property
    def rows(self) -> dict[str, chex.ArrayTree]:
        """The rows that are evaluated, by split: the arrays themselves, or a fixed sample."""
        rows = dict(self.splits)
        for name, split in self.splits.items():
            if callable(split):
                key = functools.reduce(jax.random.fold_in, name.encode(), jax.random.key(0))
                failure = f"the sampler of split {name!r} failed on (key, {self.sample_rows})"
                with blame(failure), jax.default_matmul_precision("highest"):
                    rows[name] = as_rows(split(key, self.sample_rows), f"split {name!r}")
        return rows

    @functools.cached_property
    def fingerprint(self) -> str:
        """A SHA-256 of the evaluated rows and their ids."""
        ids = {split: np.asarray(ids).astype(str) for split, ids in self.row_ids.items()}
        return fingerprint((self.rows, ids))

    def size(self, split: str) -> int:
        """How many rows of a split are evaluated."""
        return count_rows(self.rows[split])

    def evaluator(self, split: str) -> Evaluate:
        """The evaluation function of a split."""
        return self.evaluate[split] if isinstance(self.evaluate, Mapping) else self.evaluate

    def __repr__(self) -> str:
        sizes = (
            f"{n}={'sampled' if callable(s) else self.size(n)}" for n, s in self.splits.items()
        )
        return f"Task({self.name!r}, {', '.join(sizes)})"
