"""A random table, written in any supported form, reads back the same."""

import csv
import datetime
import gzip
import io
import json
import random

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trueloop.tables.dates import date_order, to_times
from trueloop.tables.numeric import to_numbers
from trueloop.tables.reader import TableOptions, read_table

PIECES = ["NA", "null", "nan", "None", "café", "Köln", "a,b", "c;d", "e|f", '"', 'x "y"', "two\nlines", "t\tab", "007"]
MAKERS = {
    "text": lambda rng: " ".join(rng.choices(PIECES, k=rng.randint(1, 3))),
    "whole": lambda rng: rng.randint(-(10**6), 10**6),
    "real": lambda rng: round(rng.uniform(-1, 1) * 10 ** rng.randint(-1, 5), rng.randint(1, 6)),
    "date": lambda rng: datetime.datetime(1990, 1, 1) + datetime.timedelta(minutes=rng.randrange(20_000_000)),
}
# Without these, 1,234 and 01/02/2024 would rightly be refused as ambiguous.
TELLING = {"text": "NA", "whole": 7, "real": 0.5, "date": datetime.datetime(2024, 3, 25)}


def random_table(rng):
    """Names, kinds and rows. No row is all blank, as that would be an empty row."""
    kinds = rng.choices(list(MAKERS), k=rng.randint(2, 6))
    rows = [[TELLING[kind] for kind in kinds]]
    for _ in range(rng.choice([0, 1, 5, 30, 250])):
        kept = rng.randrange(len(kinds))
        rows.append([MAKERS[kind](rng) if at == kept or rng.random() > 0.2 else None for at, kind in enumerate(kinds)])
    rng.shuffle(rows)
    return [f"{kind} {at}" for at, kind in enumerate(kinds)], kinds, rows


def as_people_lay_it_out(rng, names, rows):
    title = rng.choice([[], [["Quarterly report"]], [["Report"], [], ["Made by us"], []]])
    header = [rng.choice([name, name.upper(), f" {name} "]) for name in names]
    return [*title, header, *(each for row in rows for each in [row] + [[]] * (rng.random() < 0.1))]


def write_delimited(rng, names, rows):
    delimiter, mark = rng.choice([",.", ",,", ";,", ";.", "\t.", "\t,", "|."])
    dates = rng.choice(["%Y-%m-%d %H:%M:%S", "%d.%m.%Y %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M %p"])
    spell = {float: lambda value: repr(value).replace(".", mark), datetime.datetime: lambda value: f"{value:{dates}}"}
    text, quoting = io.StringIO(), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n")
    padded = rng.random() < 0.5  # a spreadsheet gives titles and empty rows their delimiters
    for row in as_people_lay_it_out(rng, names, rows):
        cells = [spell.get(type(value), lambda value: value)(value) for value in row]
        writer.writerow(cells + [""] * (len(names) - len(cells)) * padded)
    encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
    data = text.getvalue().replace("\n", rng.choice(["\n", "\r\n"])).encode(encoding)
    return gzip.compress(data) if rng.random() < 0.1 else data


def write_json(rng, names, rows):
    records = [dict(zip(names, row, strict=True)) for row in rows]
    style = {"default": str, "ensure_ascii": rng.random() < 0.5}
    if rng.random() < 0.3:
        return json.dumps(records, indent=1, **style).encode()
    return "\n".join(json.dumps(record, **style) for record in records).encode(rng.choice(["utf-8", "utf-16"]))


def write_workbook(rng, names, rows):
    book, file = openpyxl.Workbook(), io.BytesIO()
    margin = [None] * rng.randint(0, 2)
    for row in as_people_lay_it_out(rng, names, rows):
        book.active.append(margin + row)
    book.save(file)
    return file.getvalue()


def write_parquet(rng, names, rows):
    file = io.BytesIO()
    pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), names), file, row_group_size=rng.randint(1, 99))
    return file.getvalue()


@pytest.mark.parametrize(
    ("write", "seeds"), [(write_delimited, 120), (write_json, 15), (write_workbook, 15), (write_parquet, 15)]
)
def test_a_random_table_reads_back_the_same(tmp_path, write, seeds):
    cfg = TableOptions()
    for seed in range(seeds):
        rng = random.Random(seed)
        names, kinds, rows = random_table(rng)
        path = tmp_path / f"seed-{seed}{rng.choice(['.csv', '.txt', '.xlsx', ''])}"
        path.write_bytes(write(rng, names, rows))
        table = read_table(path, cfg, expect=[rng.choice(names)])
        assert [name.lower() for name in table.names] == names, path
        for name, kind, values in zip(table.names, kinds, zip(*rows, strict=True), strict=True):
            if kind == "text":
                assert table.text(name) == [value or "" for value in values], path
            elif kind == "date":
                times = to_times(table, name, date_order(table, name, cfg))
                np.testing.assert_array_equal(times, np.array(values, "datetime64[us]"), str(path))
            else:
                np.testing.assert_array_equal(to_numbers(table, name, cfg), np.array(values, float), str(path))
