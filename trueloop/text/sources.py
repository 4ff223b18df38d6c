"""Text for the built-in GPT, by split, from a file, a folder or the Hugging Face Hub."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from trueloop.base.files import checksums, digest
from trueloop.encoding import read_pieces
from trueloop.messages import log, require
from trueloop.rules.texts import TextRules
from trueloop.tasklib.split_names import split_of, titles
from trueloop.text import records
from trueloop.text.code_pages import CodePages

TABLE_SUFFIXES = {".json", ".jsonl", ".parquet"}
SPLIT_NAME = re.compile(r"(?:^|[/._-])(train|val|test)(?:id|idation)?(?:[-_]\d[^/]*)?(?:\.\w+$|/|$)")  # of format 1


@dataclass
class Text:
    key: str  # changes with the content
    pieces: Iterator[str]  # not yet read
    size: int = 0  # of its files
    cells: Callable[[], Iterator[str]] | None = None  # reads its records anew, if it has any


def find(cfg: Any, code_pages: CodePages) -> dict[str, Text]:
    """The text of each split that --data brings."""
    if not cfg.data:
        files = sorted(Path(os.__file__).parent.glob("*.py"))
        return {"train": Text(digest(*files), chain.from_iterable(read_pieces(file, "utf-8") for file in files))}
    root = Path(cfg.data).expanduser()
    parts = read_files(list_files(root), cfg, code_pages) if root.exists() else from_hub(cfg)
    require(parts, f"{cfg.data} holds no files; check --data")
    if root.is_file() and not is_table(root, cfg):
        return {"train": parts[""]}
    if TextRules.of(cfg).holds_out_named_files or cfg.new_data:
        splits = group_by_split(parts, cfg, are_files=root.exists())
    else:
        splits = older_splits(list(parts), TextRules.of(cfg), are_files=root.exists())
    return {split: join([parts[name] for name in names], cfg.text_column) for split, names in sorted(splits.items())}


def group_by_split(parts: dict[str, Text], cfg: Any, are_files: bool) -> dict[str, list[str]]:
    """The names of each split's parts. What is named as held out is never trained on, unless there is nothing else."""
    books = titles(parts) if are_files and TextRules.of(cfg).titles_name_no_split else set()
    if books and len(parts) > 1:
        log.info(f"{cfg.data}: read {a_few(sorted(books))} like any other text; for a split, use a name like test.txt")
    splits = defaultdict(list)
    for name in parts:
        splits["" if name in books else split_of(name)].append(name)
    if len(splits) == 1 or (cfg.new_data and "train" not in splits):
        return {"train": list(parts)}
    others = splits.pop("", [])
    if others and not holds_the_training_text(others, splits.get("train", []), parts, cfg.data):
        log.info(f"{cfg.data}: left out {a_few(others)}, whose name is no split's")
    elif others:
        splits["train"] = [name for name in parts if name in books or split_of(name) in ("train", "")]
    require("train" in splits, f"{cfg.data} has only held-out parts ({a_few(list(parts))}); add one named train")
    for split in sorted(splits.keys() - {"train"}):
        log.info(f"{cfg.data}: took {a_few(splits[split])} as the {split} split")
    return splits


def holds_the_training_text(others: list[str], named: list[str], parts: dict[str, Text], source: str) -> bool:
    """Whether the parts with no split's name are the corpus, and not notes beside the parts named train."""
    if not named:
        return True
    if sum(parts[name].size for name in others) <= sum(parts[name].size for name in named):
        return False
    require(
        len(others) > len(named),  # many files, of which a few happen to have that word in their names
        f"{source} has {a_few(others)} beside {a_few(named)}; move all training text into a folder named train, "
        "and start the names of held-out files with val or test",
    )
    return True


def older_splits(names: list[str], rules: TextRules, are_files: bool) -> dict[str, list[str]]:
    """An older run goes on with the splits that it began with."""
    splits, roles = defaultdict(list), list(map(split_of, names))
    if not rules.knows_all_split_names:
        roles = [match[1] if (match := SPLIT_NAME.search(name.lower())) else "" for name in names]
    for name, role in zip(names, roles, strict=True):
        if role or are_files or not rules.knows_all_split_names:
            splits[role or "train"].append(name)
    return splits if "train" in roles else {"train": names}


def a_few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def join(parts: list[Text], column: str) -> Text:
    key = digest(column, [part.key for part in parts])
    pieces = chain.from_iterable(part.pieces for part in parts)
    return Text(key, pieces, cells=next((part.cells for part in parts if part.cells), None))


def list_files(root: Path) -> dict[str, Path]:
    """By their names within the folder, without what operating systems and tools leave there."""
    if root.is_file():
        return {"": root}
    files = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*")) if path.is_file()}
    litter = re.compile(r"(^|/)(\.|__MACOSX/|__pycache__/|Thumbs\.db$|desktop\.ini$)")
    return {name: path for name, path in files.items() if not litter.search(name)}


def is_table(path: Path, cfg: Any) -> bool:
    suffix = path.suffix.lower()
    return suffix in TABLE_SUFFIXES or (suffix == ".ndjson" and TextRules.of(cfg).reads_ndjson)


def read_files(files: dict[str, Path], cfg: Any, code_pages: CodePages) -> dict[str, Text]:
    keys = map(digest, checksums(list(files.values())))  # all at once, so that a large folder is hashed only once
    return {name: read_file(path, key, cfg, code_pages) for (name, path), key in zip(files.items(), keys, strict=True)}


def read_file(path: Path, key: str, cfg: Any, code_pages: CodePages) -> Text:
    size = path.stat().st_size
    encoding = "" if path.suffix.lower() == ".parquet" else code_pages.encoding(path, key)
    if not is_table(path, cfg) or not size:
        return Text(key, read_pieces(path, encoding or "utf-8"), size)

    def cells() -> Iterator[str]:
        if encoding:
            rows = records.json_records(path, encoding, longest_record(cfg))
        else:
            rows = records.parquet_records(path, cfg.text_column, longest_record(cfg))
        return records.column_cells(rows, cfg.text_column, str(path))

    return Text(key, records.as_lines(cells(), longest_record(cfg)), size, cells)


def longest_record(cfg: Any) -> float:
    return records.LONGEST_RECORD if TextRules.of(cfg).refuses_faults else math.inf


def from_hub(cfg: Any) -> dict[str, Text]:
    """`owner/name`, or `owner/name:configuration`."""
    name = cfg.data
    looks_like_a_file = re.search(r"\.(txt|text|md|csv|tsv|jsonl?|parquet|bin)$", name, re.IGNORECASE)
    require(re.fullmatch(r"[\w-]+(/[\w.-]+)?(:.+)?", name) and not looks_like_a_file, f"--data {name} does not exist")
    from datasets import load_dataset

    try:
        splits = load_dataset(*name.split(":", 1))
    except Exception as error:
        raise ValueError(f"--data {name} does not exist here, and the Hub did not give it: {error}") from error
    return {split: read_column(table, cfg) for split, table in splits.items()}


def read_column(table: Any, cfg: Any) -> Text:
    """Of a `datasets` table."""

    def cells() -> Iterator[str]:
        batches = table.with_format("arrow").iter(batch_size=records.ROWS_AT_ONCE)
        rows = records.numbered(row for batch in batches for row in batch.to_pylist())
        return records.column_cells(rows, cfg.text_column, "the data set")

    return Text(table._fingerprint, records.as_lines(cells(), longest_record(cfg)), cells=cells)
