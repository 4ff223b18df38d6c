"""Read text, documents, prompt and completion pairs or conversations as rows for a causal language model."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from trueloop.batching import TokenRows
from trueloop.language import columns as roles
from trueloop.language import conversations, plain_text, pretrained
from trueloop.language.chat import Template
from trueloop.rules.texts import NEWEST, LanguageRules
from trueloop.tables.groups import find_group
from trueloop.tables.reader import FILE_SUFFIXES, Table, read_sources, reading_facts, split_rows, without_hidden_splits
from trueloop.tables.table import count, log
from trueloop.tasklib import splits
from trueloop.tasklib.warm_start import require_record
from trueloop.text.vocabularies import PIECE
from trueloop.text.windows import IGNORED

TABLE_SUFFIXES = FILE_SUFFIXES - {".txt"}


@dataclass
class Sequences:
    tokens: TokenRows
    first_targets: np.ndarray  # in each row, the place of the first token that carries loss
    answers: TokenRows | None = None  # 1 where a token carries loss, for rows in which not all the later ones do
    cfg: Any = None  # decides how far a batch is padded

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        width = self.tokens.width(rows, self.cfg, spare=1)  # the last token is no input
        ids = self.tokens.padded(rows, IGNORED, width)
        inputs, targets = ids[:, :-1].clamp(min=0), ids.clone()
        targets.numpy()[np.arange(ids.shape[1]) < self.first_targets[rows, None]] = IGNORED
        if self.answers is not None:
            targets[self.answers.padded(rows, 0, width) == 0] = IGNORED
        return inputs, targets[:, 1:]


@dataclass
class Corpus:
    columns: dict[str, str]  # the table's name for each role, such as "prompt"; empty for plain text
    splits: dict[str, list[list[str]]]  # a list of texts for each column
    tables: dict[str, Table] = field(default_factory=dict)  # that those came from
    guesses: dict[str, Any] = field(default_factory=dict)  # how the files were read and split, for meta
    rules: LanguageRules = NEWEST

    def digest(self) -> str:
        hashed = hashlib.sha256()
        for text in (text for split in self.splits.values() for column in split for text in column):
            hashed.update(text.encode() + b"\0")
        return hashed.hexdigest()[:16]

    def tokenize(self, tokenizer: Any, context: int, end: int, separator: str) -> dict[str, Sequences]:
        reach, found = pretrained.reach(context, whole=not self.rules.cuts_before_tokenizing), {}
        for split, columns in self.splits.items():
            if self.columns and self.rules.tokenizes_in_context:
                columns = [unwrapped(tokenizer, texts, end) for texts in columns]
            if "prompt" in self.columns:
                prompts = tokenize_prompts(tokenizer, [text[-reach:] for text in columns[0]], separator, end)
                completions = continuations(tokenizer, [text[:reach] for text in columns[1]], self.rules)
                found[split] = pairs(prompts, ([*ids, end] for ids in completions), context, split)
            else:
                found[split] = windows(tokenizer, columns[0], context, [end] if self.columns else [])
        return found

    def tokenize_chat(self, template: Template, context: int) -> dict[str, Sequences]:
        reach = pretrained.reach(context, whole=not self.rules.cuts_before_tokenizing)
        return {
            split: chats(template.rows(conversations.read(table, self.columns, self.rules), reach), context, split)
            for split, table in self.tables.items()
        }


def names_a_file(text: str) -> bool:
    """A word that ends like a file's name counts too, so that a misspelt path is not taken for a prompt."""
    if os.path.isfile(os.path.expanduser(text)):
        return True
    return len(text.split()) == 1 and Path(text).suffix.lower() in FILE_SUFFIXES


def is_plain_text(source: str) -> bool:
    path = Path(source).expanduser()
    return path.is_file() and path.suffix.lower() not in TABLE_SUFFIXES


def read(cfg: Any) -> Corpus:
    """A file is plain text unless its name says that it is a table, or a flag names a column."""
    asked, saved, rules = roles.asked_for(cfg), roles.saved(cfg), LanguageRules.of(cfg)
    if cfg.data and is_plain_text(cfg.data) and not asked and saved.keys() <= {"text"}:
        require_record(cfg)
        plain, facts = plain_text.read(cfg)
        return Corpus({}, {split: [[text]] for split, text in plain.items()}, guesses=facts, rules=rules)
    sources = read_sources(cfg, list((saved or asked).values()) or roles.USUAL)
    columns = roles.choose(sources["train"], cfg)
    log.info("; ".join(f"{role}: column {name!r}" for role, name in columns.items()))
    sources = without_hidden_splits(sources, [columns[role] for role in roles.LEARNED if role in columns], cfg)
    sources = {split: roles.with_targets(table, columns, cfg) for split, table in sources.items()}
    tables = held_out(sources, columns, cfg)
    optional = conversations.OPTIONAL if rules.reads_all_of_a_chat else ()
    needed = [name for role, name in columns.items() if role not in optional]
    texts = {split: list(map(table.text, needed)) for split, table in tables.items()}
    return Corpus(columns, texts, tables, reading_facts(tables["train"], cfg) | tables.facts, rules)


def held_out(tables: dict[str, Table], columns: dict[str, str], cfg: Any) -> splits.Splits[Table]:
    """Rows with one prompt stay on one side. Without a column of ids, so do conversations that open alike."""
    group, rules = find_group(tables["train"], cfg, list(columns.values())), LanguageRules.of(cfg)
    if not conversations.is_chat(columns):
        return split_rows(tables, cfg, [columns.get("prompt") or columns["text"]], group)
    keys = partial(conversations.prompt_keys, columns=columns, rules=rules)
    if group or getattr(cfg, "group", None) or getattr(cfg, "split_copies", None):
        return split_rows(tables, cfg, keys, group)
    require_record(cfg)
    return splits.split(tables, cfg, keys, partial(conversations.opening_keys, columns=columns, rules=rules))


def unwrapped(tokenizer: Any, texts: Sequence[str], end: int) -> list[str]:
    """Without a start or an end token of their own, since those are added."""
    opening = "".join(map(tokenizer.id_to_token, tokenizer.encode("").ids[:1]))
    return [text.removeprefix(opening).removesuffix(tokenizer.id_to_token(end)) for text in texts]


def continuations(tokenizer: Any, texts: Sequence[str], rules: LanguageRules = NEWEST) -> Iterator[list[int]]:
    """As they are tokenized after a line break, for some tokenizers put a space before the start of a text."""
    lead = tokenizer.encode("\n", add_special_tokens=False).ids
    if not rules.tokenizes_in_context or len(lead) < 2:
        return (each.ids for each in pretrained.tokenize(tokenizer, texts, special=False))
    encodings = pretrained.tokenize(tokenizer, ["\n" + text for text in texts], special=False)
    return (each.ids[len(lead) :] if each.ids[: len(lead)] == lead else each.ids for each in encodings)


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
    rows, first_targets, shortened = [], [], 0
    for prompt, completion in zip(prompts, completions, strict=True):
        shortened += len(prompt) + len(completion) > context + 1
        kept = part_that_fits(len(prompt), len(completion), context)
        rows.append(np.array((prompt + completion)[kept], np.int32))
        first_targets.append(len(prompt) - kept.start)
    if shortened:
        log.info(f"{split}: shortened {count(shortened, 'pair')} of {len(rows):,} to --context {context}")
    return Sequences(TokenRows(rows), np.array(first_targets))


def part_that_fits(prompt: int, rest: int, context: int) -> slice:
    """A row that is too long loses the start of its prompt, down to half a row, then its own end."""
    start = max(prompt - max(context + 1 - rest, context // 2), 0)
    return slice(start, start + context + 1)


def chats(tokenized: Iterable[tuple[np.ndarray, np.ndarray]], context: int, split: str) -> Sequences:
    """A long conversation loses its end, so that the answers that are kept follow what they answer."""
    rows, answers, shortened = [], [], 0
    for ids, is_answer in tokenized:
        shortened += len(ids) > context + 1
        prompt = int(is_answer.argmax())
        first_answer = int(is_answer[prompt:].cumprod().sum())
        kept = part_that_fits(prompt, first_answer, context)
        rows.append(ids[kept])
        answers.append(is_answer[kept])
    if shortened:
        log.info(f"{split}: shortened {count(shortened, 'conversation')} of {len(rows):,} to --context {context}")
    return Sequences(TokenRows(rows), np.ones(len(rows), dtype=np.int64), TokenRows(answers))


def decode_after(tokenizer: Any, prompt: list[int], new: list[int], special: bool = False) -> str:
    """The text of `new`. Decoded alone, it would lose its leading space with some tokenizers."""
    decode = partial(tokenizer.decode, skip_special_tokens=not special)
    before, whole = decode(prompt[-8:]), decode(prompt[-8:] + new)
    return whole.removeprefix(before) if whole.startswith(before) else decode(new)
