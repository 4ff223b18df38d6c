"""The names of splits."""

import logging

import pytest

from trueloop.tasklib.split_names import SPLIT_NAMES, choose_splits, split_of


def test_every_name_that_datasets_knows_has_its_split():
    from datasets.data_files import SPLIT_KEYWORDS

    known = {word: str(split) for split, words in SPLIT_KEYWORDS.items() for word in words}
    assert {word: split.replace("validation", "val") for word, split in known.items()} == SPLIT_NAMES


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", ["training.txt", "data/train-00001-of-00002.parquet", "train/test_utils.py", "Train1.csv"]),
        ("val", ["dev.txt", "validation_matched", "wiki.valid.tokens"]),
        ("test", ["eval", "testing", "test_sft"]),
        ("", ["contest.txt", "unsupervised", "train_test.csv", "interval/a.txt"]),
    ],
)
def test_a_whole_word_names_the_split(split, names):
    assert [split_of(name) for name in names] == [split] * len(names)


def test_one_part_serves_each_split_and_the_others_are_reported(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("trueloop"), "propagate", True)
    caplog.set_level(logging.INFO, "trueloop")
    names = ["train", "validation_matched", "validation_mismatched", "test_extra", "test", "unsupervised"]
    assert choose_splits(names, "set") == {"train": "train", "val": "validation_matched", "test": "test"}
    for name in ("validation_mismatched", "test_extra", "unsupervised"):
        assert f"left out the split {name!r}" in caplog.text
    assert choose_splits(["all"], "set") == {"train": "all"}
