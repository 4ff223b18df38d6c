"""A table in memory, and the flags that say how to read one. Tasks import both from `trueloop.tables.reader`."""

import difflib
import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

import pandas as pd

from trueloop.messages import log, require
from trueloop.rules.tables import TableRules
from trueloop.tables.limits import MAX_COLUMNS
from trueloop.tasklib.splits import SplitOptions
from trueloop.tasklib.wording import count as count
from trueloop.tasklib.wording import listing as listing
from trueloop.tasklib.wording import shorten as shorten

SPACE_ALIGNED = "it was read as one column, so if spaces separate its fields, set --delimiter space"


@dataclass
class TableOptions(SplitOptions):
    group: str | None = None  # the column of ids whose rows stay in one split, or none (default: a repeating id)
    encoding: str = ""  # of a text file, such as cp1250 (default: detected)
    delimiter: str = ""  # between fields: one character, tab or space (default: detected)
    quotes: Literal["auto", "csv", "text"] = "auto"  # whether " encloses fields (csv) or is plain text
    header_row: int | None = None  # the line that names the columns; 0 = none (default: detected)
    columns: list[str] | None = None  # names for the columns of a file with no header (default: 1, 2, ...)
    decimal: Literal["auto", "point", "comma"] = "auto"  # the decimal mark
    date_order: Literal["auto", "dmy", "mdy", "ymd"] = "auto"  # how to read a date such as 01/02/2024
    sheet: str = ""  # of an Excel workbook (default: the one that holds the table)
    subset: str = ""  # the configuration of a `datasets` name
    predictions: str = ""  # where --predict writes (default: predictions.csv in the run folder)


@dataclass(frozen=True)
class Table:
    """Every cell is text, and a blank is "". Only a task can tell whether `NA` or `007` is a word."""

    source: str
    frame: pd.DataFrame  # its index holds each row's line in the file
    unit: str = "line"  # what that index counts
    format: str = "CSV"  # or Excel, JSON, Parquet, a dataset
    decimal: str = ""  # the file's decimal mark; "" where nothing in it tells
    reading: dict[str, str] = field(default_factory=dict)  # what was settled about the file, by the flag's name
    rules: TableRules = field(default_factory=TableRules)  # an older run reads numbers and dates as it did then
    held_out: dict[str, "Table"] = field(default_factory=dict)  # the splits that came with these training rows

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def names(self) -> list[str]:
        return list(self.frame.columns)

    def find(self, name: str, flag: str = "") -> str:
        """The column that `name` means: its name, in any case and spacing, or its position from 1."""
        if name in self.frame.columns:
            return name
        matches = [column for column in self.names if fold(column) == fold(name)]
        if len(matches) == 1:
            return matches[0]
        if is_position(name, len(self.names)):
            return self.names[int(name) - 1]
        problem = f"{self.source} has no column {name!r}" + (f" ({flag})" if flag else "")
        if not name:
            problem = f"set {flag} to a column of {self.source}"
        if self.is_space_aligned():
            raise ValueError(f"{problem}; {SPACE_ALIGNED}")
        if self.names[0] == "1":
            raise ValueError(
                f"{problem}; it seems to have no header, so give a position from 1 to {len(self.names)}, "
                "name the columns with --columns, or set --header-row"
            )
        raise ValueError(f"{problem}; {suggest(name, self.names)}")

    def is_space_aligned(self) -> bool:
        """Whether a lone column of text may be several, as its rows have equally many words."""
        if self.format != "CSV" or len(self.names) > 1:
            return False
        words = {len(cell.split()) for cell in self.frame.iloc[:100, 0]}
        return min(words) > 1 and (len(words) == 1 or len(self.names[0].split()) in words)

    def text(self, name: str) -> list[str]:
        """A column exactly as it was written."""
        return self.frame[self.find(name)].tolist()

    def labels(self, name: str) -> list[str]:
        """A column as labels or categories: spellings that differ only in how they were saved are one."""
        codes, cells = pd.factorize(self.frame[self.find(name)])
        labels = [clean_label(cell) for cell in cells]
        return [labels[code] for code in codes]

    def take(self, rows: Any) -> "Table":
        """The rows at these positions: a slice, indices or a mask."""
        return replace(self, frame=self.frame.iloc[rows])

    def where(self, row: int) -> str:
        """The place of the row at this position, for a message: "sales.csv, line 12"."""
        return f"{self.source}, {self.unit} {self.frame.index[row]}"

    def without_blanks(self, names: Iterable[str]) -> "Table":
        """Leave out the rows that are blank in any of these columns, and say so."""
        table = self
        for name in map(self.find, names):
            table = table.without((table.frame[name].str.strip() == "").to_numpy(), f"no {name!r}")
        return table

    def without(self, mask: Any, reason: str) -> "Table":
        """Leave out the rows in `mask`, and say so: "left out 3 rows with <reason>"."""
        require(not mask.all(), f"every row of {self.source} has {reason}")
        if mask.any():
            first = f"{self.unit} {self.frame.index[mask.argmax()]}"
            log.info(f"{self.source}: left out {count(mask.sum(), 'row')} with {reason} (first: {first})")
        return self.take(~mask)


def digest(tables: Iterable[Table]) -> str:
    """A fingerprint of the cells, for meta: with it a resume notices an edit to any of the files."""
    hashed = hashlib.sha256()
    for table in tables:
        hashed.update(pd.util.hash_pandas_object(table.frame, index=False).to_numpy().tobytes())
    return hashed.hexdigest()[:16]


def tidy(text: str) -> str:
    """Without stray or invisible spaces, and with accents in one form."""
    return " ".join(unicodedata.normalize("NFC", text).replace("\ufeff", "").replace("\u200b", "").split())


@lru_cache(maxsize=2 * MAX_COLUMNS)  # `find` folds every name, for each column of a wide table
def fold(name: str) -> str:
    """What two spellings of one name have in common."""
    return re.sub(r"[ _-]+", " ", tidy(name).casefold())


def clean_label(cell: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0$", r"\1", tidy(cell))  # pandas saves 1 as 1.0 in a column with blanks


def is_position(name: str, width: int) -> bool:
    return name.isdecimal() and 1 <= int(name) <= width


def suggest(name: str, choices: Sequence[str]) -> str:
    folded = {fold(choice): choice for choice in choices}
    if nearest := difflib.get_close_matches(fold(name), folded, n=1):
        return f"did you mean {folded[nearest[0]]!r}?"
    return f"it has {listing(choices)}"
