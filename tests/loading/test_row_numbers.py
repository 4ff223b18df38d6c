"""A micro-batch's row numbers, and --skip-rows."""

from itertools import chain

import pytest
import torch
from loading_helpers import as_process, loaded, taken, values
from torch.utils.data import DataLoader, SubsetRandomSampler

ROWS = range(100, 121)


def of_a_part():
    return DataLoader(ROWS, 8, sampler=SubsetRandomSampler(range(5, 21)))


SPLITS = [lambda: ROWS, of_a_part, lambda: DataLoader(ROWS, 8, shuffle=True)]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("flags", ["--micro-batch-size 3", "--train-rows 7", "--workers 1"])
def test_a_micro_batch_names_its_rows_and_they_can_be_fetched_by_those_numbers(split, flags):
    batches = loaded(split(), f"--batch-size 8 {flags}")
    for batch in taken(batches, 4):
        for each in batch:
            assert [100 + number for number in each.numbers] == each.data.tolist()
            assert torch.equal(batches.fetch_numbered(each.numbers), each.data)


def test_rows_are_fetched_from_the_epoch_of_the_last_batch():
    class Shifted(list):
        def for_epoch(self, seed, epoch):
            return [row + 1000 * epoch for row in self]

    batches = loaded(Shifted(range(4)), "--batch-size 4")
    taken(batches, 2)
    assert batches.fetch_numbered([3]).tolist() == [1003]


def test_a_part_that_may_be_cut_finer_has_all_its_numbers():
    [[whole]] = taken(loaded(range(5), "--batch-size 8 --micro-batch-size auto"), 1)
    assert sorted(whole.numbers) == list(range(5))


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize(("rank", "processes"), [(0, 1), (0, 3), (2, 3)])
def test_skipped_rows_move_no_other_row(split, rank, processes):
    skipped, flags = set(range(5, 18)), "--batch-size 8 --micro-batch-size 2"
    with as_process(rank, processes):
        whole, rest = (list(chain(*taken(loaded(split(), flags, rows), 9))) for rows in (None, list(skipped)))
    assert any(before.rows and not after.rows for before, after in zip(whole, rest, strict=True))
    for before, after in zip(whole, rest, strict=True):
        assert after.numbers == [number for number in before.numbers if number not in skipped]
        assert (after.rows, after.number, after.noise) == (len(after.numbers), before.number, before.noise)
        assert len(after.data) == max(after.rows, 1)
        assert not skipped & set((after.data - 100).tolist())


def test_a_batch_of_skipped_rows_borrows_from_the_split_and_held_out_rows_stay():
    batches = loaded(DataLoader(ROWS, 2), skip_rows=[0, 1], val=range(3))
    [[empty]] = taken(batches, 1)
    assert (empty.rows, empty.data.tolist()) == (0, [102])
    assert [row for each in batches.held_out("val") for row in each.data.tolist()] == [0, 1, 2]


def test_skewed_shards_skip_rows():
    class Labelled(list):
        labels = (0, 1, 0, 1)

    assert sorted(*values(loaded(Labelled(range(4)), "--batch-size 4 --shards skewed", [2]), 1)) == [0, 1, 3]


@pytest.mark.parametrize(
    ("split", "flags", "rows", "message"),
    [
        (ROWS, "", [21], "no row 21"),
        (ROWS, "", [-1], "no row -1"),
        (of_a_part(), "", [4], "no row 4"),
        (range(2), "", [0, 1], "leaves no row"),
        (iter(ROWS), "", [0], "--skip-rows.*stream"),
        (ROWS, "--shards own", [0], "--skip-rows.*--shards own"),
    ],
)
def test_rows_that_cannot_be_skipped_are_refused(split, flags, rows, message):
    with pytest.raises(ValueError, match=message):
        loaded(split, flags, rows)
