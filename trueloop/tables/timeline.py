"""Put a table's rows on an even grid of times: find the time column, sort, and name repeats and gaps."""

import shlex
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from trueloop.messages import require
from trueloop.tables.date_parts import CLOCK_LIMITS, add_clock, are_parts, find_parts, part_of, times_from_parts
from trueloop.tables.dates import CLOCK, DATE, date_order, date_share, to_times
from trueloop.tables.numeric import matches, missing, number_share, refuse, to_numbers
from trueloop.tables.table import Table, count, fold, is_format_1, log

COUNTER_NAMES = {"date", "time", "timestamp", "year", "step", "period", "index", "unnamed 1", "unnamed: 0"}
MOST_STEPS_A_ROW = 3  # an emptier grid means a wrong date or an irregular series, not a few gaps

Step = str | float  # a pandas frequency such as "h" or "MS", or a difference of numbers
Report = Callable[[str], None]


def find_time_columns(table: Table, cfg: Any) -> list[str]:
    """--time, or the first column of dates (with its clock time), or year, month and so on, or a counter."""
    if cfg.time:
        return [table.find(name, "--time") for name in cfg.time]
    head = table.take(slice(1000))
    for name in table.names:
        if date_share(head, name) > 0.5:
            has_clock = date_share(head, name, f".*{CLOCK}.*") > 0
            clocks = [other for other in table.names if not has_clock and date_share(head, other, CLOCK) > 0.5]
            if has_clock or clocks or is_format_1(cfg) or not has_repeats(head, [name], cfg):
                return [name, *clocks[:1]]
            return [name, *find_parts(head, "hour")]
    if not is_format_1(cfg) and are_parts(parts := find_parts(head, "year")):
        return parts
    counters = [name for name in table.names if fold(name) in COUNTER_NAMES and not has_repeats(head, [name], cfg)]
    return counters[:1]


def series_columns(table: Table, cfg: Any) -> list[str]:
    return [table.find(name, "--series") for name in getattr(cfg, "series", None) or []]


def has_repeats(table: Table, names: list[str], cfg: Any) -> bool:
    """Whether two rows of one series agree in these columns."""
    return bool(table.frame.duplicated([*names, *series_columns(table, cfg)]).any())


def read_times(table: Table, names: list[str], cfg: Any, usual: str = "") -> tuple[pd.Index, str]:
    """Each row's time (a date or a number), and the order of day and month."""
    if are_parts(names):
        return times_from_parts(table, names, cfg), ""
    clock = [name for name in names[1:] if part_of(name) in CLOCK_LIMITS and number_share(table, name) > 0.5]
    if clock:
        dates, order = read_times(table, [name for name in names if name not in clock], cfg, usual)
        require(isinstance(dates, pd.DatetimeIndex), f"--time: {names[0]!r} must hold dates to go with {clock[0]!r}")
        return add_clock(dates, table, clock, cfg), order
    cells = [table.frame[table.find(name)].str.strip() for name in names]
    joined = cells[0].str.cat(cells[1:], sep=" ") if cells[1:] else cells[0]
    joined = joined.str.replace(r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-3]\d)( |$)", r"\1-\2-\3\4", regex=True)
    name = " ".join(names)
    table = replace(table, frame=joined.to_frame(name))
    refuse(table, name, missing(joined), "is no time; fill it in or delete the row")
    if matches(joined, DATE).mean() < 0.5 and number_share(table, name) > 0.5:
        return pd.Index(to_numbers(table, name, cfg)), ""
    order = date_order(table, name, cfg, usual)
    return to_times(table, name, order, "mend it, or set --time"), order


def in_order(values: pd.DataFrame, table: Table, cfg: Any, report: Report = log.info) -> pd.DataFrame:
    """`values`, whose index holds the times of the table's rows, sorted and with one row a time."""
    times = values.index
    if times.has_duplicates:
        row = int(times.duplicated().argmax())
        if cfg.repeats == "refuse":
            first = table.frame.index[(times == times[row]).argmax()]
            raise ValueError(
                f"{table.where(row)}: the time {times[row]} is on {table.unit} {first} too; "
                f"{series_advice(table, times, cfg)}, or set --repeats mean"
            )
        report(f"{table.source}: averaged {count(times.duplicated().sum(), 'row')} into others of the same time")
    if not times.is_monotonic_increasing:
        report(f"{table.source}: sorted the rows by time")
    return values.groupby(level=0).mean() if times.has_duplicates else values.sort_index()


def series_advice(table: Table, times: pd.Index, cfg: Any) -> str:
    """Name the column that tells the rows of a repeated time apart, if there is one."""
    for name in table.names[:100]:
        cells = table.frame[name]
        if cells.nunique() <= len(table) / 2 and pd.MultiIndex.from_arrays([cells, times]).is_unique:
            names = shlex.join([*series_columns(table, cfg), name])
            return f"if the file holds several series, set --series {names}"
    return "keep one row a time"


def find_step(times: pd.Index) -> Step:
    """The usual distance between sorted times, allowing for months, years and working days."""
    if len(times) < 2:
        raise ValueError("a series needs more than one time; add rows")
    if not isinstance(times, pd.DatetimeIndex):
        return float(f"{pd.Series(np.diff(times)).mode()[0]:.9g}")
    usual = times.to_series().diff().mode()[0]
    if usual >= pd.Timedelta(days=28) and (times.is_month_end.all() or times.day.nunique() == 1):
        months = pd.Series(np.diff(times.year * 12 + times.month)).mode()[0]
        return f"{months}{'ME' if times.is_month_end.all() else 'MS'}"
    if usual == pd.Timedelta(days=1) and len(times) > 10 and (times.day_of_week < 5).all():
        return "B"
    if usual == pd.Timedelta(days=usual.days):
        return "D" if usual.days == 1 else f"{usual.days}D"
    return pd.tseries.frequencies.to_offset(usual).freqstr


def season_of(step: Step) -> int:
    """The steps after which such data tends to repeat: a day of hours, a week of days, a year of months; or 0."""
    if not isinstance(step, str):
        return 0
    if step.endswith(("MS", "ME")):
        steps = 12 / int(step[:-2])
    elif step.endswith(("D", "B")):
        steps = {"D": 7, "B": 5, "7D": 52}.get(step, 0)
    else:
        steps = pd.Timedelta(days=1) / pd.Timedelta(pd.tseries.frequencies.to_offset(step))
    return int(steps) if steps > 1 and steps % 1 == 0 else 0


def steps_from(start: Any, step: Step, periods: int) -> pd.Index:
    """`periods` times, from `start` on."""
    if isinstance(step, float):
        return pd.Index(start + step * np.arange(periods))
    into_month = pd.Timedelta(days=start.day - 1 if step.endswith("MS") else 0)
    return pd.date_range(start - into_month, periods=periods, freq=step, unit="us") + into_month


def on_grid(values: pd.DataFrame, step: Step, source: str, report: Report = log.info) -> pd.DataFrame:
    """A row for every step from the first time to the last, with NaN in the gaps."""
    times, mend = values.index, "mend the times, or set --gaps ignore to take the rows as consecutive"
    if isinstance(step, float):
        places = (times.to_numpy() - times[0]) / step
        places = np.where(np.abs(places - places.round()) < 0.01, places.round(), -1).astype(np.int64)
    else:
        places = grid_places(times, step)
    if (places >= MOST_STEPS_A_ROW * len(times)).any():
        row = int(np.argmax(times[1:] - times[:-1]))
        raise ValueError(
            f"{source}: most steps of {step} have no row (none between {times[row]} and {times[row + 1]}); {mend}"
        )
    if (places < 0).any():
        raise ValueError(f"{source}: the time {times[places.argmin()]} falls between steps of {step}; {mend}")
    grid = steps_from(times[0], step, places[-1] + 1)
    if gaps := len(grid) - len(times):
        first = grid[np.argmax(np.diff(places) > 1) + 1]
        report(f"{source}: took {count(gaps, 'missing time')} as blank (first: {first}; --gaps)")
    return values.set_axis(places).reindex(range(len(grid))).set_axis(grid)


def grid_places(times: pd.Index, step: str) -> np.ndarray:
    """Each time's number of steps from the first; -1 between steps, and the limit for any beyond it."""
    limit = MOST_STEPS_A_ROW * len(times)
    grid = steps_from(times[0], step, len(times))
    if grid[-1] < times[-1]:
        grid = steps_from(times[0], step, limit)
    return np.where(times > grid[-1], limit, grid.get_indexer(times))
