"""Sift out the stretches of a text that another text holds too, so that no held-out text is trained on.

A passage is a line, or a piece of one that ends where the content says. So a copy is cut as its original is,
wherever it stands. Texts are read a block of tokens at a time.
"""

import base64
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from trueloop.tasklib.keys import mix
from trueloop.text.cache import BLOCK_TOKENS, blocks

MOST_RECORDED = 100_000  # passages; of a longer text, the record holds a sample
LONG_BLOCK = 1 << 19  # passages
SHORT_KEY = np.dtype("<u4")  # the part of a key that is recorded
ANY_KEY = np.uint64(2**64 - 1)
NO_KEYS = np.zeros(0, np.uint64)
BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse
WINDOW = 8  # the tokens that decide whether a line is cut after them
CUT_BITS = 7  # one place in 128 is a cut
RUN = 16  # the lines that are known together, where one alone says nothing
IN_ORDER = " in-order"  # ends a record of such runs
Spans = list[list[int]]  # the start and the end of each stretch


@dataclass
class Passages:
    bounds: np.ndarray  # where each starts in the text, and where the last ends
    keys: np.ndarray
    before: np.ndarray  # the keys of the RUN - 1 passages that come before these

    def known_by(self, in_order: bool) -> np.ndarray:
        """The key of each passage, or of the run of passages that it ends."""
        keys = np.concatenate([self.before, self.keys]) if in_order else self.keys
        for reach in (1, 2, 4, 8) if in_order else ():  # each doubles the run
            keys = mix(keys[reach:], keys[:-reach])
        return keys


@dataclass
class Known:
    """The passages of a text. Of those whose keys are above `largest`, it cannot tell."""

    holds: Callable[[np.ndarray], np.ndarray]
    in_order: bool
    largest: np.uint64 = ANY_KEY

    @classmethod
    def of(cls, ascending: np.ndarray, in_order: bool = False) -> "Known":
        padded = np.pad(ascending, (0, 1))
        return cls(lambda keys: padded[ascending.searchsorted(keys)] == keys, in_order)

    @classmethod
    def from_record(cls, record: str) -> "Known":
        largest, packed, *in_order = record.split(" ")
        short = cls.of(np.frombuffer(base64.b64decode(packed), SHORT_KEY))
        return cls(lambda keys: short.holds(keys.astype(SHORT_KEY)), bool(in_order), np.uint64(largest))


def passages(tokens: np.ndarray, line_ends: np.ndarray) -> Iterator[Passages]:
    start, rest, before = 0, tokens[:0], np.zeros(RUN - 1, np.uint64)
    for block in blocks(tokens):
        block = np.concatenate([rest, block])
        ends = passage_ends(block, line_ends)
        is_last = start + len(block) == len(tokens)
        if is_last or not len(ends) or len(block) - ends[-1] > BLOCK_TOKENS:
            ends = np.union1d(ends, [len(block)])
        bounds = np.r_[0, ends]
        keys = keys_between(block, bounds)
        yield Passages(start + bounds, keys, before)
        start, rest, before = start + ends[-1], block[ends[-1] :], np.concatenate([before, keys])[1 - RUN :]


def in_long_blocks(text: Iterator[Passages]) -> Iterator[Passages]:
    """A sample's passages may lie megabytes apart, and a copy shows only where a block has several."""
    for first in text:
        bounds, keys = [first.bounds], [first.keys]
        while sum(map(len, keys)) < LONG_BLOCK and (block := next(text, None)):
            bounds.append(block.bounds[1:])
            keys.append(block.keys)
        yield Passages(np.concatenate(bounds), np.concatenate(keys), first.before)


def passage_ends(block: np.ndarray, line_ends: np.ndarray) -> np.ndarray:
    is_end = line_ends.take(block)
    hashed, near_end = block.astype(np.uint32) + np.uint32(1), is_end
    for reach, factor in ((1, 0x9E3779B1), (2, 0x85EBCA77), (4, 0xC2B2AE3D)):  # each doubles the window
        hashed = hashed[reach:] + hashed[:-reach] * np.uint32(factor)
        near_end = near_end[reach:] | near_end[:-reach]
    is_cut = hashed * np.uint32(0x27D4EB2F) >> np.uint32(32 - CUT_BITS) == 0
    is_end[WINDOW - 1 :] |= is_cut & ~near_end  # no cut may depend on the line before
    return np.flatnonzero(is_end) + 1


def keys_between(block: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Each passage as a polynomial in BASE."""
    starts, end = bounds[:-1], bounds[-1]
    sums = np.add.reduceat(block[:end] * powers(BASE)[:end], starts)
    return mix(sums * powers(pow(BASE, -1, 2**64))[starts], np.diff(bounds).astype(np.uint64))


@cache
def powers(base: int) -> np.ndarray:
    return np.full(2 * BLOCK_TOKENS, base, np.uint64).cumprod()


def copied(block: Passages, known: Known, least: float) -> np.ndarray:
    """Which passages lie in a stretch that has nothing new, and `least` tokens of different known passages."""
    if least == np.inf:
        return np.zeros(len(block.keys), bool)
    keys = block.known_by(known.in_order)
    can_tell = keys <= known.largest
    is_known = can_tell & known.holds(keys)
    is_new = can_tell & ~is_known
    stretch = is_new.cumsum()
    rows = np.flatnonzero(is_known)
    rows = rows[np.unique(mix(block.keys[rows], stretch[rows].astype(np.uint64)), return_index=True)[1]]
    sizes = np.bincount(stretch[rows], np.diff(block.bounds)[rows], minlength=stretch[-1] + 1)
    is_copy = ~is_new & (sizes[stretch] >= least)
    return np.convolve(is_copy, np.ones(RUN, bool))[RUN - 1 :] if known.in_order else is_copy  # all of each run


def spans_of(block: Passages, chosen: np.ndarray) -> Spans:
    """The start and the end of each run of chosen passages."""
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return block.bounds[edges].reshape(-1, 2).tolist()


def recur_by_chance(tokens: np.ndarray, line_ends: np.ndarray, short: int) -> bool:
    """Whether the text is mostly short lines, of which many are in it more than once. Samples of it tell."""
    windows = [tokens[start : start + 1024] for start in range(0, len(tokens), max(1024, len(tokens) // 64))]
    sample = np.concatenate([tokens[:0], *windows])
    sizes = np.diff(np.flatnonzero(line_ends.take(sample)))
    if sizes[sizes <= short].sum() <= len(sample) / 2:
        return False
    step = 1 + len(tokens) // (8 * MOST_RECORDED)
    keys = np.concatenate([block.keys[block.keys % step == 0] for block in passages(tokens, line_ends)])
    return (np.unique(keys, return_counts=True)[1] == 1).sum() <= 0.9 * len(keys)


class Recorder:
    """Keeps the smallest keys, which are a sample that any copy of the text gives too."""

    def __init__(self) -> None:
        self.batches, self.size, self.largest = [NO_KEYS], 0, ANY_KEY

    def add(self, keys: np.ndarray) -> None:
        self.batches.append(keys[keys <= self.largest])
        self.size += len(self.batches[-1])
        if self.size > 2 * MOST_RECORDED:
            self.keep_smallest()

    def keep_smallest(self) -> None:
        keys = np.unique(np.concatenate(self.batches))
        if len(keys) > MOST_RECORDED:
            keys = keys[:MOST_RECORDED]
            self.largest = keys[-1]
        self.batches, self.size = [keys], len(keys)

    def record(self, in_order: bool) -> str:
        self.keep_smallest()
        short = np.sort(self.batches[0].astype(SHORT_KEY))
        return f"{self.largest} {base64.b64encode(short.tobytes()).decode()}" + (IN_ORDER if in_order else "")


@dataclass
class Sifted:
    kept: dict[str, Spans]  # of each split
    record: str = ""  # of the passages that are trained on


@dataclass
class Sieve:
    line_ends: np.ndarray
    least: float  # the tokens that make a copy
    earlier: list[Known]  # what earlier training saw
    in_order: bool  # whether lines make a copy only in their order

    def for_scoring(self, splits: dict[str, np.ndarray]) -> Sifted:
        """A lone train split is scored; beside others, it is not."""
        scored = splits.keys() - {"train"} or {"train"}
        kept = {name: self.new_spans(splits[name], self.earlier) for name in sorted(scored)}
        return Sifted({"train": [[0, len(splits["train"])]]} | kept)

    def for_training(self, splits: dict[str, np.ndarray], cut: list[str]) -> Sifted:
        """Copies leave the held-out splits. Where that takes most of one that we `cut`, they leave the training text.

        Long stretches go first. If that is not enough, the text is lines in any order, and single ones go too.
        """
        held_out = {name: tokens for name, tokens in splits.items() if name != "train"}
        found = (block for tokens in held_out.values() for block in passages(tokens, self.line_ends))
        keys = np.unique(np.concatenate([NO_KEYS, *(block.known_by(self.in_order) for block in found)]))
        for least in (math.inf, self.least, 1):
            train, seen, record = self.scan(splits["train"], keys, least)
            if all(size_of(self.new_spans(splits[name], [seen])) >= len(splits[name]) / 2 for name in cut):
                break
        kept = {name: self.new_spans(tokens, [seen, *self.earlier]) for name, tokens in held_out.items()}
        return Sifted(kept | {"train": train}, record)

    def scan(self, train: np.ndarray, keys: np.ndarray, least: float) -> tuple[Spans, Known, str]:
        """The training text without its copies of `keys`, those of the keys that it still holds, and its record."""
        held_out, seen = Known.of(keys, self.in_order), np.zeros(len(keys), bool)
        spans, recorder = [], Recorder()
        for block in passages(train, self.line_ends):
            kept = ~copied(block, held_out, least)
            spans += spans_of(block, kept)
            trained = np.sort(block.known_by(self.in_order)[kept])
            seen[keys.searchsorted(trained[held_out.holds(trained)])] = True
            recorder.add(trained)
        return joined(spans), Known.of(keys[seen], self.in_order), recorder.record(self.in_order)

    def new_spans(self, tokens: np.ndarray, trained: list[Known]) -> Spans:
        spans = []
        for block in in_long_blocks(passages(tokens, self.line_ends)):
            is_new = np.ones(len(block.keys), bool)
            for known in trained:
                is_new &= ~copied(block, known, self.least)
            spans += spans_of(block, is_new)
        return joined(spans)


def joined(spans: Spans) -> Spans:
    """Those that touch become one."""
    edges, counts = np.unique(np.array(spans, np.int64), return_counts=True)
    return edges[counts == 1].reshape(-1, 2).tolist()


def size_of(spans: Spans) -> int:
    return sum(end - start for start, end in spans)
