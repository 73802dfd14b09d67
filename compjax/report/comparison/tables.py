"""The numbers of a comparison, and what a reader must know to trust them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from compjax.errors import listing
from compjax.report.comparison.cells import Cell, Match, Pair, Side
from compjax.report.intervals import Difference, seed_difference
from compjax.runs.data import same_data
from compjax.tasks.directions import higher_is_better

_COLUMNS = ("metric", *Difference._fields, "lost_seeds", "verdict", "selected_on", "note")
_COUNTS = ("ok", "diverged", "unfinished")


def axis_columns(sides: Sequence[Side]) -> dict[str, str]:
    """The axes that vary within any run, each with the name of its column."""
    axes = dict.fromkeys(axis for side in sides for axis in side.axes)
    taken = {"run", *_COLUMNS, *_COUNTS, *(name for side in sides for name in side.scores)}
    return {
        axis: f"grid.scalars.{axis}" if axis in taken else axis
        for axis in axes
        if any(len(side.levels(axis)) > 1 for side in sides)
    }


def cells_table(sides: Sequence[Side], axes: dict[str, str]) -> pd.DataFrame:
    """A row for each cell of each run, with its members' statuses and mean results."""

    def row(side: Side, cell: Cell) -> dict[str, Any]:
        place = {"run": side.name} | {column: cell.value(axis) for axis, column in axes.items()}
        scores = {name: np.array([*side.by_seed(cell, name).values()]) for name in side.scores}
        means = {n: np.nan if np.isnan(x).all() else np.nanmean(x) for n, x in scores.items()}
        return place | side.statuses(cell) | means

    return pd.DataFrame([row(side, cell) for side in sides for cell in side.cells])


def differences_table(matches: Sequence[Match], axes: dict[str, str]) -> pd.DataFrame:
    """A row for each pair of cells and each metric that both have."""
    rows = []
    for match in matches:
        for pair in match.pairs:
            place = [match.other.name, *(pair.values.get(a, pair.other.value(a)) for a in axes)]
            theirs = match.other.measured(pair.other)
            metrics = [name for name in match.first.measured(pair.first) if name in theirs]
            rows += [[*place, *_difference(match, pair, metric)] for metric in metrics]
    return pd.DataFrame(rows, columns=["run", *axes.values(), *_COLUMNS])


def notes(matches: Sequence[Match]) -> list[str]:
    """Sentences on all that is left out, or is less comparable than it looks."""
    sides = [matches[0].first, *(match.other for match in matches)]
    found = [*(n for m in matches for n in _of_match(m)), *(n for s in sides for n in _of_side(s))]
    return list(dict.fromkeys(found))


def _difference(match: Match, pair: Pair, metric: str) -> tuple[Any, ...]:
    cells = (match.first, pair.first), (match.other, pair.other)
    scores = [side.by_seed(cell, metric) for side, cell in cells]
    found, said = seed_difference(scores[0], scores[1]), []
    if found.method and math.isnan(found.low):
        is_single = min(found.first_seeds, found.seeds) == 1
        said.append(f"no interval: {'one seed' if is_single else 'no spread over seeds'}")
    lost, alone = 0, -found.first_seeds - found.seeds
    for (side, cell), own in zip(cells, scores, strict=True):
        left, finite = side.statuses(cell), sum(map(math.isfinite, own.values()))
        left["not finite"] = left.pop("ok") - finite
        lost, alone = lost + left["diverged"] + left["not finite"], alone + finite
        said += [f"{count} {why} in {side.name}" for why, count in left.items() if count]
    if alone:
        said.append(f"{alone} with no partner")
    if selected_on := any(cell.selected_on(metric) for _, cell in cells):
        said.append("not held out")
    if _has_other_data(pair):
        said.append("other data")
    verdict = _verdict(found, lost, metric.removeprefix(f"{pair.first.split_of(metric)}_"))
    return metric, *found, lost, verdict, selected_on, "; ".join(said)


def _verdict(found: Difference, lost: int, kind: str) -> str:
    if math.isnan(found.low):
        return ""
    if lost or found.low <= 0 <= found.high:  # The survivors do not stand for all seeds.
        return "unclear"
    is_higher, wanted = found.low > 0, higher_is_better(kind)
    if wanted is None:
        return "higher" if is_higher else "lower"
    return "better" if is_higher == wanted else "worse"


def _has_other_data(pair: Pair) -> bool:
    return not same_data(pair.first.group.task, pair.other.group.task)


def _of_match(match: Match) -> Iterator[str]:
    first, other, pairs, crossed = match
    both = f"{first.name} and {other.name}"
    if first.path == other.path:
        yield f"{both} are the same folder."
    if not pairs:
        yield f"{both} share no cell, so there are no differences. Give both the same grid values."
        return
    for side, rest, paired in (
        (first, other, {pair.first for pair in pairs}),
        (other, first, {pair.other for pair in pairs}),
    ):
        if own := [f"{axis} = {side.levels(axis)[0]}" for axis in crossed if crossed[axis] is side]:
            only = f"{side.name} has only {' and '.join(own)}"
            yield f"{only}, which is set against each value in {rest.name}."
        if alone := len(side.cells) - len(paired):
            yield f"{rest.name} has no match for {alone} of {side.name}'s {len(side.cells)} cells."
        if names := [name for name in side.scores if name not in rest.scores]:
            yield f"{rest.name} lacks metrics that {side.name} has: {listing(names)}."
    if any(map(_has_other_data, pairs)):
        yield f"{both} have different data, so their scores may not be on the same rows."
    if any(min(len(pair.first.members), len(pair.other.members)) == 1 for pair in pairs):
        yield "A cell with one seed gives no interval. Add seeds to tell a difference from chance."


def _of_side(side: Side) -> Iterator[str]:
    status = side.results.status
    if count := (status == "diverged").sum():
        yield (
            f"In {side.name}, {count} of {len(status)} members diverged and have no results. "
            "A mean over the rest of a cell may flatter it, so that cell has no clear verdict."
        )
    if count := (~status.isin(["ok", "diverged"])).sum():
        yield f"In {side.name}, {count} of {len(status)} members are unfinished, with no results."
    for group in side.manifest.groups:
        if chosen := group.task.get("selection"):
            yield (
                f"{side.name} chose each member's step by {chosen['metric']}, so its scores on "
                "that split are not held out."
            )
