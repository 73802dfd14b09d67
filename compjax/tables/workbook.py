"""One sheet of an xlsx workbook, with each cell as its user sees it."""

import contextlib
import dataclasses
import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from compjax.errors import InputError, first_line, listing, require, unknown
from compjax.tables.table import Rows, Table, of_rows, require_size


def read_workbook(path: Path, sheet: str | None) -> Table:
    """The named sheet, or the only visible one that has cells.

    A formula gives the value that was saved with it. None is ever computed.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(entry.file_size for entry in archive.infolist()), unpacked=True)
            require(
                "[Content_Types].xml" in archive.namelist(),
                f"{path} is an archive, and no xlsx workbook; unpack it, or save it as xlsx or CSV",
            )
        with _opened(path, saved_values=False) as book:
            title = _chosen(path, book, sheet)
            rows, formulas = _rows(book[title])
        if formulas:
            with _opened(path, saved_values=True) as book:
                formulas = _fill(rows, formulas, book[title])
    except InputError:
        raise
    except Exception as error:  # A damaged workbook can fail anywhere in its XML.
        raise InputError(
            f"{path} is truncated, damaged or no xlsx workbook ({first_line(error)}); replace it"
        ) from error

    name = str(path) if sheet is None else f"{path}#{title}"
    rows = {number: row for number, row in rows.items() if "".join(row).strip()}
    table = of_rows(name, rows, "name the last column, or clear its cells")
    note = (
        f"{name}, row {min(formulas, default=0)}: a formula with no saved value was read as text."
    )
    return dataclasses.replace(table, notes=table.notes + (note,) * bool(formulas))


@contextlib.contextmanager
def _opened(path: Path, saved_values: bool) -> Iterator[Any]:
    import openpyxl  # Slow to import.

    stream: IO[bytes]
    with path.open("rb") as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # Of styles and extensions.
        yield openpyxl.load_workbook(stream, read_only=True, data_only=saved_values)


def _chosen(path: Path, book: Any, sheet: str | None) -> str:
    if sheet is not None:
        titles = {each.title.casefold(): each.title for each in book.worksheets}
        if sheet.casefold() not in titles:
            raise unknown(f"sheet in {path}:", sheet, titles.values())
        return titles[sheet.casefold()]
    filled = [
        each.title
        for each in book.worksheets
        if each.sheet_state == "visible"
        and any(c.value is not None for r in _cells(each) for c in r)
    ]
    require(filled, f"{path} is empty; it needs a header and some rows")
    require(
        len(filled) == 1,
        f"{path} has several sheets ({listing(filled)}); name one, as in '{path}#{filled[0]}'",
    )
    return filled[0]


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some writers state a size that would cut rows off.
    return sheet.iter_rows()


def _rows(sheet: Any) -> tuple[Rows, dict[int, list[int]]]:
    """The cells as text; and by row, the columns that hold formulas."""
    rows, formulas = {}, {}
    for number, cells in enumerate(_cells(sheet), 1):
        rows[number] = list(map(_text, cells))
        if columns := [i for i, cell in enumerate(cells) if cell.data_type == "f"]:
            formulas[number] = columns
    return rows, formulas


def _fill(rows: Rows, formulas: dict[int, list[int]], saved: Any) -> dict[int, list[int]]:
    """Puts saved values in place of formulas, and returns those that have none."""
    left: dict[int, list[int]] = {}
    for number, cells in enumerate(_cells(saved), 1):
        for column in formulas.get(number, ()):
            if cells[column].value is None and cells[column].data_type != "str":
                left.setdefault(number, []).append(column)
            else:
                rows[number][column] = _text(cells[column])
    return left


def _text(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if type(value) is int and re.fullmatch("00+", cell.number_format or ""):
        return f"{value:0{len(cell.number_format)}}"  # A 7 that is shown as 007.
    return str(getattr(value, "text", value))  # An array formula is an object.
