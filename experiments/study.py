"""What every study shares: its parts, its scales and its command line."""

import argparse
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import matplotlib as mpl
import pandas as pd
from matplotlib.figure import Figure
from ml_collections import ConfigDict

import compjax
from compjax.cli.status import exit_status
from compjax.errors import require
from compjax.presets.defaults import as_config
from compjax.presets.fields import to_fields, with_values
from compjax.report import style
from compjax.runs.files import write_file
from compjax.sweep.spec import Choice, ModelSource, TaskSource
from compjax.tables.write import to_csv
from experiments.evidence import Claim

Scale = Literal["smoke", "cpu", "paper"]
Runs = Mapping[str, compjax.Run]
Changes = dict[str, Any]

ROOT = Path(__file__).parent
NOT_RUN = "not run at this scale"
# Only the first and the last weights are kept.
LEAN = {"train.checkpoint_every": 10**9, "checkpoint.weights_only": True}


class Sweep(NamedTuple):
    """A config, with the study's own task or model as `run_sweep` takes them."""

    config: ConfigDict
    task: TaskSource | None = None
    model: ModelSource | None = None


def results(runs: Runs, scale: Scale) -> pd.DataFrame:
    """A row for each member: its `run`, its place in the grid and its accuracies."""
    kept = r"^(seed|gamma|weight_decay|learning_rate|phase|\w+\.[\w.]+|\w*accuracy\w*)$"
    tables = {name: run.results.filter(regex=kept) for name, run in runs.items()}
    return pd.concat(tables, names=["run", None]).reset_index(0).reset_index(drop=True)


@dataclasses.dataclass(frozen=True)
class Part:
    """A piece of a study that can run alone. It trains, makes a table, and judges that table.

    Attributes:
        sweeps: For a scale and the study's folder, the configs by the names of their run folders.
        claims: From the table alone, so that a verdict can be checked without training.
        figures: Likewise; each is saved under its name.
        measure: Makes the table from the finished runs, by the same names. It is saved under the
            part's name, and made again only if the runs have changed.
        pictures: Figures that need the runs themselves.
        work: In place of `measure`, for a part whose own calls fill folders within the study's:
            from the scale and that folder, the table. It is called only if there is none yet.
        prepare: Raises now if the part could not run later, as when a model cannot be fetched.
        scales: Those at which it runs.
    """

    sweeps: Callable[[Scale, Path], Mapping[str, ConfigDict | Sweep]]
    claims: Callable[[pd.DataFrame], Iterable[Claim]]
    figures: Callable[[pd.DataFrame], Mapping[str, Figure]] = lambda table: {}
    measure: Callable[[Runs, Scale], pd.DataFrame] = results
    pictures: Callable[[Runs], Mapping[str, Figure]] = lambda runs: {}
    work: Callable[[Scale, Path], pd.DataFrame] | None = None
    prepare: Callable[[Scale], object] = lambda scale: None
    scales: tuple[Scale, ...] = get_args(Scale)

    def planned(self, scale: Scale, out: Path) -> dict[str, Sweep]:
        """The `sweeps`, each as a `Sweep`."""
        found = self.sweeps(scale, out).items()
        return {name: s if isinstance(s, Sweep) else Sweep(s) for name, s in found}


def no_sweeps(scale: Scale, out: Path) -> Mapping[str, ConfigDict]:
    """For a part that trains nothing, or only in its `work`."""
    return {}


def configure(preset: str | None, *changes: Mapping[str, Any]) -> ConfigDict:
    """A preset, or the defaults, with dotted paths set; later changes win."""
    return as_config(functools.reduce(with_values, changes, to_fields(compjax.get_config(preset))))


def with_problem(config: ConfigDict, **problem: object) -> ConfigDict:
    """With a section `problem`, which the part's own task or model reads."""
    return as_config(to_fields(config) | {"problem": problem})


def seeds(scale: Scale, count: int = 5, first: int = 0) -> Changes:
    """So many seeds; at `smoke` scale, two."""
    return {"grid.seed": tuple(range(first, first + (2 if scale == "smoke" else count)))}


def task_of(config: ConfigDict) -> compjax.Task:
    """The built-in task that a config names."""
    return Choice.of(config.task).task()


def read_table(folder: Path, part: str) -> pd.DataFrame:
    """A part's table, from a study's folder or from its kept `results`."""
    return pd.read_csv(folder / f"{part}.csv", low_memory=False)  # Or a column may mix 2 and "2".


def judge(name: str, part: Part, table: pd.DataFrame | None) -> pd.DataFrame:
    """The part's rows of `claims.csv`. Without a table, one row says that it has not run."""
    words = {True: "reproduced", False: "not reproduced", None: "inconclusive"}
    claims = [Claim(f"The claims of the part {name}")] if table is None else part.claims(table)
    rows = [(c.claim, c.measured, words[c.holds] if c.measured else NOT_RUN, name) for c in claims]
    return pd.DataFrame(rows, columns=["claim", "measured", "verdict", "part"])


def main(name: str, parts: Mapping[str, Part], argv: Sequence[str] | None = None) -> int:
    """Runs a study's command line, and returns the exit status."""
    parser = argparse.ArgumentParser(
        prog=f"python -m experiments.{name}",
        description="Trains the study's sweeps, then writes claims.csv and the figures. "
        "The same command again resumes.",
    )
    parser.add_argument("--scale", choices=get_args(Scale), required=True)
    parser.add_argument("--out", metavar="DIR", type=Path, required=True)
    parser.add_argument("--part", choices=parts, action="append", help="only this; may repeat")
    parser.add_argument(
        "--keep", action="store_true", help="copy the tables and figures beside the study's page"
    )
    args = parser.parse_args(argv)

    def run() -> None:
        require(args.scale == "cpu" or not args.keep, "--keep is for the cpu scale only")
        chosen = args.part or [n for n, part in parts.items() if args.scale in part.scales]
        _train({n: parts[n] for n in chosen}, args.scale, args.out)
        _report(parts, chosen, args.scale, args.out)
        if args.keep:
            _keep(ROOT / name, chosen, args.out)

    return exit_status(run)


def _train(parts: Mapping[str, Part], scale: Scale, out: Path) -> None:
    compjax.use_all_cores()
    for name, part in parts.items():
        require(scale in part.scales, f"the part {name} has no {scale} scale")
        part.prepare(scale)
    _hold_to_scale(out, scale)
    sweeps = {name: s for part in parts.values() for name, s in part.planned(scale, out).items()}
    # A missing file should stop the study now, and not after the parts before its own.
    for config in (sweep.config for sweep in sweeps.values() if sweep.task is None):
        task_of(config)
    for name, (config, task, model) in sweeps.items():
        compjax.run_sweep(config, out / name, task=task, model=model, report=False)


def _report(parts: Mapping[str, Part], chosen: Sequence[str], scale: Scale, out: Path) -> None:
    judged = []
    for name, part in parts.items():
        # Parts that ran before keep their rows, since all are computed from the folders.
        runs = _finished(out, part.planned(scale, out)) if scale in part.scales else None
        file, table = out / f"{name}.csv", None
        if runs is not None and name in chosen and not _is_current(file, runs):
            print(f"Measuring {name}.", file=sys.stderr)
            made = part.work(scale, out) if part.work else part.measure(runs, scale)
            write_file(file, to_csv(made.map(_rounded)))
        if runs is not None and _is_current(file, runs):
            table = read_table(out, name)
            with mpl.rc_context(style.RC):
                drawn = {**part.figures(table), **part.pictures(runs)} if name in chosen else {}
                for title, figure in drawn.items():
                    write_file(out / f"{title}.png", style.render(figure, dpi=140))
        judged.append(judge(name, part, table))
    claims = pd.concat(judged)
    if scale == "smoke":  # It shows that the code works, and nothing about a claim.
        claims["verdict"] = NOT_RUN
    write_file(out / "claims.csv", to_csv(claims))
    for row in claims[claims.part.isin(chosen)].itertuples():
        print(f"{row.verdict}: {row.claim}\n    {row.measured}")
    print(f"Claims: {out / 'claims.csv'}")


def _rounded(cell: object) -> object:
    """Five digits keep a table small enough to commit."""
    return float(f"{cell:.5g}") if isinstance(cell, float) else cell


def _keep(home: Path, parts: Sequence[str], out: Path) -> None:
    for part in parts:
        write_file(home / "results" / f"{part}.csv", (out / f"{part}.csv").read_bytes())
    page = (home / "README.md").read_text()
    for figure in (path for path in out.glob("*.png") if f'"images/{path.name}"' in page):
        write_file(home / "images" / figure.name, figure.read_bytes())
    print(f"Kept in {home}. Run `make docs` to renew the tables of claims.")


def _hold_to_scale(out: Path, scale: Scale) -> None:
    """One folder holds one scale, or a claim could be judged on another's runs."""
    mark = out / "scale.txt"
    if not mark.is_file():
        usable = not out.exists() or (out.is_dir() and not any(out.iterdir()))
        require(usable, f"{out} is not an empty folder or a study's; choose another --out")
        write_file(mark, f"{scale}\n")
    found = mark.read_text().strip()
    require(found == scale, f"{out} holds the {found} scale; choose another --out for {scale}")


def _finished(out: Path, sweeps: Mapping[str, Sweep]) -> Runs | None:
    if not all((out / name / "manifest.json").is_file() for name in sweeps):
        return None
    runs = {n: compjax.load_run(out / n, task=s.task, model=s.model) for n, s in sweeps.items()}
    done = all(run.results.status.isin(["ok", "diverged"]).all() for run in runs.values())
    return runs if done else None


def _is_current(file: Path, runs: Runs) -> bool:
    """Whether it was written since the runs last trained."""
    blocks = (path for run in runs.values() for path in run.path.glob("blocks/*.json"))
    return file.is_file() and all(p.stat().st_mtime <= file.stat().st_mtime for p in blocks)
