"""Decide how to take each column of a table (a JSON plan, fitted on training rows), and apply that plan."""

import math
import re
from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from trueloop.classification import label_order, look_up, loosely
from trueloop.messages import log, require
from trueloop.tables import numeric
from trueloop.tables.date_parts import part_of
from trueloop.tables.dates import date_order, date_share, find_last_year, report_order, to_times
from trueloop.tables.groups import has_id_name, label_keys, words_of
from trueloop.tables.numeric import MOST_NUMBERED_CLASSES, MOSTLY
from trueloop.tables.table import SPACE_ALIGNED, Table, count, fold, listing
from trueloop.tasklib.keys import keys_of

MAX_CATEGORIES = 10_000  # of a column; rarer ones count as unseen
ID_NAME = re.compile(r"(.* )?(id|uuid|key)|index|idx|row( number)?|no\.?|nr\.?|#|unnamed:? \d+")
MEND = "mend it, or give the column to --categorical or --ignore"
KINDS = ("number", "date", "category")


def choose_columns(table: Table, whole: Table, target: str, cfg: Any, group: str = "") -> list[dict]:
    """How to read each input column of `table`. `whole` has the held-out rows too, and settles how dates are spelt."""
    chosen: dict[str, str] = {}
    for flag, kind in (("ignore", "--ignore"), ("categorical", "category"), ("numeric", "number")):
        for name in (table.find(name, f"--{flag}") for name in getattr(cfg, flag) or []):
            if chosen.setdefault(name, kind) != kind:
                raise ValueError(f"{name!r} is given to two of --ignore, --categorical and --numeric; pick one")
    chosen.setdefault(group, "--group")  # the ids of held-out rows are new, so they could only mislead
    units = {name: numeric.unit_of(table, name, chosen.get(name) == "number") for name in table.names}
    kinds = {
        name: chosen.get(name) or ("number" if units[name] else infer_kind(table, name, target))
        for name in table.names
        if name != target
    }
    plans = [choose_reading(whole, name, kind, units[name], cfg) for name, kind in kinds.items() if kind in KINDS]
    for kind in dict.fromkeys(kinds.values()):
        names = listing([name for name in kinds if kinds[name] == kind], most=50)
        log.info(f"{kind} columns: {names}" if kind in KINDS else f"left out ({kind}): {names}")
    if not plans:
        fix = SPACE_ALIGNED if table.is_space_aligned() else "see --categorical, --numeric"
        raise ValueError(f"{table.source} has no column to predict {target!r} from; {fix}")
    return plans


def plan_columns(train: Table, whole: Table, target: str, cfg: Any, chosen: list[dict] | None = None) -> list[dict]:
    """A plan for every input column: what `choose_columns` gave, with the scalers and categories of `train`."""
    return [plan | fit_column(train, plan, cfg) for plan in chosen or choose_columns(train, whole, target, cfg)]


def infer_kind(table: Table, name: str, target: str = "") -> str:
    """One of KINDS, or the reason to leave the column out."""
    cells = table.frame[name].str.strip()
    values = cells[cells != ""]
    distinct, share = values.nunique(), numeric.number_share(table, name)
    if distinct + (len(values) < len(cells)) == 1:
        return "one value in all training rows"
    all_differ = distinct > 0.95 * len(values) and distinct >= 10
    if share == 1 and table.rules.ids_are_observed:
        values = numeric.as_digits(values, table.decimal)
    if share > 0 and numeric.matches(values, r"\d{1,18}").all():
        may_be_id = ID_NAME.fullmatch(words_of(table, name))
        named_id = has_id_name(table, name) if table.rules.ids_are_observed else may_be_id  # NO is a gas too
        if all_differ and (may_be_id or named_id or counts_rows(table, name, values.astype("int64"), target)):
            return "an id; --numeric keeps it"
        if named_id or numeric.matches(values, r"0\d{3,}").any():  # codes, such as the postcode 01067
            return "category"
    if share == 1 or (share >= MOSTLY and distinct > 10) or (share > 0 and numeric.is_quantity(table, name)):
        return "number"
    if date_share(table, name) >= MOSTLY:
        return "date"
    return "an id or free text; --categorical keeps it" if all_differ else "category"


def counts_rows(table: Table, name: str, numbers: pd.Series, target: str) -> bool:
    """They skip hardly a number; or they rise through a table that is sorted by its classes, and give those away."""
    if not table.rules.ids_are_observed:
        return numbers.is_monotonic_increasing and numbers.iloc[-1] < 2 * len(numbers)
    if numbers.max() - numbers.min() < 1.1 * len(numbers):
        return not part_of(name)  # but so do years
    classes = pd.factorize(table.frame[target or name])[0]
    return numbers.is_monotonic_increasing and (np.diff(classes) >= 0).all() and classes[-1] < MOST_NUMBERED_CLASSES


def choose_reading(whole: Table, name: str, kind: str, unit: str, cfg: Any) -> dict:
    plan: dict[str, Any] = {"name": name, "kind": kind}
    if kind == "date":
        plan["order"] = date_order(whole, name, cfg)
        report_order(name, plan["order"])
        if whole.rules.centuries_are_kept:
            plan["last_year"] = find_last_year(whole, name, plan["order"], MEND)
    if unit and kind != "category":
        plan["unit"] = unit
        log.info(f"column {name!r}: numbers with the unit {unit!r} (--categorical)")
    return plan


def fit_column(train: Table, plan: dict, cfg: Any) -> dict:
    name = plan["name"]
    if plan["kind"] == "category":
        counts = Counter(in_one_case(train.labels(name), train, name, cfg))
        common = [label for label, times in counts.most_common(MAX_CATEGORIES) if times > 1 or len(counts) <= 100]
        return {"categories": sorted(common, key=label_order)}
    values = read_values(train, plan, cfg)[0]
    blanks = bool(np.isnan(values).any())  # then being blank is an input of its own
    values = values[~np.isnan(values)]
    require(len(values), f"column {name!r} of {train.source} has no values in the training rows; --ignore it")
    low, middle, high = np.percentile(values, [5, 50, 95])
    scale = (high - low) / 3.3 or values.std() or 1.0  # a standard deviation that outliers do not inflate
    return {"blanks": blanks, "center": float(middle), "scale": float(scale)}


def in_one_case(labels: list[str], table: Table, name: str, cfg: Any) -> list[str]:
    """FEMALE and female get the commoner spelling. In codes such as AA, Aa and aa the case may mean something."""
    counts = Counter(labels)
    usual = {label.casefold(): label for label in sorted(counts, key=lambda label: (counts[label], label))}
    words = [label for label in counts if label != usual[label.casefold()] and re.search(r"[^\W\d]{3}", label)]
    as_written = name in map(table.find, getattr(cfg, "categorical", None) or [])
    if not words or as_written or not table.rules.case_makes_no_category:
        return labels
    flag = " (--categorical)" if hasattr(cfg, "categorical") else ""
    log.info(f"column {name!r}: the case of {listing(sorted(words), 3)} makes no other category{flag}")
    return [usual[label.casefold()] for label in labels]


def read_values(table: Table, plan: dict, cfg: Any) -> list[np.ndarray]:
    """A column's numbers, NaN where blank; for dates, days since 1970 and then their place in each cycle."""
    name = table.find(plan["name"])
    mend = "mend it" if cfg.meta else MEND
    if plan["kind"] == "number":
        return [numeric.to_numbers(table, name, cfg, mend, plan.get("unit", ""))]
    times = to_times(table, name, date_order(table, name, cfg, plan["order"]), mend, plan.get("last_year", 0))
    days = np.where(times.isna(), np.nan, times.asi8 / 86_400e6)
    turns = [2 * np.pi * days / period for period in (1, 7, 365.2425)]
    return [days, *np.sin(turns), *np.cos(turns)]


def input_keys(table: Table, plans: list[dict], cfg: Any) -> list[np.ndarray]:
    """What the model gets of each column, however a file spells its cells and orders its columns."""
    return [column_keys(table, plan, cfg) for plan in sorted(plans, key=lambda plan: fold(plan["name"]))]


def column_keys(table: Table, plan: dict, cfg: Any) -> np.ndarray:
    if plan["kind"] == "category":
        return label_keys(table.frame[table.find(plan["name"])], lambda label: str(loosely(label)))
    values = read_values(table, plan, cfg)[0]
    return keys_of(values * 86_400e3) if plan["kind"] == "date" else values  # a key keeps few decimals


def encode_columns(table: Table, plans: list[dict], cfg: Any, label: str) -> tuple[Tensor, Tensor]:
    """Scaled numbers, and category codes with 0 for an unseen one. `label` leads the report of both."""
    numbers, codes, blanks, unseen = [], [], {}, {}
    for plan in plans:
        name = plan["name"]
        if plan["kind"] == "category":
            codes.append(look_up(table.labels(name), plan["categories"]) + 1)
            unseen[name] = int((codes[-1] == 0).sum())
            continue
        values, *cycles = read_values(table, plan, cfg)
        scaled = 3 * np.arcsinh((values - plan["center"]) / plan["scale"] / 3)  # tames outliers
        flags = [np.isnan(values)] if plan["blanks"] else []
        numbers += [np.nan_to_num(column).astype(np.float32) for column in (scaled, *flags, *cycles)]
        blanks[name] = int(np.isnan(values).sum())
    report(f"{label}: filled in the training median for", blanks, "blank")
    report(f"{label}: took as unknown", unseen, "rare or unseen value")
    return as_matrix(numbers, len(table), np.float32), as_matrix(codes, len(table), np.int64)


def bin_edges(numbers: Tensor, bins: int) -> list[list[float]]:
    """For each column of `encode_columns`, the edges of bins that hold equally many rows."""
    if not numbers.size(1):
        return []
    edges = np.quantile(numbers.numpy().astype(np.float64), np.linspace(0, 1, bins + 1), axis=0)
    return edges.T.round(5).tolist()  # to the digits on which all machines agree


def value_edges(numbers: Tensor, bins: int) -> list[list[float]]:
    """As `bin_edges`, but no one value takes more than a bin.

    Where an amount is mostly zero, the bins then go to its other values, and tell them apart as trees do.
    """
    edges = []
    for column in numbers.numpy().astype(np.float64).T:
        values, counts = np.unique(column, return_counts=True)
        while counts.max() > (most := math.ceil(counts.sum() / bins)):
            counts = counts.clip(max=most)
        edges.append(np.quantile(values.repeat(counts), np.linspace(0, 1, bins + 1), method="nearest"))
    return np.round(edges, 5).tolist()


def number_width(plan: dict) -> int:
    """How many numbers `encode_columns` makes of this column."""
    return 0 if plan["kind"] == "category" else 1 + plan["blanks"] + 6 * (plan["kind"] == "date")


def as_matrix(columns: list[np.ndarray], rows: int, dtype: type) -> Tensor:
    return torch.from_numpy(np.stack(columns, axis=1) if columns else np.zeros((rows, 0), dtype))


def report(action: str, counts: dict[str, int], noun: str) -> None:
    if parts := [f"{name!r} {number:,}" for name, number in counts.items() if number]:
        more = f" and {len(parts) - 12:,} more columns" if len(parts) > 12 else ""
        log.info(f"{action} {count(sum(counts.values()), noun)} ({', '.join(parts[:12])}{more})")
