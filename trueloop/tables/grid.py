"""Find the table in the rows of a text file or a sheet: its header, and what lies around it."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trueloop.messages import log, require
from trueloop.tables.limits import MAX_GROWTH, Filling, check_width
from trueloop.tables.numeric import is_missing
from trueloop.tables.table import Table, count, fold, is_position, listing, shorten, tidy

Row = tuple[int, list[str]]  # its line, and its cells

HEAD_ROWS = 200  # looked at to find the header
TITLE_ROWS = 30  # the most that may lie above it
CHUNK_ROWS = 500  # move into Arrow at a time: Python strings are large, and many live lists wake the garbage collector
FIGURE = re.compile(r"[-+\u2212($€£ ]*+[.,]?\d[\d.,:/ TZeE+-]*+[%)€ ]*+")  # a number, a date or a time
TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt):?", re.IGNORECASE)


def table_from_rows(rows: Iterable[Row], source: str, unit: str, cfg: Any, expect: Sequence[str]) -> Table:
    rows = filled_rows(rows, source)
    head = list(islice(rows, HEAD_ROWS + (cfg.header_row or 0)))
    require(head, f"{source} is empty")
    start, has_header = locate(head, source, cfg, [*expect, *(cfg.columns or [])])
    if start:
        log.info(f"{source}: left out {count(start, unit)} above the table (--header-row)")
    header = head[start][1] if has_header else []
    body = head[start + has_header :]
    width = len(header) or Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    if unit == "row":  # a sheet's rows end at their last filled cell
        width = max(len(cells) for _, cells in head[start:])
    lines, columns = collect(fit(chain(body, rows), width, source, unit, Filling(source, cfg)), width)
    header = [tidy(name) for name in header] + [""] * (width - len(header))
    if has_header:
        used = [index for index in range(width) if header[index] or pc.max(columns[index]).as_py()]
        columns, names = [columns[index] for index in used], unique_names([header[index] for index in used], source)
    else:
        names = given_names(cfg.columns, width, source, expect)
    frame = pd.DataFrame(dict(zip(names, map(pd.arrays.ArrowStringArray, columns), strict=True)), index=lines)
    table = Table(source, frame, unit)
    return without_footer(without_repeated_header(table) if has_header else table)


def filled_rows(rows: Iterable[Row], source: str) -> Iterator[Row]:
    for row in rows:
        if any(map(str.strip, row[1])):
            check_width(len(row[1]), source)
            yield row


def locate(head: list[Row], source: str, cfg: Any, expect: Sequence[str]) -> tuple[int, bool]:
    """The index of the table's first row, and whether that row is a header."""
    if cfg.header_row == 0:
        return 0, False
    if cfg.header_row is not None:
        lines = [line for line, _ in head]
        require(cfg.header_row in lines, f"--header-row {cfg.header_row}: {source} has nothing there")
        return lines.index(cfg.header_row), True
    rows = [cells for _, cells in head]
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    width = max(filled)
    names = {fold(name) for name in expect if not is_position(name, max(map(len, rows)) + 1)}
    found = [len(names.intersection(map(fold, cells))) for cells in rows[:TITLE_ROWS]]
    wide = [index for index in range(len(found)) if filled[index] > width / 2] or [0]
    named = max(wide, key=lambda index: found[index])
    if found[named] and (width not in filled[:named] or found[named] > 1 or verdict(rows, named)):
        return named, True
    for index in wide:  # a title may have several cells too, but not one for every column
        if filled[index] >= width - (not rows[index][0].strip()):
            if index > wide[0] and verdict(rows, index) and not verdict(rows, wide[0]):
                return index, True
            break
    is_header = verdict(rows, wide[0])
    if is_header is None:  # words above words: whoever gives positions or --columns sees no header
        is_header = not (cfg.columns or (expect and not names))
        if is_header:
            log.info(f"{source}: took {listing(rows[wide[0]], 4)} as the header; if it is data, set --header-row 0")
    if is_header:
        return wide[0], True
    return next(index for index, cells in enumerate(rows) if filled[index] > 1 or index == wide[0]), False


def verdict(rows: list[list[str]], index: int) -> bool | None:
    """Whether this row is a header, by how it differs from those below it. None if nothing tells."""
    row, like_data = [cell.strip() for cell in rows[index]], False
    if len(row) > 2 and row == [str(column) for column in range(len(row))]:
        return True  # what pandas writes for unnamed columns
    for column, cell in enumerate(row):
        below = [cells[column].strip() for cells in rows[index + 1 :] if column < len(cells)]
        below = [value for value in below if not is_missing(value)]
        if is_missing(cell):
            continue
        figures = sum(bool(FIGURE.fullmatch(value)) for value in below)
        if FIGURE.fullmatch(cell):
            like_data |= figures >= len(below) / 2
        elif figures > 0.8 * len(below):
            return True
        else:
            like_data |= below.count(cell) > 1 or len(cell.split()) > 8
    return False if like_data else None


def fit(rows: Iterable[Row], width: int, source: str, unit: str, filling: Filling) -> Iterator[Row]:
    """Give every row `width` cells."""
    short = []
    for number, (line, cells) in enumerate(rows, 1):
        if width > MAX_GROWTH:  # no narrower table can pass the limit
            filling.add(len(cells) - (cells.count("") if unit == "row" else 0), number, width)
        if len(cells) > width:
            if any(map(str.strip, cells[width:])):
                raise ValueError(
                    f"{source}, {unit} {line}: {len(cells)} fields where the table has {width}; "
                    "put quotes around a value that holds the delimiter, or set --delimiter or --header-row"
                )
            cells = cells[:width]
        elif len(cells) < width:
            short.append(line)
            cells = cells + [""] * (width - len(cells))
        yield line, cells
    if short and unit == "line":
        log.info(f"{source}: filled up {count(len(short), 'short row')} with blanks (first: line {short[0]})")


def collect(rows: Iterator[Row], width: int) -> tuple[np.ndarray, list[pa.Array]]:
    """The rows' lines, and the columns."""
    lines = [np.zeros(0, np.int64)]
    chunks: list[list[pa.Array]] = [[] for _ in range(width)]
    while chunk := list(islice(rows, CHUNK_ROWS)):
        numbers, cells = zip(*chunk, strict=True)
        lines.append(np.array(numbers))
        for parts, column in zip(chunks, zip(*cells, strict=True), strict=True):
            parts.append(pa.array(column, pa.large_string()))
    return np.concatenate(lines), [pa.chunked_array(parts, pa.large_string()).combine_chunks() for parts in chunks]


def unique_names(header: list[str], source: str) -> list[str]:
    names = [name or f"unnamed {position}" for position, name in enumerate(header, 1)]
    twice = [name for name, times in Counter(names).items() if times > 1]
    require(not twice, f"{source} has more than one column named {listing(twice)}; rename them, or set --header-row")
    return names


def given_names(columns: list[str] | None, width: int, source: str, expect: Sequence[str]) -> list[str]:
    trained = columns or [str(position) for position in range(1, width + 2)]
    if len(trained) > width == len(set(expect)) and set(expect) <= set(trained):
        columns = [name for name in trained if name in expect]  # as in training, less the target
    if columns and len(columns) != width:
        raise ValueError(f"--columns has {count(len(columns), 'name')}, but {source} has {count(width, 'column')}")
    names = unique_names(columns or [str(position) for position in range(1, width + 1)], source)
    log.info(f"{source}: no header, so its columns are {listing(names)} (--columns, --header-row)")
    return names


def without_repeated_header(table: Table) -> Table:
    """Files that were joined end to end repeat their header."""
    if len(table.names) < 2 or len(table) == 0:
        return table
    suspects = table.frame[table.frame.iloc[:, -1].str.strip() == table.names[-1]]
    lines = [line for line, *cells in suspects.itertuples() if list(map(tidy, cells)) == table.names]
    return table.without(table.frame.index.isin(lines), "the header again")


def without_footer(table: Table) -> Table:
    """Leave out a closing row of totals, and notes that an empty row sets apart from the table."""
    frame, end = table.frame, len(table)
    if len(table.names) < 2:
        return table
    for row in range(end - 1, max(end - TITLE_ROWS, 0), -1):
        first, *rest = (cell.strip() for cell in frame.iloc[row])
        is_note = not any(rest) and not FIGURE.fullmatch(first) and len(rest) > 1
        is_total = TOTAL.fullmatch(first) and all(not cell or FIGURE.fullmatch(cell) for cell in rest)
        if not (is_note or is_total) or (frame.iloc[:row, 0] == frame.iloc[row, 0]).any():
            break
        if is_total or first.startswith(("#", "```")) or frame.index[row] > frame.index[row - 1] + 1:
            end = row
    if end < len(table):
        log.info(f"{table.where(end)}: left out the footer from here on ({shorten(frame.iloc[end, 0])!r})")
    return table.take(slice(end))
