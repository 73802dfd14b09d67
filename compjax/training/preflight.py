"""Traces a learner without compiling it, to find the user's mistakes and a member's size."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from compjax.errors import InputError, blame, require, unknown
from compjax.models.calling import flatten, init_variables
from compjax.models.layers import ids_out_of_range
from compjax.runs.results import RESERVED_COLUMNS
from compjax.tasks import Phases
from compjax.tasks.rows import count_rows, take_rows
from compjax.training import jaxprs
from compjax.training.buckets import longest_row
from compjax.training.evaluation import is_averaged, summarize
from compjax.training.grid import PENALTY, TRACED_AXES, as_arrays
from compjax.training.learner import Learner, State, is_key
from compjax.training.plan import Footprint

_EXTREME_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Traced:
    """What tracing found.

    Attributes:
        state: The shapes of one member's state.
        footprint: Its memory.
        digest: The identity of its training step and evaluation.
        metrics: The names of its results.
        phases: The task's thresholds, if it has them and the scores to apply them to.
        unused: The traced values that change nothing.
    """

    state: State
    footprint: Footprint
    digest: str
    metrics: list[str]
    phases: Phases | None
    unused: set[str]


def preflight(learner: Learner, member: Mapping[str, Any]) -> Traced:
    """Checks that model, data, loss, optimiser and evaluation fit together.

    Args:
        learner: What to check.
        member: Any one member's traced values.

    Raises:
        InputError: With the first thing that does not fit.
    """
    task, shared = learner.task, learner.shared
    for name in task.scalars:
        taken = name in (*TRACED_AXES, *RESERVED_COLUMNS) or (learner.penalty and name == PENALTY)
        require(not taken, f"the task's scalar {name!r} has a reserved name; rename it")
    _check_model(learner)

    values, step = take_rows(as_arrays([member]), 0), np.int32(0)
    with blame("the optimizer could not be built"), _traced_values_hint():
        init, state = jax.make_jaxpr(learner.init, return_shape=True)(values, learner.initial)
    with blame("a training step failed"):
        program = jax.make_jaxpr(learner.advance)(state, values, shared, step, step)

    evaluations, columns = _trace_evaluations(learner, state, values)
    # A user's own loss may leave no accuracy for the automatic phases of `from_arrays`.
    lacks_accuracy = not any(column.endswith("_accuracy") for column in columns)
    automatic = task.phases and task.phases.id_metric == Phases.id_metric
    phases = None if automatic and lacks_accuracy else task.phases
    _check_columns(learner, phases, columns)

    programs = [program.jaxpr, *evaluations]
    unused = _unused(learner, state, sorted(values), init.jaxpr, programs)
    batch = slice(learner.settings.train.batch_size)
    footprint = Footprint(
        state=jaxprs.tree_bytes(state),
        training=jaxprs.peak_bytes(program.jaxpr),
        evaluation=max(map(jaxprs.peak_bytes, evaluations)),
        shared=jaxprs.tree_bytes((shared, learner.initial)),
        data=jaxprs.tree_bytes(shared.data),
        batch=max((jaxprs.tree_bytes(take_rows(rows, batch)) for rows in shared.data), default=0),
        convolves=any(
            eqn.primitive.name == "conv_general_dilated" for eqn in jaxprs.equations(program.jaxpr)
        ),
        longest={"train": longest_row(task, ["train"]), "eval": longest_row(task, task.rows)},
    )
    return Traced(state, footprint, jaxprs.digest(programs), columns, phases, unused)


def _trace_evaluations(
    learner: Learner, state: State, values: Mapping[str, Any]
) -> tuple[list[Jaxpr], list[str]]:
    """Each split's evaluation program, and the names of all their metrics."""
    task, shared, step = learner.task, learner.shared, np.int32(0)
    traces: dict[Any, tuple[Any, Any]] = {}

    def trace(split: str, batch: Any) -> Any:
        key = task.evaluator(split), str(jax.tree.map(np.shape, batch))
        if key not in traces:
            evaluate = functools.partial(learner.evaluate, task.evaluator(split))
            make = jax.make_jaxpr(evaluate, return_shape=True)
            traces[key] = make(state, values, shared, step, batch, step)
            _check_per_example(split, traces[key][1], count_rows(batch))
        return traces[key]

    columns: list[str] = []
    programs = []
    for split, rows in task.rows.items():
        with blame(f"the evaluation of split {split!r} failed"):
            traced, cropped = zip(
                *(trace(split, b) for b in learner.batcher.examples(split)), strict=True
            )
            whole = (
                trace(split, take_rows(rows, np.zeros(2, int)))[1] if task.padding else cropped[0]
            )
            _check_averaged(split, [whole, *cropped])
            # Only the names matter, so the values are stand-ins.
            ones = {
                name: np.broadcast_to(np.ones((), v.dtype), (task.size(split), *v.shape[1:]))
                for name, v in whole.items()
            }
            columns += summarize(task, split, ones, rows)
        programs += [program.jaxpr for program in traced]
    return programs, columns


def _unused(
    learner: Learner, state: State, names: list[str], init: Jaxpr, programs: list[Jaxpr]
) -> set[str]:
    """The values that nothing reads. They are `init`'s first arguments, and follow the state."""
    first = len(jax.tree.leaves(state))
    unused = {
        name
        for i, name in enumerate(names)
        if not (jaxprs.reads(init, i) or any(jaxprs.reads(p, first + i) for p in programs))
    }
    if flatten(state.params).keys() <= flatten(learner.initial.get("params", {})).keys():
        unused.add("gamma")
    return unused


@contextlib.contextmanager
def _traced_values_hint() -> Iterator[None]:
    try:
        yield
    except jax.errors.ConcretizationTypeError as error:
        raise InputError(
            "the optimizer branches on a member's values, which are traced; for a schedule, use "
            "lambda step: hyper.learning_rate * schedule(step), with a peak of 1"
        ) from error


def _check_model(learner: Learner) -> None:
    model = learner.model
    with blame("the task's inputs function failed on a batch"):
        example = learner.example
    shapes = jax.tree.map(np.shape, example)
    with blame(f"the model {type(model).__name__} failed on inputs of shape {shapes}"):
        own = flatten(
            jax.eval_shape(lambda x: init_variables(model, jax.random.key(0), x), example)
        )

    for path, variable in own.items():
        require(
            hasattr(variable, "shape") and not is_key(variable),
            f"the model's variable {path} is not an array of numbers; give each array a name of "
            "its own, and take keys from make_rng",
        )

    given = learner.given_weights
    for role, weights in given.items():
        for path, weight in weights.items():
            if path not in own:
                raise unknown(f"{role} weight", path, own)
            require(
                weight.shape == own[path].shape,
                f"{role} weight {path} has shape {weight.shape}, but the model's has "
                f"{own[path].shape}; use weights of the same architecture",
            )
    require(
        any(path.startswith("params/") and path not in given.get("frozen", ()) for path in own),
        "the model has no parameter to train; give it one, or freeze fewer",
    )


def check_ids(learner: Learner, state: State) -> None:
    """Checks that the model's embeddings have a row for every id in the data.

    Unlike `preflight` it computes something, so it comes after the check on memory.

    Raises:
        InputError: With the first id that has none.
    """
    task, model = learner.task, learner.model
    if not any(path.endswith("embedding") for path in flatten(learner.all_params(state.params))):
        return
    batches = (task.inputs(take_rows(rows, _extreme_rows(rows))) for rows in task.rows.values())
    with blame(f"the model {type(model).__name__} failed on a split's inputs"):
        outside = ids_out_of_range(model, batches)
    for table, token, size in outside:
        raise InputError(
            f"token id {token} is out of range for the model's embedding {table!r}, which has "
            f"ids 0 to {size - 1}; enlarge it, renumber them, or pass quantities as floats"
        )


def _extreme_rows(rows: Any) -> np.ndarray:
    """The rows where a column of integers is smallest or largest, padded to a common count."""
    found = [np.zeros(1, int)]
    for leaf in jax.tree.leaves(rows):
        if leaf.dtype.kind in "iu" and leaf.size:
            columns = leaf.reshape(len(leaf), -1)
            found += [columns.argmin(axis=0), columns.argmax(axis=0)]
    index = np.unique(np.concatenate(found))
    return np.resize(index, -(-len(index) // _EXTREME_ROWS) * _EXTREME_ROWS)


def _check_per_example(split: str, shapes: Mapping[str, Any], size: int) -> None:
    for name, value in shapes.items():
        require(
            getattr(value, "shape", ())[:1] == (size,),
            f"the evaluation of split {split!r} must give one array with a row per example for "
            f"{name!r}; leave the averaging to compjax, or use the task's summarize",
        )


def _check_averaged(split: str, shapes: list[Mapping[str, Any]]) -> None:
    for name in filter(is_averaged, shapes[0]):
        require(
            len({entries[name].shape[1:] for entries in shapes}) == 1,
            f"the mean of {name!r} on split {split!r} would count padding; reduce it to one value "
            f"per row, or name it '_{name}' and use the task's summarize",
        )


def _check_columns(learner: Learner, phases: Phases | None, columns: list[str]) -> None:
    task = learner.task
    require(columns, "the task's evaluation gives no metric; return at least one value to average")
    named = [phases.id_metric, phases.ood_metric] if phases else []
    for column in filter(None, [*named, task.headline]):
        if column not in columns:
            raise unknown("metric in the task's phases or headline:", column, columns)
    for column in columns:
        taken = column in (*TRACED_AXES, *RESERVED_COLUMNS, *learner.scalars)
        require(
            not taken and columns.count(column) == 1,
            f"two results would be named {column!r}; rename the split or the metric",
        )
