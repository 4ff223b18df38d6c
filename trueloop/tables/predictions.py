"""Write what --predict found as a CSV file that is safe to open in a spreadsheet."""

import csv
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trueloop.tables.table import Table, count, log

SIGNED_NUMBER = re.compile(r"[-+][0-9.,]*[0-9][.,]?([eE][-+]?[0-9]+)?%?")


def write_predictions(cfg: Any, columns: Mapping[str, Iterable[Any]], inputs: Table | None = None) -> Path:
    """Write `columns` (lists or arrays of one length), after those of `inputs` if given. Returns the path."""
    path = Path(getattr(cfg, "predictions", "") or Path(cfg.out) / "predictions.csv")
    for source in (getattr(cfg, flag, "") for flag in ("predict", "data", "val_data", "test_data")):
        if source and path.resolve() == Path(source).resolve():
            raise ValueError(f"the predictions would overwrite {source}; set --predictions to another path")
    table: dict[str, Iterable[Any]] = {}
    for name in inputs.names if inputs else []:
        heading = name
        while heading in columns or heading in table:
            heading = f"input_{heading}"
        table[heading] = inputs.frame[name]  # type: ignore[union-attr]
    table.update(columns)

    path.parent.mkdir(parents=True, exist_ok=True)
    partial, rows = path.with_name(f".{path.name}.{os.getpid()}"), 0
    try:
        # Without the byte-order mark Excel garbles every accent.
        with partial.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(map(as_cell, table))
            for row in zip(*table.values(), strict=True):
                writer.writerow(map(as_cell, row))
                rows += 1
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    log.info(f"wrote {count(rows, 'row')} to {path}")
    return path


def as_cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe. Numbers stay numbers."""
    if isinstance(value, float | np.floating):
        return "" if math.isnan(value) else str(value)
    text = str(value)
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not SIGNED_NUMBER.fullmatch(text.strip())
    return f"'{text}" if is_formula else text
