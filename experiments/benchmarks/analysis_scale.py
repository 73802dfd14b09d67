"""`compjax analyze` on the `anchor` preset and on ten times its members, from start to exit.

Training is cut short, since the work of an analysis depends only on how many checkpoints there are.
"""

import tempfile
from collections.abc import Iterator

from experiments.benchmarks.measure import COMMAND_ROUNDS, Job, timed_command


def jobs(rounds: int = COMMAND_ROUNDS) -> Iterator[Job]:
    """The table of `docs/analysis.md`."""
    for seeds in (3, 30):
        settings = {
            "grid.seed": ",".join(map(str, range(seeds))),
            "train.steps": 150,
            "train.checkpoint_every": 50,
        }
        flags = [f"--config.{path}={value}" for path, value in settings.items()]
        with tempfile.TemporaryDirectory() as folder:
            timed_command("sweep", "anchor", f"--out={folder}", "--quiet", *flags)
            found = [timed_command("analyze", folder, "--quiet") for _ in range(rounds)]
        yield Job(f"{6 * seeds} members", found)
