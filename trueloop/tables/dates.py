"""Read a column's text as times: 2024-01-31 14:00, 31.01.2024, 1/31/24 2:00 PM and 31 Jan 2024."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from trueloop.tables.numeric import matches, missing, refuse
from trueloop.tables.periods import respell
from trueloop.tables.table import Table, log

MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
CLOCK = r"\d{1,2}:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp][Mm])?"
ZONE = r"(?: ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?))"
TIME_OF_DAY = rf"(?:(?:T|,? +){CLOCK}{ZONE}?)?"
YEAR_FIRST = r"\d{4}(?:[-/.]\d\d?[-/.]\d\d?|[-/]\d\d|-?Q[1-4])"
IN_WORDS = rf"(?:[A-Za-z]+,? )?(?:(?:\d\d?\.?[ -])?{MONTH}[ -]|{MONTH} \d\d?,? )\d{{4}}|\d\d?[ -]{MONTH}[ -]\d\d"
IN_ANY_ORDER = r"(\d\d?)([-/.])(\d\d?)[-/.](\d{4}|\d\d)"
LONG_YEAR = r".*\d{4}.*"
DATE = rf"(?:{YEAR_FIRST}|{IN_WORDS}|{IN_ANY_ORDER}){TIME_OF_DAY}"
LATEST_SHORT_YEAR = 2049  # a column that ends in '50 or later is of the last century
SAMPLE_ROWS = 2000


def date_share(table: Table, name: str, pattern: str = DATE) -> float:
    """The share of dates among the column's values."""
    cells = plain(table, name)
    cells = cells[~missing(cells)]
    return float(matches(cells, pattern).mean()) if len(cells) else 0.0


def plain(table: Table, name: str) -> pd.Series:
    cells = table.frame[name].str.replace("[\u00a0\u202f]", " ", regex=True).str.strip().str.lstrip("'")
    return respell(cells) if table.rules.reads_rare_times else cells


def date_order(table: Table, name: str, cfg: Any, usual: str = "") -> str:
    """How to read the column's dates of the form 01/02/2024; "" if it has none.

    `usual`, the order in the training data, decides where the column itself does not.
    """
    cells = plain(table, name)
    unclear = matches(cells, IN_ANY_ORDER + TIME_OF_DAY)
    if not unclear.any():
        return ""
    if cfg.date_order != "auto":
        return cfg.date_order
    parts = cells[unclear].str.extract(IN_ANY_ORDER)
    first, second, short_year = parts[0].astype(int), parts[2].astype(int), parts[3].str.len() == 2
    may_lead_with_year = (short_year & ((parts[1] == "-") | (first > 31))).any()
    if not may_lead_with_year:
        if (first > 12).any() or (second > 12).any():
            return "dmy" if (first > 12).sum() >= (second > 12).sum() else "mdy"
        if (parts[1] == ".").all():  # no country writes the month first with dots
            return "dmy"
    if not usual:
        refuse(table, name, unclear, "can be read in more than one way; set --date-order dmy, mdy or ymd")
    return usual


def report_order(name: str, order: str) -> None:
    if order:
        log.info(f"column {name!r}: read as with --date-order {order}")


def to_times(table: Table, name: str, order: str, mend: str = "mend it", last_year: int = 0) -> pd.DatetimeIndex:
    """The column as times, NaT for blanks. Those with offsets are moved to the latest one's offset.

    A year of two digits lies in the hundred that end with `last_year`.
    """
    cells = plain(table, name)
    blank = missing(cells)
    refuse(table, name, ~blank & ~matches(cells, DATE), f"is not a date; {mend}")
    zoned = matches(cells, f".*{CLOCK}{ZONE}")
    if zoned.any():
        refuse(table, name, ~blank & ~zoned, "has no time zone, but others in its column have one; mend it")
    is_short = ~matches(cells, LONG_YEAR)
    cells = year_first(cells.mask(blank, ""), order)
    if table.rules.reads_rare_times:  # the general parser would choose the century by today's date
        cells = cells.str.replace(rf"^(\d\d?)[ -]({MONTH})[ -](69|[7-9]\d)\b", r"\1 \2 19\3", regex=True)
        cells = cells.str.replace(rf"^(\d\d?)[ -]({MONTH})[ -](\d\d)\b", r"\1 \2 20\3", regex=True)
    times = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True).dt.as_unit("us")
    others = times.isna().to_numpy() & ~blank
    if others.any():
        with warnings.catch_warnings(action="ignore"):  # the slow, general parser is meant here
            times[others] = pd.to_datetime(cells[others], format="mixed", errors="coerce", utc=True)
    misread = matches(cells, r"\d{4}[-/.](?:1[3-9]|[2-9]\d).*")  # that parser would swap day and month
    refuse(table, name, (times.isna().to_numpy() & ~blank) | misread, f"is not a real date; {mend}")
    if last_year and is_short.any():
        for years, moves in ((-100, times.dt.year > last_year), (100, times.dt.year <= last_year - 100)):
            times[is_short & moves] += pd.DateOffset(years=years)
    elif table.rules.reads_rare_times and is_short.all():
        times = in_one_century(times)
    zone = pd.Timestamp(cells.iloc[np.argmax(times.array.asi8)]).tz if zoned.any() else None
    return pd.DatetimeIndex(times).tz_convert(zone)


def find_last_year(table: Table, name: str, order: str, mend: str) -> int:
    """For `to_times`: the hundred years that have the column's own in their middle."""
    sample = table.take(slice(None, None, 1 + len(table) // SAMPLE_ROWS))
    written = sample.frame[name].str.extract(r"([12]\d{3})")[0].dropna().astype(int)
    if len(written) or missing(sample.frame[name]).all():
        return int(written.min() + written.max()) // 2 + 50 if len(written) else LATEST_SHORT_YEAR
    years = np.unique(to_times(sample, name, order, mend, LATEST_SHORT_YEAR).year.dropna()).astype(int)
    gaps = np.diff(years, append=years[0] + 100)  # the years end where the longest gap begins
    last_year = int(years[gaps.argmax()] + gaps.max() // 2)
    log.info(f"column {name!r}: two-digit years are {last_year - 99} to {last_year}; if not, write four digits")
    return last_year


def in_one_century(times: pd.Series) -> pd.Series:
    """Years of two digits are read as 1969 to 2068, but '68 beside '69 is 1968, and so on back."""
    years, first = set(times.dt.year.dropna()), 2069
    while 1969 in years and first - 1 in years and first > 2001:
        first -= 1
    return times.mask(times.dt.year >= first, times - pd.DateOffset(years=100)) if first < 2069 else times


def year_first(cells: pd.Series, order: str) -> pd.Series:
    if not order:
        return cells
    layout = {"dmy": r"\4-\3-\1", "mdy": r"\4-\1-\3", "ymd": r"\1-\3-\4"}[order]
    cells = cells.str.replace(f"^{IN_ANY_ORDER}", layout, regex=True)
    cells = cells.str.replace(r"^(69|[7-9]\d)(-\d)", r"19\1\2", regex=True)  # two-digit years, as in POSIX
    return cells.str.replace(r"^(\d\d-\d)", r"20\1", regex=True)
