"""Read text, documents or prompt and completion pairs as rows for a causal language model."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trueloop.batching import TokenRows
from trueloop.encoding import read_text
from trueloop.language import pretrained
from trueloop.tables.reader import FILE_SUFFIXES, Table, TableOptions, read_sources, split_rows
from trueloop.tables.table import count, fold, log

IGNORED = -100  # a target that carries no loss
TABLE_SUFFIXES = FILE_SUFFIXES - {".txt"}
PIECE = re.compile(r".{1,20000}(?:.{0,2000}?\S(?=\s))?", re.DOTALL)  # ends with a word where it can


@dataclass
class Sequences:
    tokens: TokenRows
    first_targets: np.ndarray  # in each row, the place of the first token that carries loss

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        ids = self.tokens.padded(rows, IGNORED)
        inputs, targets = ids[:, :-1].clamp(min=0), ids.clone()
        targets.numpy()[np.arange(ids.shape[1]) < self.first_targets[rows, None]] = IGNORED
        return inputs, targets[:, 1:]


@dataclass
class Corpus:
    columns: dict[str, str]  # "text", or "prompt" and "completion" -> the table's name; empty for plain text
    splits: dict[str, list[list[str]]]  # a list of texts for each column

    def digest(self) -> str:
        hashed = hashlib.sha256()
        for text in (text for split in self.splits.values() for column in split for text in column):
            hashed.update(text.encode() + b"\0")
        return hashed.hexdigest()[:16]

    def tokenize(self, tokenizer: Any, context: int, end: int, separator: str) -> dict[str, Sequences]:
        splits = {}
        for split, columns in self.splits.items():
            if "prompt" in self.columns:
                prompts = tokenize_prompts(tokenizer, columns[0], separator, end)
                completions = pretrained.tokenize(tokenizer, columns[1], special=False)
                splits[split] = pairs(prompts, ([*each.ids, end] for each in completions), context, split)
            else:
                splits[split] = windows(tokenizer, columns[0], context, [end] if self.columns else [])
        return splits


def names_a_file(text: str) -> bool:
    """A word that ends like a file's name counts too, so that a misspelt path is not taken for a prompt."""
    return os.path.isfile(text) or (len(text.split()) == 1 and Path(text).suffix.lower() in FILE_SUFFIXES)


def is_plain_text(source: str) -> bool:
    path = Path(source).expanduser()
    return path.is_file() and path.suffix.lower() not in TABLE_SUFFIXES


def read(cfg: Any) -> Corpus:
    """A file is plain text unless its name says that it is a table, or a flag names a column."""
    asked = {role: getattr(cfg, role) for role in ("text", "prompt", "completion") if getattr(cfg, role)}
    if "text" in asked and len(asked) > 1:
        raise ValueError("give --text, or --prompt and --completion, not both")
    if cfg.data and is_plain_text(cfg.data) and not asked and "prompt" not in (cfg.meta or {}).get("columns", {}):
        return read_plain(cfg)
    saved = cfg.meta["columns"] if cfg.meta else {}
    tables = read_sources(cfg, list((saved or asked).values()) or ["prompt", "completion", "text"])
    columns = saved or choose_columns(tables["train"], asked)
    log.info("; ".join(f"{role}: column {name!r}" for role, name in columns.items()))
    learned = columns.get("completion") or columns["text"]
    tables = split_rows({split: table.without_blanks([learned]) for split, table in tables.items()}, cfg)
    return Corpus(columns, {split: list(map(table.text, columns.values())) for split, table in tables.items()})


def choose_columns(table: Table, asked: dict[str, str]) -> dict[str, str]:
    has_pairs = {"prompt", "completion"} <= set(map(fold, table.names))
    roles = ["text"] if "text" in asked or not (asked or has_pairs) else ["prompt", "completion"]
    flags = {role: f"--{role}" if asked else "set --text, or --prompt and --completion" for role in roles}
    return {role: table.find(asked.get(role, role), flags[role]) for role in roles}


def read_plain(cfg: Any) -> Corpus:
    """Held-out text comes from the end, in one piece: neighbouring passages have too much in common."""
    for name in vars(TableOptions()).keys() - {"val_data", "test_data", "encoding", "predictions"}:
        if getattr(cfg, name) != getattr(TableOptions, name) and not cfg.meta:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"{flag} is for tables, and {cfg.data} is read as plain text; drop it, or set --text")
    files = {"train": cfg.data} | ({} if cfg.new_data else {"val": cfg.val_data, "test": cfg.test_data})
    texts = {split: read_text(Path(file).expanduser(), cfg.encoding) for split, file in files.items() if file}
    size = len(texts["train"])
    log.info(f"{cfg.data}: read {count(size, 'character')} of plain text")
    for split, fraction in (("test", cfg.test_fraction), ("val", cfg.val_fraction)):
        if fraction and split not in texts:
            cut = max(0, len(texts["train"]) - math.ceil(size * fraction))
            texts["train"], texts[split] = texts["train"][:cut], texts["train"][cut:]
    return Corpus({}, {split: [[text]] for split, text in texts.items()})


def windows(tokenizer: Any, documents: Sequence[str], context: int, ending: list[int]) -> Sequences:
    """The documents end to end, cut so that each token after the first is a target exactly once."""
    opening = tokenizer.encode("").ids[:1]  # the start token, for the models that have one
    pieces = [PIECE.findall(document) for document in documents]  # a tokenizer is slow on one huge text
    encodings = pretrained.tokenize(tokenizer, [piece for each in pieces for piece in each], special=False)
    parts: list[Any] = []
    for document in pieces:
        parts += [opening, *(np.array(next(encodings).ids, np.int32) for _ in document), ending]
    ids = TokenRows(parts).ids
    rows = TokenRows(ids[start : start + context + 1] for start in range(0, len(ids) - 1, context))
    return Sequences(rows, np.ones(len(rows), dtype=np.int64))


def tokenize_prompts(tokenizer: Any, prompts: Sequence[str], separator: str, end: int) -> Iterator[list[int]]:
    """Apart from their completions, so that training sees the very tokens that prediction will."""
    opening = tokenizer.encode("").ids[:1]
    for encoding in pretrained.tokenize(tokenizer, [prompt + separator for prompt in prompts], special=False):
        yield opening + encoding.ids or [end]


def pairs(prompts: Iterable[list[int]], completions: Iterable[list[int]], context: int, split: str) -> Sequences:
    """A pair that is too long loses the start of its prompt, down to half a row, then its own end."""
    rows, first_targets, shortened = [], [], 0
    for prompt, completion in zip(prompts, completions, strict=True):
        shortened += len(prompt) + len(completion) > context + 1
        kept = prompt[-max(context + 1 - len(completion), context // 2) :]
        rows.append(np.array((kept + completion)[: context + 1], np.int32))
        first_targets.append(len(kept))
    if shortened:
        log.info(f"{split}: shortened {count(shortened, 'pair')} of {len(rows):,} to --context {context}")
    return Sequences(TokenRows(rows), np.array(first_targets))


def decode_after(tokenizer: Any, prompt: list[int], new: list[int]) -> str:
    """The text of `new`. Decoded alone, it would lose its leading space with some tokenizers."""
    before, whole = tokenizer.decode(prompt[-8:]), tokenizer.decode(prompt[-8:] + new)
    return whole.removeprefix(before) if whole.startswith(before) else tokenizer.decode(new)
