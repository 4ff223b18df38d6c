"""Read the formats whose values have types: JSON Lines, Arrow tables and `datasets`."""

import datetime
import json
import math
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from trueloop.messages import log, printable, require
from trueloop.rules.tables import TableRules
from trueloop.tables.grid import unique_names
from trueloop.tables.limits import MAX_NESTING, MAX_ROW_CHARS, Filling, check_width, too_long
from trueloop.tables.numeric import MARKS, NUMBER, is_missing, settle_decimal_mark
from trueloop.tables.table import Table, listing, shorten, tidy
from trueloop.tasklib.split_names import FORMAT_1_SPLITS, choose_splits

JSON_TYPES = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


def as_text(value: Any, mark: str = ".") -> str:
    """A typed value as a clean CSV file would hold it. Its decimal `mark` should follow --decimal, like text."""
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float | Decimal):
        return str(value).removesuffix(".0").replace(".", mark)
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ")
    return str(value)


def with_decimal_mark(table: Table, format: str) -> Table:
    """Typed numbers were given points. If numbers stored as text have commas, 1.234 could be either kind."""
    mark, _ = settle_decimal_mark(table, point_is_usual=True)
    return replace(table, format=format, decimal="." if mark == "." else "")


def typed_table(source: str, columns: Mapping[str, Any], lines: Any, unit: str, format: str) -> Table:
    frame = pd.DataFrame({name: pd.array(cells, dtype="string[pyarrow]") for name, cells in columns.items()})
    require(columns, f"{source} has no columns of text or numbers")
    names = unique_names([tidy(name) for name in columns], source)
    return with_decimal_mark(Table(source, frame.set_axis(names, axis="columns").set_axis(lines), unit), format)


def looks_like_json(text: str) -> bool:
    """A comment or a Markdown fence may lead. That is not JSON, but should be refused as broken JSON."""
    return bool(re.match(r'(\s*+(#|//|```).*+\n)*+\s*+(\[\s*+)?\{\s*+["\'}]', text))


def read_json(text: str, source: str, cfg: Any) -> Table:
    """JSON Lines, or one JSON list of objects."""
    unit = "record" if re.match(r"\s*\[", text) else "line"
    columns: dict[str, list[str]] = {}
    first_values: dict[str, tuple[int, Any]] = {}
    lines: list[int] = []
    filling, mark = Filling(source, cfg), MARKS.get(cfg.decimal, ".")
    for line, record in json_records(text, source, unit, cfg):
        if not isinstance(record, dict):
            raise ValueError(f'{source}, {unit} {line}: expected an object such as {{"name": "value"}}')
        width = len(columns) + sum(name not in columns for name in record)
        check_width(width, source)
        filling.add(len(record), len(lines) + 1, width)
        if TableRules.of(cfg).sizes_are_limited and is_too_deep(record):
            raise too_deep(source, f"{unit} {line}")
        for name, value in record.items():
            if name not in columns:
                columns[name] = [""] * len(lines)
            if value is not None and not (isinstance(value, str) and is_missing(value)):
                first_line, first = first_values.setdefault(name, (line, value))
                if not same_kind(first, value):
                    raise ValueError(
                        f"{source}, {unit} {line}: field {name!r} is {JSON_TYPES[type(value)]} "
                        f"({printable(shorten(as_text(value)))}), but {JSON_TYPES[type(first)]} "
                        f"on {unit} {first_line}; give it one type"
                    )
        for name, cells in columns.items():
            cells.append(as_text(record.get(name), mark))
        lines.append(line)
    try:
        return typed_table(source, columns, lines, unit, "JSON")
    except UnicodeEncodeError as error:
        raise ValueError(f"{source}: {shorten(error.object)!r} has half of a \\u escape pair; mend it") from None


def same_kind(first: Any, value: Any) -> bool:
    """3, 3.5 and "3" can share a field."""
    return type(first) is type(value) or all(
        type(each) in (int, float) or (isinstance(each, str) and NUMBER.fullmatch(each)) for each in (first, value)
    )


def json_records(text: str, source: str, unit: str, cfg: Any) -> Iterator[tuple[int, Any]]:
    if unit == "record":
        yield from enumerate(parse_json(text, source, 1), 1)
        return
    for line, content in enumerate(text.split("\n"), 1):
        if len(content) > MAX_ROW_CHARS and TableRules.of(cfg).sizes_are_limited:
            raise too_long(source, line)
        if content.strip():
            yield line, parse_json(content, source, line)


def parse_json(text: str, source: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        fields = re.findall(r'"([^"\n]*)"\s*:', text[max(error.pos - 10_000, 0) : error.pos])
        near = f" at or after field {fields[-1]!r}" if fields else ""
        problem = f"broken JSON{near} ({error.msg}, column {error.colno})"
        raise ValueError(f"{source}, line {line}: {problem}; mend that line") from None
    except RecursionError:
        raise too_deep(source, f"line {line}") from None
    except ValueError:
        problem = f"a number is over the limit of {sys.get_int_max_str_digits():,} digits"
        raise ValueError(f"{source}, line {line}: {problem}; put it in quotes") from None


def is_too_deep(record: dict) -> bool:
    level: list[Any] = [record]
    for _ in range(MAX_NESTING):
        inside = (item for each in level for item in (each.values() if type(each) is dict else each))
        if not (level := [item for item in inside if type(item) in (list, dict)]):
            return False
    return True


def too_deep(source: str, place: str) -> ValueError:
    return ValueError(f"{source}, {place}: the JSON is nested deeper than the limit of {MAX_NESTING}; flatten it")


def from_arrow(table: pa.Table, source: str, cfg: Any) -> Table:
    names = unique_names(table.column_names, source)
    columns = {
        name: arrow_text(column, MARKS.get(cfg.decimal, "."))
        for name, column in zip(names, table.columns, strict=True)
        if "binary" not in str(column.type) and not name.startswith("__index_level_")
    }
    if left_out := [name for name in names if name not in columns]:
        log.info(f"{source}: left out {listing(left_out)} (binary data, or the index of pandas)")
    return typed_table(source, columns, range(1, len(table) + 1), "row", "Parquet")


def arrow_text(column: pa.ChunkedArray, mark: str) -> Any:
    if pa.types.is_floating(column.type):  # Arrow prints a float32 as 0.1, where Python adds noise digits
        column = pc.if_else(pc.is_nan(column), None, column).cast(pa.large_string())
        column = pc.replace_substring(column, ".", mark)
    elif not (pa.types.is_integer(column.type) or pa.types.is_string(column.type)):
        return [as_text(value, mark) for value in column.to_pylist()]
    return column.cast(pa.large_string()).fill_null("")


def exact_splits(names: list[str]) -> dict[str, str]:
    """The first part that has one of each split's names, to the letter, as runs of format 1 chose."""
    chosen: dict[str, str] = {}
    for name in names:
        if split := FORMAT_1_SPLITS.get(name, "train" if len(names) == 1 else ""):
            chosen.setdefault(split, name)
    return chosen


def read_dataset(source: str, cfg: Any) -> dict[str, Table]:
    """A name on the Hugging Face Hub, or a folder from `save_to_disk`."""
    import datasets  # slow to import, and files do not need it

    path = Path(source).expanduser()
    try:
        loaded = datasets.load_from_disk(path) if path.is_dir() else datasets.load_dataset(source, cfg.subset or None)
    except Exception as error:  # the Hub's client has many kinds
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"{source} is no file, and `datasets` could not load it (--subset?): {reason}") from None
    parts = loaded if isinstance(loaded, dict) else {"train": loaded}
    tables = {}
    many_names = TableRules.of(cfg).splits_have_many_names
    chosen = choose_splits(parts, source) if many_names else exact_splits(list(parts))
    for split, name in chosen.items():
        part = parts[name]
        table = part.with_format("arrow")[:]
        for index, column in enumerate(table.column_names):
            if isinstance(feature := part.features[column], datasets.ClassLabel):
                labels = dict(enumerate(feature.names))  # -1, for a hidden label, becomes a blank
                cells = pa.array([labels.get(label) for label in table[column].to_pylist()], pa.string())
                table = table.set_column(index, column, cells)
        tables[split] = replace(from_arrow(table, f"{source} ({name})", cfg), format="a dataset")
    require(tables, f"{source} has no train, validation or test split, only {listing(list(parts))}")
    return tables
