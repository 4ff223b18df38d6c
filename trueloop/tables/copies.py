"""Tell a table's copies from observations that agree by chance, and know a row again after it was rounded."""

from collections.abc import Callable
from typing import Any

import numpy as np

from trueloop.messages import log
from trueloop.rules.tables import TableRules
from trueloop.tables.groups import find_or_blank, label_keys, target_of
from trueloop.tables.numeric import number_share, to_numbers
from trueloop.tables.table import Table
from trueloop.tasklib.keys import keys_of, variety
from trueloop.tasklib.splits import Keys, is_training

Columns = list[np.ndarray]  # of numbers, or of keys
CROWD = 10  # rows for each different input
SAMPLE_ROWS = 5000
MOST_DECIMALS = 8


def keys_for(train: Table, read: Callable, cfg: Any, is_text: bool) -> tuple[Keys, dict[str, Any]]:
    """The `keys` for `split`, and for meta how they are made. A later command must make them alike."""
    own = read(train)
    if not isinstance(own, list):  # the task's own keys
        return lambda table: own if table is train else read(table), {}
    meta = getattr(cfg, "meta", None) or {}
    target = target_of(train, cfg) or find_or_blank(train, str(meta.get("target", "")))
    facts = {name: meta[name] for name in ("chance", "decimals") if name in meta}

    def columns_of(table: Table) -> Columns:
        inputs = own if table is train else read(table)
        return [*inputs, target_column(table, target, cfg)] if "chance" in facts else inputs

    if is_training(cfg) and TableRules.of(cfg).copies_are_records and not is_text:
        if target and "trained" not in meta and are_observations(own, train, target, cfg):
            facts["chance"] = float(is_repeated(row_keys([*own, target_column(train, target, cfg)])).mean())
        facts["decimals"] = facts.get("decimals") or telling_decimals(columns_of(train))

    def keys(table: Table) -> np.ndarray:
        columns = columns_of(table)
        return np.stack([row_keys(columns, decimals) for decimals in (None, *facts.get("decimals", []))])

    return keys, facts


def target_column(table: Table, name: str, cfg: Any) -> np.ndarray:
    if number_share(table, name) == 1:
        return to_numbers(table, name, cfg)
    return label_keys(table.frame[table.find(name)], str.casefold)


def row_keys(columns: Columns, decimals: int | None = None) -> np.ndarray:
    """Equal for rows that are equal, to these decimals if given."""
    if decimals is not None:
        columns = [column.round(decimals) if column.dtype.kind == "f" else column for column in columns]
    return keys_of(*(keys_of(column) if column.dtype.kind == "f" else column for column in columns))


def are_observations(inputs: Columns, table: Table, target: str, cfg: Any) -> bool:
    """Whether the rows with equal inputs are no copies, but agree as new rows will."""
    keys = row_keys(inputs)
    repeats = repeats_among(keys)
    if repeats < len(keys) / 100 or getattr(cfg, "split_copies", None) is not None:
        return False
    # Each sign alone may mislead: a lone column always repeats as its values do, and a copy may be measured again.
    as_by_chance = repeats_among(row_keys(shuffled(inputs, keys))) > repeats / 3
    targets = row_keys([target_column(table, target, cfg)])
    targets_differ = (variety(keys, targets) > 1).sum() > is_repeated(keys).sum() / 3
    is_crowded = len(keys) >= CROWD * (len(keys) - repeats)
    found = sum([as_by_chance, targets_differ, is_crowded]) > 1
    choice = "new rows will too, so any split may get them" if found else "as copies, they stay in one split"
    log.info(f"{repeats:,} rows repeat the inputs of others; {choice} (--split-copies {str(not found).lower()})")
    return found


def repeats_among(keys: np.ndarray) -> int:
    return int((np.diff(np.sort(keys)) == 0).sum())


def is_repeated(keys: np.ndarray) -> np.ndarray:
    return variety(keys, np.arange(len(keys), dtype=np.uint64)) > 1


def shuffled(columns: Columns, keys: np.ndarray) -> Columns:
    """The rows that chance would give: each takes its cells from different rows, whatever the file's order."""
    order = keys.argsort()[keys_of(np.arange(len(keys))).argsort()]
    return [np.roll(column[order], shift) for shift, column in enumerate(columns)]


def telling_decimals(columns: Columns) -> list[int]:
    """Two roundings that tell rows apart with a digit to spare. A row that was saved with fewer digits keeps one."""
    columns = [column[:: 1 + len(column) // SAMPLE_ROWS] for column in columns]
    rows = list(map(np.concatenate, zip(columns, shuffled(columns, row_keys(columns)), strict=True)))
    exact = row_keys(rows)
    for decimals in range(MOST_DECIMALS):
        if repeats_among(row_keys(rows, decimals)) == repeats_among(exact):
            return [each for each in (decimals + 1, decimals + 2) if (row_keys(rows, each) != exact).any()]
    return []
