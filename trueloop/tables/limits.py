"""The limits on a table, which each reader checks before it builds anything. docs/files.md states them."""

import math
from dataclasses import dataclass
from typing import Any

from trueloop.rules.tables import TableRules

MAX_FILE_BYTES = 8 * 1024**3
MAX_COLUMNS = 20_000
MAX_ROW_CHARS = 10_000_000
MAX_NESTING = 100  # of lists and objects in JSON
MAX_UNPACKED_BYTES = 2 * 1024**3
# A small file must not ask for much memory. Past a size that is always allowed, it may grow only this many times.
MAX_GROWTH = 100
FREE_BYTES = 64 * 1024**2
FREE_CELLS = 1_000_000


def check_width(width: int, source: str) -> None:
    if width > MAX_COLUMNS:
        raise ValueError(f"{source} has {width:,} columns; the limit is {MAX_COLUMNS:,}, so drop some")


def too_long(source: str, line: int) -> ValueError:
    problem = f"{source}, line {line}: a row is over the limit of {MAX_ROW_CHARS:,} characters"
    return ValueError(f"{problem}; close any quote that is left open, or cut the row up")


class Unpacking:
    """Counts the bytes that a compressed file gives."""

    def __init__(self, source: str, packed: int, cfg: Any, fix: str, most: float = math.inf) -> None:
        self.source, self.fix, self.size = source, fix, 0
        self.most = min(most, max(FREE_BYTES, MAX_GROWTH * packed)) if TableRules.of(cfg).sizes_are_limited else most

    def add(self, size: int) -> None:
        self.size += size
        if self.size > self.most:
            problem = f"{self.source} unpacks to over {self.most:,} bytes, the limit for a file of its size"
            raise ValueError(f"{problem}; {self.fix}")


@dataclass
class Filling:
    """Counts the blanks that make uneven rows a table, against the cells that the file holds."""

    source: str
    cfg: Any
    held: int = 0

    def add(self, held: int, rows: int, width: int) -> None:
        """`rows` and `width` are those of the table so far."""
        self.held += held
        if rows * width > max(FREE_CELLS, MAX_GROWTH * self.held) and TableRules.of(self.cfg).sizes_are_limited:
            raise ValueError(
                f"{self.source} has {width:,} columns, but its rows hold under 1 in {MAX_GROWTH} of them, which is the "
                f"limit past {FREE_CELLS:,} cells; delete the stray cells or fields"
            )
