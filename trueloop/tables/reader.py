"""The shared table reader: CSV, TSV, Excel, JSON Lines, Parquet and `datasets` names.

    @dataclass
    class Options(TableOptions):
        target: str = ""  # the column to predict

    splits = load_splits(cfg, {"--target": cfg.target})  # {"train": Table, "val": ..., "test": ...}
    labels = splits["train"].labels(cfg.target)
    meta = {"digest": digest(splits.values())}

`trueloop.tables.numeric` and `trueloop.tables.dates` turn a column's text into numbers and times.
"""

import gzip
import io
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trueloop.encoding import decode
from trueloop.tables.delimited import read_delimited
from trueloop.tables.records import looks_like_json, read_dataset, read_json, read_parquet
from trueloop.tables.table import MAX_UNPACKED_BYTES, Table, TableOptions, count, digest, log, suggest
from trueloop.tables.workbook import read_workbook

__all__ = ["Table", "TableOptions", "digest", "load_splits", "read_sources", "read_table", "split_rows"]

SPLIT_NAMES = {
    "train": "train",
    "validation": "val",
    "valid": "val",
    "val": "val",
    "dev": "val",
    "test": "test",
}
FILE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xls", ".json", ".jsonl", ".ndjson", ".parquet", ".gz"}
FORMAT_FLAGS = {  # which formats a flag has any effect on
    "encoding": ["CSV", "JSON"],
    "delimiter": ["CSV"],
    "quotes": ["CSV"],
    "header_row": ["CSV", "Excel"],
    "columns": ["CSV", "Excel"],
    "sheet": ["Excel"],
    "subset": ["a dataset"],
}


def load_splits(cfg: Any, required: Mapping[str, str] | None = None, expect: Sequence[str] = ()) -> dict[str, Table]:
    """The "train", "val" and "test" rows: the data's own splits or files, or else a seeded split.

    `required` maps a flag to the column that it names. That column must exist, and rows that are blank
    in it are left out and reported. `expect` is as for `read_table`.
    """
    required = required or {}
    tables = read_sources(cfg, [*required.values(), *expect])
    for split, table in tables.items():
        tables[split] = table.without_blanks([table.find(name, flag) for flag, name in required.items()])
    return split_rows(tables, cfg)


def read_sources(cfg: Any, expect: Sequence[str] = ()) -> dict[str, Table]:
    """What --data, --val-data and --test-data hold, by split, before any rows are held out."""
    if not cfg.data:
        raise ValueError("this task needs a table; set --data to a file or a `datasets` name")
    if getattr(cfg, "new_data", False):
        return {"train": read_table(cfg.data, cfg, expect)}
    tables = read_own_splits(cfg.data, cfg, expect)
    if len(tables) == 1:
        tables = {"train": next(iter(tables.values()))}
    if "train" not in tables:
        raise ValueError(f"{cfg.data} has no train split, only {', '.join(tables)}")
    for split, source in (("val", cfg.val_data), ("test", cfg.test_data)):
        if source:
            tables[split] = read_table(source, cfg, tables["train"].names, split)
    if not getattr(cfg, "meta", None):
        refuse_unused_flags(tables, cfg)
    return tables


def refuse_unused_flags(tables: dict[str, Table], cfg: Any) -> None:
    formats = {table.format for table in tables.values()}
    for name, users in FORMAT_FLAGS.items():
        if getattr(cfg, name) != getattr(TableOptions, name) and formats.isdisjoint(users):
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} is for {' or '.join(users)}, and {cfg.data} is not that; drop the flag")


def split_rows(tables: dict[str, Table], cfg: Any) -> dict[str, Table]:
    """Cut the splits that are missing out of "train", at random."""
    rows, splits = tables["train"], dict(tables)
    order = np.random.default_rng(cfg.seed).permutation(len(rows))
    for split, fraction in (("test", cfg.test_fraction), ("val", cfg.val_fraction)):
        if split not in tables and fraction > 0:
            size = max(1, round(fraction * len(rows)))
            order, splits[split] = order[:-size], rows.take(np.sort(order[-size:]))
    if len(order) == 0:
        raise ValueError(
            f"{rows.source} has {count(len(rows), 'row')}, which leaves none to train on; "
            "add rows, or lower --val-fraction and --test-fraction"
        )
    splits["train"] = rows.take(np.sort(order))
    return {split: splits[split] for split in ("train", "val", "test") if split in splits}


def read_table(source: str | Path, cfg: Any, expect: Sequence[str] = (), split: str = "test") -> Table:
    """Read one table; `cfg` has the fields of `TableOptions`. Of a source with several splits, `split`.

    `expect` holds the column names that the caller will look for, which help to find the header.
    """
    tables = read_own_splits(str(source), cfg, expect)
    if len(tables) > 1 and split not in tables:
        raise ValueError(f"{source} has no {split} split, only {', '.join(tables)}")
    return tables[split] if len(tables) > 1 else next(iter(tables.values()))


def read_own_splits(source: str, cfg: Any, expect: Sequence[str]) -> dict[str, Table]:
    path, expect = Path(source).expanduser(), [name for name in expect if name]
    if path.is_dir() and not any((path / name).exists() for name in ("dataset_dict.json", "state.json")):
        tables = {name: read_file(file, cfg, expect) for name, file in split_files(path).items()}
    elif path.exists() and not path.is_dir():
        tables = {"train": read_file(path, cfg, expect)}
    elif path.is_dir() or is_dataset_name(source):
        tables = read_dataset(source, cfg, SPLIT_NAMES)
    else:
        nearby = sorted(file.name for file in path.parent.glob("*"))
        raise FileNotFoundError(f"{source} does not exist" + (f"; {suggest(path.name, nearby)}" if nearby else ""))
    for table in tables.values():
        if len(table) == 0:
            raise ValueError(f"{table.source} has no rows")
        log.info(f"{table.source}: read {count(len(table), 'row')} of {count(len(table.names), 'column')}")
    return tables


def is_dataset_name(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)) and Path(source).suffix.lower() not in FILE_SUFFIXES


def split_files(folder: Path) -> dict[str, Path]:
    """The files train.*, val.* and test.* in a folder."""
    files: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        split = SPLIT_NAMES.get(file.name.partition(".")[0].lower())
        if split and file.is_file() and files.setdefault(split, file) != file:
            raise ValueError(f"{folder} has both {files[split].name} and {file.name}; give --data a file")
    if not files:
        raise ValueError(f"{folder} is a folder with no train.*, val.* or test.* file; give --data a file")
    return files


def read_file(path: Path, cfg: Any, expect: Sequence[str]) -> Table:
    """The content decides the format, since extensions lie. Nothing is cached, so an edit is always seen."""
    source, data = str(path), path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gunzip(data, source)
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data):
        return read_parquet(data, source, cfg)
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, source, cfg, expect)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{source} is an old or password-protected workbook; save it as plain .xlsx or CSV")
    text = decode(data, source, cfg.encoding)
    del data
    return read_json(text, source, cfg) if looks_like_json(text) else read_delimited(text, source, cfg, expect)


def gunzip(data: bytes, source: str) -> bytes:
    unpacked = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while chunk := file.read(1 << 20):
                if unpacked.tell() + len(chunk) > MAX_UNPACKED_BYTES:
                    raise ValueError(f"{source} unpacks to over {MAX_UNPACKED_BYTES:,} bytes; unpack it first")
                unpacked.write(chunk)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{source} is a damaged gzip file ({error})") from None
    return unpacked.getvalue()
