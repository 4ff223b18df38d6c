"""Take a DataFrame for a table, so that a program's values go the same way as a file's."""

from dataclasses import replace
from typing import Any

import pandas as pd
import pyarrow as pa

from trueloop.messages import require
from trueloop.rules.tables import TableRules
from trueloop.tables.grid import unique_names
from trueloop.tables.records import arrow_text, as_text, typed_table
from trueloop.tables.table import Table

SOURCE = "the input"


def from_frame(frame: pd.DataFrame, cfg: Any) -> Table:
    """An index with a name counts as a column. Numbers that are given as text have the training file's decimal mark."""
    require(len(frame), f"{SOURCE} has no rows")
    if list(frame.columns) == list(range(frame.shape[1])):  # no header: we count from 1
        frame = frame.rename(columns=lambda position: position + 1)
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    decimal = cfg.decimal if cfg.decimal != "auto" else (cfg.meta or {}).get("reading", {}).get("decimal")
    mark = "," if decimal == "comma" else "."
    names = unique_names(list(map(str, frame.columns)), SOURCE)
    columns = {name: text_of(frame.iloc[:, index], mark) for index, name in enumerate(names)}
    table = typed_table(SOURCE, columns, range(1, len(frame) + 1), "row", "a DataFrame")
    return replace(table, decimal=mark, rules=TableRules.of(cfg))


def text_of(column: pd.Series, mark: str) -> Any:
    if column.dtype.kind in "iuf" and not isinstance(column.dtype, pd.SparseDtype):
        return arrow_text(pa.chunked_array(pa.array(column, from_pandas=True)), mark)
    return ["" if blank else as_text(value, mark) for value, blank in zip(column.tolist(), column.isna(), strict=True)]
