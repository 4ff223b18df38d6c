"""Held-out rows are new to the model: the one mechanism, on rows that are only keys."""

# ruff: noqa: F811

from dataclasses import asdict, dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from logs import logged  # noqa: F401

from trueloop.tasklib.keys import is_recorded, keys_of, pack
from trueloop.tasklib.splits import SplitOptions, held_out_files, split


@dataclass
class Rows:
    inputs: np.ndarray
    groups: np.ndarray
    source: str = "rows"

    def __len__(self):
        return len(self.inputs)

    def take(self, positions):
        return Rows(self.inputs[positions], self.groups[positions])


def rows(inputs, groups=None):
    return Rows(np.array(inputs), np.array(inputs if groups is None else groups))


def settings(**changes):
    common = {"data": "rows", "seed": 0, "val_fraction": 0.1, "test_fraction": 0.1, "meta": None, "run_format": 3}
    return SimpleNamespace(**asdict(SplitOptions()) | common | changes)


def cut(train, held_out=None, grouped=False, **changes):
    groups = (lambda part: keys_of(map(str, part.groups))) if grouped else None
    sources = {"train": train} | (held_out or {})
    return split(sources, settings(**changes), lambda part: keys_of(part.inputs), groups)


def inputs(splits):
    return {name: sorted(part.inputs) for name, part in splits.items()}


def test_the_split_follows_the_content_and_the_split_seed():
    first = inputs(cut(rows(range(200))))
    assert list(map(len, first.values())) == [160, 20, 20]
    assert inputs(cut(rows(range(200)[::-1]), seed=5)) == first == inputs(cut(rows(range(200)), split_seed=0))
    assert inputs(cut(rows(range(200)), split_seed=1))["test"] != first["test"]


def test_copies_and_groups_stay_together_also_through_each_other():
    values = np.random.default_rng(0).integers(0, 4000, 600)
    splits = cut(rows(values, np.arange(600) // 3), grouped=True)
    for column in ("inputs", "groups"):
        sides = [set(getattr(part, column)) for part in splits.values()]
        assert sum(map(len, sides)) == len(set.union(*sides))
    assert sum(map(len, splits.values())) == 600
    assert 50 <= len(splits["test"]) <= 70


@pytest.mark.parametrize("seed", range(12))
def test_one_very_common_input_does_not_fill_a_split(seed):
    assert [len(part) for part in cut(rows([0] * 170 + list(range(1, 131))), split_seed=seed).values()] == [240, 30, 30]


def test_each_row_is_validated_once_and_the_test_rows_are_those_of_all_folds():
    table = rows(np.arange(300) // 2)
    folds = [inputs(cut(table, folds=5, fold=fold)) for fold in range(5)]
    assert all(fold["test"] == inputs(cut(table))["test"] and len(fold["val"]) == 54 for fold in folds)
    assert sorted(folds[0]["test"] + [row for fold in folds for row in fold["val"]]) == list(table.inputs)


def test_rows_of_the_data_are_left_out_of_other_files(logged):
    splits = cut(rows(range(100)), {"val": rows(range(90, 120)), "val_b": rows(range(99, 103))})
    assert (inputs(splits)["val"], inputs(splits)["val_b"]) == (list(range(100, 120)), [100, 101, 102])
    assert logged() == ["left out 10 of 30 val rows and 1 of 4 val_b rows that were trained on"]
    with pytest.raises(ValueError, match="every held-out row of rows was trained on"):
        cut(rows(range(100)), {"test": rows(range(10))})


def test_a_chain_of_warm_starts_remembers_every_run():
    first = cut(rows(range(100)))
    second = cut(rows(range(100, 200)), meta=first.facts, warm_start=True)
    third = cut(rows(range(400)), meta=second.facts, warm_start=True, split_seed=3)
    trained = {row for run in (first, second, third) for row in run["train"].inputs}
    assert trained.isdisjoint([*third["val"].inputs, *third["test"].inputs])
    assert inputs(cut(rows(range(400)), meta=third.facts, split_seed=3)) == inputs(third)  # as --evaluate cuts it
    scored = cut(rows(range(450)), meta=third.facts, new_data=True)["train"]
    assert set(scored.inputs) == set(range(450)) - trained


def test_another_fold_of_a_trained_run_has_nothing_to_score():
    facts = cut(rows(range(100)), folds=3, fold=0).facts
    with pytest.raises(ValueError, match="was trained on"):
        cut(rows(range(100)), folds=3, fold=1, meta=facts)


def test_few_different_inputs_can_be_split_on_request(logged):
    with pytest.raises(ValueError, match=r"only 2 different inputs.*--split-copies"):
        cut(rows([0, 1] * 100))
    assert [len(part) for part in cut(rows([0, 1] * 100), split_copies=True).values()] == [160, 20, 20]
    assert not logged()
    cut(rows([0, 1, 2, 3] * 100))
    assert "only 4 different inputs" in logged()[0]


@pytest.mark.parametrize(
    ("held_out", "changes", "message"),
    [
        ("", {"folds": 5}, "--folds K --fold I"),
        ("", {"fold": 0}, "--folds K --fold I"),
        ("", {"folds": 5, "fold": 5}, "--folds K --fold I"),
        ("", {"folds": 99, "fold": 0}, "lower --folds"),
        ("", {"folds": 2, "fold": 0, "given": {"val_fraction"}}, "drop --val-fraction"),
        ("val", {"folds": 2, "fold": 0}, "brings its own"),
        ("val", {"given": {"val_fraction"}}, "--val-fraction has no effect"),
        ("test", {"given": {"test_fraction"}}, "--test-fraction has no effect"),
        ("val test", {"split_seed": 1}, "drop --split-seed"),
    ],
)
def test_a_flag_without_effect_is_refused(held_out, changes, message):
    with pytest.raises(ValueError, match=message):
        cut(rows(range(50)), dict.fromkeys(held_out.split(), rows([99])), **changes)


def test_further_validation_files_are_named_by_their_stems():
    files = held_out_files(settings(val_data=["a.csv", "in/north sea.csv.gz"], test_data="t.csv"))
    assert files == {"val": "a.csv", "val_north_sea": "in/north sea.csv.gz", "test": "t.csv"}
    with pytest.raises(ValueError, match="val_b is taken"):
        held_out_files(settings(val_data=["a.csv", "x/b.csv", "y/b.csv"]))


def test_keys_ignore_how_a_number_was_stored_and_never_change():
    exact = np.array([0.1, -0.0, np.nan, 2.0**40 + 1])
    assert keys_of(exact[:3]).tolist() == keys_of(np.array([0.1, 0, -np.nan], np.float32)).tolist()
    assert keys_of(exact)[3] != keys_of(np.array([2.0**40]))[0]
    assert keys_of(["a"], ["b"]) != keys_of(["b"], ["a"])
    assert keys_of(["a"], np.array([1.5])).tolist() == [8219492651050682812]  # stored runs hold such keys


@pytest.mark.parametrize(
    ("size", "most_bytes", "most_false"), [(1, 20, 0), (5000, 22_000, 0), (600_000, 10**6 + 20, 0.005)]
)
def test_a_record_is_small_misses_nothing_and_seldom_errs(size, most_bytes, most_false):
    keys = keys_of(np.arange(size + 20_000))
    record = pack(keys[:size])
    assert len(record) <= most_bytes
    found = is_recorded(keys, record)
    assert found[:size].all()
    assert found[size:].mean() <= most_false
