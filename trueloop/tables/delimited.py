"""Read CSV, TSV and their relatives: find the delimiter and what quotes mean."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from trueloop.rules.tables import TableRules
from trueloop.tables.grid import TITLE_ROWS, Row, table_from_rows
from trueloop.tables.limits import MAX_COLUMNS, MAX_ROW_CHARS, too_long
from trueloop.tables.numeric import MARKS, settle_decimal_mark
from trueloop.tables.table import Table, fold, log

DELIMITERS = "\t;|,"  # a tie goes to the first: commas are the likeliest to be part of a value
NO_DELIMITER = "\0"  # for a file of one column; `decode` lets no NUL through
SAMPLE_ROWS = 200
DELIMITER_NAMES = {"tab": "\t", "space": " "}
LIKELY_MARKS = {",": ".", ";": ","}  # the decimal mark that goes with a delimiter


def read_delimited(text: str, source: str, cfg: Any, expect: Sequence[str], usual: Mapping[str, str]) -> Table:
    """`usual` is the `reading` of the training data, which decides what this file leaves open."""
    csv.field_size_limit(MAX_ROW_CHARS)
    delimiter = as_character(cfg.delimiter)
    if len(delimiter) > 1 or delimiter in ('"', "\n", "\r"):
        raise ValueError(f"--delimiter {cfg.delimiter!r} cannot separate fields; give one character, tab or space")
    if hint := re.match(r'"?sep=(.)"?.*', text):  # Excel's own way to name the delimiter
        delimiter = delimiter or hint[1]
        text = text[hint.end() :]
    delimiter = delimiter or detect_delimiter(text, expect, as_character(usual.get("delimiter", "")))
    quoted = uses_quotes(text, source, delimiter, cfg, usual)
    table = table_from_rows(parse(text, source, delimiter, quoted), source, "line", cfg, expect)
    # Where semicolons separate fields, 1.234 may well be a thousand and more.
    doubts = TableRules.of(cfg).points_may_mark_thousands and delimiter != ","
    mark, matters = settle_decimal_mark(table, delimiter != ";", usual_mark(delimiter, usual), doubts)
    decimal = cfg.decimal if cfg.decimal != "auto" else name_of(mark, MARKS)
    reading = {
        "delimiter": "" if delimiter == NO_DELIMITER else name_of(delimiter, DELIMITER_NAMES),
        "quotes": "" if quoted else "text",
        "decimal": decimal if matters else "",
    }
    return replace(table, decimal=mark, reading={name: value for name, value in reading.items() if value})


def as_character(delimiter: str) -> str:
    return "\t" if delimiter == "\\t" else DELIMITER_NAMES.get(delimiter, delimiter)


def name_of(character: str, names: Mapping[str, str]) -> str:
    return next((name for name in names if names[name] == character), character)


def uses_quotes(text: str, source: str, delimiter: str, cfg: Any, usual: Mapping[str, str]) -> bool:
    if cfg.quotes != "auto":
        return cfg.quotes == "csv"
    if has_plain_quotes(text, delimiter):
        log.info(f"{source}: its quotes do not pair up, so they are kept as text (--quotes)")
        return False
    # A quoted first field, or a doubled quote, shows that another program saved this file.
    as_in_training = delimiter == as_character(usual.get("delimiter", "")) and not re.search(r'\A"|""', text)
    return not (as_in_training and usual.get("quotes") == "text")


def usual_mark(delimiter: str, usual: Mapping[str, str]) -> str:
    """The training data's decimal mark, unless a new delimiter speaks for the other one."""
    mark = MARKS.get(usual.get("decimal", ""), "")
    is_new = delimiter != as_character(usual.get("delimiter", ""))
    return "" if is_new and LIKELY_MARKS.get(delimiter, mark) != mark else mark


def records(text: str, source: str, **dialect: Any) -> Iterator[Row]:
    """csv's rows, each with its first line. One that grows past the limit is refused before it is cut into fields."""
    line, row_start, start = 1, 0, 0

    def lines() -> Iterator[str]:
        nonlocal start
        while start < len(text):
            end = text.find("\n", start) + 1 or len(text)
            if end - row_start > MAX_ROW_CHARS:
                raise too_long(source, line)
            content, start = text[start:end], end
            yield content

    reader = csv.reader(lines(), **dialect)
    try:
        for cells in reader:
            yield line, cells
            line, row_start = reader.line_num + 1, start
    except csv.Error:
        problem = "a quote is not closed where its field ends; mend it, or set --quotes text"
        raise ValueError(f"{source}, line {line}: {problem}") from None


def parse(text: str, source: str, delimiter: str, quoted: bool) -> Iterator[Row]:
    between = re.escape(delimiter)
    padded = delimiter == " " or re.search(rf'{between} +"[^"\n]*"({between} |$)', text[:10_000], re.M)
    quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    skips_spaces = bool(padded) and quoted
    return records(text, source, delimiter=delimiter, quoting=quoting, skipinitialspace=skips_spaces, strict=True)


def detect_delimiter(text: str, expect: Sequence[str], usual: str = "") -> str:
    """The one that cuts the most rows into the same number of fields, unless the file has one column."""
    samples = {delimiter: sample_rows(text, delimiter) for delimiter in DELIMITERS}
    best = max(samples, key=lambda delimiter: (evenness(samples[delimiter]), delimiter == usual))
    rows, names = samples[best], set(map(fold, expect))
    header = next((cells for cells in rows[:TITLE_ROWS] if len(cells) > 1 and names & set(map(fold, cells))), None)
    first_is_name = bool(rows) and len(rows[0]) == 1 and fold(rows[0][0]) in names
    return best if header or (evenness(rows) > 0.5 and not first_is_name) else NO_DELIMITER


def sample_rows(text: str, delimiter: str) -> list[list[str]]:
    plain = delimiter == "\t" and has_plain_quotes(text[:100_000], delimiter)
    rows = records(text, "", delimiter=delimiter, quoting=csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL)
    sample = []
    with suppress(ValueError):  # `parse` names a row that is too long
        for _, cells in islice((row for row in rows if row[1]), SAMPLE_ROWS):
            sample.append(cells[: MAX_COLUMNS + 1])
            if len(cells) > 10 * MAX_COLUMNS:  # too slow to go on with
                break
    return sample


def evenness(rows: list[list[str]]) -> float:
    cut = Counter(len(cells) for cells in rows if len(cells) > 1)
    return (max(cut.values()) + cut.total()) / (2 * len(rows)) if cut else 0.0


def has_plain_quotes(text: str, delimiter: str) -> bool:
    """Many programs write TSV with no quoting at all. Read as CSV, a lone quote there swallows rows."""
    if delimiter not in ("\t", NO_DELIMITER) or '"' not in text:
        return False
    widths, joined = Counter[int](), []
    try:
        for _, cells in parse(text, "", delimiter, quoted=True):
            widths[len(cells)] += bool(cells)
            if len(cells) > MAX_COLUMNS:  # it is refused either way
                return False
            if any("\n" in cell for cell in cells):
                joined.append("\t".join(cells).split("\n"))
    except ValueError:
        return True
    if delimiter == NO_DELIMITER:
        return False
    # The quotes pair up, but perhaps by chance: then each line that they join is a whole row.
    tabs = widths.most_common(1)[0][0] - 1
    return bool(tabs and joined) and all(line.count("\t") == tabs for lines in joined for line in lines if line)
