"""One column of text from JSON, JSON Lines or Parquet, a record at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trueloop.encoding import read_pieces
from trueloop.messages import log, require

ROWS_AT_ONCE = 1000
PARQUET_ROWS_AT_ONCE = 8  # their size is not known until they are unpacked
MOST_LISTED_NAMES = 30
LONGEST_RECORD = 10_000_000  # in characters; any more might take a gigabyte as Python's objects
MOST_GROWTH = 1000  # of a Parquet file as it is unpacked; real text grows about three times
ROW_COST = 64  # a row counts as this many characters more, so that empty ones have a limit too
VALUE_START = re.compile(r"\S")
DECODER = json.JSONDecoder(parse_int=float)  # `int` refuses thousands of digits, and we use no number
Record = tuple[str, Any]  # its place, for messages, and its content


def as_lines(cells: Iterable[str], most: float) -> Iterator[str]:
    """Each row's text, and a line break after it."""
    batch, size = [], 0
    for text in cells:
        batch.append(text + "\n")
        size += len(text)
        if len(batch) == ROWS_AT_ONCE or size > most:
            yield "".join(batch)
            batch, size = [], 0
    yield "".join(batch)


def column_cells(records: Iterable[Record], column: str, source: str) -> Iterator[str]:
    names: dict[str, Any] = {}
    blank = 0
    for place, record in records:
        require(isinstance(record, dict), f'{source}, {place}: expected an object such as {{"{column}": "..."}}')
        if column not in names and (column in record or len(names) < MOST_LISTED_NAMES):
            names |= dict.fromkeys(record)
        text = record.get(column)
        require(isinstance(text, str | None), f"{source}, {place}: {column!r} holds more than text; set --text-column")
        if text is None:
            blank += 1
        else:
            is_whole = text.isascii() or not re.search("[\ud800-\udfff]", text)
            require(is_whole, f"{source}, {place}: half of a \\u escape pair; fix that row")
            yield text
    require(column in names or not blank, no_such_column(source, column, list(names)))
    if blank:
        log.info(f"{source}: left out {blank} rows that have no {column!r}")


def no_such_column(source: str, column: str, names: list[str]) -> str:
    return f"{source} has no column {column!r} among {', '.join(names[:MOST_LISTED_NAMES])}; set --text-column"


def numbered(rows: Iterable[Any]) -> Iterator[Record]:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


# ---- Parquet ----


def parquet_records(path: Path, column: str, most: float) -> Iterator[Record]:
    import pyarrow

    try:
        yield from numbered({column: cell} for cell in parquet_cells(path, column, most))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def parquet_cells(path: Path, column: str, most: float) -> Iterator[str | None]:
    """A text that recurs is stored once, so a small file can stand for gigabytes."""
    import pyarrow
    from pyarrow import parquet

    facts, schema = parquet.read_metadata(path), parquet.read_schema(path)
    require(column in schema.names, no_such_column(str(path), column, schema.names))
    kind = schema.field(column).type
    is_text = "string" in str(kind) and not pyarrow.types.is_nested(kind)
    require(is_text or kind == pyarrow.null(), f"{path}: {column!r} holds more than text; set --text-column")
    limit = max(10 * most, MOST_GROWTH * path.stat().st_size)
    too_large = f"{path} unpacks to over {MOST_GROWTH:,} times its size, which is the limit; remove the repeated text"
    size = ROW_COST * facts.num_rows
    place = [leaf.path for leaf in facts.schema].index(column)
    chunks = (facts.row_group(group).column(place) for group in range(facts.num_row_groups))
    require(size + sum(chunk.total_uncompressed_size for chunk in chunks) <= limit, too_large)
    with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        for batch in file.iter_batches(PARQUET_ROWS_AT_ONCE, columns=[column], use_threads=False):
            for text in batch[0].to_pylist():
                size += len(text or "")
                require(size <= limit, too_large)
                yield text


# ---- JSON ----


def json_records(path: Path, encoding: str, most: float) -> Iterator[Record]:
    """JSON Lines, objects that span lines, or the items of a list."""
    stream = JsonStream(path, read_pieces(path, encoding), most)
    while stream.peek():
        if stream.skip("["):
            yield from numbered({"text": item} if isinstance(item, str) else item for item in stream.items())
        else:
            yield f"line {stream.line}", stream.value()


@dataclass
class JsonStream:
    """Holds no more of a file than its current value and the next piece."""

    path: Path
    pieces: Iterator[str]
    most: float
    text: str = ""
    place: int = 0
    line: int = 1

    def move_to(self, place: int) -> None:
        self.line += self.text.count("\n", self.place, place)
        self.place = place

    def read_more(self) -> bool:
        """Treble what is unread, so that a long value is not parsed over and over."""
        unread = text = self.text[self.place :]
        for piece in self.pieces:
            text += piece
            if text and len(text) >= 3 * len(unread):
                break
        if len(text) > len(unread):
            self.text, self.place = text, 0
        return len(text) > len(unread)

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while not (found := VALUE_START.search(self.text, self.place)):
            self.move_to(len(self.text))
            if not self.read_more():
                return ""
        self.move_to(found.start())
        return found[0]

    def skip(self, mark: str) -> bool:
        found = self.peek() == mark
        self.place += found
        return found

    def items(self) -> Iterator[Any]:
        """Of a list whose opening bracket has been read."""
        while not self.skip("]"):
            yield self.value()
            if not self.skip(",") and self.peek() != "]":
                raise self.broken("", "expected a comma")

    def value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.place)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self.text) - error.pos < len("-Infinity")
                self.require_short(len(self.text) if is_cut else error.pos)
                if not (is_cut and self.read_more()):
                    raise self.broken(self.text[self.place : error.pos], error.msg) from None
            except RecursionError:
                raise self.broken("", "nested too deeply") from None
            else:
                self.require_short(end)
                self.move_to(end)
                return value

    def require_short(self, end: int) -> None:
        if end - self.place > self.most:
            raise ValueError(
                f"{self.path}, line {self.line}: a record has over {self.most:,} characters, which is the limit; "
                "cut it up, or save the text in a plain file"
            )

    def broken(self, sound_part: str, reason: str) -> ValueError:
        """A line of JSON Lines that is cut short fails only at the next, so the place is where its object starts."""
        is_json_line = re.match(r"\{.*\S", sound_part)
        line = self.line + (0 if is_json_line else sound_part.count("\n"))
        return ValueError(f"cannot read {self.path}, line {line}: broken JSON ({reason}); fix that line")
