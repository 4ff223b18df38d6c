"""A text's target may be a quantity, such as a rating. The model then has one output, in standard units."""

from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from trueloop.messages import require
from trueloop.rules.texts import LanguageRules
from trueloop.tables.numeric import MOST_NUMBERED_CLASSES
from trueloop.tables.table import Table
from trueloop.tables.target import is_numbered, quantities


def is_quantity(table: Table, target: str, cfg: Any) -> bool:
    """Fractions are, and a few whole numbers are classes. Many could be scores or the numbers of classes."""
    if cfg.problem or not LanguageRules.of(cfg).finds_ratings:
        return cfg.problem == "regression"
    if not is_numbered(table, target, SimpleNamespace(problem="auto", categorical=None)):
        return False
    values = np.unique(quantities(table, target, cfg)[0])
    values = values[~np.isnan(values)]
    has_fractions = bool((values % 1).any())
    require(
        has_fractions or len(values) <= MOST_NUMBERED_CLASSES,
        f"{target!r} has {len(values):,} different whole numbers, which may be a quantity or classes; "
        "set --problem regression or --problem classification",
    )
    return has_fractions


def plan(table: Table, target: str, cfg: Any) -> dict[str, Any]:
    """For meta, from the training rows."""
    values, unit = quantities(table, target, cfg)
    return {"mean": float(values.mean()), "std": float(values.std()) or 1.0, "unit": unit}


def pairs(outputs: Tensor, targets: Tensor) -> dict[str, tuple[Tensor, int]]:
    errors, rows = outputs[:, 0].float() - targets, len(targets)
    return {"loss": (errors.square().sum(), rows), "_error": (errors.abs().sum(), rows)}


def metrics(totals: dict, meta: dict) -> dict[str, float]:
    """In the target's own units."""
    (squares, rows), (errors, _) = totals["loss"], totals["_error"]
    return {"rmse": meta["std"] * float(squares / rows) ** 0.5, "mae": meta["std"] * float(errors / rows)}
