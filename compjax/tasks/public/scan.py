"""SCAN (Lake and Baroni, 2018): commands and the actions that they ask for."""

from typing import Literal

from compjax.errors import require
from compjax.tables.sequences import Line, by_number, read_scan
from compjax.tasks.public.files import PublicFile
from compjax.tasks.public.holdout import hold_out, subset
from compjax.tasks.sequences import lines_task
from compjax.tasks.task import Task

_URL = "https://raw.githubusercontent.com/brendenlake/SCAN"
_FOLDERS = {
    "simple": "c4b756c/simple_split",
    "length": "c4b756c/length_split",
    "addprim_jump": "c4b756c/add_prim_split",
    "mcd1": "9da9c8a/mcd_split",
    "mcd2": "9da9c8a/mcd_split",
}
_SHA256 = {
    "train_simple": "941bb8a088c5f53ceff12fde902dc008933cf0c4203cc672c47b5f79d73262dd",
    "test_simple": "1fe1c8f5a19d0dc40e41bab94278f45f66f3dc415a978bd29855a23440610fc6",
    "train_length": "b034212dc7cf87ce62f3a067dd6ad49c4d5cd18d51d615d13825516bcb1ebbc2",
    "test_length": "0760752ed34a75116ae11dcc1ee17526b7500060da1366540730fa24894d7db3",
    "train_addprim_jump": "e3c78485692e028eed4205e1b8b3fd0e785ef2c12d45b5b89204dadf5b239e23",
    "test_addprim_jump": "8147ae2651422c701162e174d9d66158daa57858a26b30317ac61797118ac7a5",
    "train_mcd1": "ed923d807d0d5892b58728f57872e935029368c03fc21b6748b41b7e1e20edfe",
    "test_mcd1": "3f447ddb0154f72ea8149d33ff18e3ccd16f639842d86936eb73d214e2b18deb",
    "train_mcd2": "7e771bd0f8abe0867ededffba39136ead7a73259149952af65d66c106e2b2602",
    "test_mcd2": "d11596d89367d6e827659a1e69abc377dd67cbf5622f7c949807b4d4120ccfed",
}


def scan_task(
    *,
    split: Literal[
        "simple", "length", "addprim_jump", "addprim_turn_left", "mcd1", "mcd2"
    ] = "simple",
    train_rows: int | None = None,
    validation_rows: int = 500,
    test: bool = True,
    decode: bool = True,
    data: str | None = None,
) -> Task:
    """One of SCAN's splits, as `train`, `validation` and `test`. Row ids are line numbers.

    Args:
        split: `simple` is random, `length` tests longer outputs, and `addprim_jump` shows `jump`
            only alone. So does `addprim_turn_left` for `turn left`, in a tenth of the training
            rows; it is made from the files of `simple`, whose lines are numbered on end.
            `mcd1` and `mcd2` test combinations that training lacks (Keysers et al., 2020).
        train_rows: Train on a fixed random subset of this size.
        validation_rows: Training rows set aside, among those that do not repeat; 0 for none.
        test: False leaves `test` out, for tuning.
        decode: See `translation_task`.
        data: A folder of your own with `tasks_train_SPLIT.txt` and `tasks_test_SPLIT.txt`.

    Raises:
        InputError: If a file is missing or damaged, or a row is malformed.
    """
    if split == "addprim_turn_left":
        train, held_out = _without("turn left", data)
    else:
        train, held_out = _read("train", split, data), _read("test", split, data) if test else {}
    splits = hold_out(train, validation_rows) | ({"test": held_out} if test else {})
    splits["train"] = subset(splits["train"], train_rows)
    return lines_task(splits, decode=decode, name="scan")


def _without(primitive: str, data: str | None) -> tuple[dict[int, Line], dict[int, Line]]:
    """The commands that lack a primitive, then its repeats alone; and the others that have it."""
    pairs = [pair for part in ("train", "test") for pair in _read(part, "simple", data).values()]
    commands = {i: " ".join(pair.source) for i, pair in enumerate(pairs, 1)}
    train = {i: pairs[i - 1] for i, text in commands.items() if primitive not in text}
    test = {i: pairs[i - 1] for i, text in commands.items() if i not in train and text != primitive}
    alone = [pairs[i - 1] for i, text in commands.items() if text == primitive][:1]
    require(
        alone and test,
        f"SCAN's simple files must show {primitive!r} alone and in longer commands; add such rows",
    )
    return train | dict(enumerate(alone * max(1, len(train) // 9), len(pairs) + 1)), test


def _read(part: str, split: str, data: str | None) -> dict[int, Line]:
    name = f"tasks_{part}_{split}.txt"
    file = PublicFile(
        f"scan/{name}", f"{_URL}/{_FOLDERS[split]}/{name}", _SHA256[f"{part}_{split}"]
    )
    return by_number(read_scan(file.locate(data)))
