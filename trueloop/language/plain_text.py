"""Read plain text, and hold out whole stretches of it, since neighbouring passages have too much in common."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from trueloop.base.files import digest
from trueloop.encoding import read_text
from trueloop.language.turns import holds_messages
from trueloop.messages import flag, log, require, warn
from trueloop.rules.texts import TextRules
from trueloop.tables.table import TableOptions, count, tidy
from trueloop.tasklib import splits
from trueloop.tasklib.splits import SplitOptions, keys_of
from trueloop.text.code_pages import CodePages
from trueloop.text.held_out import cut

MOST_BYTES = 1 << 30  # the text is held in memory, beside its tokens
SENTENCE = re.compile(r"[^\s.!?。][^\n.!?。]{19,}")  # or a line; shorter ones recur by chance
BREAK = re.compile(r"[\n.!?。]+")
RECORD = re.compile(r"""\s*\[?\s*\{\s*"(prompt|completion|instruction)"\s*:""")
FOR_ANY_TEXT = {*vars(SplitOptions()), "encoding", "predictions"}


@dataclass
class Passages:
    """A text as rows, each of which is known by the sentence that it starts with."""

    source: str
    whole: str
    spans: np.ndarray
    keys: np.ndarray

    @classmethod
    def of(cls, text: str, source: str) -> "Passages":
        starts = np.fromiter((found.start() for found in SENTENCE.finditer(text)), np.int64)
        bounds = np.r_[0, starts[1:], len(text)]
        sentences = (found[0] for found in SENTENCE.finditer(text)) if len(starts) else [text]
        return cls(source, text, np.column_stack([bounds[:-1], bounds[1:]]), keys_of(map(tidy, sentences)))

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: np.ndarray) -> "Passages":
        return replace(self, spans=self.spans[rows], keys=self.keys[rows])


def read(cfg: Any) -> tuple[dict[str, str], dict[str, Any]]:
    """The text of each split, and facts for meta."""
    for name in sorted(vars(TableOptions()).keys() - FOR_ANY_TEXT) if splits.is_training(cfg) else []:
        problem = f"{flag(name)} is for tables, and {cfg.data} is read as plain text; drop it, or set --text"
        require(getattr(cfg, name) == getattr(TableOptions, name), problem)
    files = {"train": cfg.data} | ({} if cfg.new_data else splits.held_out_files(cfg))
    code_pages = CodePages(cfg)
    texts = {split: read_file(file, code_pages) for split, file in files.items()}
    log.info(f"{cfg.data}: read {count(len(texts['train']), 'character')} of plain text")
    if not TextRules.of(cfg).held_out_text_is_new:
        return cut(texts, cfg, only), code_pages.as_meta()
    for split, text in texts.items():
        is_table = holds_messages(text[:10_000]) or RECORD.match(text[:10_000])
        require(not is_table, f"{files[split]} holds JSON records, not plain text; end its name with .jsonl")
    if splits.is_training(cfg):
        splits.check_options({split: SimpleNamespace(source=file) for split, file in files.items()}, cfg)
    found = new_passages(cut(texts, cfg, only, boundary), files, cfg)
    texts = {split: only(passages.whole, passages.spans.tolist()) for split, passages in found.items()}
    return texts, code_pages.as_meta() | found.facts


def read_file(name: str, code_pages: CodePages) -> str:
    path = Path(name).expanduser()
    size = path.stat().st_size
    require(
        size <= MOST_BYTES or not TextRules.of(code_pages.cfg).refuses_faults,
        f"{name} has {size:,} bytes; the limit for plain text is {MOST_BYTES:,}, so give a part of it",
    )
    return read_text(path, code_pages.encoding(path, digest(path)))


def only(text: str, spans: list[list[int]]) -> str:
    return "".join(text[start:end] for start, end in spans)


def boundary(text: str, place: int) -> int:
    """The start of the sentence at this place, if it is near. The half of a trained sentence would look new."""
    if place == len(text):
        return place
    return max((found.end() for found in BREAK.finditer(text, max(place - 1000, 0), place)), default=place)


def new_passages(texts: dict[str, str], files: dict[str, str], cfg: Any) -> splits.Splits:
    """Without the held-out passages that are trained on."""
    sources = {split: Passages.of(text, files.get(split, cfg.data)) for split, text in texts.items()}
    for split in [] if getattr(cfg, "split_copies", None) else sorted(sources.keys() - files.keys()):
        if np.isin(sources[split].keys, sources["train"].keys).all():
            warn(f"{cfg.data} repeats itself, so it has no new text for a {split} split; remove the copies")
            del sources[split]
    all_drawn = {"val_fraction": 0, "test_fraction": 0, "folds": None, "fold": None}
    return splits.split(sources, SimpleNamespace(**vars(cfg) | all_drawn), lambda passages: passages.keys)
