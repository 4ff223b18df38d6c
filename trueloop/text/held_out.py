"""Cut the held-out splits from a text, and see that they are new to the model."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from trueloop.base.files import digest
from trueloop.messages import log, require, warn
from trueloop.rules.texts import TextRules
from trueloop.tasklib import splits
from trueloop.tasklib.remembered import remembered
from trueloop.text.cache import blocks, cached_tokens
from trueloop.text.passages import IN_ORDER, Known, Sieve, Sifted, Spans, recur_by_chance, size_of
from trueloop.text.vocabularies import Vocabulary

# The characters that make a copy. Shorter passages recur in any language; a whole record is a copy even if short.
LEAST_COPY = 100
LEAST_COPY_OF_RECORDS = 20


@dataclass
class Part:
    tokens: np.ndarray
    key: str  # changes with the tokens
    source: str
    cells: Callable[[], Iterator[str]] | None = None  # reads the records that it came from, if any

    def __len__(self) -> int:
        return len(self.tokens)

    def only(self, spans: Spans) -> "Part":
        """These stretches, joined in the cache if there are several."""
        pieces = [self.tokens[start:end] for start, end in spans if start < end] or [self.tokens[:0]]
        key = digest(self.key, spans)
        if len(pieces) > 1:
            pieces = [cached_tokens(key, (block for piece in pieces for block in blocks(piece)), self.tokens.dtype)]
        return replace(self, tokens=pieces[0], key=key)


def split(parts: dict[str, Part], vocabulary: Vocabulary, cfg: Any, unrecorded: Part | None) -> tuple[dict, dict]:
    """The splits, and for meta the record of what this run, and each that it started from, trains on."""
    if not TextRules.of(cfg).held_out_text_is_new:
        return cut(parts, cfg), {}
    if splits.is_training(cfg):
        splits.check_options(parts, cfg)
    whole = cut(parts, cfg)
    if not all(whole.values()):
        return whole, {}  # too short, which the caller refuses
    records = (cfg.meta or {}).get("trained_text", [])
    if unrecorded:  # what an earlier run trained on
        records = [sift({"train": unrecorded}, [], [], vocabulary, cfg).record]
    if not splits.is_training(cfg) and not cfg.new_data:
        records = records[:-1]  # as when the run began
    sifted = sift(whole, sorted(whole.keys() - parts.keys()), records, vocabulary, cfg)
    if size_of(sifted.kept["train"]) < len(whole["train"]) / 2 and not cfg.new_data:
        report_no_cuts(parts["train"].source, cfg)
        whole, sifted = parts, sift(parts, [], records, vocabulary, cfg)
    report(whole, sifted, cfg)
    kept = {name: part.only(sifted.kept[name]) for name, part in whole.items()}
    return kept, {"trained_text": [*records, sifted.record]}


def cut(parts: dict[str, Any], cfg: Any, only: Callable = Part.only, edge: Callable = lambda _, place: place) -> dict:
    """The missing splits come from the end. A fold is one of the equal stretches before the test split."""
    parts, size = dict(parts), len(parts["train"])
    for name, fraction in (("test", cfg.test_fraction), ("val", cfg.val_fraction)):
        text = parts["train"]
        if name == "val" and getattr(cfg, "folds", None) and not cfg.new_data:
            start, end = (edge(text, len(text) * fold // cfg.folds) for fold in (cfg.fold, cfg.fold + 1))
        elif fraction and name not in parts:
            start, end = edge(text, max(len(text) - math.ceil(size * fraction), 0)), len(text)
        else:
            continue
        parts["train"], parts[name] = only(text, [[0, start], [end, len(text)]]), only(text, [[start, end]])
    return parts


def report_no_cuts(source: str, cfg: Any) -> None:
    problem = f"{source} repeats itself throughout, so no part of it can be held out"
    fix = "remove the copies, or set --split-copies to score them all the same"
    asked = any(splits.is_given(cfg, name) for name in ("val_fraction", "test_fraction", "folds"))
    require(not asked, f"{problem}; {fix}")
    warn(f"{problem}, and none is scored; {fix}")


def report(parts: dict[str, Part], sifted: Sifted, cfg: Any) -> None:
    """One line for all that is left out."""
    if sifted.record.endswith(IN_ORDER) and splits.is_training(cfg) and not getattr(cfg, "split_copies", None):
        log.info("short lines recur by chance, so only those in the same order are copies; else set --split-copies no")
    counts = []
    for name, part in sorted(parts.items()):
        size = size_of(sifted.kept[name])
        problem = f"all {'the' if cfg.new_data else name} text of {part.source} was trained on"
        require(size > 1 or size == len(part), f"{problem}, in this run or by --init-from; give other text")
        if size < len(part):
            label = "tokens" if cfg.new_data and len(parts) == 1 else f"{name} tokens"
            counts.append(f"{len(part) - size:,} of {len(part):,} {label}")
    if counts:
        tell = log.info if cfg.data else log.debug  # Python's source is not the user's to mend
        tell(f"left out {' and '.join(counts)}, so that no text that is trained on is scored")


def sift(parts: dict[str, Part], cut: list[str], records: list[str], vocabulary: Vocabulary, cfg: Any) -> Sifted:
    """It reads all of the text, so it is done once."""
    keeps_copies = getattr(cfg, "split_copies", None)
    may_recur = TextRules.of(cfg).short_lines_recur and keeps_copies is not False and not cfg.new_data

    def find() -> dict:
        line_ends, short = vocabulary.line_ends(), LEAST_COPY_OF_RECORDS // vocabulary.characters_a_token
        in_order = may_recur and bool(recur_by_chance(parts["train"].tokens, line_ends, short))
        characters = LEAST_COPY_OF_RECORDS if lines_are_records(parts["train"]) and not in_order else LEAST_COPY
        least = math.inf if keeps_copies else characters // vocabulary.characters_a_token
        sieve = Sieve(line_ends, least, [Known.from_record(record) for record in records], in_order)
        tokens = {name: part.tokens for name, part in parts.items()}
        return vars(sieve.for_scoring(tokens) if cfg.new_data else sieve.for_training(tokens, cut))

    texts = {name: part.key for name, part in sorted(parts.items())}
    return Sifted(**remembered(digest("sifted", texts, cut, records, keeps_copies, may_recur, cfg.new_data), find))


def lines_are_records(part: Part) -> bool:
    """As far as the first few show."""
    return part.cells is not None and not any("\n" in cell.strip() for cell in islice(part.cells(), 20))
