"""From the command line to a command.

JAX is imported only once a command runs, so that `--help` answers at once.
"""

import sys
from collections.abc import Sequence

from compjax.cli.parser import make_parser
from compjax.cli.status import exit_status
from compjax.errors import require, unknown

_OVERRIDE = "--config."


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
    configured = args.command in ("diagnose", "prime", "retrieve") or (
        args.command in ("sweep", "presets") and args.config is not None
    )
    if overrides and not configured:
        raise unknown("argument", _OVERRIDE + next(iter(overrides)), ["--help"])

    if args.command == "diagnose":
        from compjax.cli.diagnose import diagnose

        diagnose(args, overrides)
        return
    if args.command == "audit":
        from compjax.cli.audit import audit

        audit(args)
        return
    if args.command == "predict":
        from compjax.cli.predict import predict

        predict(args)
        return
    if args.command in ("prime", "retrieve"):
        from compjax.cli import pretrained

        getattr(pretrained, args.command)(args, overrides)
        return
    from compjax.cli import commands

    if args.command == "sweep":
        commands.sweep(args.config, args.out, overrides, args.quiet)
    elif args.command == "analyze":
        options = {
            name: getattr(args, name)
            for name in ("members", "steps", "parameters", "sites", "skip")
        }
        commands.analyze(args.run_dir, args.out, args.config, args.quiet, options)
    elif args.command == "report":
        commands.report(args.run_dir)
    else:
        commands.presets(args.config, overrides)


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
