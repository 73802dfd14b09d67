"""From the command line to a command.

JAX is imported only once a command runs, so that `--help` answers at once.
"""

import importlib
import sys
from collections.abc import Sequence

from compjax.cli.parser import make_parser
from compjax.cli.status import exit_status
from compjax.errors import require, unknown

_OVERRIDE = "--config."
# The module of `compjax.cli` that has the function of each command's name.
_HOMES = {
    "analyze": "commands",
    "audit": "audit",
    "diagnose": "diagnose",
    "predict": "predict",
    "presets": "commands",
    "prime": "pretrained",
    "report": "commands",
    "retrieve": "pretrained",
    "sweep": "commands",
}
_CONFIGURED = ("diagnose", "presets", "prime", "retrieve", "sweep")  # These take overrides.
_COMPILING = ("analyze", "diagnose", "prime", "retrieve", "sweep")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns the exit status."""
    return exit_status(lambda: _run(sys.argv[1:] if argv is None else argv))


def _run(argv: Sequence[str]) -> None:
    rest, overrides = _split_overrides(argv)
    parser = make_parser()
    if not rest:
        parser.print_help()
        return
    args = parser.parse_args(rest)
    configured = args.command in _CONFIGURED
    if overrides and not (configured and getattr(args, "config", "") is not None):
        raise unknown("argument", _OVERRIDE + next(iter(overrides)), ["--help"])
    if args.command in _COMPILING:
        from compjax.training.compilation import cache_compilations

        cache_compilations()
    command = getattr(importlib.import_module(f"compjax.cli.{_HOMES[args.command]}"), args.command)
    command(args, overrides) if configured else command(args)


def _split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Separates `--config.PATH=VALUE` and `--config.PATH VALUE`; the last of a path wins."""
    rest, overrides, words = [], {}, iter(argv)
    for word in words:
        if word == "--salience":  # argparse would take a negative first value for a flag.
            word += "=" + next(words, "")
        if not word.startswith(_OVERRIDE):
            rest.append(word)
            continue
        path, equals, value = word.removeprefix(_OVERRIDE).partition("=")
        if not equals:
            value = next(words, "--")
            require(not value.startswith("--"), f"{word} needs a value, as in {word}=VALUE")
        overrides[path] = value
    return rest, overrides
