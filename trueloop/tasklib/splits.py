"""Hold out rows that are new to the model. Every task that splits rows does it here.

    @dataclass
    class Options(SplitOptions): ...

    sources = {"train": read(cfg.data)} | {name: read(file) for name, file in held_out_files(cfg).items()}
    splits = split(sources, cfg, keys=lambda rows: keys_of(rows.texts))
    meta = (cfg.meta or plan(splits["train"])) | splits.facts

A source is anything with a length, a `source` that names it, and `take(positions)`. `keys` gives equal keys to rows
that are copies; in further lines it may give other keys that a trained row is known by. `facts` holds "trained", the
record of the rows that this run, and each that it started from, trains on. Runs of formats 1 and 2 have no facts.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from trueloop.messages import log, require, warn
from trueloop.rules.tables import TableRules
from trueloop.tasklib.keys import is_recorded, keys_of, mix, pack, variety
from trueloop.tasklib.wording import count

__all__ = ["NO_GROUP", "SplitOptions", "Splits", "held_out_files", "is_training", "keys_of", "split"]

Rows = TypeVar("Rows")
Keys = Callable[[Any], np.ndarray]
NO_GROUP = 0  # the group key of a row that has none
COMMONPLACE = 3  # a row that this many groups have is no copy
FEW_DISTINCT = 50  # with fewer different inputs, holding some out takes much from training


@dataclass
class SplitOptions:
    val_data: str | list[str] = ""  # validation rows, in place of --val-fraction; each further file is scored apart
    test_data: str = ""  # test rows, in place of --test-fraction
    split_seed: int | None = None  # draws the held-out rows; --seed does not (default: 0)
    folds: int | None = None  # cut the rows beside the test split into this many parts, in place of --val-fraction
    fold: int | None = None  # the part to validate on, from 0
    split_copies: bool | None = None  # let equal inputs fall on both sides (default: where a table's agree by chance)


class Splits(dict[str, Rows]):
    """The rows of each split, and `facts` for meta."""

    def __init__(self, rows: Mapping[str, Rows], facts: dict[str, Any] | None = None) -> None:
        super().__init__({name: rows[name] for name in ("train", "val", "test") if name in rows} | dict(rows))
        self.facts = facts or {}


@dataclass
class Trained:
    """The rows that no held-out split may hold."""

    records: list[str]  # of earlier training
    own: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))

    def among(self, marks: np.ndarray) -> np.ndarray:
        """For each row, whether any of its keys is known. `marks` has a column a row."""
        own = np.sort(self.own, axis=None)
        known = own.searchsorted(marks, "right") > own.searchsorted(marks)
        for record in self.records:
            known |= is_recorded(marks, record)
        return (known & (marks != NO_GROUP)).any(axis=0)

    def rows(self, marks: np.ndarray, chance: float) -> np.ndarray:
        """Those of a known group; and those with a known key, if they are clearly more than agree by chance."""
        copies = self.among(marks[1:])
        by_chance = copies.mean() <= chance + 4 * np.sqrt(chance * (1 - chance) / len(copies))
        return self.among(marks[:1]) | (copies & ~by_chance)


def is_training(cfg: Any) -> bool:
    """False under --evaluate and --predict."""
    return not getattr(cfg, "meta", None) or getattr(cfg, "warm_start", False)


def held_out_files(cfg: Any) -> dict[str, str]:
    """What --val-data and --test-data name, by split: val, then val_NAME for each further file, and test."""
    named = getattr(cfg, "val_data", "")
    first, *further = [named] if isinstance(named, str) else named or [""]
    files = {"val": first}
    for file in further:
        name = "val_" + re.sub(r"[^\w-]+", "_", Path(file.removesuffix(".gz")).stem)
        require(name not in (*files, "val_ema"), f"--val-data {file}: the name {name} is taken; rename the file")
        files[name] = file
    files["test"] = getattr(cfg, "test_data", "")
    return {name: file for name, file in files.items() if file}


def split(sources: Mapping[str, Any], cfg: Any, keys: Keys, groups: Keys | None = None, chance: float = 0) -> Splits:
    """Cut the splits that are missing out of "train", and leave out the held-out rows that were trained on.

    Rows that share a key, or a key of `groups`, stay on one side. Under --evaluate on other data, "train" is scored.
    Where equal rows are observations and no copies, `chance` is the share of new rows that will equal a known one.
    """
    if not TableRules.of(cfg).held_out_rows_are_new:
        return split_by_seed(sources, cfg)
    if is_training(cfg):
        check_options(sources, cfg)
    if getattr(cfg, "split_copies", None) is not None:
        chance = float(cfg.split_copies)
    records = (getattr(cfg, "meta", None) or {}).get("trained", [])
    marks = {name: marks_of(rows, keys, groups) for name, rows in sources.items()}
    if getattr(cfg, "new_data", False):
        return Splits(without(sources, {name: Trained(records).rows(marks[name], chance) for name in sources}, groups))

    pool = marks["train"]
    units = units_of(pool[1], pool[0], cfg, splits_copies=chance > 0)
    drawn = draw(units, sources, cfg)
    own = pool[:, drawn["train"]]
    record = pack(own[own != NO_GROUP], len(own) - 1)
    earlier = [each for each in records if each != record]
    trained = Trained(earlier)
    if groups and not chance:  # a copy may lie in another group; but what many groups have, new ones will have too
        trained.own = own[1, variety(pool[1], units.astype(np.uint64))[drawn["train"]] < COMMONPLACE]
    known = {name: trained.rows(pool[:, drawn[name]], chance) for name in drawn.keys() - {"train"}}
    for name in sources.keys() - {"train"} - scored_on_purpose(cfg):  # all of --data counts, so that folds agree
        known[name] = Trained(earlier, pool.ravel()).rows(marks[name], chance)
    rows = dict(sources) | {name: sources["train"].take(positions) for name, positions in drawn.items()}
    return Splits(without(rows, known, groups), {"trained": [*earlier, record]})


def check_options(sources: Mapping[str, Any], cfg: Any) -> None:
    """No flag may be left without effect."""
    folds, fold = getattr(cfg, "folds", None), getattr(cfg, "fold", None)
    if (folds, fold) != (None, None):
        fits = folds and fold is not None and folds > 1 and 0 <= fold < folds
        require(fits, "give --folds K --fold I, with K at least 2 and I from 0 to K - 1")
        require("val" not in sources, "--folds draws the validation rows, but the data brings its own; drop one")
        require(not is_given(cfg, "val_fraction"), "--folds sets the share of validation rows; drop --val-fraction")
    for name in sorted(sources.keys() & {"val", "test"}):
        problem = f"--{name}-fraction has no effect, as the {name} rows come from {sources[name].source}"
        require(not is_given(cfg, f"{name}_fraction"), f"{problem}; drop it")
    is_seeded = getattr(cfg, "split_seed", None) is not None
    require(not is_seeded or draws_rows(sources, cfg), "no rows are drawn, so drop --split-seed")


def draws_rows(sources: Mapping[str, Any], cfg: Any) -> bool:
    fractions = [getattr(cfg, f"{name}_fraction") for name in {"val", "test"} - sources.keys()]
    return bool(getattr(cfg, "folds", None) or any(fractions))


def is_given(cfg: Any, name: str) -> bool:
    return name in getattr(cfg, "given", ()) and bool(getattr(cfg, name))


def scored_on_purpose(cfg: Any) -> set[str]:
    """The splits for which the user named --data itself, as one does to see a model overfit."""
    names = {name for name, file in held_out_files(cfg).items() if file == cfg.data}
    for name in sorted(names):
        warn(f"the {name} split is --data itself, so its scores are of training rows and say nothing of new ones")
    return names


def marks_of(rows: Any, keys: Keys, groups: Keys | None) -> np.ndarray:
    """The keys of the rows' groups, and below them their own."""
    return np.vstack([groups(rows) if groups else np.full(len(rows), NO_GROUP, np.uint64), keys(rows)])


def units_of(keys: np.ndarray, groups: np.ndarray, cfg: Any, splits_copies: bool) -> np.ndarray:
    """For each row, the number of the unit that it is held out with. The numbers are in the order of the draw."""
    if splits_copies:
        order = keys.argsort(kind="stable")
        copy_number = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
        keys = mix(keys, copy_number[order.argsort()].astype(np.uint64))
    units = np.where(groups == NO_GROUP, keys, groups)
    if not TableRules.of(cfg).copies_are_records:
        roots = linked(keys, units)
        least = np.full(len(keys), np.iinfo(np.uint64).max, np.uint64)
        np.minimum.at(least, roots, units)
        units = least[roots]
    elif groups.any():  # an id that has only one record just numbers it
        units = np.where(variety(units, keys) == 1, keys, units)
    return np.unique(mix(units, getattr(cfg, "split_seed", None) or 0), return_inverse=True)[1]


def linked(keys: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each row, the first one that a chain of shared keys and groups leads to."""
    roots = np.arange(len(keys))
    links = [np.unique(each, return_index=True, return_inverse=True)[1:] for each in (keys, groups)]
    rows, others = np.tile(roots, 2), np.concatenate([first[codes] for first, codes in links])
    while (roots[rows] != roots[others]).any():
        ends = roots[rows], roots[others]
        np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
        while (roots != roots[roots]).any():
            roots = roots[roots]
    return roots


def draw(units: np.ndarray, sources: Mapping[str, Any], cfg: Any) -> dict[str, np.ndarray]:
    """The positions of each split's rows. The test rows come first, so that they are the same in all folds."""
    sizes = np.bincount(units)
    left, chosen = np.arange(len(sizes)), {}
    for name in ("test", "val"):
        if name == "val" and getattr(cfg, "folds", None):
            chosen[name] = left[fold_of(sizes[left], cfg.folds, sources["train"].source) == cfg.fold]
        elif name not in sources and (fraction := getattr(cfg, f"{name}_fraction")):
            chosen[name] = left[first_units(sizes[left], max(1, round(fraction * len(units))))]
        left = np.setdiff1d(left, chosen.get(name, []))
        if not len(left):
            raise too_few(sources["train"], len(sizes))
    if chosen and len(sizes) < min(FEW_DISTINCT, len(units) / 10):
        warn(
            f"{sources['train'].source} has only {len(sizes)} different inputs or groups, and training never sees "
            "those that are held out; if new data will repeat them, set --split-copies or --group none"
        )
    return {name: np.flatnonzero(np.isin(units, members)) for name, members in ({"train": left} | chosen).items()}


def first_units(sizes: np.ndarray, wanted: int) -> np.ndarray:
    """Those that come nearest to `wanted` rows. One that would fill most of the split alone is taken last."""
    order = np.argsort(sizes > max(wanted / 2, 2 * np.median(sizes)), kind="stable")
    return order[: np.abs(sizes[order].cumsum() - wanted).argmin() + 1]


def fold_of(sizes: np.ndarray, folds: int, source: str) -> np.ndarray:
    """Deal the units out like cards, the largest first, so that the folds are about equal."""
    require(len(sizes) >= folds, f"{source} has {len(sizes)} different rows or groups to share out; lower --folds")
    return np.argsort(-sizes, kind="stable").argsort() % folds


def too_few(rows: Any, distinct: int) -> ValueError:
    size, fix = count(len(rows), "row"), "lower --val-fraction and --test-fraction"
    if distinct < len(rows):
        size += f", but only {distinct} different inputs or groups"
        fix = "if new data will repeat them, set --split-copies or --group none"
    return ValueError(f"{rows.source} has {size}, which leaves none to train on; add rows, or {fix}")


def without(splits: Mapping[str, Any], known: Mapping[str, np.ndarray], groups: Keys | None) -> dict[str, Any]:
    """Leave out the rows in each mask, with one line for all."""
    reason = "trained on" + (", or of a group that was" if groups else "")
    fix = "give other rows" + (", or set --group none" if groups else "")
    kept, counts = dict(splits), []
    for name, mask in sorted(known.items()):
        rows = f"every held-out row of {splits[name].source}"
        require(not mask.all(), f"{rows} was {reason}, in this run or by --init-from; {fix}")
        if mask.any():
            kept[name] = splits[name].take(np.flatnonzero(~mask))
            counts.append(f"{mask.sum():,} of {len(mask):,} " + (f"{name} rows" if name != "train" else "rows"))
    if counts:
        log.info(f"left out {' and '.join(counts)} that were {reason}")
    return kept


def split_by_seed(sources: Mapping[str, Any], cfg: Any) -> Splits:
    """As formats 1 and 2 did: by --seed and the rows' positions."""
    rows, splits = sources["train"], dict(sources)
    order = np.random.default_rng(cfg.seed).permutation(len(rows))
    for name, fraction in (("test", cfg.test_fraction), ("val", cfg.val_fraction)):
        if name not in sources and fraction > 0:
            size = max(1, round(fraction * len(rows)))
            order, splits[name] = order[:-size], rows.take(np.sort(order[-size:]))
    if len(order) == 0:
        raise too_few(rows, len(rows))
    return Splits(splits | {"train": rows.take(np.sort(order))})
