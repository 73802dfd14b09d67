"""The time and memory of `compjax audit` as a command, from its start to its exit."""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.benchmarks.measure import hardware, spread, timed_command


def _tables(folder: Path, rows: int, columns: int) -> list[str]:
    rng, paths = np.random.default_rng(0), []
    for size in (rows, rows // 10):
        table = pd.DataFrame(rng.integers(100, size=(size, columns))).add_prefix("c")
        paths.append(str(folder / f"{rows}_{columns}_{size}.csv"))
        table.assign(y=table.sum(axis=1)).to_csv(paths[-1], index=False)
    return [*paths, "--target=y"]


def main() -> None:
    """Prints the table of `docs/exposure.md`. COGS needs `COMPJAX_DATA`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(f"{hardware()}. Median (range) of {args.rounds} runs.\n")
    print("| Split | Seconds | Peak memory, GB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            f"{rows:,} + {rows // 10:,} rows × {columns} columns": _tables(
                Path(folder), rows, columns
            )
            for rows, columns in ((100, 6), (100_000, 6), (1_000_000, 6), (10_000, 100))
        }
        if data := os.environ.get("COMPJAX_DATA"):
            jobs["COGS, train against gen"] = [f"{data}/cogs/{n}.tsv" for n in ("train", "gen")]
        for name, arguments in jobs.items():
            seconds, peaks = zip(
                *(timed_command("audit", *arguments) for _ in range(args.rounds)), strict=True
            )
            print(f"| {name} | {spread(seconds, 1)} | {spread(peaks, 2)} |")


if __name__ == "__main__":
    main()
