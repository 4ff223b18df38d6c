"""The table reader, on files as people save them."""

import csv
import gzip
import logging
import math
import sys
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pytest

from trueloop.optional import require
from trueloop.tables.dates import date_order, to_times
from trueloop.tables.numeric import to_numbers
from trueloop.tables.predictions import write_predictions
from trueloop.tables.reader import TableOptions, digest, load_splits, read_table

CLEAN = "city,price,count\nZürich,1.5,3\nKöln,-20.25,4\nParis,3,5\n"


def settings(**flags):
    usual = {"seed": 0, "val_fraction": 0.1, "test_fraction": 0.1, "new_data": False, "meta": None}
    return SimpleNamespace(**vars(TableOptions()) | usual | flags)


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level(logging.INFO, "trueloop")
    logging.getLogger("trueloop").addHandler(caplog.handler)

    def read(content, expect=(), name="data.csv", **flags):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, settings(**flags), expect)

    yield read
    logging.getLogger("trueloop").removeHandler(caplog.handler)


def save_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


TWINS = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "German Excel": CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n").encode("cp1252"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "title": "Sales, by city\n\n" + CLEAN,
    "padded title of two cells": "Exported:,2024-01-01,\n,,\n" + CLEAN,
    "sep hint": "sep=|\n" + CLEAN.replace(",", "|"),
    "empty rows": CLEAN.replace("\n", "\n\n,,\n"),
    "spaces and case": CLEAN.replace("city,price", " City ,PRICE\u00a0").replace(",3\n", " , 3 \n"),
    "spaces before quotes": '"price", "city", "count"\n1.5, "Zürich", 3\n-20.25, "Köln", 4\n3, "Paris", 5\n',
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "repeated header": CLEAN.replace("Paris", "city,price,count\nParis"),
    "totals and a note": CLEAN + "Total,-15.75,12\n\nSource: us\n",
    "Markdown fence": f"```csv\n{CLEAN}```\n",
    "currency": CLEAN.replace("1.5", "$1.50").replace("-20.25", "($20.25)"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.mark.parametrize("expect", [(), ("price",)])
@pytest.mark.parametrize("twin", TWINS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, twin, expect):
    table = read(TWINS[twin], expect, name="export.xls")
    assert len(table.names) == 3
    assert table.labels("city") == ["Zürich", "Köln", "Paris"]
    assert to_numbers(table, "price", settings()).tolist() == [1.5, -20.25, 3]
    assert to_numbers(table, "count", settings()).tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("twin", "report"),
    [
        ("German Excel", "read as cp1252"),
        ("title", "left out 1 line above the table"),
        ("repeated header", "left out 1 row with the header again (first: line 4)"),
        ("totals and a note", "line 5: left out the footer"),
        ("gzip", "read 3 rows of 3 columns"),
    ],
)
def test_guesses_and_omissions_are_reported(read, caplog, twin, report):
    read(TWINS[twin])
    assert report in caplog.text


def test_another_code_page_is_detected_or_can_be_set(read):
    texts = ["Сегодня хорошая погода в городе", "Привет, как твои дела", "Это очень интересная книга"]
    assert read("\n".join(["text", *texts]).encode("cp1251"), ["text"]).text("text") == texts
    assert read("a,b\nŁódź,1\n".encode("cp1250"), encoding="cp1250").text("a") == ["Łódź"]


def test_words_that_pandas_takes_for_blanks_stay_words(read):
    words = ["NA", "nan", "null", "None", "N/A"]
    table = read("word\tphones\n" + "".join(f"{word}\t{word}\n" for word in words), ["word"])
    assert table.without_blanks(["word"]).text("word") == table.labels("phones") == words


@pytest.mark.parametrize("texts", [['"Open', "plain", 'say "x" now', "end"], ['"Open', "plain", 'shut"', "end"]])
def test_tab_separated_text_with_unpaired_quotes_and_no_header_keeps_every_row(read, texts):
    labels = ["ham", "spam", "ham", "ham"]
    table = read("".join(f"{label}\t{text}\n" for label, text in zip(labels, texts, strict=True)))
    assert (table.text("1"), table.text("2")) == (labels, texts)


def test_a_file_with_no_header_has_positions_or_given_names(read):
    assert read("1.5,2,a\n2.5,3,b\n").text("3") == ["a", "b"]
    assert read("cat,chat\ndog,chien\n", ["1", "2"]).text("2") == ["chat", "chien"]
    assert read("cat,chat\ndog,chien\n", columns=["en", "fr"]).text("fr") == ["chat", "chien"]
    assert read("cat,chat\ndog,chien\n", header_row=0).text("1") == ["cat", "dog"]
    assert read("x,y\n2019,2020\n1,2\n", header_row=2).text("2020") == ["2"]


def test_a_file_to_predict_may_lack_the_target_of_a_headerless_one(read):
    assert read("hello there\nbye, now\nok\n", ["2"]).text("2") == ["hello there", "bye, now", "ok"]
    assert read("1,2\n3,4\n", ["a", "b"], columns=["y", "a", "b"]).text("b") == ["2", "4"]


def test_one_column_is_not_cut_at_its_commas(read):
    assert read("text\nwell, yes\nno, thanks\n", ["text"]).text("text") == ["well, yes", "no, thanks"]
    assert to_numbers(read("x\n1,5\n2,25\n", ["x"]), "x", settings()).tolist() == [1.5, 2.25]


def test_a_short_row_is_filled_up_and_reported(read, caplog):
    assert read("a,b,c\n1,2,3\n4,5\n6,7,8\n").text("c") == ["3", "", "8"]
    assert "filled up 1 short row with blanks (first: line 3)" in caplog.text


def test_a_misspelt_column_gets_the_nearest_name(read):
    with pytest.raises(ValueError, match=r"no column 'prise' \(--target\); did you mean 'price'"):
        read(CLEAN).find("prise", "--target")
    with pytest.raises(ValueError, match=r"no header.*--columns"):
        read("1,2\n3,4\n").find("price", "--target")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "has no rows"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: 3 fields where the table has 2"),
        ('a,b\n1,2\n3,"open\n4,5\n', "line 3: a quote is not closed.*--quotes"),
        ("a,a\n1,2\n", "more than one column named 'a'"),
        ("a,b\nüü,1\nü".encode()[:-1], "line 3: not valid utf-8.*--encoding"),
        ("a,b\n1,2\nx\0,3\n" + "4,5\n" * 9, "line 3: a NUL byte"),
        ('{"a": 1}\n{"a": "many"}\n', r"data.csv, line 2: field 'a' is text \(many\), but a number on line 1"),
        ('{"a": "x"}\n\n{"a": ["x"]}\n', "line 3: field 'a' is a list"),
        ('{"a": 1, "b": 2}\n{"a": 1, "b": \n', "data.csv, line 2: broken JSON at or after field 'b'"),
        ('# export\n{"a": 1}\n', "line 1: broken JSON"),
        ('{"a": 1}\n[1]\n', "line 2: expected an object"),
        ('{"a": "\\ud83d"}\n', "half of a"),
        (b"PAR1\0\0\0", "damaged Parquet"),
        (b"PK\x03\x04\0\0", "damaged workbook"),
        (b"\xd0\xcf\x11\xe0\0", "save it as plain .xlsx"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged gzip"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_json_may_mix_ways_to_write_a_number_and_omit_fields(read):
    table = read('{"a": 1}\n{"a": 2.5, "b": "NA"}\n{"a": "3", "b": null}\n')
    assert (table.text("a"), table.text("b")) == (["1", "2.5", "3"], ["", "NA", ""])


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,234.5", "12,000"], [1234.5, 12000]),
        (["1.234,5", "12.000"], [1234.5, 12000]),
        (["1\u202f234,5", "\u22122 €"], [1234.5, -2]),
        (["1'234.5", "12,34,567"], [1234.5, 1234567]),
        (["12 %", "1E-3"], [12, 0.001]),
        (["0,125", "NA", "#DIV/0!"], [0.125, math.nan, math.nan]),
    ],
)
def test_numbers_as_spreadsheets_format_them(read, cells, numbers):
    table = read("k;x\n" + "".join(f"k;{cell}\n" for cell in cells), ["x"])
    np.testing.assert_array_equal(to_numbers(table, "x", settings()), numbers)


def test_an_ambiguous_number_needs_evidence_or_the_flag(read):
    table = read("a;b\n1,234;1\n2,500;2\n")
    with pytest.raises(ValueError, match=r"line 2: '1,234' in column 'a'.*--decimal"):
        to_numbers(table, "a", settings())
    assert to_numbers(table, "a", settings(decimal="comma")).tolist() == [1.234, 2.5]
    assert to_numbers(table, "a", settings(decimal="point")).tolist() == [1234, 2500]
    assert to_numbers(read("a;b\n1.234;0,5\n"), "a", settings()).tolist() == [1234]
    assert to_numbers(read("a,b\n1.234,5\n"), "a", settings()).tolist() == [1.234]
    with pytest.raises(ValueError, match=r"line 4: '2,5'.*another decimal mark"):
        to_numbers(read("a;b\n1.5;1\n0.5;1\n2,5;1\n"), "a", settings())


def test_decimal_comma_leaves_typed_numbers_alone(read, tmp_path):
    cfg = settings(decimal="comma")
    pd.DataFrame({"a": [1.234]}).to_parquet(tmp_path / "a.parquet")
    save_workbook(tmp_path / "a.xlsx", data=[["a"], [1.234]])
    (tmp_path / "a.jsonl").write_text('{"a": 1.234}')
    for name in ("a.parquet", "a.xlsx", "a.jsonl"):
        assert to_numbers(read_table(tmp_path / name, cfg), "a", cfg).tolist() == [1.234]


def test_thousands_stored_as_text_in_a_workbook_are_not_taken_for_decimals(tmp_path):
    path = save_workbook(tmp_path / "a.xlsx", data=[["a", "b"], ["12.000", "0,5"]])
    with pytest.raises(ValueError, match="--decimal"):
        to_numbers(read_table(path, settings()), "a", settings())


def times_of(read, cells, **flags):
    table = read("t\tx\n" + "".join(f"{cell}\t1\n" for cell in cells), ["t"])
    return to_times(table, "t", date_order(table, "t", settings(**flags)))


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-02-01", "2024-02-13T15:30:00"],
        ["01/02/2024", "13/02/2024 15:30"],
        ["2/1/24", "2/13/24 3:30 PM"],
        ["1.2.2024", "13.2.2024 15:30"],
        ["2024/2/1", "2024/02/13 15:30"],
        ["1-Feb-24", "February 13, 2024 15:30"],
    ],
)
def test_dates_in_any_usual_form(read, cells):
    assert list(times_of(read, cells)) == [pd.Timestamp(2024, 2, 1), pd.Timestamp(2024, 2, 13, 15, 30)]


def test_an_ambiguous_or_impossible_date_is_named(read):
    with pytest.raises(ValueError, match=r"line 2: '01/02/2024'.*--date-order"):
        times_of(read, ["01/02/2024", "01/03/2024"])
    assert times_of(read, ["01/02/2024"], date_order="dmy")[0].month == 2
    assert times_of(read, ["01/02/2024"], date_order="mdy")[0].month == 1
    assert times_of(read, ["01/02/03"], date_order="ymd")[0] == pd.Timestamp(2001, 2, 3)
    for cells in (["13/02/2024", "02/14/2024"], ["2024-01-01", "2024-02-30"]):
        with pytest.raises(ValueError, match=r"line 3: .* is not a real date"):
            times_of(read, cells)


def test_offsets_order_the_hour_that_repeats_in_autumn(read):
    times = times_of(read, ["2024-10-27 02:30+02:00", "2024-10-27 02:30+01:00"])
    assert list(times.astype(str)) == ["2024-10-27 01:30:00+01:00", "2024-10-27 02:30:00+01:00"]


def test_a_workbook_gives_the_sheet_with_the_table_or_asks(tmp_path):
    data = [["Report"], [], [None, "a", "b"], [None, 1, "x"], [None, 2.5, "y"]]
    path = save_workbook(tmp_path / "one.xlsx", notes=[["Read me"]], data=data)
    table = read_table(path, settings())
    assert (table.names, table.text("a"), table.where(1)) == (["a", "b"], ["1", "2.5"], f"{path}, row 5")
    path = save_workbook(tmp_path / "two.xlsx", old=data, new=[["a", "c"], [7, 8]])
    with pytest.raises(ValueError, match="'old', 'new'; set --sheet"):
        read_table(path, settings())
    assert read_table(path, settings(sheet="NEW")).text("a") == read_table(path, settings(), ["c"]).text("a") == ["7"]


def numbered(path, rows):
    path.write_text("n,label\n" + "".join(f"{row},{'ab'[row % 2]}\n" for row in rows))
    return str(path)


def test_a_split_uses_each_row_once(tmp_path):
    data = numbered(tmp_path / "all.csv", range(50))
    first, again, other = (load_splits(settings(data=data, **flags)) for flags in ({}, {"seed": 1}, {"split_seed": 1}))
    assert {split: len(table) for split, table in first.items()} == {"train": 40, "val": 5, "test": 5}
    assert sorted(int(n) for table in first.values() for n in table.text("n")) == list(range(50))
    assert digest(first.values()) == digest(again.values()) != digest(other.values())


def test_own_files_replace_the_fractions_and_an_edit_is_seen(tmp_path):
    train, val = numbered(tmp_path / "train.csv", range(20)), numbered(tmp_path / "valid.csv", [98, 99])
    by_flag, by_folder = load_splits(settings(data=train, val_data=val)), load_splits(settings(data=str(tmp_path)))
    assert by_flag["val"].text("n") == ["98", "99"] and len(by_flag["train"]) == 18
    assert digest(by_flag.values()) == digest(by_folder.values())
    numbered(tmp_path / "valid.csv", [96, 99])
    assert digest(load_splits(settings(data=str(tmp_path))).values()) != digest(by_folder.values())


def test_a_dataset_brings_its_splits_and_label_names(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"x": datasets.Value("float32"), "y": datasets.ClassLabel(names=["no", "yes"])})
    part = datasets.Dataset.from_dict({"x": [0.1, 2.0, 3.0], "y": [1, 0, -1]}, features)
    validation = datasets.Dataset.from_dict({"x": [4.0], "y": [0]}, features)
    datasets.DatasetDict(train=part, validation=validation).save_to_disk(tmp_path / "set")
    splits = load_splits(settings(data=str(tmp_path / "set"), target="y", test_fraction=0), {"--target": "y"})
    assert (splits["train"].text("x"), splits["train"].text("y")) == (["0.1", "2"], ["yes", "no"])
    assert splits["val"].text("y") == ["no"]


def test_a_hub_name_goes_to_datasets_with_its_subset(monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets, "load_dataset", lambda *asked: {"test": datasets.Dataset.from_dict({"a": asked})})
    assert read_table("someone/set", settings(subset="small")).text("a") == ["someone/set", "small"]


def test_a_missing_file_an_unused_flag_and_too_few_rows_are_refused(tmp_path):
    data = numbered(tmp_path / "sales.csv", range(2))
    with pytest.raises(FileNotFoundError, match=r"did you mean 'sales\.csv'"):
        load_splits(settings(data=str(tmp_path / "sale.csv")))
    with pytest.raises(ValueError, match="--sheet is for Excel"):
        load_splits(settings(data=data, sheet="one"))
    with pytest.raises(ValueError, match="leaves none to train on"):
        load_splits(settings(data=data))


def test_a_missing_package_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ImportError, match="pip install pillow"):
        require("PIL", "pillow")


def test_predictions_keep_text_as_text_and_numbers_as_numbers(read, tmp_path):
    inputs = read("=name,prediction\n=1+1,-3\n@home,+4.5\n-x,\n+A1,é\n", ["prediction"])
    columns = {"prediction": ["-1", "-a", "\t=b", "c"], "value": np.array([-0.5, 1e-9, math.nan, 2])}
    path = write_predictions(settings(out=tmp_path), columns, inputs)
    assert list(csv.reader(path.read_text("utf-8-sig").splitlines())) == [
        ["'=name", "input_prediction", "prediction", "value"],
        ["'=1+1", "-3", "-1", "-0.5"],
        ["'@home", "+4.5", "'-a", "1e-09"],
        ["'-x", "", "'\t=b", ""],
        ["'+A1", "é", "c", "2.0"],
    ]
