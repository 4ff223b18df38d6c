"""Copies never merge groups, and rows that agree by chance are no copies."""

from types import SimpleNamespace

import numpy as np
import pytest

from trueloop.tasklib.splits import SplitOptions, keys_of, split


class Rows:
    source = "rows"

    def __init__(self, inputs, groups=None):
        self.inputs = np.array(inputs)
        self.groups = self.inputs if groups is None else np.array(groups)

    def __len__(self):
        return len(self.inputs)

    def take(self, positions):
        return Rows(self.inputs[positions], self.groups[positions])


def cut(train, val=None, chance=0, **changes):
    usual = {"data": "rows", "val_fraction": 0.1, "test_fraction": 0.2, "meta": None}
    cfg = SimpleNamespace(**vars(SplitOptions()) | usual | changes)
    groups = None if train.groups is train.inputs else lambda rows: keys_of(map(str, rows.groups))
    return split(
        {"train": train} | ({"val": val} if val else {}), cfg, lambda rows: keys_of(rows.inputs), groups, chance
    )


def are_apart(splits, column):
    sides = [set(getattr(rows, column)) for rows in splits.values()]
    return sum(map(len, sides)) == len(set.union(*sides))


def test_what_many_groups_say_neither_joins_them_nor_is_left_out():
    rows = Rows(np.random.default_rng(0).integers(0, 50, 1000), np.arange(1000) // 10)
    splits = cut(rows)
    assert list(map(len, splits.values())) == [700, 100, 200]
    assert are_apart(splits, "groups")
    with pytest.raises(ValueError, match="only 1 different inputs or groups"):
        cut(rows, run_format=3)


def test_a_copy_in_another_group_is_not_scored():
    splits = cut(Rows(np.arange(1000) % 700, np.arange(1000) // 10))
    assert are_apart(splits, "groups")
    assert len(splits["train"]) == 700
    assert 0 < len(splits["test"]) < 200
    assert set(splits["test"].inputs).isdisjoint(splits["train"].inputs)


def test_copies_with_an_id_each_stay_together():
    splits = cut(Rows(np.arange(1000) // 5, np.arange(1000)))
    assert list(map(len, splits.values())) == [700, 100, 200]
    assert are_apart(splits, "inputs")


def test_a_file_keeps_the_rows_that_agree_by_chance_but_not_many_more():
    assert len(cut(Rows(range(1000)), Rows(range(980, 1180)), chance=0.1)["val"]) == 200
    assert len(cut(Rows(range(1000)), Rows(range(900, 1100)), chance=0.1)["val"]) == 100
