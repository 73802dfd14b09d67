"""Cells as pictures: an image for each slot's item, laid on one canvas."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from compjax.errors import require
from compjax.tasks.public.images import CLASSES, ImageSet

_SHIFT = 4  # Pixels, at most, in augmentation.


def draw_rows(
    source: ImageSet,
    folder: str | None,
    cells: Mapping[str, np.ndarray],
    pool: int | None,
    seed: int,
) -> tuple[dict[str, np.ndarray], list[str]]:
    """For each split's `(N, C)` cells, `(N, C, H, W, channels)` bytes; and notes on the data."""
    items = np.concatenate(list(cells.values())).max(axis=0) + 1
    require(
        items.max() <= CLASSES,
        f"a slot has {items.max()} items, but {source.name} only {CLASSES} classes; use fewer",
    )
    train, test = source.read(folder)
    available = min((train.labels == label).sum() for label in range(items.max()))
    size = min(source.pool, available) if pool is None else pool
    require(
        1 <= size <= available,
        f"task.pool must be from 1 to {available}, the training images of the rarest class",
    )
    require(
        np.isin(range(items.max()), test.labels).all(),
        f"the test images of {source.name} lack a class; get a whole copy",
    )

    rng = np.random.default_rng(seed)
    picks = {name: np.empty(rows.shape, int) for name, rows in cells.items()}
    for slot, count in enumerate(items):
        for item, label in enumerate(rng.permutation(count)):
            pooled = rng.choice(np.flatnonzero(train.labels == label), size, replace=False)
            for name, rows in cells.items():
                among = pooled if name == "train" else np.flatnonzero(test.labels == label)
                where = rows[:, slot] == item
                picks[name][where, slot] = rng.choice(among, where.sum())
    images = {name: (train if name == "train" else test).images[p] for name, p in picks.items()}
    note = f"This copy of {source.name} allows pools of {size} images; the paper has {source.pool}."
    return images, [note] if pool is None and size < source.pool else []


@dataclasses.dataclass(frozen=True)
class Canvas:
    """How the slots' images become one input."""

    source: ImageSet
    distance: int
    augment: bool

    def paint(self, rows: ArrayLike, key: jax.Array | None = None) -> jax.Array:
        """`(B, C, H, W, channels)` bytes as standardised `(B, H, W + (C - 1) * distance, ...)`.

        With a `key`, they are augmented first, if that is on.
        """
        images = jnp.asarray(rows)
        if key is not None and self.augment:
            images = _shifted_and_mirrored(images, key)
        mean, std = (np.reshape(v, (1, 1, 1, 1, -1)) for v in (self.source.mean, self.source.std))
        images = (images / 255 - mean) / std
        last = images.shape[1] - 1
        margins = [(self.distance * c, self.distance * (last - c)) for c in range(last + 1)]
        slots = [
            jnp.pad(images[:, c], [(0, 0), (0, 0), margin, (0, 0)], mode="edge")
            for c, margin in enumerate(margins)
        ]
        return jnp.concatenate(slots, axis=-1)


def _shifted_and_mirrored(images: jax.Array, key: jax.Array) -> jax.Array:
    def one(image: jax.Array, corner: jax.Array, mirror: jax.Array) -> jax.Array:
        padded = jnp.pad(image, [(_SHIFT, _SHIFT), (_SHIFT, _SHIFT), (0, 0)])
        crop = jax.lax.dynamic_slice(padded, (*corner, 0), image.shape)
        return jnp.where(mirror, crop[:, ::-1], crop)

    corner_key, mirror_key = jax.random.split(key)
    corners = jax.random.randint(corner_key, (*images.shape[:2], 2), 0, 2 * _SHIFT + 1)
    mirrors = jax.random.bernoulli(mirror_key, shape=images.shape[:2])
    return jax.vmap(jax.vmap(one))(images, corners, mirrors)
