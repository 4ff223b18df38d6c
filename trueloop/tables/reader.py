"""The shared table reader: CSV, TSV, Excel, JSON Lines, Parquet and `datasets` names.

    @dataclass
    class Options(TableOptions):
        target: str = ""  # the column to predict

    splits = load_splits(cfg, {"--target": cfg.target})  # {"train": Table, "val": ..., "test": ...}
    labels = splits["train"].labels(cfg.target)
    meta = (cfg.meta or {"labels": label_map(labels)}) | data_facts(splits, cfg)

`trueloop.tables.numeric` and `trueloop.tables.dates` turn a column's text into numbers and times.
"""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from trueloop.base import files
from trueloop.encoding import decode, detect_encoding, earlier_guess, is_unicode
from trueloop.messages import flag, log, require
from trueloop.rules.tables import TableRules
from trueloop.tables.copies import Columns, keys_for
from trueloop.tables.delimited import read_delimited
from trueloop.tables.folder import FILE_SUFFIXES, join_shards, split_files, split_shards
from trueloop.tables.groups import find_group, find_or_blank, group_keys, input_columns, text_columns
from trueloop.tables.limits import MAX_FILE_BYTES, MAX_UNPACKED_BYTES, Unpacking
from trueloop.tables.numeric import missing, number_share
from trueloop.tables.parquet import read_parquet
from trueloop.tables.records import looks_like_json, read_dataset, read_json
from trueloop.tables.table import Table, TableOptions, count, digest, suggest
from trueloop.tables.workbook import read_workbook
from trueloop.tasklib import splits
from trueloop.tasklib.keys import pack
from trueloop.tasklib.splits import Splits, held_out_files, is_training
from trueloop.tasklib.warm_start import lacks_record

FORMAT_FLAGS = {  # which formats a flag has any effect on
    "encoding": ["CSV", "JSON"],
    "delimiter": ["CSV"],
    "quotes": ["CSV"],
    "header_row": ["CSV", "Excel"],
    "columns": ["CSV", "Excel"],
    "sheet": ["Excel"],
    "subset": ["a dataset"],
}

Reading = Mapping[str, str]
Inputs = Sequence[str] | Callable[[Table], np.ndarray | Columns]


def load_splits(
    cfg: Any, required: Mapping[str, str] | None = None, expect: Sequence[str] = (), inputs: Inputs | None = None
) -> Splits[Table]:
    """The rows of each split: the data's own splits or files, and else those that `split_rows` draws.

    `required` maps a flag to the column that it names. That column must exist, and rows that are blank
    in it are left out and reported. `expect` is as for `read_table`. `inputs` is as for `split_rows`; by default
    they are the required columns beside that of --target, if there are any.
    """
    required = required or {}
    tables = read_sources(cfg, [*required.values(), *expect])
    tables = without_hidden_splits(tables, [tables["train"].find(name, flag) for flag, name in required.items()], cfg)
    for split, table in tables.items():
        tables[split] = table.without_blanks([table.find(name, flag) for flag, name in required.items()])
    return split_rows(tables, cfg, inputs or [name for flag, name in required.items() if flag != "--target"])


def data_facts(tables: Splits[Table], cfg: Any) -> dict[str, Any]:
    """For meta, also in a warm start: the data's digest, how it was read, and the record of the trained rows."""
    return {"digest": digest(tables.values())} | reading_facts(tables["train"], cfg) | tables.facts


def read_sources(cfg: Any, expect: Sequence[str] = ()) -> dict[str, Table]:
    """What --data, --val-data and --test-data hold, by split, before any rows are held out."""
    require(cfg.data, "this task needs a table; set --data to a file or a `datasets` name")
    if getattr(cfg, "new_data", False):
        return {"train": read_table(cfg.data, cfg, expect)}
    tables = read_own_splits(cfg.data, cfg, expect)
    if len(tables) == 1:
        tables = {"train": next(iter(tables.values()))}
    require("train" in tables, f"{cfg.data} has no train split, only {', '.join(tables)}")
    usual = reading_facts(tables["train"], cfg).get("reading")
    for split, source in held_out_files(cfg).items():
        tables[split] = read_table(source, cfg, tables["train"].names, split.partition("_")[0], usual)
    if is_training(cfg):
        refuse_unused_flags(tables, cfg)
    held_out = {split: table for split, table in tables.items() if split != "train"}
    return tables | {"train": replace(tables["train"], held_out=held_out)}


def reading_facts(train: Table, cfg: Any) -> dict[str, dict[str, str]]:
    """For meta: what was guessed about the training file. --evaluate and --predict then guess the same."""
    return {"reading": train.reading} if TableRules.of(cfg).readings_are_kept else {}


def without_hidden_splits(tables: dict[str, Table], names: Sequence[str], cfg: Any) -> dict[str, Table]:
    """Leave out, and report, a held-out split that withholds one of these columns, as a benchmark's test set does."""
    kept = dict(tables)
    for split in [split for split in tables if split != "train"]:
        asked_for = split in held_out_files(cfg)
        for name in names:
            if asked_for:
                tables[split].find(name)  # in a file that was named, a missing column is a mistake
            if split in kept and is_hidden(tables[split], tables["train"], name, cfg):
                source = kept.pop(split).source
                may_go = not asked_for or not TableRules.of(cfg).refuses_unusable_data
                require(may_go, f"{source} has no values of {name!r} to score; drop it, and give it to --predict later")
                log.info(f"{source}: left out this {split} split, as its {name!r} is hidden")
    return kept


def is_hidden(table: Table, train: Table, name: str, cfg: Any) -> bool:
    """Whether the column is absent, or has in all rows a placeholder that is no value in training."""
    if not find_or_blank(table, name):
        return True
    cells = table.frame[table.find(name)]
    if (cells.str.strip() == "").all():
        return True
    if not TableRules.of(cfg).placeholders_hide_labels:
        return False
    values = set(table.labels(name))
    is_placeholder = values in ({"-1"}, {"?"}) or (missing(cells).all() and number_share(train, name) >= 0.5)
    return bool(is_placeholder) and values.isdisjoint(train.labels(name))


def refuse_unused_flags(tables: dict[str, Table], cfg: Any) -> None:
    formats = {table.format for table in tables.values()}
    for name, users in FORMAT_FLAGS.items():
        if getattr(cfg, name) != getattr(TableOptions, name) and formats.isdisjoint(users):
            raise ValueError(f"{flag(name)} is for {' or '.join(users)}, and {cfg.data} is not that; drop the flag")


def split_rows(tables: dict[str, Table], cfg: Any, inputs: Inputs | None = None, group: str | None = None) -> Splits:
    """Cut the splits that are missing out of "train", so that held-out rows are new to the model.

    `inputs` names the columns that the model reads (default: all but the target), or is a function that gives a
    table's keys, by `keys_of`, or a list of its columns as arrays. `group` is what `find_group` gave, if it was asked.
    """
    train = tables["train"]
    if not isinstance(train, Table) or not TableRules.of(cfg).held_out_rows_are_new:  # only the positions count
        return splits.split_by_seed(tables, cfg)
    names = [] if callable(inputs) else [train.find(name) for name in inputs or []]
    group = find_group(train, cfg, names) if group is None else group
    groups = partial(group_keys, name=group) if group else None
    read = inputs if callable(inputs) else partial(text_columns, names=names or input_columns(train, cfg))
    keys, facts = keys_for(train, read, cfg, is_text=len(names) == 1)
    if lacks_record(cfg):
        marks = splits.marks_of(unrecorded_rows(tables, cfg), keys, groups)
        cfg = SimpleNamespace(**vars(cfg) | {"meta": cfg.meta | {"trained": [pack(marks)]}})
    found = splits.split(tables, cfg, keys, groups, facts.get("chance", 0))
    found.facts |= {"group": group} | facts if found.facts else {}
    return found


def unrecorded_rows(tables: dict[str, Table], cfg: Any) -> Table:
    """What the run of --init-from trained on. If these are its tables, its seed tells; else all of its file counts."""
    first = SimpleNamespace(**vars(TableOptions()) | cfg.first_settings)
    before = splits.split_by_seed(tables, first) if cfg.first_settings else {}
    if digest(before.values()) == cfg.meta.get("digest"):
        return before["train"]
    problem = f"--init-from {cfg.init_from} has no record of the rows that it trained on, and its --data is gone"
    fix = "put that back, or set --split-copies to score rows that it may have seen"
    require(before and Path(first.data).expanduser().exists(), f"{problem}; {fix}")
    return read_sources(first, tables["train"].names)["train"]


def read_table(
    source: str | Path, cfg: Any, expect: Sequence[str] = (), split: str = "test", usual: Reading | None = None
) -> Table:
    """Read one table; `cfg` has the fields of `TableOptions`. Of a source with several splits, `split`.

    `expect` holds the column names that the caller will look for, which help to find the header.
    `usual` decides what the file leaves open; by default it is what `reading_facts` put in the run's meta.
    """
    tables = read_own_splits(str(source), cfg, expect, usual)
    require(len(tables) == 1 or split in tables, f"{source} has no {split} split, only {', '.join(tables)}")
    return tables[split] if len(tables) > 1 else next(iter(tables.values()))


def read_own_splits(source: str, cfg: Any, expect: Sequence[str], usual: Reading | None = None) -> dict[str, Table]:
    path = Path(source).expanduser()
    expect = [name for name in expect if name]
    usual = usual or (getattr(cfg, "meta", None) or {}).get("reading") or {}
    if path.is_dir() and not any((path / name).exists() for name in ("dataset_dict.json", "state.json")):
        tables = read_folder(path, cfg, expect, usual)
    elif path.exists() and not path.is_dir():
        tables = {"train": read_file(path, cfg, expect, usual)}
    elif path.is_dir() or is_dataset_name(source):
        tables = read_dataset(source, cfg)
    else:
        nearby = sorted(file.name for file in path.parent.glob("*"))
        raise FileNotFoundError(f"{source} does not exist" + (f"; {suggest(path.name, nearby)}" if nearby else ""))
    for table in tables.values():
        require(len(table), f"{table.source} has no rows")
        log.info(describe(table))
    return {split: replace(table, rules=TableRules.of(cfg)) for split, table in tables.items()}


def describe(table: Table) -> str:
    """Its size, and each guess as the flag that would overrule it."""
    size = f"{table.source}: read {count(len(table), 'row')} of {count(len(table.names), 'column')}"
    guesses = " ".join(f"{flag(name)} {value!r}" for name, value in table.reading.items())
    return f"{size}, as with {guesses}" if guesses else size


def is_dataset_name(source: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source)) and Path(source).suffix.lower() not in FILE_SUFFIXES


def read_folder(folder: Path, cfg: Any, expect: Sequence[str], usual: Reading) -> dict[str, Table]:
    if not TableRules.of(cfg).splits_have_many_names:
        return {split: read_file(file, cfg, expect, {}) for split, file in split_files(folder).items()}
    shards = split_shards(folder, cfg)
    tables: dict[str, Table] = {}
    for split in sorted(shards, key=lambda split: split != "train"):
        tables[split] = join_shards([read_file(file, cfg, expect, usual) for file in shards[split]])
        usual = usual or tables[split].reading
    return tables


def read_file(path: Path, cfg: Any, expect: Sequence[str], usual: Reading) -> Table:
    """The content decides the format, since extensions lie. Nothing is cached, so an edit is always seen."""
    source = str(path)
    size = path.stat().st_size
    require(size <= MAX_FILE_BYTES, f"{source} has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}, so take a part")
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = gunzip(data, source, cfg)
    if data.startswith(b"PAR1") and (data.endswith(b"PAR1") or b"\0" in data):
        return read_parquet(data, source, cfg)
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, source, cfg, expect, usual.get("sheet", ""))
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{source} is an old or password-protected workbook; save it as plain .xlsx or CSV")
    encoding = cfg.encoding or detect_encoding(data, source, usual_code_page(source, cfg, usual))
    text = decode(data, source, encoding)
    del data
    table = read_json(text, source, cfg) if looks_like_json(text) else read_delimited(text, source, cfg, expect, usual)
    return table if is_unicode(encoding) else replace(table, reading={"encoding": encoding} | table.reading)


def usual_code_page(source: str, cfg: Any, usual: Reading) -> str:
    """That of the run's training data. A run that resumes finds it in its folder."""
    stored = Path(getattr(cfg, "out", None) or "", "best", "meta.json")
    if not usual and stored.is_file():
        usual = files.read_json(stored).get("reading", {})
    return earlier_guess(cfg, source) or usual.get("encoding", "")


def gunzip(data: bytes, source: str, cfg: Any) -> bytes:
    unpacking = Unpacking(source, len(data), cfg, "unpack it first", MAX_UNPACKED_BYTES)
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while chunk := file.read(1 << 20):  # measured first, so that a refusal takes no memory
                unpacking.add(len(chunk))
            file.seek(0)
            return file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{source} is a damaged gzip file ({error})") from None
