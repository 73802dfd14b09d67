"""`scrub`: what erasing a concept does to a run's members, beside its controls."""

from collections.abc import Iterator, Mapping, Sequence

import chex
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from compjax.analysis.concept_probes import concept_probe
from compjax.analysis.linear_fits import without_rounding
from compjax.analysis.scoring import Scorer
from compjax.analysis.scrubbing import (
    Erasers,
    SiteReader,
    aligned,
    check_single_visits,
    chosen_shapes,
    real_at,
    warn_if_idle,
)
from compjax.analysis.snapshot import Group, Snapshot
from compjax.errors import require, unknown, warn
from compjax.models.masks import BASE
from compjax.sweep.mapping import Chosen
from compjax.sweep.run import Run
from compjax.tasks import Task
from compjax.tasks.labels import is_padding
from compjax.tasks.parts import input_keys
from compjax.tasks.rows import count_rows, take_rows

_PROBED_SHARE, _MOST_PROBED, _FEWEST = 0.25, 2000, 16


def scrub(
    run: Run,
    concepts: Mapping[str, ArrayLike],
    sites: str | Sequence[str],
    *,
    split: str,
    evaluate: Sequence[str] | None = None,
    real: ArrayLike | None = None,
    members: Chosen = None,
    steps: Chosen = -1,
    controls: bool = True,
    progress: bool = True,
) -> pd.DataFrame:
    """Erases each concept from each member, and scores it on the task. It writes nothing.

    Erasers are fitted anew for each member, step and concept, as by `analysis.fit_erasers`.

    Args:
        run: Of a sweep, or of `find_subnetworks`.
        concepts: Name to labels for the rows of `split`: `(N, ..., K)` for sites `(N, ..., D)`,
            with classes one-hot, and size 1 along positions that share a label.
        sites: Names or `fnmatch` patterns.
        split: Three quarters of its distinct inputs fit the erasers, and the rest test them with a
            probe. Rows that are also scored, or that trained a mask, are left out with a warning.
        evaluate: The splits to score; by default all but `train` and `split`.
        real: Boolean `(N, ...)`, False at padding. By default the task's `padding` or its negative
            labels tell. Positions at which a concept's own labels mark padding never count.
        members: As for `run.map`; by default all but the masks on an untrained network.
        steps: Likewise; by default the last.
        controls: Whether to also erase random directions of equal rank, and to probe.
        progress: Whether to show progress on standard error.

    Returns:
        A row per member, step, `concept` and `erased` (`nothing`, `concept` or `random`), with the
        mean `rank` over the sites, the task's metrics, and the `probe_...` scores of
        `analysis.concept_probe` at the last site, where a group is one input. A run of masks adds
        the columns of `Snapshot.origin`.

    Raises:
        InputError: Before any fit, if a split or site does not exist or the labels do not align.

    Example:
        >>> import compjax, numpy as np
        >>> x = np.random.default_rng(0).normal(size=(3, 100, 4))
        >>> train, fit, test = ((part, part.argmax(axis=1)) for part in x)
        >>> task = compjax.Task.from_arrays(train=train, fit=fit, test=test)
        >>> config = compjax.get_config()
        >>> config.model.width, config.train.steps = 8, 2
        >>> run = compjax.run_sweep(config, "runs/largest", task=task, progress=False, report=False)
        >>> table = compjax.scrub(run, {"class": np.eye(4)[fit[1]]}, "layer_0", split="fit")
        >>> table.erased.tolist(), table["rank"].tolist()
        (['nothing', 'concept', 'random'], [0.0, 3.0, 3.0])
    """
    require(
        isinstance(concepts, Mapping) and concepts,
        "concepts must be a dict from names to labels, as in {'colour': one_hot}",
    )
    benches: dict[Group, _Bench] = {}

    def measure(snapshot: Snapshot) -> Iterator[dict[str, object]]:
        if snapshot.group not in benches:
            benches[snapshot.group] = _Bench(snapshot, concepts, sites, split, evaluate, real)
        return benches[snapshot.group].measure(snapshot, controls)

    masks = run.manifest.groups[0].given.get("masks")
    if masks and members is None:
        members = run.results.member[run.results[BASE] < len(masks["origins"])]
    return run.map(measure, members, steps, progress)


class _Bench:
    """The rows, labels and programs that the members of a group share."""

    def __init__(
        self,
        like: Snapshot,
        concepts: Mapping[str, ArrayLike],
        sites: str | Sequence[str],
        split: str,
        evaluate: Sequence[str] | None,
        real: ArrayLike | None,
    ) -> None:
        task = like.task
        if split not in task.splits:
            raise unknown("split", split, task.splits)
        others = [name for name in task.splits if name not in ("train", split)]
        scored = [evaluate] if isinstance(evaluate, str) else list(evaluate or others)
        require(
            scored and split not in scored,
            f"erasers fitted on {split!r} must be scored on other rows; name a split in evaluate=",
        )
        self._score = Scorer(like, scored)
        x = task.inputs(task.rows[split])
        shapes = chosen_shapes(like.apply_fn, like.params, x, sites)
        for site, shape in shapes.items():
            for labels in concepts.values():
                aligned(labels, site, shape)
        unlabelled = _unlabelled(task, split) if real is None else None
        at = _real_positions(like, split, shapes) if real is None else dict.fromkeys(shapes, real)
        masks = {site: real_at(at[site], site, shape) for site, shape in shapes.items()}
        # The longest row of another split may have padded this one far beyond its own.
        x = _cropped_inputs(task, task.rows[split], _lengths(task, split).max(axis=0))
        check_single_visits(like.apply_fn, like.params, x, list(shapes))
        self._shapes = chosen_shapes(like.apply_fn, like.params, x, list(shapes))
        corners = {site: tuple(map(slice, shape[:-1])) for site, shape in self._shapes.items()}
        widest = tuple(map(slice, np.max([shape[:-1] for shape in self._shapes.values()], axis=0)))
        cropped = {}
        for name, labels in concepts.items():
            counted = {
                site: _counted(np.asarray(labels), masks[site], unlabelled)[corner]
                for site, corner in corners.items()
            }
            cropped[name] = np.asarray(labels)[widest], counted
        self._names, data = list(concepts), (x, cropped)
        apart = [*scored, *["train"] * (like.scores is not None)]
        self._fitted, self._probed = (take_rows(data, i) for i in _cut(like, split, apart))

    def measure(self, snapshot: Snapshot, controls: bool) -> Iterator[dict[str, object]]:
        untouched: dict[str, float] = {}
        for name in self._names:
            fitted, probed = (
                self._reader(snapshot, x, each[name][1]) for x, each in (self._fitted, self._probed)
            )
            labels, unseen = (each[name][0] for _, each in (self._fitted, self._probed))
            untouched = untouched or self._score(snapshot, erasers=fitted.idle())
            erasers = fitted.fit(labels)
            warn_if_idle(erasers, repr(name))
            variants = {"nothing": fitted.idle(), "concept": erasers}
            if controls:
                variants["random"] = fitted.fit_random(erasers, snapshot.values["seed"])
            probes = self._probes(probed, variants, unseen) if controls else {}
            for erased, chosen in variants.items():
                rank = np.mean([eraser.rank for eraser in chosen.values()])
                row = snapshot.origin | {"concept": name, "erased": erased, "rank": rank}
                row |= untouched if erased == "nothing" else self._score(snapshot, erasers=chosen)
                yield row | probes.get(erased, {})

    def _reader(
        self, snapshot: Snapshot, x: chex.ArrayTree, real: Mapping[str, np.ndarray]
    ) -> SiteReader:
        shapes = {site: (count_rows(x), *shape[1:]) for site, shape in self._shapes.items()}
        size = snapshot.group.record.settings["eval.batch_size"]
        return SiteReader(snapshot.apply_fn, snapshot.params, x, shapes, real, size)

    def _probes(
        self, reader: SiteReader, variants: Mapping[str, Erasers], concept: np.ndarray
    ) -> dict[str, dict[str, float]]:
        """For each variant, of which the first erases nothing, the probe at the last site."""
        site, before, found = list(self._shapes)[-1], None, {}
        for erased, erasers in variants.items():
            groups, features, labels = reader.read(site, erasers, concept)
            probe = concept_probe(without_rounding(features, before), labels, groups=groups)
            found[erased] = {f"probe_{name}": value for name, value in probe._asdict().items()}
            before = features if before is None else before
        return found


def _cut(snapshot: Snapshot, split: str, apart: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the rows to fit on, and of those to probe: one of each distinct input."""
    keys = input_keys(snapshot.task, split)
    shared = np.isin(keys, np.concatenate([input_keys(snapshot.task, name) for name in apart]))
    clean = np.flatnonzero(~shared)
    distinct = clean[np.unique(keys[clean], return_index=True)[1]]
    where = " or ".join(apart)
    require(
        len(distinct) >= _FEWEST,
        f"{split!r} has {len(distinct)} distinct inputs that are not in {where}, and erasers need "
        f"{_FEWEST} or more; fit them on another split",
    )
    if shared.any():
        rows, are = ("row", "it is") if shared.sum() == 1 else ("rows", "they are")
        warn(f"left out {shared.sum():,} {rows} of {split}, since {are} also in {where}")
    count = min(_MOST_PROBED, round(_PROBED_SHARE * len(distinct)))
    probed = np.sort(np.random.default_rng(0).choice(distinct, count, replace=False))
    return clean[~np.isin(keys[clean], keys[probed])], probed


def _unlabelled(task: Task, split: str) -> np.ndarray | None:
    """Where the classes of a task of `(x, y)` pairs are padding."""
    rows = task.rows[split]
    y = rows[1] if isinstance(rows, tuple) and len(rows) == 2 else None
    return is_padding(y[..., None]) if isinstance(y, np.ndarray) and y.dtype.kind == "i" else None


def _counted(labels: np.ndarray, real: np.ndarray, unlabelled: np.ndarray | None) -> np.ndarray:
    """The real positions of a site at which a concept has a label."""
    real = real & ~is_padding(labels)
    if unlabelled is None or unlabelled.shape != real.shape:
        return real
    # A concept made from the task's labels has a filler at their padding. One that varies there, as
    # over a prompt that is not scored, or that only tells the two apart, is meant.
    labels = np.broadcast_to(labels, (*real.shape, labels.shape[-1]))
    there, elsewhere = (labels[real & part] for part in (unlabelled, ~unlabelled))
    is_filler = (there == there[:1]).all() and (elsewhere != elsewhere[:1]).any()
    return real & ~unlabelled if is_filler else real


def _lengths(task: Task, split: str) -> np.ndarray:
    """`(rows, K)`, where K is 0 for a task without padding."""
    if task.padding is None:
        return np.zeros((task.size(split), 0), int)
    return np.reshape(task.padding.lengths(task.rows[split]), (task.size(split), -1))


def _cropped_inputs(task: Task, rows: chex.ArrayTree, lengths: np.ndarray) -> chex.ArrayTree:
    return task.inputs(task.padding.crop(rows, *lengths.tolist()) if task.padding else rows)


def _real_positions(
    snapshot: Snapshot, split: str, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, np.ndarray]:
    """False where a site holds padding. Cropping a length shows which of its axes follow that."""
    task, lengths = snapshot.task, _lengths(snapshot.task, split)
    longest = lengths.max(axis=0)

    def cropped_shapes(sizes: np.ndarray) -> dict[str, tuple[int, ...]]:
        x = _cropped_inputs(task, take_rows(task.rows[split], slice(2)), sizes)
        return chosen_shapes(snapshot.apply_fn, snapshot.params, x, list(shapes))

    real = {site: np.ones(shape[:-1], bool) for site, shape in shapes.items()}
    whole = cropped_shapes(longest)
    for k, less in enumerate(np.eye(len(longest), dtype=int)):
        shorter = cropped_shapes(longest - less) if longest[k] > 1 else whole
        for site, mask in real.items():
            for axis in range(1, mask.ndim):
                if whole[site][axis] != shorter[site][axis]:
                    extra = whole[site][axis] - longest[k]  # Such as a token that the model adds.
                    inside = np.arange(mask.shape[axis])[None] < lengths[:, k, None] + extra
                    mask &= np.expand_dims(inside, [a for a in range(1, mask.ndim) if a != axis])
    return real
