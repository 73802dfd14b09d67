"""Text with commas, semicolons or tabs between its cells."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterator

from compjax.errors import InputError
from compjax.tables.table import SAMPLE_ROWS, Rows, Table, common_width, of_rows

_DELIMITERS = "\t;,"  # In order of preference: a comma is the likeliest to be part of a cell.


def read_delimited(name: str, text: str) -> Table:
    """Takes the delimiter that gives most of the first rows one width."""
    hint = re.match(r"sep=(.)[\r\n]", text)  # Excel's own way to name it.
    delimiter = hint[1] if hint else max(_DELIMITERS, key=lambda each: _regularity(text, each))
    rows = _rows(name, text, delimiter)
    if hint:
        del rows[1]
    table = of_rows(name, rows, f"put quotes around a cell that holds {delimiter!r}")
    return dataclasses.replace(table, delimiter=delimiter)


def _regularity(text: str, delimiter: str) -> float:
    """A share and not a count, since the wrong delimiter cuts quoted cells into more rows."""
    sample = [row for row in _reader(text[: csv.field_size_limit()], delimiter, False) if any(row)]
    several = [sum(map(bool, row)) > 1 for row in sample]
    # Under a header of one cell, a few texts may hold the character by chance.
    if (
        any(several)
        and not several[0]
        and sum(several) <= max(1, len(sample[several.index(True) :]) / 2)
    ):
        return 0.0
    return common_width(sample)[1] / min(len(sample) or 1, SAMPLE_ROWS)


def _reader(text: str, delimiter: str, strict: bool) -> Iterator[list[str]]:
    stream = io.StringIO(text, newline="")
    return csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _rows(name: str, text: str, delimiter: str) -> Rows:
    # Spaces after a closing quote are harmless, but only a strict reader sees a quote left open.
    if '" ' in text:
        edge = f"{re.escape(delimiter)}\r\n"
        text = re.sub(rf'(?<![^{edge}])( *"(?:[^"]++|"")*+") *', r"\1", text)
    rows, number = {}, 0
    try:
        for number, row in enumerate(_reader(text, delimiter, strict=True), 1):
            if "".join(row).strip():
                rows[number] = row
    except csv.Error as error:
        raise InputError(
            f"{name}, row {number + 1} has a stray or unclosed quote ({error}); put quotes around "
            "the whole cell, and double those inside it"
        ) from error
    return rows
