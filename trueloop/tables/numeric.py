"""Read a column's text as numbers: 1234.5, 1.234,5, $1,234.50, 12 % and (3)."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trueloop.tables.table import Table, shorten

# These mean "no value" among numbers or dates. Among words they stay words.
MISSING = {"", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "none", "\\n"}
MISSING |= {"-", "--", "\u2013", "\u2014", "?", "."}
MISSING |= {"#n/a", "#nv", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
INFINITY = r"\s*[-+\x{2212}]?(?i:inf|infinity|∞|1\.#INF)\s*"
WRITTEN_WITH = {  # by decimal mark; thousands come in threes, or in twos as in India
    ".": r"[-+]?(([0-9]+|[1-9][0-9]{0,2}([, '][0-9]{2,3})*[, '][0-9]{3})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    ",": r"[-+]?(([0-9]+|[1-9][0-9]{0,2}([. '][0-9]{3})+)(,[0-9]*)?|,[0-9]+)([eE][-+]?[0-9]+)?",
}
WITH_UNIT = re.compile(r"[-+]?[0-9][0-9.,]*\s?((?:[^\W\d]|°)[^\d\s]{0,11}[23]?)")
THOUSANDS = {".": ", '", ",": ". '"}  # what may stand between them, by decimal mark
MARKS = {"point": ".", "comma": ","}
MOST_NUMBERED_CLASSES = 20  # more distinct numbers are taken for a quantity
MOSTLY = 0.8  # a column with this share of numbers or dates is one of those, and its other cells are errors
MOST_STRAY_WORDS = 5


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def missing(cells: pd.Series) -> np.ndarray:
    words = pc.utf8_lower(pc.utf8_trim_whitespace(pa.array(cells)))  # pandas' own `isin` is slow to start
    return np.asarray(pc.is_in(words, pa.array(MISSING, words.type)))


def no_number(table: Table, name: str) -> np.ndarray:
    """The blanks of a column of numbers. An infinity counts as one: it has no place on their scale."""
    cells = table.frame[table.find(name)]
    if pc.all(pc.ascii_is_decimal(pc.utf8_slice_codeunits(pa.array(cells), -1))).as_py():  # far quicker to tell
        return np.zeros(len(cells), bool)
    return missing(cells) | matches(cells, INFINITY) if table.rules.infinity_is_blank else missing(cells)


def matches(cells: pd.Series, pattern: str) -> np.ndarray:
    return np.asarray(pc.match_substring_regex(pa.array(cells), f"^(?:{pattern})$"))


def has_fractions(cells: pd.Series) -> bool:
    return bool(matches(cells, r"\s*[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?\s*").any())


def as_digits(cells: pd.Series, mark: str) -> pd.Series:
    """10001.0 and 10,001 as 10001, where the column holds whole numbers."""
    clutter = r"[.,]0+$" if not mark else rf"[{mark}]0+$|[{THOUSANDS[mark]}]"
    is_whole = cells.iloc[:20].str.replace(clutter, "", regex=True).str.isdigit().all()
    return cells.str.replace(clutter, "", regex=True) if is_whole else cells


def bare(cells: pd.Series) -> pd.Series:
    """Without currency and percent signs, and with one way to write a minus."""
    if matches(cells, r"-?[0-9.,]+").all():
        return cells
    cells = cells.str.replace("[\u00a0\u202f\u2009]", " ", regex=True).str.replace("[\u2212\u2013]", "-", regex=True)
    cells = cells.str.replace("\u2019", "'")
    cells = cells.str.replace(r" ?[$€£¥₹%] ?|^'", "", regex=True).str.strip()
    return cells.str.replace(r"^\((.+)\)$", r"-\1", regex=True).str.replace(r"^([^-]+)-$", r"-\1", regex=True)


def readings(cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Which cells are numbers if the decimal mark is a point, and which if it is a comma."""
    return matches(cells, WRITTEN_WITH["."]), matches(cells, WRITTEN_WITH[","])


def settle_decimal_mark(table: Table, point_is_usual: bool, usual: str = "", doubts: bool = False) -> tuple[str, bool]:
    """The mark that the file's numbers agree on, or ""; and whether any depends on it. It settles values such as 1,234.

    `usual` holds where the file does not tell. With `doubts`, a point is not usual where 1.250 stands beside 870.
    """
    telling: set[str] = set()
    present: set[str] = set()
    for name in table.names:
        cells = pd.Series(table.frame[name].iloc[:10_000].unique())
        cells = bare(cells[~missing(cells)])
        point, comma = readings(cells)
        if (point | comma).all():
            telling |= {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}
            present |= {mark for mark in ".," if cells.str.contains(mark, regex=False).any()}
            if doubts and comma.all() and cells.str.contains(".", regex=False).nunique() == 2:
                point_is_usual = False
    if len(telling) == 1:
        return telling.pop(), True
    if usual and not telling:
        return usual, bool(present)
    return "." if point_is_usual and "," not in present else "", bool(present)


def unit_of(table: Table, name: str, is_number: bool = False) -> str:
    """What follows every number of the column, as in `50.5 kg`. A few values, as `36 months`, are rather categories."""
    is_measured = is_number or table.frame[name].nunique() > MOST_NUMBERED_CLASSES
    if not is_measured or not table.rules.numbers_have_units:
        return ""
    cells = table.frame[table.find(name)][~no_number(table, name)].str.strip()
    first = WITH_UNIT.fullmatch(cells.iloc[0]) if len(cells) else None
    if not first or not cells.str.endswith(first[1]).all():
        return ""
    return first[1] if number_share(without_unit(table, name, first[1]), name) == 1 else ""


def without_unit(table: Table, name: str, unit: str) -> Table:
    cells = table.frame[table.find(name)].str.strip().str.removesuffix(unit).str.strip()
    return replace(table, frame=cells.to_frame(name))


def number_share(table: Table, name: str) -> float:
    """The share of numbers among the column's values; NaN if it has no values."""
    cells = table.frame[table.find(name)][~no_number(table, name)]
    if cells.empty:
        return float("nan")
    if matches(cells, NUMBER.pattern).all():
        return 1.0
    return float(np.logical_or(*readings(bare(cells))).mean())


def is_quantity(table: Table, name: str) -> bool:
    """Whether a column that also holds a few different words is one of measured numbers, and not of codes."""
    cells = pd.Series(table.frame[table.find(name)][~no_number(table, name)].unique())
    is_number = np.logical_or(*readings(bare(cells)))
    is_fractional = matches(cells[is_number], r".*[.,]\d*[1-9].*").any()
    enough = is_number.sum() > MOST_NUMBERED_CLASSES or (is_fractional and number_share(table, name) >= MOSTLY)
    return bool(table.rules.stray_words_are_errors and enough and (~is_number).sum() <= MOST_STRAY_WORDS)


def to_numbers(table: Table, name: str, cfg: Any, mend: str = "mend it", unit: str = "") -> np.ndarray:
    """The column as float64, with NaN for blanks. Anything else is an error that ends in `mend`."""
    name = table.find(name)
    table = without_unit(table, name, unit) if unit else table
    rows = np.flatnonzero(~no_number(table, name))
    filled = replace(table, frame=table.frame[name].iloc[rows].to_frame())  # not `take`, which copies every column
    cells = filled.frame[name]
    if MARKS.get(cfg.decimal, table.decimal) != "." or not matches(cells, NUMBER.pattern).all():
        cells = bare(cells)
        mark = column_mark(filled, name, cells, cfg, mend)
        cells = cells.str.replace(f"[^0-9eE{mark}+-]", "", regex=True).str.replace(",", ".")
    numbers = np.full(len(table), np.nan)
    numbers[rows] = pc.utf8_ltrim(pa.array(cells), "+").cast(pa.float64())
    refuse(filled, name, np.abs(numbers[rows]) > 1e150, f"is too large; {mend}")
    return numbers


def column_mark(table: Table, name: str, cells: pd.Series, cfg: Any, mend: str) -> str:
    point, comma = readings(cells)
    refuse(table, name, ~(point | comma), f"is not a number; {mend}")
    if cfg.decimal != "auto":
        wrong = ~(point if cfg.decimal == "point" else comma)
        refuse(table, name, wrong, f"is not a number with --decimal {cfg.decimal}; {mend}")
        return MARKS[cfg.decimal]
    if point.all() and comma.all():
        if not table.decimal:
            either = cells.str.contains("[.,]").to_numpy(bool)
            refuse(table, name, either, "may have decimals or thousands; set --decimal point or comma")
        return table.decimal or "."
    mark, fits = (".", point) if point.sum() >= comma.sum() else (",", comma)
    refuse(table, name, ~fits, "has another decimal mark than the rest of its column; mend it")
    return mark


def refuse(table: Table, name: str, wrong: np.ndarray, problem: str) -> None:
    """Name the first cell in the mask `wrong`, if there is one."""
    if wrong.any():
        row = int(wrong.argmax())
        raise ValueError(f"{table.where(row)}: {shorten(table.frame[name].iloc[row])!r} in column {name!r} {problem}")
