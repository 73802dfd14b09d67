"""Every command's arguments and help."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from compjax._version import __version__
from compjax.errors import InputError

_EXAMPLES = """\
examples:
  compjax diagnose train.csv test.csv --target y
                                        will a network generalise on this split, and if not, why?
  compjax sweep anchor                  train 18 small Transformers, draw their phase diagram
  compjax sweep my_config.py            the same for your own model and data
  compjax presets anchor                print every field of a preset
  compjax report runs/anchor            redraw a run's report, even while it trains
  compjax analyze runs/anchor           add what its members learned: ranks, neurons, probes
  compjax audit train.csv test.csv --target y
                                        what a training set shows of each test row
  compjax predict train.csv test.csv --target y
                                        what kernel theory expects of a split, without training
  compjax prime texts.csv               which texts would spill a keyword in a language model
  compjax retrieve cranfield            an encoder's nDCG@10, and what tuning for structure costs

exit status: 0 done, 2 a mistake in the input, 1 a fault, 130 or 143 stopped by a signal"""

_DIAGNOSE_EXAMPLES = """\
Tables are CSV, TSV, JSON Lines, Parquet or xlsx. Every column but the target is a component, and
its values are labels. TEST may lack the target. Run the same command again to resume.

examples:
  compjax diagnose examples/menu_train.csv examples/menu_test.csv --target price
  compjax diagnose 'data.xlsx#train' 'data.xlsx#test' --target grade --classes --ignore id
  compjax diagnose train.csv test.csv --target y --config.train.steps=10000"""

_SWEEP_EXAMPLES = """\
Set any config field with --config.PATH=VALUE; `compjax presets NAME` lists them.
Run the same command again to resume, or with more values to grow the grid.

examples:
  compjax sweep anchor
  compjax sweep anchor --out runs/wide --config.grid.gamma=0.3,0.8 --config.train.steps=500
  compjax sweep anchor --out runs/depth --config.grid.axes.model.depth=1,2
  compjax sweep my_config.py            defines get_config(), and may define get_task(config)
                                        and get_model(config, task)"""

_ANALYZE_EXAMPLES = """\
It writes analysis.csv and adds to report.html; checkpoints and results stay as they are.

examples:
  compjax analyze runs/anchor
  compjax analyze runs/anchor --members 0,17 --steps last --sites 'block_*/output'
  compjax analyze runs/mine --config my_config.py      for your own model or task
  compjax analyze /read/only/run --out analysis"""

_AUDIT_EXAMPLES = """\
In a table every column but the target is a component. Files of SCAN and COGS are read as published.
Given a run, it audits the run's own task and adds accuracy against exposure to its report.

examples:
  compjax audit examples/addition_train.csv examples/addition_test.csv --target sum
  compjax audit train.tsv gen.tsv --predictions answers.txt --report audit.html
  compjax audit train.csv test.csv --text question --out queries.csv
  compjax audit runs/anchor"""

_PREDICT_EXAMPLES = """\
Every column but the target is a component, and its values are labels. TEST may lack the target.

examples:
  compjax predict examples/addition_train.csv examples/addition_test.csv --target sum
  compjax predict train.csv test.csv --target y --salience 0.4,0.2 --json"""

_PRIME_EXAMPLES = """\
TEXTS has the columns text and keyword, and for --train a theme: colour, food, job, place, or one of
your --prefixes. Without it, 60 built-in texts. It needs: pip install 'compjax[pretrained]'

examples:
  compjax prime texts.csv                              the predicted risk, without training
  compjax prime texts.csv --train runs/mine --exposures 10 --topk 0.08
  compjax prime --model openai-community/gpt2 --train runs/gpt2 --config.grid.seed=0,1,2"""

_RETRIEVE_EXAMPLES = """\
COLLECTION is a folder in the BEIR layout, or cranfield. It needs: pip install 'compjax[pretrained]'

examples:
  compjax retrieve cranfield --maxsim                  the encoder as it is, beside BM25
  compjax retrieve beir/scifact --train runs/mine      tuned with each share of structural negatives
  compjax retrieve cranfield --train runs/two --layers 2 --config.grid.scalars.share=0,1"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def make_parser() -> argparse.ArgumentParser:
    """A mistake in the arguments raises `InputError`."""
    raw = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        prog="compjax",
        description="Will a model handle combinations it has not seen, and if not, why?",
        epilog=_EXAMPLES,
        formatter_class=raw,
    )
    parser.add_argument("--version", action="version", version=f"compjax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=epilog,
            formatter_class=raw,
            allow_abbrev=False,
        )

    diagnose = command("diagnose", "from two tables to a verdict and a report", _DIAGNOSE_EXAMPLES)
    diagnose.add_argument("train", metavar="TRAIN", help="a table with a header")
    diagnose.add_argument("test", metavar="TEST", help="another, with the same components")
    diagnose.add_argument("--target", metavar="COL", required=True, help="the column to predict")
    diagnose.add_argument(
        "--out", metavar="DIR", help="a run folder (default: runs/TEST_diagnosis)"
    )
    diagnose.add_argument("--classes", action="store_true", help="the target's numbers are names")
    _column_options(diagnose)
    diagnose.add_argument("--json", action="store_true", help="print one JSON object instead")
    diagnose.add_argument("--quiet", action="store_true", help="show no progress")

    sweep = command(
        "sweep", "train a seed × γ × λ grid and draw its phase diagram", _SWEEP_EXAMPLES
    )
    sweep.add_argument("config", metavar="CONFIG", help="a preset's name, or a Python file")
    sweep.add_argument("--out", metavar="DIR", help="the run folder (default: runs/CONFIG)")
    sweep.add_argument("--quiet", action="store_true", help="show no progress")
    hosts = sweep.add_argument_group("many hosts", "Run it on each; they must share DIR.")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--num-processes", type=int, metavar="N", help="how many there are")
    hosts.add_argument("--process-id", type=int, metavar="K", help="this one's, from 0 to N - 1")
    hosts.add_argument(
        "--detect-cluster",
        action="store_true",
        help="instead, let JAX find them under Slurm or on a TPU pod; it may contact a cloud's "
        "metadata service",
    )

    report = command("report", "write a run's report.html and phase diagram")
    report.add_argument("run_dir", metavar="RUN_DIR", help="the folder of a sweep")

    analyze = command("analyze", "measure what a run's members learned", _ANALYZE_EXAMPLES)
    analyze.add_argument("run_dir", metavar="RUN_DIR", help="the folder of a sweep")
    analyze.add_argument("--config", metavar="FILE", help="the file with your own model or task")
    analyze.add_argument("--out", metavar="DIR", help="where to write (default: RUN_DIR)")
    for flag, kind, metavar, text in [
        ("--members", _ids, "0,1,...", "default: all that have not diverged"),
        (
            "--steps",
            _steps,
            "0,last,...",
            "default: all, and the model is run at the first and last",
        ),
        ("--parameters", _words, "PATTERNS", "weights, as in '*/query/kernel' (default: all)"),
        ("--sites", _words, "PATTERNS", "module paths to probe (default: the last hidden one)"),
        ("--skip", _words, "NAMES", "any of commutativity, key_masked, anchor_masked, probes"),
    ]:
        analyze.add_argument(flag, type=kind, metavar=metavar, help=text, action="extend")
    analyze.add_argument("--quiet", action="store_true", help="show no progress")

    audit = command("audit", "count what training shows of each test row", _AUDIT_EXAMPLES)
    audit.add_argument("train", metavar="TRAIN", help="a table, a file of sequences, or a run")
    audit.add_argument("test", metavar="TEST", nargs="?", help="of the same kind; none for a run")
    for flag, metavar, text in [
        ("--target", "COL", "the column that is no component"),
        ("--text", "COL", "use only this column, as tokens between spaces"),
        ("--format", "NAME", "table, scan, cogs or lines (default: told from the file)"),
        ("--predictions", "COL|FILE", "a model's answers: a column of TEST, or one a line"),
        ("--run", "RUN_DIR", "a sweep that was scored on the rows of TEST, in their order"),
        ("--split", "NAME", "of a run (default: all but train; with --run, the one that fits)"),
        ("--metric", "NAME", "of a run's per-example results (default: its headline's)"),
        ("--config", "FILE", "the file with a run's own task"),
        ("--out", "FILE", "write every test row's exposure to a new CSV"),
        ("--report", "FILE", "write a new HTML page"),
    ]:
        audit.add_argument(flag, metavar=metavar, help=text)
    _column_options(audit)
    audit.add_argument("--unordered", action="store_true", help="take a row's tokens as a set")
    audit.add_argument("--order", type=int, default=3, help="the largest conjunctions (default: 3)")
    audit.add_argument("--json", action="store_true", help="print one JSON object instead")

    predict = command(
        "predict", "predict a test table by kernel theory, and warn of traps", _PREDICT_EXAMPLES
    )
    predict.add_argument("train", metavar="TRAIN", help="a table with a header")
    predict.add_argument("test", metavar="TEST", help="another, with the same components")
    predict.add_argument("--target", metavar="COL", required=True, help="the column to predict")
    predict.add_argument(
        "--salience",
        metavar="S1,S2,...",
        type=_numbers,
        help="one for each size of conjunction (default: those of a ReLU network's NTK)",
    )
    predict.add_argument(
        "--solver",
        choices=("regression", "svm"),
        help="default: the SVM for text or only two values, and otherwise regression",
    )
    predict.add_argument("--ridge", type=float, default=0.0, help="for regression on noisy targets")
    predict.add_argument("--out", metavar="FILE", help="write every test row's result to a new CSV")
    predict.add_argument("--json", action="store_true", help="print one JSON object instead")

    prime = command("prime", "predict or measure the spill of a text's keyword", _PRIME_EXAMPLES)
    prime.add_argument("texts", metavar="TEXTS", nargs="?", help="a table of texts and keywords")
    _model_options(prime, "distilbert/distilgpt2")
    prime.add_argument("--exposures", type=int, metavar="N", help="of each text (default: 20)")
    prime.add_argument("--spacing", type=int, metavar="N", help="steps between them (default: 1)")
    prime.add_argument("--topk", type=float, metavar="SHARE", help="also score ignore-topk")
    prime.add_argument("--prefixes", metavar="FILE", help="unrelated contexts: prefix and theme")

    retrieve = command("retrieve", "score an encoder on a test collection", _RETRIEVE_EXAMPLES)
    retrieve.add_argument("collection", metavar="COLLECTION", help="a folder, or cranfield")
    _model_options(retrieve, "sentence-transformers/all-MiniLM-L6-v2")
    retrieve.add_argument("--split", default="test", help="of the judgments (default: test)")
    retrieve.add_argument("--maxsim", action="store_true", help="rank by token states too")
    retrieve.add_argument("--layers", metavar="N|all", help="top blocks to train (default: 1)")
    retrieve.add_argument("--triplets", metavar="FILE", help="your own sentences to train on")
    retrieve.add_argument("--test-triplets", metavar="FILE", help="and to measure sensitivity on")

    presets = command("presets", "list the presets, or print one")
    presets.add_argument("config", metavar="CONFIG", nargs="?", help="a preset, or a Python file")
    return parser


def _column_options(parser: argparse.ArgumentParser) -> None:
    for flag, text in [("--components", "use only these columns"), ("--ignore", "leave these out")]:
        parser.add_argument(flag, type=_words, metavar="COLS", help=text, action="extend")


def _model_options(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--model", default=default, help=f"a name or folder (default: {default})")
    parser.add_argument("--max-length", type=int, metavar="N", help="tokens (default: its limit)")
    parser.add_argument("--out", metavar="FILE", help="write the table to a new CSV")
    parser.add_argument("--json", action="store_true", help="print one JSON object instead")
    parser.add_argument("--train", metavar="DIR", help="fine-tune it too, in this run folder")


def _list_of(convert: Callable[[str], Any], what: str) -> Callable[[str], list[Any]]:
    def parse(text: str) -> list[Any]:
        try:
            return [convert(word.strip()) for word in text.split(",")]
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a list of {what}") from None

    return parse


_numbers = _list_of(float, "numbers, such as 0.4,0.2")
_ids = _list_of(int, "whole numbers, such as 0,1")
_steps = _list_of(lambda word: -1 if word == "last" else int(word), "steps, such as 0,500,last")
_words = _list_of(str, "names")
