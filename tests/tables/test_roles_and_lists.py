"""A title names no split, and a list of labels is no class."""

from types import SimpleNamespace

import pytest
from helpers import run

from trueloop.tables.folder import split_shards


def test_a_table_with_training_in_its_title_pushes_no_other_out(tmp_path):
    for name in ("dog-training.csv", "cats.csv"):
        (tmp_path / name).write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match="give --data a file"):
        split_shards(tmp_path)
    assert list(split_shards(tmp_path, SimpleNamespace(run_format=3))) == ["train"]
    (tmp_path / "cats.csv").rename(tmp_path / "dog-test.csv")
    assert split_shards(tmp_path).keys() == {"train", "test"}


def test_tabular_refuses_several_labels_a_row(tmp_path):
    tags = ["bill", "ship", "bill;ship", "ship;login", "login;bill"]
    (tmp_path / "t.csv").write_text("size,tags\n" + "".join(f"{n * 0.37},{tags[n % 5]}\n" for n in range(100)))
    with pytest.raises(ValueError, match="several labels a row"):
        run("--task tabular --target tags --data", tmp_path / "t.csv", "--out", tmp_path / "run")
