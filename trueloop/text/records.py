"""One column of text from JSON, JSON Lines or Parquet, a batch of rows at a time."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trueloop.encoding import read_pieces
from trueloop.messages import log, require

ROWS_AT_ONCE = 1000
VALUE_START = re.compile(r"\S")
Record = tuple[str, Any]  # its place, for messages, and its content


def column_text(records: Iterable[Record], column: str, source: str) -> Iterator[str]:
    """Each row's text, and a line break after it."""
    texts = column_cells(records, column, source)
    while batch := list(itertools.islice(texts, ROWS_AT_ONCE)):
        yield "\n".join(batch) + "\n"


def column_cells(records: Iterable[Record], column: str, source: str) -> Iterator[str]:
    names: dict[str, Any] = {}
    blank = 0
    for place, record in records:
        require(isinstance(record, dict), f'{source}, {place}: expected an object such as {{"{column}": "..."}}')
        if column not in names:
            names |= dict.fromkeys(record)
        text = record.get(column)
        require(isinstance(text, str | None), f"{source}, {place}: {column!r} holds more than text; set --text-column")
        if text is None:
            blank += 1
        else:
            require(is_encodable(text), f"{source}, {place}: half of a \\u escape pair; fix that row")
            yield text
    listed = ", ".join(names)
    require(column in names or not blank, f"{source} has no column {column!r} among {listed}; set --text-column")
    if blank:
        log.info(f"{source}: left out {blank} rows that have no {column!r}")


def is_encodable(text: str) -> bool:
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def batch_records(batches: Iterable[Iterable[Any]]) -> Iterator[Record]:
    for number, row in enumerate(itertools.chain.from_iterable(batches), 1):
        yield f"row {number}", row


def parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, pre_buffer=False) as file:
            yield from batch_records(batch.to_pylist() for batch in file.iter_batches(ROWS_AT_ONCE))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


def json_records(path: Path, encoding: str) -> Iterator[Record]:
    """JSON Lines are streamed. A list, or objects that span lines, must fit in memory."""
    lines = enumerate(split_lines(read_pieces(path, encoding)), 1)
    for number, line in lines:
        if not line.strip():
            continue
        if line.lstrip().startswith("[") or not line.rstrip().endswith("}"):
            line = "\n".join([line, *(rest for _, rest in lines)])
        yield from parse_values(line, number, path)


def split_lines(pieces: Iterable[str]) -> Iterator[str]:
    unfinished = ""
    for piece in pieces:
        *lines, unfinished = (unfinished + piece).split("\n")
        yield from lines
    yield unfinished


def parse_values(text: str, line: int, path: Path) -> Iterator[Record]:
    """The values of a text that starts on this line. A list stands for its items."""
    decoder = json.JSONDecoder()
    start = end = 0
    while found := VALUE_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise broken_json(path, line, text[start : error.pos], error.msg) from None
        except RecursionError:
            raise broken_json(path, line, "", "nested too deeply") from None
        if isinstance(value, list):
            yield from batch_records([[{"text": item} if isinstance(item, str) else item for item in value]])
        else:
            yield f"line {line}", value


def broken_json(path: Path, line: int, sound_part: str, reason: str) -> ValueError:
    """A line of JSON Lines that is cut short fails only at the next, so the place is where its object starts."""
    is_json_line = re.match(r"\{.*\S", sound_part) or "\n" not in sound_part
    line += 0 if is_json_line else sound_part.count("\n")
    return ValueError(f"cannot read {path}, line {line}: broken JSON ({reason}); fix that line")
