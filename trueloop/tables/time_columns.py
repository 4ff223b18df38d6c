"""Find the columns that hold a table's time, and read them."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from trueloop.messages import require
from trueloop.tables.date_parts import CLOCK_LIMITS, add_clock, are_parts, find_parts, part_of, times_from_parts
from trueloop.tables.dates import CLOCK, DATE, ZONE, date_order, date_share, find_last_year, plain, to_times
from trueloop.tables.numeric import matches, missing, number_share, refuse, to_numbers
from trueloop.tables.periods import IN_DIGITS, rewrite_by_first
from trueloop.tables.table import Table, fold

COUNTER_NAMES = {"date", "time", "timestamp", "year", "step", "period", "index", "unnamed 1", "unnamed: 0"}
TIME_NAME = re.compile(r"(date ?)?time( ?stamp)?|date|datum|fecha|year|quarter|month|week|day|period|step|ds|ts")
NO_DAY_NUMBERS = re.compile(r"time|t|step|index|id|unnamed.*|.*(sec|second|ms|sample|frame|cycle)s?\)?")
YEAR_PARTS = {"quarter": "Q", "qtr": "Q", "week": "W"}
HOUR, DAY = 3600, 86_400  # seconds
EXCEL_DAYS = (18_264, 73_051)  # 1950 to 2100
MEND = "mend it, or set --time to another column, or to none to take the rows in their order"


def find_time_columns(table: Table, cfg: Any) -> list[str]:
    """--time, or the first column of dates (with its clock time), or year, month and so on, or a counter."""
    if cfg.time == ["none"] and "none" not in table.names:
        return []
    if cfg.time:
        return [table.find(name, "--time") for name in cfg.time]
    head = table.take(slice(1000))
    for name in table.names:
        if date_share(head, name) > 0.5:
            has_clock = date_share(head, name, f".*{CLOCK}.*") > 0
            clocks = [other for other in table.names if not has_clock and date_share(head, other, CLOCK) > 0.5]
            if has_clock or clocks or not table.rules.times_come_in_parts or not has_repeats(head, [name], cfg):
                return [name, *clocks[:1]]
            return [name, *find_parts(head, "hour")]
    if table.rules.times_come_in_parts and are_parts(parts := find_parts(head, "year")):
        return parts
    counters = [name for name in table.names if fold(name) in COUNTER_NAMES and not has_repeats(head, [name], cfg)]
    return (table.rules.reads_rare_times and likely_time(head, cfg)) or counters[:1]


def likely_time(table: Table, cfg: Any) -> list[str]:
    """What a person would take for the time. If it cannot be read, a refusal is better than a guess at the order."""
    taken = series_columns(table, cfg) + [table.find(name, "--variables") for name in cfg.variables or []]
    names = [name for name in table.names if name not in taken]
    years, parts = ([name for name in names if fold(name) in known] for known in (["year"], YEAR_PARTS))
    if years and parts and has_repeats(table, parts[:1], cfg):
        return [years[0], parts[0]]
    distinct = [name for name in names if not has_repeats(table, [name], cfg)]
    named = [name for name in names if TIME_NAME.fullmatch(fold(name))]
    texts = [name for name in distinct if number_share(table, name) < 0.5]
    labels = [name for name in texts if matches(table.frame[name], r".*\d.*").all()]
    counting = [name for name in names[:1] if name in distinct and len(table.names) > 1 and counts_evenly(table, name)]
    return [*(name for name in named if name in distinct), *labels, *named, *counting][:1]


def counts_evenly(table: Table, name: str) -> bool:
    cells = table.frame[name].str.strip()
    if cells.nunique() < 3 or not matches(cells, r"-?\d{1,18}").all():
        return False
    numbers = cells.astype("int64").drop_duplicates()
    is_sorted = numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing
    return is_sorted and numbers.diff().value_counts(normalize=True).iloc[0] > 0.8


def series_columns(table: Table, cfg: Any) -> list[str]:
    return [table.find(name, "--series") for name in getattr(cfg, "series", None) or []]


def has_repeats(table: Table, names: list[str], cfg: Any) -> bool:
    """Whether two rows of one series agree in these columns."""
    return bool(table.frame.duplicated([*names, *series_columns(table, cfg)]).any())


def plan_times(table: Table, names: list[str], cfg: Any) -> tuple[pd.Index, dict]:
    """The training data's times, and for meta how they were read."""
    times, plan = read_times(table, names, cfg, {})
    if not table.rules.reads_rare_times or getattr(times, "tz", None) is None:
        return times, plan
    local, _ = read_times(table, names, cfg, plan | {"local": True})
    if len(clocks_of(local)) == 1 or len(clocks_of(local)) < len(clocks_of(times)):  # as a row each midnight is
        times, plan = local, plan | {"local": True}
    clocks = clocks_of(times)
    clock = int(clocks[np.isin((clocks - HOUR) % DAY, clocks).argmax()])  # that of winter
    moved = at_one_clock(times, clock)
    if table.rules.follows_summer_time and len(clocks_of(moved)) == 1 and moved.nunique() == times.nunique():
        return moved, plan | {"clock": clock}
    return times, plan


def clocks_of(times: pd.DatetimeIndex) -> pd.Index:
    """The times of day that occur, in seconds."""
    return (times - times.normalize()).unique().total_seconds()


def at_one_clock(times: pd.DatetimeIndex, clock: int) -> pd.DatetimeIndex:
    """In UTC, a row each day, week or month comes an hour earlier in summer."""
    late = ((times - times.normalize()).total_seconds() - clock + HOUR) % DAY - HOUR
    return (times - pd.to_timedelta(np.where(abs(late) == HOUR, late, 0), unit="s")).as_unit("us")


def read_times(table: Table, names: list[str], cfg: Any, plan: dict) -> tuple[pd.Index, dict]:
    """Each row's time (a date or a number), and the plan, with what it left open."""
    if are_parts(names):
        return times_from_parts(table, names, cfg), plan
    clock = [name for name in names[1:] if part_of(name) in CLOCK_LIMITS and number_share(table, name) > 0.5]
    if clock:
        dates, plan = read_times(table, [name for name in names if name not in clock], cfg, plan)
        require(isinstance(dates, pd.DatetimeIndex), f"--time: {names[0]!r} must hold dates to go with {clock[0]!r}")
        return add_clock(dates, table, clock, cfg), plan
    name, cells = " ".join(names), joined(table, names)
    if plan.get("local"):
        cells = cells.str.replace(f"({CLOCK}){ZONE}$", r"\1", regex=True)
    table = replace(table, frame=cells.to_frame(name))
    refuse(table, name, missing(cells), "is no time; fill it in or delete the row")
    if matches(plain(table, name), DATE).mean() < 0.5 and number_share(table, name) > 0.5:
        numbers = to_numbers(table, name, cfg)
        refuse(table, name, np.isnan(numbers), "is no time; fill it in or delete the row")
        return from_day_numbers(numbers) if are_day_numbers(numbers, name, table) else pd.Index(numbers), plan
    order = date_order(table, name, cfg, plan.get("date_order", ""))
    if not plan and table.rules.centuries_are_kept:
        plan = {"last_year": find_last_year(table, name, order, MEND)}
    times = to_times(table, name, order, MEND, plan.get("last_year", 0))
    return at_one_clock(times, plan["clock"]) if "clock" in plan else times, plan | {"date_order": order}


def joined(table: Table, names: list[str]) -> pd.Series:
    """The columns as one."""
    first, *rest = (table.frame[table.find(name)].str.strip() for name in names)
    if len(rest) == 1 and (letter := YEAR_PARTS.get(fold(names[1]))):
        rest = [rest[0].str.replace(r"^(\d)", rf"{letter}\1", regex=True)]
    cells = first.str.cat(rest, sep=" ") if rest else first
    cells = cells.str.replace(r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)( |$)", r"\1-\2-\3\4", regex=True)
    return rewrite_by_first(cells, IN_DIGITS) if table.rules.reads_rare_times else cells


def are_day_numbers(numbers: np.ndarray, name: str, table: Table) -> bool:
    """As a spreadsheet shows dates that have lost their format."""
    in_range = EXCEL_DAYS[0] <= numbers.min() and numbers.max() <= EXCEL_DAYS[1]
    return table.rules.reads_rare_times and in_range and not NO_DAY_NUMBERS.fullmatch(fold(name))


def from_day_numbers(days: np.ndarray) -> pd.DatetimeIndex:
    """They are often saved with five or six decimals, so whole minutes are taken where all are near one."""
    minutes = days * 1440
    seconds = minutes.round() * 60 if np.abs(minutes - minutes.round()).max() < 0.01 else (days * 86_400).round()
    return (pd.Timestamp("1899-12-30") + pd.to_timedelta(seconds, unit="s")).as_unit("us")
