"""The errors and warnings that users meet, and helpers that word them."""

import contextlib
import difflib
import fnmatch
import sys
import traceback
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from compjax.escaping import printable

_PACKAGE = Path(__file__).parent


class _Plain(Exception):
    """Its message may quote a user's text, so wherever it is shown it is `printable`."""

    def __str__(self) -> str:
        return printable(super().__str__())


class InputError(_Plain, ValueError):
    """A mistake in a config, data, model or path. The message names the cause and the remedy."""


class HostLost(ConnectionError):
    """Another process of a sweep on many hosts has ended."""


class OutOfMemory(MemoryError):
    """A device, or the host, of one of a sweep's processes has run out."""


class RunWarning(_Plain, UserWarning):
    """Something is damaged, inexact or other than expected; work goes on."""


class Finding(NamedTuple):
    """Something to know of a split: a short name for programs, and sentences for people."""

    kind: str
    message: str


def require(condition: object, message: str) -> None:
    """Raises `InputError(message)` unless `condition` holds."""
    if not condition:
        raise InputError(message)


def warn(message: str) -> None:
    """Issues a `RunWarning` at the line that called into compjax, however deep its cause lies."""
    frames = reversed(traceback.extract_stack())
    own = [depth for depth, f in enumerate(frames, 1) if Path(f.filename).is_relative_to(_PACKAGE)]
    warnings.warn(message, RunWarning, stacklevel=own[-1] + 1)


def at_least(section: str, settings: object, **floors: float) -> None:
    """Requires each named attribute of a config section to be None or reach its floor."""
    for name, floor in floors.items():
        value = getattr(settings, name)
        require(
            value is None or value >= floor,
            f"{section}.{name} must be at least {floor}, not {value}",
        )


def unknown(kind: str, name: object, known: Iterable[object], most: int = 0) -> InputError:
    """The error for a name that does not exist, with the nearest one or the choices.

    With `most`, up to so many choices are listed even if one is near.
    """
    names = [str(k) for k in known]
    nearest = difflib.get_close_matches(str(name), names, n=1) if isinstance(name, str) else []
    choices = listing(names, most or 12) or "none"
    if not nearest:
        return InputError(f"unknown {kind} {name!r}; available: {choices}")
    rest = f" Available: {choices}" if most else ""
    return InputError(f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?{rest}")


def require_known(kind: str, name: object, known: Collection[object]) -> None:
    """Raises the error of `unknown` unless the name is one of these."""
    if name not in known:
        raise unknown(kind, name, known)


def matching(kind: str, patterns: str | Iterable[str], names: Iterable[str]) -> list[str]:
    """The names, in their order, that equal or match any of these `fnmatch` patterns.

    Raises:
        InputError: If a pattern matches none.
    """
    names, chosen = list(names), set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = [n for n in names if n == pattern or fnmatch.fnmatchcase(n, pattern)]
        if not found:
            raise unknown(kind, pattern, names, most=60)
        chosen.update(found)
    return [name for name in names if name in chosen]


def listing(items: Iterable[object], most: int = 12) -> str:
    """Joins items with commas, eliding the middle of a long list."""
    words = [str(item) for item in items]
    if len(words) > most:
        words = [*words[: most - 1], "...", words[-1]]
    return ", ".join(words)


def gigabytes(size: float) -> str:
    """A number of bytes in words."""
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"


def first_line(error: BaseException) -> str:
    """An exception as one line: its type and the start of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


@contextlib.contextmanager
def blame(what: str) -> Iterator[None]:
    """Reports a failure of the user's own code as an `InputError`, keeping it as the cause."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {first_line(error)}{_users_line(error)}") from error


def _users_line(error: Exception) -> str:
    """Where the error last passed through code that is not a library's."""
    libraries = (str(_PACKAGE), sys.prefix, sys.base_prefix, "<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        f for f in frames if not f.filename.startswith(libraries) and "-packages" not in f.filename
    ]
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
