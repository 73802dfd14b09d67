"""A user's table of delimited text, as people and spreadsheets save it. Every cell stays text."""

import codecs
import collections
import csv
import dataclasses
import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd

from compjax.errors import InputError, gigabytes, require

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_MOST_BYTES = 10**9
_DELIMITERS = "\t;,"  # In order of preference: a comma is the likeliest to be part of a cell.
_SAMPLE_ROWS, _MOST_TITLE_ROWS = 200, 5
_OTHER_FORMATS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"\x1f\x8b", b"%PDF", b'{"', b"[{")


@dataclasses.dataclass(frozen=True)
class Table:
    """Text cells without surrounding spaces. An empty one is `""`.

    Attributes:
        name: For messages.
        cells: Indexed by the row numbers that the user sees.
        delimiter: Of the file.
        notes: What was left out in reading it.
    """

    name: str
    cells: pd.DataFrame
    delimiter: str = ","
    notes: tuple[str, ...] = ()

    def at(self, position: int) -> str:
        """A row, in words."""
        return f"{self.name}, row {self.cells.index[position]}"


def read_table(source: Source, name: str) -> Table:
    """Reads a file with commas, semicolons or tabs, or takes a DataFrame and calls it `name`.

    Raises:
        InputError: Naming the file and row, if it is unreadable, ragged or empty.
    """
    if isinstance(source, pd.DataFrame):
        columns = {i: _as_text(column) for i, (_, column) in enumerate(source.items())}
        text = pd.DataFrame(columns, source.index, dtype=object)
        return _tidied(Table(name, text.set_axis(source.columns.map(str), axis=1)))
    require(isinstance(source, str | os.PathLike), f"{name} must be a path or a DataFrame")
    path = Path(source).expanduser()
    text = _text(path)
    hint = re.match(r"sep=(.)[\r\n]", text)  # Excel's own way to name the delimiter.
    delimiter = hint[1] if hint else max(_DELIMITERS, key=lambda d: _common_width(text, d)[1])
    width = _common_width(text, delimiter)[0]

    rows = _rows(path, text, delimiter)
    if hint:
        del rows[1]
    headers = (n for n, row in rows.items() if len(row) >= width and sum(map(bool, row)) > 1)
    first = next(headers, min(rows))
    above = list(itertools.takewhile(lambda n: n < first, rows))
    first, above = (first, above) if len(above) <= _MOST_TITLE_ROWS else (above[0], [])
    header = rows.pop(first)
    for number in above:
        del rows[number]
    for number, row in rows.items():
        if len(row) != len(header):
            require(
                not "".join(row[len(header) :]).strip(),
                f"{path}, row {number} has {len(row)} cells, but the header has {len(header)}; "
                f"put quotes around a cell that holds {delimiter!r}",
            )
            rows[number] = [*row, *[""] * len(header)][: len(header)]
    cells = pd.DataFrame(list(rows.values()), list(rows), header, dtype=object)
    notes = [f"{path}: what stands above row {first} was taken for a title."] if above else []
    return _tidied(Table(str(path), cells, delimiter, tuple(notes)))


def _as_text(column: pd.Series) -> np.ndarray:
    if column.dtype == object:  # It may hold lists, or 1 beside True.
        column = column.astype(str).mask(column.isna())
    codes, distinct = pd.factorize(column)  # So that a million cells share a few strings.
    return np.array([*pd.Series(distinct).astype(str), ""], object)[codes]


def _text(path: Path) -> str:
    try:
        size = path.stat().st_size
        require(
            size <= _MOST_BYTES,
            f"{path} has {gigabytes(size)}, over the limit of {gigabytes(_MOST_BYTES)}; sample it",
        )
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from error
    other_format = f"{path} is not delimited text; save it as CSV or TSV"
    require(not data.startswith(_OTHER_FORMATS), other_format)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        require("\0" not in text, other_format + ", in UTF-8")
        require(text.strip(), f"{path} is empty; it needs a header and some rows")
        return text
    raise InputError(f"{path} is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")


def _reader(text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    stream = io.StringIO(text, newline="")
    return csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _common_width(text: str, delimiter: str) -> tuple[int, int]:
    """The commonest count of cells above 1 among the first rows, and how many rows have it."""
    sample = itertools.islice(
        _reader(text[: csv.field_size_limit()], delimiter, False), _SAMPLE_ROWS
    )
    filled = ([i for i, cell in enumerate(row, 1) if cell] for row in sample)
    widths = collections.Counter(columns[-1] for columns in filled if len(columns) > 1)
    return widths.most_common(1)[0] if widths else (1, 0)


def _rows(path: Path, text: str, delimiter: str) -> dict[int, list[str]]:
    """Those that are not blank, by the number that a spreadsheet shows."""
    rows, number = {}, 0
    try:
        # Spaces after a closing quote are harmless, but a quote left open would swallow rows.
        tight = re.sub(rf'" +(?=[{re.escape(delimiter)}\r\n]|$)', '"', text)
        for number, row in enumerate(_reader(tight, delimiter, strict=True), 1):
            if "".join(row).strip():
                rows[number] = row
    except csv.Error as error:
        raise InputError(
            f"{path}, row {number + 1} has a stray or unclosed quote ({error}); put quotes around "
            "the whole cell, and double those inside it"
        ) from error
    return rows


def _tidied(table: Table) -> Table:
    """Without spaces around cells, empty columns that have no name, or an index from pandas."""
    require(len(table.cells), f"{table.name} has no rows below its header; add some")
    columns: dict[str, np.ndarray] = {}
    notes, taken = list(table.notes), set()
    for position, (title, column) in enumerate(table.cells.items()):
        codes, distinct = pd.factorize(column)
        texts, name = np.array([cell.strip() for cell in distinct], object), title.strip()
        unnamed = not name or re.fullmatch(r"Unnamed: \d+", name)
        if unnamed and not texts.any():
            continue
        if unnamed and not columns and len(texts) == len(codes) and all(map(str.isdigit, texts)):
            notes.append(f"{table.name}: an unnamed column of row numbers was left out.")
            continue
        require(name, f"column {position + 1} of {table.name} has no name; name it, or remove it")
        require(name.casefold() not in taken, f"{table.name} has two columns {name!r}; rename one")
        taken.add(name.casefold())
        columns[name] = texts[codes]
    cells = pd.DataFrame(columns, table.cells.index, dtype=object)
    return dataclasses.replace(table, cells=cells, notes=tuple(notes))
