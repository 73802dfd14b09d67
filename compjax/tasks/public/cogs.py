"""COGS (Kim and Linzen, 2020): sentences and their meanings, as tags or as sequences."""

import numpy as np

from compjax.tables.lines import at_row
from compjax.tables.sequences import Line, by_number, read_cogs
from compjax.tasks.cases import case_groups
from compjax.tasks.public.files import PublicFile
from compjax.tasks.public.holdout import listed, subset
from compjax.tasks.public.logical_forms import tag_sentence
from compjax.tasks.sequences import lines_task
from compjax.tasks.tagging import Tagged, tagging_task
from compjax.tasks.task import Task

_URL = "https://raw.githubusercontent.com/najoungkim/COGS/165a7b6/data"
_SHA256 = {
    "train": "220b3804b562c0156ee986eff1bdd15c27e52142549362a64f57baf86e304c78",
    "dev": "ab66388a309c7ac1ad210c781a6a0ce12281a9ef24619a12422a752cef61bc21",
    "test": "68f8e51e9f6d9cd22d64efe68dd21d7ea5ba327e9a2359481030161aea757035",
    "gen": "d013d9eee0bafc153f8decc85f42814ac97260f84964d980e1e2b84577b82361",
}


def cogs_tags_task(
    *, train_rows: int | None = None, test: bool = True, data: str | None = None
) -> Task:
    """COGS as graph labelling. A sentence is right if all five tags of every token are.

    The splits are `train`, `dev`, `test` and `gen`. Besides `gen_accuracy` there are
    `gen_accuracy_lexical`, `gen_accuracy_structural` and `gen_accuracy_CASE`. A case that is not
    one of COGS or SLOG counts as neither lexical nor structural.

    Args:
        train_rows: Train on a fixed random subset of this size. It keeps the primitives and the
            exposure examples, on which `gen` depends.
        test: False leaves `test` and `gen` out, for tuning.
        data: A folder of your own with `train.tsv` and the others.

    Raises:
        InputError: If a file is missing or damaged, or a row is malformed or cannot be tagged.
    """
    splits = read_splits(test, data, train_rows)
    rows, fields = listed(splits)
    numbers, groups = case_groups(row.case for row in rows.get("gen", ()))

    def tagged(row: Line, split: str) -> Tagged:
        with at_row(row.file, row.number):
            sentence = tag_sentence(
                row.source, " ".join(row.target), primitive=row.case == "primitive"
            )
        return sentence._replace(case=numbers[row.case] if split == "gen" else -1)

    sentences = {split: [tagged(row, split) for row in lines] for split, lines in rows.items()}
    return tagging_task(sentences, groups, name="cogs_tags", components=_cases(splits), **fields)


def cogs_task(
    *,
    train_rows: int | None = None,
    test: bool = True,
    decode: bool = True,
    data: str | None = None,
) -> Task:
    """COGS from sentence to logical form, with the splits and cases of `cogs_tags_task`.

    Args:
        train_rows: See `cogs_tags_task`.
        test: False leaves `test` and `gen` out, for tuning.
        decode: See `translation_task`.
        data: A folder of your own with `train.tsv` and the others.

    Raises:
        InputError: If a file is missing or damaged, or a row is malformed.
    """
    splits = read_splits(test, data, train_rows)
    return lines_task(splits, ["gen"], decode=decode, name="cogs", components=_cases(splits))


def read_splits(test: bool, data: str | None, train_rows: int | None) -> dict[str, dict[int, Line]]:
    """The published rows by split and number, under the options of `cogs_task`."""
    splits: dict[str, list[Line]] = {}
    for split in _SHA256 if test else ("train", "dev"):
        path = PublicFile(f"cogs/{split}.tsv", f"{_URL}/{split}.tsv", _SHA256[split]).locate(data)
        splits[split] = read_cogs(path)
    train = dict(enumerate(splits["train"]))
    special = [i for i, row in train.items() if row.case != "in_distribution"]
    splits["train"] = list(subset(train, train_rows, special).values())
    return {split: by_number(rows) for split, rows in splits.items()}


def _cases(splits: dict[str, dict[int, Line]]) -> dict[str, dict[str, np.ndarray]]:
    return {s: {"case": np.array([r.case for r in rows.values()])} for s, rows in splits.items()}
