"""A loader's own batch_sampler, and samplers that change."""

import itertools
import random

import numpy as np
import pytest
import torch
from loading_helpers import as_process, loaded, on_layout, resumed, taken, values
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

ROWS = range(20)


def uneven(order, sizes):
    order = iter(order)
    return list(itertools.takewhile(bool, (list(itertools.islice(order, int(size))) for size in sizes)))


class Uneven:
    """Its epochs differ in their number of batches."""

    def __iter__(self):
        return iter(uneven(torch.randperm(20).tolist(), torch.randint(1, 9, (20,))))


class HoldsGenerator:
    def __init__(self):
        self.noise = np.random.default_rng()

    def __iter__(self):
        return iter(uneven(self.noise.permutation(20), self.noise.integers(1, 9, 20)))


class ShufflesInPlace:
    def __init__(self):
        self.batches = uneven(ROWS, [1, 7, 3, 5, 4])

    def __iter__(self):
        random.shuffle(self.batches)
        yield from self.batches


class CountsEpochs:
    epoch = -1

    def __iter__(self):
        self.epoch += 1
        return iter(uneven(ROWS, [3 + self.epoch] * 20))


KINDS = {each.__name__: each for each in (Uneven, HoldsGenerator, ShufflesInPlace, CountsEpochs)}
KINDS["set_epoch within"] = lambda: type("Own", (BatchSampler,), {})(DistributedSampler(ROWS, 1, 0), 6, False)
KINDS["generator within"] = lambda: type("Own", (BatchSampler,), {})(
    RandomSampler(ROWS, generator=torch.Generator()), 6, False
)


@pytest.mark.parametrize("kind", KINDS)
def test_its_epochs_are_new_and_alike_on_any_layout_with_workers_and_after_a_resume(kind):
    def make(flags=""):
        return loaded(DataLoader(ROWS, batch_sampler=KINDS[kind]()), f"--epochs 3 {flags}")

    batches = make()
    steps = batches.total_steps
    expected = values(batches, steps)
    rows = list(itertools.chain(*expected))
    assert batches.epoch == 3 and all(sorted(rows[start : start + 20]) == list(ROWS) for start in (0, 20, 40))
    assert expected[:3] != expected[batches.plan.steps_per_epoch :][:3]
    assert on_layout(3, make, steps) == expected
    assert values(make("--workers 1"), steps) == expected
    assert resumed(make, steps - 2, steps) == expected


def test_the_batches_are_those_of_a_plain_loop():
    for make in (
        lambda: DataLoader(ROWS, batch_sampler=CountsEpochs()),
        lambda: DataLoader(ROWS, batch_sampler=[[3, 3, 1], torch.tensor([19]), np.arange(9)]),
        lambda: DataLoader(torch.arange(20), None, sampler=BatchSampler(ROWS, 6, True)),
        lambda: DataLoader(torch.arange(20), None, sampler=[[1, 2], [5]], collate_fn=torch.neg),
    ):
        loader, batches = make(), loaded(make(), "--epochs 3")
        found = [each.data.tolist() for [each] in taken(batches, batches.total_steps)]
        assert found == [batch.tolist() for _ in range(3) for batch in loader]


def test_a_batch_of_few_rows_is_shared_out_like_any_other():
    loader = DataLoader(ROWS, batch_sampler=[range(16), range(16, 20)])
    with as_process(1, 2):
        assert values(loaded(loader), 2) == [list(range(8, 16)), [18, 19]]
    assert [[each.rows for each in batch] for batch in taken(loaded(loader, "--micro-batch-size 8"), 2)] == [
        [8, 8],
        [2, 2],
    ]


@pytest.mark.parametrize(("flags", "sizes"), [("", [5]), ("--micro-batch-size 3", [2, 3])])
def test_a_later_and_larger_batch_is_cut_only_where_that_was_asked(flags, sizes):
    batches = taken(loaded(DataLoader(ROWS, batch_sampler=CountsEpochs()), flags), 13)
    assert [each.rows for each in batches[-1]] == sizes


def test_a_held_out_loader_is_scored_in_its_own_batches():
    own = [[9, 2], [4], [0, 1, 7]]
    batches = loaded(range(5), "--batch-size 8", val=DataLoader(ROWS, batch_sampler=own), test=DataLoader(range(5), 2))
    assert [each.data.tolist() for each in batches.held_out("val")] == own
    assert [each.data.tolist() for each in batches.held_out("test")] == [[0, 1], [2, 3], [4]]
    sample = [set(each.data.tolist()) for each in batches.held_out("val", 4)]
    assert sum(map(len, sample)) == 4 and all(any(rows <= set(batch) for batch in own) for rows in sample)


def test_a_train_loader_that_is_scored_gives_each_row_once():
    batches = loaded(DataLoader(range(5), batch_sampler=[[1, 1], [4]]), "--epochs 1")
    assert [each.data.tolist() for each in batches.held_out("train")] == [[0, 1, 2, 3, 4]]


class Unrepeatable:
    def __iter__(self):
        return iter([random.SystemRandom().sample(ROWS, 20)])


class Endless:
    def __iter__(self):
        return itertools.repeat(range(20))


@pytest.mark.parametrize(
    ("sampler", "flags", "message"),
    [
        (Unrepeatable(), "", "noise of its own"),
        (Endless(), "", "endless"),
        ([[(0, 224)]], "", "row numbers"),
        ([], "", "no batch"),
        (Uneven(), "--batch-size 4", "--batch-size has no effect"),
    ],
)
def test_what_cannot_be_repeated_or_honoured_is_refused(sampler, flags, message, monkeypatch):
    monkeypatch.setattr("trueloop.loading.samplers.ENDLESS_ROWS", 0)
    with pytest.raises(ValueError, match=message):
        loaded(DataLoader(ROWS, batch_sampler=sampler), flags)


def test_load_data_may_build_its_batches_from_the_flag():
    batches = loaded(
        lambda cfg: DataLoader(ROWS, batch_sampler=uneven(ROWS, [2 * cfg.batch_size] * 9)), "--batch-size 3"
    )
    assert values(batches, 1) == [list(range(6))] and batches.cfg.batch_size == 3


def test_the_size_of_its_batches_cannot_be_chosen_in_the_loop():
    with pytest.raises(ValueError, match="sizes the batches"):
        loaded(DataLoader(ROWS, batch_sampler=Uneven())).take(3)


def weighted(flags=""):
    sampler = WeightedRandomSampler([1] * 10 + [0] * 10, 12)
    return sampler, loaded(DataLoader(ROWS, 4, sampler=sampler), flags)


@pytest.mark.parametrize("flags", ["", "--workers 1"])
@pytest.mark.parametrize("then", [lambda batches: batches.state_dict(), lambda batches: taken(batches, 2)])
def test_weights_that_change_within_an_epoch_are_refused_at_a_save_or_at_its_end(flags, then):
    sampler, batches = weighted(flags)
    taken(batches, 1)
    sampler.weights = 1 - sampler.weights
    with pytest.raises(ValueError, match="Mixture"):
        then(batches)


@pytest.mark.parametrize("flags", ["", "--workers 1"])
def test_weights_may_change_between_epochs_unless_a_resume_loses_that(flags):
    sampler, batches = weighted(flags)
    for _ in range(3):
        batches.take(4)
    sampler.weights = 1 - sampler.weights
    assert min(*values(batches, 1)) >= 10
    (kept_sampler, kept), (_, lost) = weighted(), weighted()
    for each in (kept, lost):
        each.load_state_dict(batches.state_dict())
    kept_sampler.weights = sampler.weights
    assert values(kept, 4) == values(batches, 4)
    with pytest.raises(ValueError, match="Mixture"):
        lost.take(4)
