"""Read tables as series of many variables."""

from typing import Any

import numpy as np
import pandas as pd

from trueloop.messages import require
from trueloop.tables.date_parts import PARTS
from trueloop.tables.dates import report_order
from trueloop.tables.features import ID_NAME, infer_kind, report
from trueloop.tables.groups import words_of
from trueloop.tables.numeric import MOSTLY, is_quantity, number_share, refuse, to_numbers
from trueloop.tables.reader import reading_facts
from trueloop.tables.table import SPACE_ALIGNED, Table, count, fold, listing, log
from trueloop.tables.time_columns import find_time_columns, plan_times, read_times, series_columns
from trueloop.tables.timeline import Report, find_step, in_order, on_grid

Key = tuple[str, ...]  # a series' values in the --series columns; () for a table of one series
MOST_NOTES = 5  # about single series, of which a table may hold thousands


def plan_series(table: Table, cfg: Any) -> dict:
    """Which columns hold the time, the series and the variables, and the time's step, as JSON for meta."""
    series = series_columns(table, cfg)
    time = find_time_columns(table, cfg)
    others = [name for name in table.names if name not in time + series]
    variables = list(dict.fromkeys(table.find(name, "--variables") for name in cfg.variables or []))
    groups = rows_by_series(table, series)
    longest = max(groups.values(), key=len)  # other series may fall on other days
    if not variables:
        variables = measured_columns(table, [name for name in others if not is_id(table, name, longest)], bool(time))
    require(set(series).isdisjoint(time + variables), "--series names the time or a variable; give another column")
    plan = {"time": time, "date_order": "", "step": 1.0, "variables": variables}
    if time:
        times, reading = plan_times(table, time, cfg)
        plan |= reading | {"step": find_step(times[longest].unique().sort_values())}
        log.info(f"time: {listing(time)}, in steps of {plan['step']}")
        report_order(time[0], reading.get("date_order", ""))
    else:
        log.info("time: no column of dates, so the rows are taken in their order (--time)")
    if series:
        plan["series"] = series
        log.info(f"series: {len(groups):,} by {listing(series)}: {listing(list(map(name_of, groups)))}")
    log.info(f"variables: {listing(variables, most=50)}")
    if left_out := [name for name in others if name not in variables]:
        log.info(f"left out (--variables): {listing(left_out, most=50)}")
    return plan | reading_facts(table, cfg)


def is_id(table: Table, name: str, rows: np.ndarray) -> bool:
    """By its name, unless the rows of a series hold measurements in it."""
    if not table.rules.ids_are_observed:
        return bool(ID_NAME.fullmatch(fold(name)))
    return bool(ID_NAME.fullmatch(words_of(table, name))) and infer_kind(table.take(rows), name) != "number"


def measured_columns(table: Table, names: list[str], has_time: bool) -> list[str]:
    """Those that hold numbers, without what only restates the time."""
    variables = [name for name in names if number_share(table, name) >= MOSTLY or is_quantity(table, name)]
    if has_time and table.rules.times_come_in_parts:
        variables = [name for name in variables if fold(name) not in PARTS[:5]] or variables
    fix = SPACE_ALIGNED if table.is_space_aligned() else "see --variables and --delimiter"
    require(variables, f"{table.source} has no column of numbers to forecast; {fix}")
    return variables


def name_of(key: Key) -> str:
    return " / ".join(key)


def rows_by_series(table: Table, names: list[str]) -> dict[Key, np.ndarray]:
    """The positions of each series' rows. The series are sorted, so that the rows' order does not matter."""
    if not names:
        return {(): np.arange(len(table))}
    labels = [table.labels(name) for name in names]
    for name, cells in zip(names, labels, strict=True):
        refuse(table, table.find(name), np.array(cells) == "", "names no series; fill it in or delete the row")
    groups: dict[Key, list[int]] = {}
    for row, key in enumerate(zip(*labels, strict=True)):
        groups.setdefault(key, []).append(row)
    return {key: np.array(groups[key]) for key in sorted(groups)}


def read_many_series(tables: list[Table], plan: dict, cfg: Any) -> dict[Key, tuple[pd.DataFrame, list[int]]]:
    """Each series through all tables, a row a step and NaN for blanks; and the step at which each table ends."""
    notes: list[str] = []
    parts: dict[Key, dict[int, pd.DataFrame]] = {}
    blanks = pd.Series(0, plan["variables"])
    for index, table in enumerate(tables):
        values = read_values(table, plan, cfg)
        for key, rows in rows_by_series(table, plan.get("series", [])).items():
            earlier = list(parts.setdefault(key, {}).values())
            if plan["time"]:
                part = in_order(values.iloc[rows], table.take(rows), cfg, notes.append)
            else:
                part = values.iloc[rows].set_axis(np.arange(1.0, len(rows) + 1) + sum(map(len, earlier)))
            if earlier and clash(earlier[-1], part):
                raise ValueError(
                    f"{place(table.source, key)} starts at {part.index[0]}, not after {earlier[-1].index[-1]}; "
                    "training, validation and test data must follow each other in time, written alike"
                )
            parts[key][index] = part
            blanks += part.isna().sum()
    report("left out of the scores, and carried the last value over,", blanks.to_dict(), "blank")
    source = ", ".join(table.source for table in tables)
    series = {key: join(parts[key], len(tables), plan, cfg, place(source, key), notes.append) for key in parts}
    report_some(notes)
    return series


def place(source: str, key: Key) -> str:
    return f"{source}, series {name_of(key)!r}" if key else source


def report_some(notes: list[str]) -> None:
    notes = list(dict.fromkeys(notes))
    for note in notes[:MOST_NOTES]:
        log.info(note)
    if len(notes) > MOST_NOTES:
        log.info(f"and {count(len(notes) - MOST_NOTES, 'more such note')}")


def join(
    parts: dict[int, pd.DataFrame], tables: int, plan: dict, cfg: Any, source: str, note: Report
) -> tuple[pd.DataFrame, list[int]]:
    """One series from its parts, by the number of their table. It may be absent from some."""
    if zone := getattr(parts[max(parts)].index, "tz", None):
        parts = {index: part.tz_convert(zone) for index, part in parts.items()}
    series = pd.concat(parts.values())
    if cfg.gaps == "fill":
        series = on_grid(series, plan["step"], source, note)
    found = series.index.get_indexer([part.index[0] for part in parts.values()], method="nearest")
    starts = dict(zip(parts, map(int, found), strict=True))
    ends = [min((starts[later] for later in starts if later > index), default=len(series)) for index in range(tables)]
    return series, ends


def clash(earlier: pd.DataFrame, later: pd.DataFrame) -> bool:
    """Whether the parts overlap, or cannot be compared as only one has a time zone."""
    zoned = [getattr(part.index, "tz", None) is not None for part in (earlier, later)]
    return zoned[0] != zoned[1] or earlier.index[-1] >= later.index[0]


def read_values(table: Table, plan: dict, cfg: Any) -> pd.DataFrame:
    """The variables, a row for each of the table's, with its time as the index."""
    mend = "mend it" if cfg.meta else "mend it, or leave the column out of --variables"
    values = pd.DataFrame({name: to_numbers(table, name, cfg, mend) for name in plan["variables"]})
    if not plan["time"]:
        return values
    times, _ = read_times(table, plan["time"], cfg, plan)
    if isinstance(times, pd.DatetimeIndex) != isinstance(plan["step"], str):
        kind = "dates" if isinstance(plan["step"], str) else "numbers"
        raise ValueError(f"{table.source}: {listing(plan['time'])} must hold {kind}, as in the training data")
    return values.set_axis(times)
