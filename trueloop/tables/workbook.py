"""Read a sheet of an Excel workbook."""

import io
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from trueloop import optional
from trueloop.messages import require
from trueloop.tables.grid import TITLE_ROWS, Row, table_from_rows
from trueloop.tables.limits import MAX_UNPACKED_BYTES, Unpacking
from trueloop.tables.numeric import MARKS
from trueloop.tables.records import as_text, with_decimal_mark
from trueloop.tables.table import Table, fold, listing, suggest

MAX_SHEET_ROWS = 1 << 20  # Excel's own
FIX = "save it as CSV"


def read_workbook(data: bytes, source: str, cfg: Any, expect: Sequence[str], usual_sheet: str = "") -> Table:
    check_archive(data, source, cfg)
    openpyxl = optional.require("openpyxl")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles, which do not matter here
        try:
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        except Exception as error:  # whatever its XML and zip readers raise
            raise damaged(source, error) from None
        sheet = choose_sheet(book.worksheets, source, cfg.sheet, expect, usual_sheet)
        rows = measured(rows_of(sheet, source, MARKS.get(cfg.decimal, ".")), Unpacking(source, len(data), cfg, FIX))
        table = table_from_rows(rows, source, "row", cfg, expect)
    return replace(with_decimal_mark(table, "Excel"), reading={"sheet": sheet.title})


def check_archive(data: bytes, source: str, cfg: Any) -> None:
    try:
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    except zipfile.BadZipFile as error:
        raise damaged(source, error) from None
    if not any(member.filename.startswith("xl/") for member in members):
        raise ValueError(f"{source} is a zip archive but no Excel workbook; unpack it, or save it as .xlsx or CSV")
    Unpacking(source, len(data), cfg, FIX, MAX_UNPACKED_BYTES).add(sum(member.file_size for member in members))


def measured(rows: Iterator[Row], unpacking: Unpacking) -> Iterator[Row]:
    """A workbook stores a text once, however many cells show it."""
    for row in rows:
        unpacking.add(sum(map(len, filter(None, row[1]))))
        yield row


def damaged(source: str, error: Exception) -> ValueError:
    return ValueError(f"{source} is a damaged workbook ({error}); save it again")


def choose_sheet(sheets: list[Any], source: str, name: str, expect: Sequence[str], usual: str = "") -> Any:
    if name:
        named = [sheet for sheet in sheets if fold(sheet.title) == fold(name)]
        require(named, f"{source} has no sheet {name!r}; {suggest(name, [sheet.title for sheet in sheets])}")
        return named[0]
    scores = {}
    for sheet in sheets:
        top = list(islice((cells for _, cells in rows_of(sheet, source) if cells), TITLE_ROWS))
        if top and sheet.sheet_state == "visible":
            found = max(len(set(map(fold, expect)).intersection(map(fold, cells))) for cells in top)
            scores[sheet] = (found, max(map(len, top)) > 1, sheet.title == usual)  # notes have one column
    require(scores, f"{source} is empty")
    best = [sheet for sheet, score in scores.items() if score == max(scores.values())]
    require(len(best) == 1, f"{source} has the sheets {listing([sheet.title for sheet in best])}; set --sheet")
    return best[0]


def up_to_last_value(values: Sequence[Any]) -> Sequence[Any]:
    """A format that was given to a whole row adds thousands of empty cells."""
    end, left = 0, len(values) - values.count(None)
    while left:
        left -= values[end] is not None
        end += 1
    return values[:end]


def rows_of(sheet: Any, source: str, mark: str = ".") -> Iterator[Row]:
    sheet.reset_dimensions()  # the size that a file states is often wrong
    try:
        for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
            if number > MAX_SHEET_ROWS:
                raise ValueError(f"it has more rows than the limit of {MAX_SHEET_ROWS:,}")
            cells = ["" if value is None else as_text(value, mark) for value in up_to_last_value(values)]
            while cells and not cells[-1]:
                cells.pop()
            yield number, cells
    except Exception as error:
        raise damaged(source, error) from None
