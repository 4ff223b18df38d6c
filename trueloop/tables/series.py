"""Read tables as one series of many variables, and cut it into splits in time order."""

from typing import Any

import numpy as np
import pandas as pd

from trueloop.tables.features import ID_NAME, MOSTLY, report
from trueloop.tables.numeric import number_share, to_numbers
from trueloop.tables.table import Table, fold, listing, log
from trueloop.tables.timeline import find_step, find_time_columns, in_order, on_grid, read_times


def plan_series(table: Table, cfg: Any) -> dict:
    """Which columns hold the time and the variables, and the time's step, as JSON for meta."""
    time = find_time_columns(table, cfg)
    others = [name for name in table.names if name not in time]
    variables = list(dict.fromkeys(table.find(name, "--variables") for name in cfg.variables or []))
    if not variables:
        measured = [name for name in others if not ID_NAME.fullmatch(fold(name))]
        variables = [name for name in measured if number_share(table, name) >= MOSTLY]
    if not variables:
        raise ValueError(f"{table.source} has no column of numbers to forecast; see --variables and --delimiter")
    plan = {"time": time, "date_order": "", "step": 1.0, "variables": variables}
    if time:
        times, plan["date_order"] = read_times(table, time, cfg)
        plan["step"] = find_step(times.unique().sort_values())
        log.info(f"time: {listing(time)}, in steps of {plan['step']}")
    else:
        log.info("time: no column of dates, so the rows are taken in their order (--time)")
    log.info(f"variables: {listing(variables, most=50)}")
    if left_out := [name for name in others if name not in variables]:
        log.info(f"left out (--variables): {listing(left_out, most=50)}")
    return plan


def read_series(tables: list[Table], plan: dict, cfg: Any) -> tuple[pd.DataFrame, list[int]]:
    """The tables one after the other, a row a step and NaN for blanks; and the step at which each ends."""
    parts: list[pd.DataFrame] = []
    for table in tables:
        part = read_part(table, plan, cfg, rows_before=sum(map(len, parts)))
        if parts and clash(parts[-1], part):
            raise ValueError(
                f"{table.source} starts at {part.index[0]}, not after {parts[-1].index[-1]}; "
                "training, validation and test data must follow each other in time, written alike"
            )
        parts.append(part)
    if zone := getattr(parts[-1].index, "tz", None):
        parts = [part.tz_convert(zone) for part in parts]
    series = pd.concat(parts)
    report("left out of the scores, and carried the last value over,", series.isna().sum().to_dict(), "blank")
    if cfg.gaps == "fill":
        series = on_grid(series, plan["step"], ", ".join(table.source for table in tables))
    starts = series.index.get_indexer([part.index[0] for part in parts[1:]], method="nearest")
    return series, [*map(int, starts), len(series)]


def clash(earlier: pd.DataFrame, later: pd.DataFrame) -> bool:
    """Whether the parts overlap, or cannot be compared as only one has a time zone."""
    zoned = [getattr(part.index, "tz", None) is not None for part in (earlier, later)]
    return zoned[0] != zoned[1] or earlier.index[-1] >= later.index[0]


def read_part(table: Table, plan: dict, cfg: Any, rows_before: int) -> pd.DataFrame:
    mend = "mend it" if cfg.meta else "mend it, or leave the column out of --variables"
    values = pd.DataFrame({name: to_numbers(table, name, cfg, mend) for name in plan["variables"]})
    if not plan["time"]:
        return values.set_axis(np.arange(1.0, len(values) + 1) + rows_before)
    times, _ = read_times(table, plan["time"], cfg, plan["date_order"])
    if isinstance(times, pd.DatetimeIndex) != isinstance(plan["step"], str):
        kind = "dates" if isinstance(plan["step"], str) else "numbers"
        raise ValueError(f"{table.source}: {listing(plan['time'])} must hold {kind}, as in the training data")
    return in_order(values.set_axis(times), table, cfg)


def split_ends(ends: dict[str, int], cfg: Any) -> dict[str, int]:
    """The step at which each split ends. Those that the data lacks are cut from the end of "train"."""
    ends, steps = dict(ends), ends["train"]
    if "val" in ends and "test" not in ends and cfg.test_fraction:
        log.info("no test split: it would have to follow the validation data (--test-data)")
    for split, fraction in (("test", cfg.test_fraction), ("val", cfg.val_fraction)):
        if fraction and split not in ends and "val" not in ends:
            ends[split] = ends["train"]
            ends["train"] -= round(fraction * steps)
    return {split: ends[split] for split in ("train", "val", "test") if split in ends}
