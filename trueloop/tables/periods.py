"""Write the rarer spellings of a time as `dates` reads them: 2019 Q4, 2019M12, 2019-W05, Dec-19 and 18.00.00."""

import pandas as pd

from trueloop.tables.numeric import matches, missing

YEAR = r"([12]\d{3})"
GAP = r"[-/ .:]?"
QUARTER = r"(?:Qtr|[QKT]) ?"
MONTH_NAME = r"((?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
SPELLINGS = {  # of a whole column
    rf"{YEAR}{GAP}{QUARTER}([1-4])": r"\1Q\2",
    rf"{QUARTER}([1-4]){GAP}{YEAR}": r"\2Q\1",
    rf"([1-4])[QT]{GAP}{YEAR}": r"\2Q\1",
    rf"{YEAR}{GAP}M(\d\d?)": r"\1-\2-01",
    rf"(\d\d?)[-/]{YEAR}": r"\2-\1-01",
    rf"{YEAR}[-/ ]{MONTH_NAME}": r"\2 \1",
    r"(.*\d[ T]+\d\d?)\.([0-5]\d)\.([0-5]\d)": r"\1:\2:\3",
    r"(.*\d[ T]+\d\d?)[.h]([0-5]\d)": r"\1:\2",
}
WEEK = rf"{YEAR}{GAP}W(\d\d?)"
MONTH_AND_YEAR = rf"{MONTH_NAME}[- ]'?(\d\d)"
DOTTED_CLOCK = r"([01]?\d|2[0-4])\.([0-5]\d)\.([0-5]\d)"

CENTURY = r"((?:1[89]|20)\d\d)"
MONTH, DAY = r"(0[1-9]|1[0-2])", r"([0-3]\d)"
# 201912, 20194 and 2019123118, which as numbers would leave gaps at the turn of each year or day.
IN_DIGITS = {  # only where the column is known to hold times
    rf"{CENTURY}([1-4])": r"\1Q\2",
    rf"{CENTURY}{MONTH}": r"\1-\2",
    rf"{CENTURY}(0[1-9]|[1-4]\d|5[0-3])": r"\1W\2",
    rf"{CENTURY}{MONTH}{DAY}T?([0-2]\d)": r"\1-\2-\3 \4:00",
    rf"{CENTURY}{MONTH}{DAY}T?([0-2]\d)([0-5]\d)": r"\1-\2-\3 \4:\5",
    rf"{CENTURY}{MONTH}{DAY}T?([0-2]\d)([0-5]\d)([0-5]\d)": r"\1-\2-\3 \4:\5:\6",
}


def respell(cells: pd.Series) -> pd.Series:
    if all_are(cells, WEEK):
        mondays = pd.to_datetime(rewrite(cells, WEEK, r"\1 \2 1"), format="%G %V %u", errors="coerce")
        return cells.mask(mondays.notna(), mondays.dt.strftime("%Y-%m-%d"))
    if all_are(cells, MONTH_AND_YEAR) and months_move(cells):
        return rewrite(cells, MONTH_AND_YEAR, r"01-\1-\2")
    if all_are(cells, DOTTED_CLOCK) and not all_are(cells, r"\d+\.(0[1-9]|1[0-2])\.\d+"):  # else 18.01.21 is a date
        return rewrite(cells, DOTTED_CLOCK, r"\1:\2:\3")
    return rewrite_by_first(cells, SPELLINGS)


def rewrite_by_first(cells: pd.Series, spellings: dict[str, str]) -> pd.Series:
    pattern = next((pattern for pattern in spellings if all_are(cells, pattern)), None)
    return rewrite(cells, pattern, spellings[pattern]) if pattern else cells


def all_are(cells: pd.Series, pattern: str) -> bool:
    """A few cells are tried first, as most columns are something else."""
    return all((matches(part, f"(?i:{pattern})") | missing(part)).all() for part in (cells.iloc[:20], cells))


def rewrite(cells: pd.Series, pattern: str, layout: str) -> pd.Series:
    return cells.str.replace(f"(?i)^{pattern}$", layout, regex=True)


def months_move(cells: pd.Series) -> bool:
    """Whether Jan-19 is followed by Feb-19, and so is a month, or by Jan-20."""
    months = pd.Series(cells.unique()).str[:3]
    return bool((months != months.shift(fill_value="")).mean() > 0.5)
