"""Cut series into splits in time order, so that nothing held out is older than what is trained on."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from trueloop.messages import flag, log, require
from trueloop.rules.tables import TableRules
from trueloop.tables.series import Key, read_many_series, read_values
from trueloop.tables.table import Table
from trueloop.tasklib.splits import check_options, is_given, is_training

Spans = dict[str, tuple[int, int]]  # the steps at which each split starts and ends


@dataclass
class Series:
    key: Key
    values: pd.DataFrame  # a row a step, and NaN for blanks
    spans: Spans

    def training_part(self) -> pd.DataFrame:
        return self.values.iloc[: self.spans["train"][1]]


def check_split_options(tables: dict[str, Table], cfg: Any) -> None:
    if not TableRules.of(cfg).held_out_rows_are_new or not is_training(cfg):
        return
    for name in ("group", "split_seed", "split_copies"):
        require(getattr(cfg, name) is None, f"a series is cut in time order, so drop {flag(name)}")
    check_options(tables, cfg)
    follows_val = "val" in tables and is_given(cfg, "test_fraction")
    require(not follows_val, "test rows must follow the validation data; give --test-data, not --test-fraction")


def in_sequences(tables: dict[str, Table], plan: dict, cfg: Any) -> list[dict[str, Table]]:
    """The tables, as runs that follow each other in time. A further validation file may instead run beside one."""
    if not plan["time"] or not tables.keys() - {"train", "val", "test"}:
        return [tables]
    times = {name: read_values(table, plan, cfg).index for name, table in tables.items()}
    sequences = [["train", "val"]]
    for name in [name for name in tables if name.startswith("val_")]:
        earlier = next((names for names in sequences if times[names[-1]].max() < times[name].min()), None)
        if earlier is None:
            sequences.append(earlier := ["train"])
        earlier.append(name)
    sequences[0] += ["test"] * ("test" in tables)
    return [{name: tables[name] for name in names} for names in sequences]


def split_series(tables: dict[str, Table], plan: dict, cfg: Any) -> list[Series]:
    """Every series of the tables. The splits that the data lacks are cut from the end of "train"."""
    if "val" in tables and "test" not in tables and cfg.test_fraction:
        log.info("no test split: it would have to follow the validation data (--test-data)")
    found = []
    left_out = 0
    for key, (values, ends) in read_many_series(list(tables.values()), plan, cfg).items():
        if 0 < cfg.max_rows < ends[0] and not cfg.new_data:
            require(len(tables) == 1, "--max-rows would leave a gap before the validation or test data; drop it")
            left_out += ends[0] - cfg.max_rows
            ends = [cfg.max_rows]
        found.append(Series(key, values, dict(zip(tables, zip([0, *ends], ends, strict=False), strict=True))))
    if left_out:
        log.info(f"left out the last {left_out:,} steps (--max-rows)")
    share_a_clock = plan["time"] and TableRules.of(cfg).series_share_a_clock
    if share_a_clock:
        refuse_overlap(found, tables)
    if not cfg.new_data and not any(name.startswith("val") for name in tables):
        for series in [found] if share_a_clock else [[each] for each in found]:
            cut_together(series, cfg)
    return found


def cut_together(series: list[Series], cfg: Any) -> None:
    """At times that are the same for all. Series move together, so one's future would give away another's."""
    times = [each.training_part().index for each in series]
    pooled = times[0].append(times[1:]).sort_values()
    for split, span in spans_of(len(pooled), "test" in series[0].spans, cfg).items():
        for each, own in zip(series, times, strict=True):
            start, end = (int(own.searchsorted(pooled[at])) if at < len(pooled) else len(own) for at in span)
            each.spans[split] = (start, end)
    for each in series:
        each.spans = {split: each.spans[split] for split in ("train", "val", "test") if split in each.spans}


def spans_of(steps: int, has_test: bool, cfg: Any) -> Spans:
    """With --folds, a fold validates on a later block than the one before it, and trains on all that precedes it."""
    spans, end = {}, steps
    if cfg.test_fraction and not has_test:
        end -= round(cfg.test_fraction * steps)
        spans["test"] = (end, steps)
    if folds := getattr(cfg, "folds", None):
        spans["val"] = (end * (cfg.fold + 1) // (folds + 1), end * (cfg.fold + 2) // (folds + 1))
    elif cfg.val_fraction:
        spans["val"] = (max(end - round(cfg.val_fraction * steps), 0), end)
    return spans | {"train": (0, spans["val"][0] if "val" in spans else end)}


def refuse_overlap(series: list[Series], tables: dict[str, Table]) -> None:
    """Between series; `read_many_series` has checked each one."""
    trained = [each.training_part().dropna(how="all").index for each in series]
    last = max((times[-1] for times in trained if len(times)), default=None)
    for name in [name for name in tables if name != "train" and last is not None]:
        first = min(each.values.index[start] for each in series for start, end in [each.spans[name]] if start < end)
        require(
            first > last,
            f"{tables[name].source} starts at {first}, but a series is trained on up to {last}; cut all series at one "
            "time, or set --time none if their times are unrelated",
        )
