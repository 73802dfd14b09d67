"""Sums written in digits, with a square of the terms held out (arXiv 2501.08537)."""

import numpy as np

from compjax.errors import require
from compjax.tasks.phases import Phases
from compjax.tasks.task import Task
from compjax.tasks.translation import Pair, translation_task


def sums_task(
    *,
    digits: int = 2,
    train_rows: int = 4000,
    test_rows: int = 1000,
    seed: int = 0,
    decode: bool = True,
) -> Task:
    """From `07+35` to `042`. `ood` has both terms from 40% to 60% of their range.

    No sum occurs twice, so those of `id` are unseen too.

    Args:
        digits: Of each term, up to 3.
        train_rows: Size of `train`.
        test_rows: Size of `id`; and of `ood`, if it has so many sums.
        seed: Of the data, which all members share.
        decode: See `translation_task`.

    Raises:
        InputError: If an option is out of range, or there are not so many sums.
    """
    require(1 <= digits <= 3, f"task.digits must be 1, 2 or 3, not {digits}")
    require(seed >= 0, f"task.seed must not be negative, but is {seed}")
    limit = 10**digits
    pairs = np.random.default_rng(seed).permutation(np.indices((limit, limit)).reshape(2, -1).T)
    in_hole = (abs(pairs - limit // 2) <= limit // 10).all(axis=1)
    outside = pairs[~in_hole]
    require(
        min(train_rows, test_rows) >= 1 and train_rows + test_rows <= len(outside),
        f"task.train_rows and task.test_rows must be at least 1, and together at most "
        f"{len(outside):,} for task.digits={digits}",
    )
    splits = {
        "train": outside[test_rows:][:train_rows],
        "id": outside[:test_rows],
        "ood": pairs[in_hole][:test_rows],
    }

    def written(a: int, b: int) -> Pair:
        return Pair(list(f"{a:0{digits}}+{b:0{digits}}"), list(f"{a + b:0{digits + 1}}"))

    return translation_task(
        {name: [written(a, b) for a, b in rows] for name, rows in splits.items()},
        decode=decode,
        headline="ood_accuracy",
        phases=Phases(),
        name="sums",
    )
