"""Put a table's rows on an even grid of times: sort them, and name repeats and gaps."""

import shlex
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from trueloop.messages import require
from trueloop.tables.table import Table, count
from trueloop.tables.time_columns import series_columns

MOST_STEPS_A_ROW = 3  # an emptier grid means a wrong date or an irregular series, not a few gaps

Step = str | float  # a pandas frequency such as "h" or "MS", or a difference of numbers
Report = Callable[[str], None]


def in_order(values: pd.DataFrame, table: Table, cfg: Any, report: Report) -> pd.DataFrame:
    """`values`, whose index holds the times of the table's rows, sorted and with one row a time."""
    times = values.index
    if times.has_duplicates:
        row = int(times.duplicated().argmax())
        if cfg.repeats == "refuse":
            first = table.frame.index[(times == times[row]).argmax()]
            raise ValueError(
                f"{table.where(row)}: the time {times[row]} is on {table.unit} {first} too; "
                f"{series_advice(table, times, cfg)}, or set --repeats mean; if that column is no time, set --time"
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
    require(len(times) > 1, "a series needs more than one time; add rows")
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


def on_grid(values: pd.DataFrame, step: Step, source: str, report: Report) -> pd.DataFrame:
    """A row for every step from the first time to the last, with NaN in the gaps."""
    times, mend = values.index, "mend the times, or set --gaps ignore to take the rows as consecutive"
    if isinstance(step, float):
        places = (times.to_numpy() - times[0]) / step
        places = np.where(np.abs(places - places.round()) < 0.01, places.round(), -1).astype(np.int64)
    else:
        places = grid_places(times, step)
    if (places >= MOST_STEPS_A_ROW * len(times)).any():
        row = int(np.argmax(times[1:] - times[:-1]))
        gap = f"none between {times[row]} and {times[row + 1]}"
        raise ValueError(f"{source}: most steps of {step} have no row ({gap}); {mend}")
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
