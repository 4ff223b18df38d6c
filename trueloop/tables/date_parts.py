"""Read a time that is spread over columns: year, month, day and hour, or a date and an hour."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from trueloop.tables.dates import MONTH
from trueloop.tables.numeric import matches, missing, refuse, to_numbers
from trueloop.tables.table import Table, fold

PARTS = ("year", "month", "day", "hour", "minute", "second")
SHORT_NAMES = {"yr": "year", "mo": "month", "mon": "month", "mnth": "month", "dy": "day", "hr": "hour"}
SPELLINGS = dict.fromkeys(PARTS, r"\d\d?") | {"year": r"[12]\d{3}", "month": rf"\d\d?|{MONTH}"}
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
CLOCK_LIMITS = {"hour": 24, "minute": 59, "second": 59}  # meters count the hours from 1 to 24


def part_of(name: str) -> str:
    """The part of a time that a column's name stands for, or ""."""
    part = SHORT_NAMES.get(fold(name), fold(name))
    return part if part in PARTS else ""


def find_parts(table: Table, first: str) -> list[str]:
    """The columns of the part `first` and of each smaller one, up to the first that the table lacks."""
    columns = {part_of(name): name for name in reversed(table.names)}
    found = []
    for part in PARTS[PARTS.index(first) :]:
        pattern = rf"(?:{SPELLINGS[part]})(?:[.,]0)?"
        if part not in columns or matches(table.frame[columns[part]].str.strip(), pattern).mean() <= 0.5:
            break
        found.append(columns[part])
    return found


def are_parts(names: list[str]) -> bool:
    """Whether these columns are a year, a month and perhaps more."""
    return len(names) > 1 and set(map(part_of, names)) == set(PARTS[: len(names)])


def times_from_parts(table: Table, names: list[str], cfg: Any) -> pd.DatetimeIndex:
    columns = {part_of(name): table.find(name) for name in names}
    calendar = {part: read_part(table, columns[part], cfg) for part in PARTS[:3] if part in columns}
    dates = pd.to_datetime(pd.DataFrame({"day": 1, **calendar}), errors="coerce")
    smallest = columns.get("day", columns["month"])
    refuse(table, smallest, dates.isna().to_numpy(), "gives no real date; mend the row, or set --time")
    clock = [name for part, name in columns.items() if part in CLOCK_LIMITS]
    return add_clock(pd.DatetimeIndex(dates).as_unit("us"), table, clock, cfg)


def add_clock(dates: pd.DatetimeIndex, table: Table, names: list[str], cfg: Any) -> pd.DatetimeIndex:
    """The dates, moved on by the columns of hours, minutes and seconds."""
    for name in map(table.find, names):
        part = part_of(name)
        values = read_part(table, name, cfg)
        refuse(table, name, (values < 0) | (values > CLOCK_LIMITS[part]), f"is no {part}; mend it, or set --time")
        dates = dates + pd.to_timedelta(values, unit=part)
    return dates.as_unit("us")


def read_part(table: Table, name: str, cfg: Any) -> np.ndarray:
    cells = table.frame[name].str.strip()
    refuse(table, name, missing(cells), "is no time; fill it in or delete the row")
    if part_of(name) == "month":
        for number, month in enumerate(MONTHS, 1):
            cells = cells.str.replace(rf"(?i)^{month}[a-z]*\.?$", str(number), regex=True)
    return to_numbers(replace(table, frame=cells.to_frame(name)), name, cfg, "mend it, or set --time")
