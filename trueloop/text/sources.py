"""Text for the built-in GPT from a folder, JSON Lines, Parquet or the Hugging Face Hub."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from trueloop.files import digest
from trueloop.messages import log, require
from trueloop.text.tokens import encoding_of, read_text

Source = tuple[str, Iterator[str]]  # a key that changes with the content, and the text, not yet read
TABLES = {".json": "json", ".jsonl": "json", ".parquet": "parquet"}
# train.txt, validation/a.txt and test-00000-of-00001.parquet name a split; test_utils.py does not.
SPLIT_NAME = re.compile(r"(?:^|[/._-])(train|val|test)(?:id|idation)?(?:[-_]\d[^/]*)?(?:\.\w+$|/|$)")


def find(cfg: Any) -> dict[str, Source]:
    """The text of each split that --data brings. Without a part named train, all of it is the train split."""
    root = Path(cfg.data)
    if root.exists():
        parts = {
            name: (digest(path), read_table(path, cfg.text_column) if is_table(path) else read_text(path))
            for name, path in list_files(root).items()
        }
    else:
        parts = from_hub(cfg.data, cfg.text_column)
    require(parts, f"{cfg.data} holds no files; check --data")
    named = {name: match[1] for name in parts if (match := SPLIT_NAME.search(name.lower()))}
    splits = defaultdict(list)
    for name, source in parts.items():
        splits[named.get(name, "train") if "train" in named.values() else "train"].append(source)
    return {name: join(sources, cfg.text_column) for name, sources in sorted(splits.items())}


def join(sources: list[Source], column: str) -> Source:
    return digest(column, [key for key, _ in sources]), chain.from_iterable(text for _, text in sources)


def list_files(root: Path) -> dict[str, Path]:
    """By their names within the folder, without what operating systems and tools leave there."""
    if root.is_file():
        return {"": root}
    files = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*")) if path.is_file()}
    litter = re.compile(r"(^|/)(\.|__MACOSX/|__pycache__/|Thumbs\.db$|desktop\.ini$)")
    return {name: path for name, path in files.items() if not litter.search(name)}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES


def read_table(path: Path, column: str) -> Iterator[str]:
    """Streamed, since the cache of `datasets` goes by a file's date and so can miss an edit."""
    from datasets import load_dataset_builder

    if not path.stat().st_size:
        return
    kind = TABLES[path.suffix.lower()]
    options = {"encoding": encoding_of(path)} if kind == "json" else {}
    try:
        builder = load_dataset_builder(kind, data_files=glob.escape(str(path.absolute())), **options)
        yield from read_column(builder.as_streaming_dataset("train"), column)
    except Exception as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def from_hub(name: str, column: str) -> dict[str, Source]:
    """`owner/name`, or `owner/name:configuration`."""
    looks_like_a_file = re.search(r"\.(txt|text|md|csv|tsv|jsonl?|parquet)$", name, re.IGNORECASE)
    require(re.fullmatch(r"[\w-]+(/[\w.-]+)?(:.+)?", name) and not looks_like_a_file, f"--data {name} does not exist")
    from datasets import load_dataset

    try:
        splits = load_dataset(*name.split(":", 1))
    except Exception as error:
        raise ValueError(f"--data {name} does not exist here, and the Hub did not give it: {error}") from error
    return {split: (table._fingerprint, read_column(table, column)) for split, table in splits.items()}


def read_column(table: Any, column: str) -> Iterator[str]:
    """Each row's text, and a line break after it."""
    blank = 0
    for rows in table.iter(batch_size=1000):
        require(column in rows, f"there is no column {column!r} among {', '.join(rows)}; set --text-column")
        require(all(isinstance(text, str | None) for text in rows[column]), f"{column!r} holds more than text")
        yield "".join(text + "\n" for text in rows[column] if text is not None)
        blank += rows[column].count(None)
    if blank:
        log.info(f"left out {blank} rows that have no {column!r}")
