"""Which rows of a table belong together, as they share an id."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from trueloop.messages import log, require
from trueloop.rules.tables import TableRules
from trueloop.tables.numeric import has_fractions, matches, missing, number_share
from trueloop.tables.table import Table, clean_label, fold
from trueloop.tasklib.splits import NO_GROUP, draws_rows, is_training, keys_of

SUBJECT = (
    "patient|subject|participant|person|respondent|user|customer|client|account|member|student|employee|household"
    "|speaker|author|writer|session|device|animal|specimen|case|document|doc|conversation|thread|group"
)
NUMBERED = r"id|no\.?|nr\.?|nbr|number|code|key|name|#"
GROUP_NAME = re.compile(rf"(.* )?(id|uuid|guid|mrn|pid|uid)|id .*|({SUBJECT}) ?({NUMBERED})?")
SERIAL = r"[A-Za-z]+[-_ ]?\d{2,}|[0-9a-fA-F-]{16,}"  # P0012, or a UUID
CLEAN = r"[!-~]+( [!-~]+)*"
FEW_GROUPS = 10  # fewer values are a category, whatever their column is called
MANY_GROUPS = 50
HEAD_ROWS, MOST_PAIRS = 20_000, 1000  # that show what the rows of an id share


def find_group(table: Table, cfg: Any, inputs: Sequence[str] = ()) -> str:
    """The column whose rows stay in one split: that of --group, or the run's own, or a guess; "" for none."""
    asked = getattr(cfg, "group", None)
    if not TableRules.of(cfg).held_out_rows_are_new or (asked == "none" and asked not in table.names):
        return ""
    meta = getattr(cfg, "meta", None) or {}
    if not is_training(cfg) and (asked or "group" in meta):  # a task that kept no facts gets the same guess again
        return asked or meta["group"]
    if asked is not None:
        require(table.find(asked, "--group") != target_of(table, cfg), "--group names the target; give a column of ids")
        return table.find(asked)
    if stored := find_or_blank(table, meta.get("group", "")):
        return stored
    taken = [*inputs, *(getattr(cfg, "categorical", None) or []), *(getattr(cfg, "numeric", None) or [])]
    taken = [find_or_blank(table, name) for name in taken]
    group = guess_group(table, [name for name in input_columns(table, cfg) if name not in taken], cfg)
    if group and table.rules.ids_are_observed and is_held_out_too(table, group, cfg):
        log.info(f"{group!r} has the same ids in the held-out data, so it is taken as no group (--group)")
        return ""
    if group:
        log.info(f"{group!r} looks like an id that repeats, so its rows stay in one split (--group, --group none)")
    return group


def is_held_out_too(table: Table, name: str, cfg: Any) -> bool:
    """Then the user asks about known ids. A few are no reason to let the splits that are still to be drawn leak."""
    shares = (np.isin(group_keys(each, name), group_keys(table, name)).mean() for each in table.held_out.values())
    return max(shares, default=0) > (0.5 if draws_rows(table.held_out, cfg) else 0)


def guess_group(table: Table, names: Sequence[str], cfg: Any) -> str:
    """The repeating id with the most values; or a coarser one that contains it, or whose rows share their target."""
    observes, target = table.rules.ids_are_observed, target_of(table, cfg)
    ids = [name for name in names if looks_like_ids(table, name, target)]
    sizes = {name: count_ids(table, name) for name in ids}
    leaks = {name: observes and bool(target and shared_columns(table, name, [target])) for name in ids}
    unnamed = (name for name in table.names if name in names and acts_like_ids(table, name, target))
    if observes and not any(leaks.values()) and (found := next(unnamed, "")):
        return found
    group, *coarser = sorted(ids, key=lambda name: (-sizes[name], name)) or [""]
    for name in coarser:
        may_contain = sizes[name] >= MANY_GROUPS or (observes and leaks[name] >= leaks[group])
        contains = may_contain and table.frame.groupby(group)[name].nunique().median() == 1
        if contains or leaks[name] > leaks[group]:
            group = name
    return group


def looks_like_ids(table: Table, name: str, target: str) -> bool:
    """By its name; or by values such as P0012, where their rows share other inputs, as those of a mere code do not."""
    cells = table.frame[name]
    if has_id_name(table, name):
        return count_ids(table, name) >= FEW_GROUPS
    if not all(matches(part, f"{SERIAL}|").all() for part in (cells.iloc[:20], cells)):
        return False
    if matches(cells[~missing(cells)], r"\d+").all():  # a long number is a quantity
        return False
    if not table.rules.ids_are_observed:
        return count_ids(table, name) >= MANY_GROUPS
    shared = shared_columns(table, name, [other for other in table.names if other != target])
    has_number = any(number_share(table, other) == 1 for other in shared)
    return count_ids(table, name) >= FEW_GROUPS and (len(shared) > 1 or has_number)


def acts_like_ids(table: Table, name: str, target: str) -> bool:
    """Its rows share their target and several inputs, and yet are no copies."""
    if not target or not shared_columns(table, name, [target]) or count_ids(table, name) < FEW_GROUPS:
        return False
    inputs = [other for other in table.names if other not in (name, target)]
    shared = shared_columns(table, name, inputs)
    differing = [table.frame[other] for other in inputs if other not in shared]
    return len(shared) > 1 and any(has_fractions(cells) or cells.nunique() < 0.95 * len(cells) for cells in differing)


def has_id_name(table: Table, name: str) -> bool:
    words = words_of(table, name)
    return bool(GROUP_NAME.fullmatch(words)) or (table.rules.ids_are_observed and "id" in words.split())


def words_of(table: Table, name: str) -> str:
    if not table.rules.ids_are_observed:
        return fold(re.sub(r"(?<=[a-z])I[dD]$", " id", name))
    return " ".join(re.findall(r"[^\W\d_]+|\d+|#", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def count_ids(table: Table, name: str) -> int:
    """0 unless some repeat. Fractions are never ids."""
    ids = table.frame[name][~missing(table.frame[name])]
    return 0 if ids.is_unique or (table.rules.ids_are_observed and has_fractions(ids)) else ids.nunique()


def shared_columns(table: Table, name: str, others: Sequence[str]) -> list[str]:
    """Those in which two rows of one id are equal, or as measurements near, far more than any two rows are."""
    ids = table.frame[name].iloc[:HEAD_ROWS]
    codes = pd.factorize(ids)[0]
    firsts = np.unique(codes, return_index=True)[1][codes]
    rows = np.flatnonzero((firsts < np.arange(len(ids))) & ~missing(ids))
    rows = rows[:: 1 + len(rows) // MOST_PAIRS]
    partners = np.concatenate([rows, firsts[rows], (keys_of(rows) % len(ids)).astype(int)])
    return [other for other in others if other != name and is_shared(table.frame[other].iloc[partners])]


def is_shared(cells: pd.Series) -> bool:
    """A third of the cells are of some rows, a third of others with the same ids, and a third of any rows."""
    own, *partners = pd.factorize(cells)[0].reshape(3, -1)
    within, between = (own != partners).sum(axis=1)
    if between < FEW_GROUPS or not has_fractions(cells):
        return between >= FEW_GROUPS and within < between / 10
    own, *partners = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").rank().to_numpy(float).reshape(3, -1)
    within, between = np.nansum(np.abs(own - partners), axis=1)
    return within < between / 3


def find_or_blank(table: Table, name: str) -> str:
    with suppress(ValueError):
        return table.find(name)
    return ""


def target_of(table: Table, cfg: Any) -> str:
    return find_or_blank(table, str(getattr(cfg, "target", "") or getattr(cfg, "completion", "")))


def input_columns(table: Table, cfg: Any) -> list[str]:
    """All but the target, in an order that does not depend on the file's."""
    target = target_of(table, cfg)
    return sorted((name for name in table.names if name != target), key=fold) or table.names


def text_columns(table: Table, names: Sequence[str]) -> list[np.ndarray]:
    """Keys that are equal for cells that differ only in how they were saved."""
    return [label_keys(table.frame[table.find(name)]) for name in names]


def label_keys(cells: pd.Series, spelling: Callable[[str], str] = str) -> np.ndarray:
    codes, distinct = pd.factorize(cells)
    is_clean = matches(distinct, CLEAN) & ~matches(distinct, r".*[.,]0")  # cleaning each would slow the start
    labels = (cell if clean else clean_label(cell) for cell, clean in zip(distinct.tolist(), is_clean, strict=True))
    return keys_of(map(spelling, labels))[codes]


def group_keys(table: Table, name: str) -> np.ndarray:
    """A row with a blank id, or of a file without the column, has no group."""
    if not find_or_blank(table, name):
        return np.full(len(table), NO_GROUP, np.uint64)
    cells = table.frame[table.find(name)]
    ids = cells.str.strip().str.replace(r"^0+(\d+)$", r"\1", regex=True)  # a spreadsheet drops leading zeros
    return np.where(missing(cells), np.uint64(NO_GROUP), label_keys(ids))
