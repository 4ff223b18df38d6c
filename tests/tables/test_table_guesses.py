"""What the table reader guesses is printed, can be overruled and holds for later files; its advice works."""

import logging
import re
import shlex

import pandas as pd
import pytest
from test_tables import numbered, save_workbook, settings

from trueloop.tables.numeric import to_numbers
from trueloop.tables.predictions import as_cell
from trueloop.tables.reader import load_splits, read_sources, read_table, reading_facts

GERMAN = "menge\trabatt\n5.718\t1,5\n4.204\t2\n"


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(logging.getLogger("trueloop"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("trueloop"), "handlers", [])
    caplog.set_level(logging.INFO, "trueloop")


def saved(content, name="data.csv"):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


def after_training_on(source):
    """The settings of --predict."""
    return settings(meta=reading_facts(read_table(source, settings()), settings()))


def test_each_guess_is_printed_as_the_flag_that_gives_the_same_table(caplog):
    source = saved(GERMAN.replace("menge", "Größe der Lieferung für Köln").encode("cp1252"))
    table = read_table(source, settings())
    words = shlex.split(re.search("as with (.*)", caplog.text)[1])
    flags = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    assert flags == {"encoding": "cp1252", "delimiter": "tab", "decimal": "comma"}
    assert read_table(source, settings(**flags)).frame.equals(table.frame)


@pytest.mark.parametrize(
    ("later", "amount"),
    [
        ("menge\trabatt\n8.000\t2\n", 8000),
        ("menge;rabatt\n8.000;2\n", 8000),
        ("menge\n8.000\n", 8000),
        ("menge\trabatt\n8.000\t2.5\n", 8),  # these two plainly differ
        ("menge,rabatt\n8.000,2\n", 8),
    ],
)
def test_the_training_files_decimal_mark_holds_unless_a_file_plainly_differs(later, amount):
    cfg = after_training_on(saved(GERMAN))
    assert to_numbers(read_table(saved(later), cfg, ["menge"]), "menge", cfg).tolist() == [amount]


def test_a_mark_that_training_never_needed_settles_nothing():
    cfg = after_training_on(saved("a\tb\n1\t2\n"))
    with pytest.raises(ValueError, match="--decimal"):
        to_numbers(read_table(saved("a\tb\n1,234\t2\n"), cfg), "a", cfg)


def test_held_out_files_follow_the_training_files_mark():
    saved(GERMAN, "train.tsv")
    saved("menge\trabatt\n8.000\t2\n", "test.tsv")
    for cfg in (settings(data="."), settings(data="train.tsv", test_data="test.tsv")):
        assert to_numbers(read_sources(cfg)["test"], "menge", cfg).tolist() == [8000]


def test_the_code_page_the_quotes_the_delimiter_and_the_sheet_hold_too(tmp_path):
    cfg = after_training_on(saved("a,b\nСегодня хорошая погода,1\n".encode("cp1251")))  # noqa: RUF001
    assert read_table(saved("a,b\nя,1\n".encode("cp1251")), cfg).text("a") == ["я"]
    cfg = after_training_on(saved('a\tb\n1\t"open\n2\tx\n'))
    assert read_table(saved('a\tb\n1\t"Hi"\n'), cfg).text("b") == ['"Hi"']
    cfg = after_training_on(saved("a|x,b\n1,2\n3,4\n"))
    assert read_table(saved("a|x,b\n1|2,3\n"), cfg).names == ["a|x", "b"]
    rows = [["a", "b"], [1, 2]]
    cfg = after_training_on(save_workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=rows))
    assert read_table(save_workbook(tmp_path / "b.xlsx", old=[["a", "b"], [3, 4]], data=rows), cfg).text("a") == ["1"]


@pytest.mark.parametrize(
    ("content", "advice", "flags"),
    [
        ("  x    y\n1.0    2\n10.5  30 \n", "--delimiter space", {"delimiter": "space"}),
        ('x,y\n"a,2\nb,30\n', "--quotes text", {"quotes": "text"}),
        ("x;y\n1;2,000\n2;30,000\n", "--decimal point or comma", {"decimal": "comma"}),
        ("1,2\n3,30\n", "--columns", {"columns": ["x", "y"]}),
        ("y,x\n2,üü\n30,".encode() + b"\xc3", "--encoding", {"encoding": "cp1252"}),
        ("x,y\n1;1,2\n1;2;3,30\n".replace(",", ":").replace("x", "x;z"), "--delimiter", {"delimiter": ":"}),
        ("y,y\nx,y\n1,2\n3,30\n", "--header-row", {"header_row": 2}),
    ],
)
def test_following_an_errors_advice_reads_the_file(content, advice, flags):
    def column(cfg):
        return to_numbers(read_table(saved(content), cfg, ["y"]), "y", cfg).tolist()

    with pytest.raises(ValueError, match=advice):
        column(settings())
    assert column(settings(**flags)) == [2, 30]


def test_a_folder_gives_the_splits_that_datasets_would_and_reports_the_rest(tmp_path, caplog):
    files = {"training-0-of-2.csv": [0, 1], "training-1-of-2.csv": [2], "shop_dev.csv": [3], "eval.csv": [4]}
    for name, rows in (files | {"extra.csv": [5]}).items():
        numbered(tmp_path / name, rows)
    splits = load_splits(settings(data="~"))
    assert {split: "".join(table.text("n")) for split, table in splits.items()} == {
        "train": "012",
        "val": "3",
        "test": "4",
    }
    assert "left out the file 'extra.csv'" in caplog.text
    numbered(tmp_path / "test.csv", [6])
    assert load_splits(settings(data="."))["test"].text("n") == ["6"]
    numbered(tmp_path / "test.txt", [7])
    with pytest.raises(ValueError, match=r"has both test\.csv and test\.txt"):
        load_splits(settings(data="."))


def test_a_dataset_gives_them_too_and_hidden_labels_leave_a_split_out(tmp_path, caplog):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features({"n": datasets.Value("int32"), "y": datasets.ClassLabel(names=["no", "yes"])})
    labels = {"train": [0, 1], "validation_matched": [1], "test_matched": [-1], "unsupervised": [0]}
    parts = {name: {"n": range(len(name), len(name) + len(y)), "y": y} for name, y in labels.items()}
    datasets.DatasetDict({name: datasets.Dataset.from_dict(parts[name], features) for name in parts}).save_to_disk(
        "set"
    )
    splits = load_splits(settings(data="~/set", test_fraction=0), {"--target": "y"})
    assert {split: table.text("y") for split, table in splits.items()} == {"train": ["no", "yes"], "val": ["yes"]}
    assert "left out the split 'unsupervised'" in caplog.text
    assert "(test_matched): left out this test split, as its 'y' is hidden" in caplog.text


@pytest.mark.parametrize("test", ["n,y\n7,-1\n8,-1.0\n", "n,y\n7,\n", "n,y\n7,?\n", "n,z\n7,1\n"])
def test_a_test_file_without_real_labels_is_left_out(test, caplog):
    saved("n,y\n1,0\n2,1\n", "train.csv")
    saved(test, "test.csv")
    assert list(load_splits(settings(data=".", val_fraction=0, test_fraction=0), {"--target": "y"})) == ["train"]
    assert "left out this test split" in caplog.text


def test_minus_one_is_a_label_where_training_has_it():
    saved("n,y\n1,-1\n2,1\n", "train.csv")
    saved("n,y\n7,-1\n", "test.csv")
    assert load_splits(settings(data=".", val_fraction=0), {"--target": "y"})["test"].text("n") == ["7"]


def test_signed_amounts_stay_numbers_and_formulas_do_not():
    amounts = ["-$5.00", "+€1.234,50", "-1 234,5 €", "-12 %", "-.5", "-1e-3", "-"]
    assert list(map(as_cell, amounts)) == amounts
    assert all(as_cell(text) == f"'{text}" for text in ["-$A$1", "-1+2", "+1-cmd|x", "=5", "-$5*A1"])


def test_shards_of_other_columns_are_refused():
    pd.DataFrame({"a": [1]}).to_parquet("train-0-of-2.parquet")
    pd.DataFrame({"b": [1]}).to_parquet("train-1-of-2.parquet")
    with pytest.raises(ValueError, match="has other columns"):
        read_sources(settings(data="."))
