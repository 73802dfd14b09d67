"""The one reader of users' tables. A file's format is told from its content, not its name."""

import codecs
import os
import re
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from compjax.errors import InputError, require
from compjax.tables.delimited import read_delimited
from compjax.tables.records import read_json_lines, read_parquet
from compjax.tables.table import Table, of_frame, require_size, tidied
from compjax.tables.workbook import read_workbook

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame

_FORMATS = "save it as CSV, TSV, JSON Lines, Parquet or xlsx"
_REFUSED = {
    b"\xd0\xcf\x11\xe0": "is an old Excel file, or has a password",
    b"\x1f\x8b": "is compressed",
    b"%PDF": "is a PDF",
}


def read_table(source: Source, name: str) -> Table:
    """Reads CSV, TSV, JSON Lines, Parquet or xlsx; or takes a DataFrame and calls it `name`.

    `book.xlsx#Sheet` is one of several sheets.

    Raises:
        InputError: Naming the file and row, if it is unreadable, ragged, empty or too large.
    """
    if isinstance(source, pd.DataFrame):
        return tidied(of_frame(name, source))
    require(isinstance(source, str | os.PathLike), f"{name} must be a path or a DataFrame")
    path, sheet = Path(source).expanduser(), None
    if not path.exists() and (named := re.fullmatch(r"(?i)(.+?\.xls[xm])#(.+)", str(path))):
        path, sheet = Path(named[1]), named[2]
    try:
        require_size(path, path.stat().st_size)
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}); check the path") from error

    if data.startswith(b"PK\x03\x04"):
        return tidied(read_workbook(path, sheet))
    require(sheet is None, f"{path} is no xlsx workbook, and has no sheets; {_FORMATS}")
    if data.startswith(b"PAR1") and b"\0" in data:
        return tidied(read_parquet(path))
    text = _decoded(path, data)
    is_json = re.match(r'\s*(\[\s*)?\{\s*"', text)
    return tidied((read_json_lines if is_json else read_delimited)(str(path), text))


def _decoded(path: Path, data: bytes) -> str:
    for start, what in _REFUSED.items():
        require(not data.startswith(start), f"{path} {what}; {_FORMATS}")
    encodings = ["utf-8-sig", "cp1252"]
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif 0 in data[:2]:  # Without a mark, the zero byte of the first letter tells the order.
        encodings = ["utf-16-le" if data[0] else "utf-16-be"]
    for encoding in encodings:
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        require("\0" not in text, f"{path} is not a table of text; {_FORMATS}")
        require(text.strip(), f"{path} is empty; it needs a header and some rows")
        return text
    raise InputError(f"{path} is not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
