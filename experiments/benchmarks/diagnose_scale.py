"""The time and memory of `compjax diagnose` as a command, on 8,000 training and 2,000 test rows."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.benchmarks.measure import COMMAND_ROUNDS, Job, timed_command

_ROWS, _TRAINING_ROWS = 10_000, 8000
# Columns, the values of each, and the classes; 0 for a number.
_TABLES = [(6, 10, 0), (6, 10, 5), (20, 10, 2)]


def _write(folder: Path, columns: int, values: int, classes: int) -> list[str]:
    """A noisy sum of each value's own effect, and of one pair's."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.integers(values, size=(2 * _ROWS, columns))).drop_duplicates()
    table = table[:_ROWS]
    y = sum(generator.normal(size=values)[table[column]] for column in table)
    y += 0.3 * generator.normal(size=(values, values))[table[0], table[1]]
    y += 0.1 * generator.normal(size=_ROWS)
    table = table.add_prefix("c").assign(
        y=pd.qcut(y, classes, [*"abcde"][:classes]) if classes else y
    )
    paths = [str(folder / name) for name in ("train.csv", "test.csv")]
    for path, rows in zip(paths, (table[:_TRAINING_ROWS], table[_TRAINING_ROWS:]), strict=True):
        rows.to_csv(path, index=False)
    return paths


def jobs(rounds: int = COMMAND_ROUNDS) -> Iterator[Job]:
    """The table of `docs/diagnose.md`."""
    for columns, values, classes in _TABLES:
        with tempfile.TemporaryDirectory() as folder:
            command = "diagnose", *_write(Path(folder), columns, values, classes), "--target=y"
            found = [
                timed_command(*command, "--quiet", f"--out={folder}/{i}") for i in range(rounds)
            ]
        target = f"{classes} classes" if classes else "a number"
        yield Job(f"{columns} columns × {values} values, for {target}", found)
