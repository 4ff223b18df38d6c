"""--shards own and --shards skewed, on two real processes."""

import shutil
from collections import Counter
from unittest.mock import patch

import pytest
import strategy_reference as reference
import torch
import toy_task
from helpers import TOY, assert_close, assert_identical, curve, launch_many, run, weights

from trueloop.loading import shards
from trueloop.processes import here

TASK = """
import toy_task
from toy_task import *

def load_data(cfg):
    splits, meta = toy_task.load_data(cfg)
    if cfg.shards == "own":
        splits["train"] = splits["train"][5:] if cfg.rank else splits["train"][:5]
    return {name: [(*row, row[0] % 2) for row in rows] for name, rows in splits.items()}, meta

def run_batch(model, batch, cfg):
    return toy_task.run_batch(model, batch[:4], cfg)
"""


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    shutil.copy(TOY, folder)
    (folder / "labelled.py").write_text(TASK)

    def case(name, *flags):
        return ["--task", folder / "labelled.py", "--steps 6 --out", folder / name, *flags]

    def noted(name):
        (folder / f"{name}-journal").mkdir()
        return "--journal", folder / f"{name}-journal"

    skewed = "--shards skewed --rows 20 --strategy local-sgd --sync-every 3 --batch-norm"
    runs = [
        case("own", "--shards own", *noted("own")),
        case("fsdp", "--shards own --parallel fsdp --micro-batch-size 2"),
    ]
    runs += [case("skewed", skewed, *noted("skewed")), case("broken", skewed, "--stop-at 4"), case("broken", skewed)]
    launch_many(2, runs)
    return folder


def batches(out, name, rank):
    lines = (out / f"{name}-journal/{rank}.txt").read_text().splitlines()
    return [[int(word) for word in line.split()[1:]] for line in lines]


def test_own_rows_are_used_once_an_epoch_in_full_batches(out):
    first, second = batches(out, "own", 0), batches(out, "own", 1)
    for epoch in (slice(0, 3), slice(3, 6)):
        assert sorted(row for batch in first[epoch] for row in batch) == list(range(5))
        assert sorted(row for batch in second[epoch] for row in batch) == list(range(5, 21))
    assert first[:3] != first[3:]
    assert list(curve(out / "own", "train/rows").values()) == [8, 16, 21, 29, 37, 42]


def test_own_rows_give_the_gradient_of_the_global_batch(out):
    model, data = reference.first_model(), toy_task.make_rows(21, 1)
    optimizer = reference.sgd(model.parameters())
    for first, second in zip(batches(out, "own", 0), batches(out, "own", 1), strict=True):
        optimizer.zero_grad()
        total, count = reference.loss_of(model, [data[row] for row in first + second])
        (total / count).backward()
        optimizer.step()
    assert_close(weights(out / "own"), model.state_dict())
    assert_close(weights(out / "fsdp"), model.state_dict())


def test_skewed_shards_hold_one_label_each_and_resume_exactly(out):
    for rank in range(2):
        assert Counter(row for batch in batches(out, "skewed", rank) for row in batch) == Counter(
            2 * [*range(rank, 20, 2)]
        )
    assert_identical(out / "skewed", out / "broken")


def skewed_rows(split, rank, processes, skew=1.0):
    with patch.multiple(here, rank=rank, processes=processes):
        return shards.skewed_rows(shards.read_labels(split, None, 64), skew, seed=0)


@pytest.mark.parametrize(("skew", "purity"), [(1.0, 1.0), (0.6, 0.7), (0.0, 0.25)])
def test_skew_sets_how_pure_equal_shards_are(skew, purity):
    split = [{"label": row % 4} for row in range(1002)]
    parts = [skewed_rows(split, rank, 4, skew) for rank in range(4)]
    assert sorted(row for part in parts for row in part) == list(range(1002))
    assert {len(part) for part in parts} == {250, 251}
    assert [(part % 4 == rank).mean() for rank, part in enumerate(parts)] == pytest.approx([purity] * 4, abs=0.07)


def test_a_splits_own_labels_spare_reading_its_rows():
    class Unreadable(list):
        labels = torch.tensor([1, 0, 1, 0])

    assert sorted(skewed_rows(Unreadable([None] * 4), 0, 2)) == [1, 3]


def test_held_out_rows_that_differ_by_process_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "gather", lambda facts: [facts, facts | {"val split": (3, "other rows")}])
    with pytest.raises(ValueError, match="every process the same val split"):
        run("--task", TOY, "--out", tmp_path, "--shards own")


@pytest.mark.parametrize(
    ("flags", "message"),
    [("skewed", "needs a class for each row"), ("skewed --skew 2", "--skew must"), ("own --skew 0.5", "--skew needs")],
)
def test_refusals(tmp_path, flags, message):
    with pytest.raises(ValueError, match=message):
        run("--task", TOY, "--out", tmp_path, "--shards", flags)
