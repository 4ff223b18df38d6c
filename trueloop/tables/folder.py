"""Find the file, or the shards, of each split in a folder of tables."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from trueloop.messages import require
from trueloop.rules.tables import TableRules
from trueloop.tables.table import Table
from trueloop.tasklib.split_names import FORMAT_1_SPLITS, choose_splits, split_of, stem, titles

FILE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xls", ".json", ".jsonl", ".ndjson", ".parquet", ".gz"}
NO_SPLITS = "is a folder with no train.*, val.* or test.* file; give --data a file"
SHARD = re.compile(r"-\d+-of-\d+(?=\.)")  # as in train-00000-of-00002.parquet


def split_shards(folder: Path, cfg: Any = None) -> dict[str, list[Path]]:
    """The files of each split in a folder: one, or numbered shards. Any other table there is reported."""
    groups: dict[str, list[Path]] = {}
    for file in sorted(folder.iterdir()):
        is_table = file.suffix.lower() in FILE_SUFFIXES or (stem(file.name) in FORMAT_1_SPLITS and file.suffix != ".py")
        if is_table and file.is_file() and not file.name.startswith((".", "~$")):
            groups.setdefault(SHARD.sub("", file.name), []).append(file)
    titled = titles(groups) if TableRules.of(cfg).titles_name_no_split and len(groups) > 1 else set()
    require(any(map(split_of, groups.keys() - titled)), f"{folder} {NO_SPLITS}")
    chosen = choose_splits(groups, str(folder), "file")
    for name in groups:
        first = chosen.get(split_of(name), name)
        unused_training_rows = split_of(name) == "train" and TableRules.of(cfg).refuses_unusable_data
        if first != name and (unused_training_rows or {stem(first), stem(name)} <= FORMAT_1_SPLITS.keys()):
            raise ValueError(f"{folder} has both {first} and {name}; give --data a file")
    return {split: groups[name] for split, name in chosen.items()}


def join_shards(shards: list[Table]) -> Table:
    first, *rest = shards
    if not rest:
        return first
    for shard in rest:
        require(shard.names == first.names, f"{shard.source} has other columns than {first.source}; give --data a file")
    frame = pd.concat([shard.frame for shard in shards])
    source = SHARD.sub("-*", first.source)
    return replace(first, source=source, frame=frame.set_axis(range(1, len(frame) + 1)), unit="row")


def split_files(folder: Path) -> dict[str, Path]:
    """The files train.*, val.* and test.* in a folder, as runs of format 1 know them."""
    files: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        split = FORMAT_1_SPLITS.get(stem(file.name))
        if split and file.is_file() and files.setdefault(split, file) != file:
            raise ValueError(f"{folder} has both {files[split].name} and {file.name}; give --data a file")
    require(files, f"{folder} {NO_SPLITS}")
    return files
