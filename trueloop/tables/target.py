"""Decide whether a table's target holds classes or a quantity, and turn it into a tensor."""

from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trueloop import classification
from trueloop.messages import log, require
from trueloop.rules.tables import TableRules
from trueloop.tables import numeric
from trueloop.tables.features import in_one_case
from trueloop.tables.numeric import MOST_NUMBERED_CLASSES, MOSTLY
from trueloop.tables.table import Table, listing

NOT_A_NUMBER = "mend it, or set --problem classification"


def is_numbered(table: Table, target: str, cfg: Any) -> bool:
    """Whether the target holds numbers. There NA is a blank; among words it is a label."""
    if target in (table.find(name, "--categorical") for name in cfg.categorical or []):
        problem = f"--problem regression needs numbers; take {target!r} out of --categorical"
        require(cfg.problem != "regression", problem)
        return False
    share = numeric.number_share(table, target)
    if cfg.problem == "regression" or share == 1:
        return True
    many = table.frame[target].nunique() > MOST_NUMBERED_CLASSES
    measured = many and (share >= MOSTLY or bool(numeric.unit_of(table, target)))
    return cfg.problem == "auto" and (measured or (share > 0 and numeric.is_quantity(table, target)))


def with_targets(table: Table, target: str, numbered: bool) -> Table:
    if numbered:
        return table.without(numeric.no_number(table, target), f"no {target!r}")
    return table.without_blanks([target])


def plan_target(tables: dict[str, Table], target: str, numbered: bool, cfg: Any) -> dict:
    """For meta: the mean and deviation of a quantity, or the labels of classes."""
    if numbered and cfg.problem != "classification":
        values, unit = quantities(tables["train"], target, cfg)
        few = len(np.unique(values)) <= max(2, min(MOST_NUMBERED_CLASSES, len(values) // 3))
        if cfg.problem == "regression" or not (few and (values % 1 == 0).all()):
            units = f", of numbers with the unit {unit!r}" if unit else ""
            log.info(f"target {target!r}: regression (--problem){units}")
            return {"mean": float(values.mean()), "std": float(values.std()) or 1.0} | ({"unit": unit} if unit else {})
    labels = [label for table in tables.values() for label in table.labels(target)]
    if TableRules.of(cfg).refuses_lists_of_labels:
        classification.refuse_lists(labels, f"--target {target}", declared=cfg.problem != "auto")
    spelt = iter(in_one_case(labels, tables["train"], target, cfg))
    return plan_classes({split: list(islice(spelt, len(table))) for split, table in tables.items()}, target, cfg)


def quantities(table: Table, target: str, cfg: Any) -> tuple[np.ndarray, str]:
    """The column's values, and the unit that follows each."""
    unit = numeric.unit_of(table, target, is_number=True)
    return numeric.to_numbers(table, target, cfg, NOT_A_NUMBER, unit), unit


def plan_classes(labels: dict[str, list[str]], target: str, cfg: Any) -> dict:
    classes = classification.label_map(label for split in labels.values() for label in split)
    log.info(f"target {target!r}: classification (--problem) into {listing(classes)}")
    rows = sum(map(len, labels.values()))
    too_many = len(classes) > max(MOST_NUMBERED_CLASSES, rows / 2)
    if too_many and cfg.problem == "auto" and TableRules.of(cfg).refuses_unusable_data:
        raise ValueError(
            f"target {target!r} has {len(classes):,} classes in {rows:,} rows, too few rows a class to learn from; "
            "if it is a quantity, write it as numbers in one unit, and else set --problem classification"
        )
    classification.warn_of_unseen_labels(labels)
    return {"labels": classes}


def encode_target(table: Table, meta: dict, cfg: Any) -> Tensor:
    target = meta["target"]
    if "labels" in meta:
        return classification.encode_labels(table.labels(target), meta["labels"], table.where)
    mend = "mend it" if cfg.meta else NOT_A_NUMBER
    values = numeric.to_numbers(table, target, cfg, mend, meta.get("unit", ""))
    return torch.from_numpy((values - meta["mean"]) / meta["std"]).float()
