"""Concept scrubbing (arXiv 2306.03819): LEACE at one site after another, in any model."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from chex import ArrayTree
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core
from jax.tree_util import Partial
from numpy.typing import ArrayLike

from compjax import compiler
from compjax.analysis.activations import ApplyFn
from compjax.analysis.leace import Eraser, LeaceFitter
from compjax.analysis.matrices import exactly
from compjax.errors import matching, require, warn
from compjax.models.sites import Edit, site_shapes, with_sites
from compjax.tasks.rows import as_rows, count_rows, take_rows

Result = TypeVar("Result")
Erasers = Mapping[str, Eraser]


def fit_erasers(
    apply_fn: ApplyFn,
    params: ArrayTree,
    x: ArrayTree,
    concept: ArrayLike,
    sites: str | Sequence[str],
    *,
    real: ArrayLike | None = None,
    batch_size: int = 256,
) -> dict[str, Eraser]:
    """An eraser for each site, fitted with those before it at work. `scrubbed` applies them.

    Every real position is one row of the fit, which has shrinkage and a tolerance of 0. Memory
    holds one batch of activations. It warns if no site has anything to erase.

    Args:
        apply_fn: `(params, x) -> outputs` of a model in evaluation mode, not jitted. Those of
            `run.apply_fn`, and any `jax.tree_util.Partial`, are compiled once for all calls.
        params: Its parameters.
        x: N rows of inputs.
        concept: `(N, ..., K)` for sites of shape `(N, ..., D)`: K numeric columns, such as one-hot
            classes. An axis of size 1 is repeated, so `(N, 1, K)` labels a row's tokens alike.
            Positions whose labels mark padding, as −100 does, are left out.
        sites: Names or `fnmatch` patterns. They are taken in the order of computation.
        real: Boolean `(N, ...)`, False at padding. By default every position counts.
        batch_size: Rows computed at once.

    Raises:
        InputError: If a site does not exist or is reached more than once, or the labels do not
            align with it or are not finite.
    """
    erasers = _checked_reader(apply_fn, params, x, sites, real, batch_size).fit(concept)
    warn_if_idle(erasers, "the concept")
    return erasers


def fit_random_erasers(
    apply_fn: ApplyFn,
    params: ArrayTree,
    x: ArrayTree,
    like: Erasers,
    *,
    real: ArrayLike | None = None,
    seed: int = 0,
    batch_size: int = 256,
) -> dict[str, Eraser]:
    """The control for `fit_erasers`: at each site of `like`, as many random directions.

    They too are fitted in order, and drawn from the whitened directions in which the features vary.

    Raises:
        InputError: As `fit_erasers` does.
    """
    return _checked_reader(apply_fn, params, x, list(like), real, batch_size).fit_random(like, seed)


def scrubbed(function: Callable[..., Result], erasers: Erasers) -> Callable[..., Result]:
    """The same function, with the erasers at work wherever it runs the model.

    It may run it many times, as `greedy_decode` does. Compile the result with
    `compjax.jit`, and not `function`.

    Raises:
        InputError: When called, if it never reaches one of the sites.
    """
    edited = with_sites(function, _edits(erasers))

    def erasing(*args: Any, **kwargs: Any) -> Result:
        with exactly():
            return edited(*args, **kwargs)[0]

    return erasing


def warn_if_idle(erasers: Erasers, concept: str) -> None:
    """Erasers of rank 0 would pass for a concept that the model does not need."""
    if not any(eraser.rank for eraser in erasers.values()):
        warn(
            f"nothing is erased, since no site varies with {concept} on these rows; "
            "check that they have more than one of its labels"
        )


def _checked_reader(
    apply_fn: ApplyFn,
    params: ArrayTree,
    x: ArrayTree,
    sites: str | Sequence[str],
    real: ArrayLike | None,
    batch_size: int,
) -> "SiteReader":
    require(batch_size >= 1, f"batch_size must be at least 1, not {batch_size}")
    rows = as_rows(x, "x")
    shapes = chosen_shapes(apply_fn, params, rows, sites)
    check_single_visits(apply_fn, params, rows, list(shapes))
    counted = {site: real_at(real, site, shape) for site, shape in shapes.items()}
    return SiteReader(apply_fn, params, rows, shapes, counted, batch_size)


class SiteReader:
    """Checked sites' activations on some rows, at their real positions. See `fit_erasers`.

    Attributes:
        shapes: By site, in order: `(N, ..., D)`.
    """

    def __init__(
        self,
        apply_fn: ApplyFn,
        params: ArrayTree,
        rows: ArrayTree,
        shapes: Mapping[str, tuple[int, ...]],
        real: Mapping[str, np.ndarray],
        batch_size: int,
    ) -> None:
        self._rows, self._params = rows, jax.tree.map(jnp.asarray, params)
        self.shapes, self._real, self._size = shapes, real, min(batch_size, count_rows(rows))
        # Any other function may read variables that change between calls, and is traced anew.
        self._read = (
            functools.partial(_read_shared, apply_fn)
            if isinstance(apply_fn, Partial)
            else compiler.jit(functools.partial(_read, apply_fn), static_argnums=0)
        )

    def idle(self) -> dict[str, Eraser]:
        """Erasers that change nothing, with which one program serves every stage of a fit."""
        widths = {site: shape[-1] for site, shape in self.shapes.items()}
        return {site: Eraser(np.zeros(d), np.zeros((d, d))) for site, d in widths.items()}

    def fit(self, concept: ArrayLike) -> dict[str, Eraser]:
        """See `fit_erasers`."""
        return self._fit(concept, lambda site, fitter: fitter.eraser(tolerance=0))

    def fit_random(self, like: Erasers, seed: int) -> dict[str, Eraser]:
        """See `fit_random_erasers`."""
        rng = np.random.default_rng(seed)
        return self._fit(None, lambda site, fitter: fitter.random_eraser(like[site].rank, rng))

    def _fit(
        self, concept: ArrayLike | None, choose: Callable[[str, LeaceFitter], Eraser]
    ) -> dict[str, Eraser]:
        erasers = self.idle()
        labels = {site: aligned(concept, site, shape) for site, shape in self.shapes.items()}
        for site in self.shapes:
            fitter = LeaceFitter()
            for _, features, z in self._batches(site, erasers, labels[site]):
                fitter.update(features, z)
            erasers[site] = choose(site, fitter)
        return erasers

    def read(self, site: str, erasers: Erasers, concept: ArrayLike) -> tuple[np.ndarray, ...]:
        """For all real positions at once: their rows' numbers, their features and their labels."""
        batches = self._batches(site, erasers, aligned(concept, site, self.shapes[site]))
        return tuple(map(np.concatenate, zip(*batches, strict=True)))

    def _batches(
        self, site: str, erasers: Erasers, labels: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each real position of a batch: its row's number, its features and its labels."""
        count, erasers = count_rows(self._rows), jax.tree.map(jnp.asarray, dict(erasers))
        for first in range(0, count, self._size):
            batch = take_rows(self._rows, np.arange(first, first + self._size) % count)
            real = self._real[site][first : first + self._size]
            features = np.asarray(self._read(site, erasers, self._params, batch))[: len(real)][real]
            require(
                np.isfinite(features).all(),
                f"the site {site!r} holds NaN or infinity; use weights that have not diverged",
            )
            yield first + np.nonzero(real)[0], features, labels[first : first + self._size][real]


def chosen_shapes(
    apply_fn: ApplyFn, params: ArrayTree, rows: ArrayTree, sites: str | Sequence[str]
) -> dict[str, tuple[int, ...]]:
    """The shapes that these sites would have on all rows, in the order of computation."""
    require(len(sites), "sites is empty; name at least one, as site_shapes lists them")
    # On two sizes of batch, since another axis may happen to equal one.
    two, three = (site_shapes(apply_fn, params, take_rows(rows, np.zeros(n, int))) for n in (2, 3))
    shapes = {}
    for site in matching("site", sites, two):
        shape = two[site]
        require(
            isinstance(shape, tuple) and len(shape) > 1 and three[site] == (3, *shape[1:]),
            f"the site {site!r} is not one array (rows, ..., features); choose another",
        )
        shapes[site] = (count_rows(rows), *shape[1:])
    return shapes


def check_single_visits(
    apply_fn: ApplyFn, params: ArrayTree, rows: ArrayTree, sites: Sequence[str]
) -> None:
    """One eraser cannot suit several depths, as in a loop or a layer that is called again."""
    marks = {site: functools.partial(checkpoint_name, name=site) for site in sites}
    program = jax.make_jaxpr(lambda p, x: with_sites(apply_fn, marks)(p, x)[0])
    visits = collections.Counter(_marks(program(params, take_rows(rows, slice(2))).jaxpr))
    for site in sites:
        require(
            visits[site] <= 1,
            f"the model reaches the site {site!r} more than once, and each visit would need its "
            "own eraser; choose sites outside the repeated layer, or give each depth its own Site",
        )


def _marks(jaxpr: core.Jaxpr) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "name":
            yield eqn.params["name"]
        loops = eqn.primitive.name == "while" or eqn.params.get("length", 1) > 1
        for inner in core.jaxprs_in_params(eqn.params):
            yield from list(_marks(inner)) * (1 + loops)


def aligned(concept: ArrayLike | None, site: str, shape: tuple[int, ...]) -> np.ndarray:
    """A concept's labels at every position of a site; for None, a constant."""
    if concept is None:
        return np.broadcast_to(False, (*shape[:-1], 1))
    labels = as_rows(list(concept) if isinstance(concept, tuple) else concept, "the concept")
    wanted = ", ".join(map(str, [*shape[:-1], "columns"]))
    require(
        isinstance(labels, np.ndarray) and _repeats_to(labels.shape[:-1], shape[:-1]),
        f"the concept has shape {jax.tree.map(np.shape, labels)}, which does not align with the "
        f"site {site!r} of shape {shape}; give it the shape ({wanted}), with classes one-hot"
        + ", and size 1 along positions that share a label"
        * (len(shape) > 2),
    )
    return np.broadcast_to(labels, (*shape[:-1], labels.shape[-1]))


def real_at(real: ArrayLike | None, site: str, shape: tuple[int, ...]) -> np.ndarray:
    """Which of a site's positions count; for None, all."""
    if real is None:
        return np.broadcast_to(True, shape[:-1])
    real = np.asarray(real)
    require(
        real.dtype == bool and _repeats_to(real.shape, shape[:-1]),
        f"real is {real.dtype} of shape {real.shape}, but the site {site!r} needs booleans of "
        f"shape {shape[:-1]}, as tokens != 0 gives",
    )
    return np.broadcast_to(real, shape[:-1])


def _repeats_to(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    same_rows = len(shape) == len(whole) and shape[0] == whole[0]
    return same_rows and all(size in (1, full) for size, full in zip(shape, whole, strict=True))


def _edits(erasers: Erasers) -> dict[str, Edit]:
    return {site: eraser.__call__ for site, eraser in erasers.items()}


def _read(
    apply_fn: ApplyFn, site: str, erasers: Erasers, params: ArrayTree, x: ArrayTree
) -> jax.Array:
    with exactly():
        return with_sites(apply_fn, _edits(erasers), [site])(params, x)[1][site]


_read_shared = compiler.jit(_read, static_argnums=1)
