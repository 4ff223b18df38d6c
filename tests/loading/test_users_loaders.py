"""A loader gives what it gives in a plain loop or is refused, and a data set's own noise is new and repeatable."""

import functools
import random

import numpy as np
import pytest
import torch
from loading_helpers import loaded, on_layout, resumed, taken, values
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, SubsetRandomSampler, get_worker_info

from trueloop import Mixture

ROWS = [(torch.tensor([row]), row) for row in range(10)]
GLOBAL_NOISE = np.random.default_rng()


class Noisy:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 8

    def __getitem__(self, row):
        return float(self.transform())


class OfItsClass:
    noise = np.random.RandomState()

    def __call__(self):
        return self.noise.rand()


class Lazy:
    def __call__(self):
        return vars(self).setdefault("noise", random.Random()).random()


def seed_worker(number):
    seed = torch.initial_seed() % 2**32
    np.random.seed(seed)
    random.seed(seed)


def new_generator(number):
    worker = get_worker_info()
    worker.dataset.transform = np.random.default_rng(worker.seed).random


def of_a_closure():
    noise = random.Random(1)
    return Noisy(lambda: noise.random())


NOISY = {
    "NumPy's": lambda: Noisy(np.random.default_rng().random),
    "torch's": lambda: Noisy(functools.partial(torch.rand, (), generator=torch.Generator())),
    "a class's": lambda: Subset(ConcatDataset([Noisy(OfItsClass())]), range(8)),
    "a closure's": of_a_closure,
    "a module's": lambda: Noisy(lambda: GLOBAL_NOISE.random()),
    "a source's": lambda: Mixture({"a": of_a_closure(), "b": of_a_closure()}, {"a": 1, "b": 1}),
    "a collate's": lambda: DataLoader(
        range(8), 4, collate_fn=lambda rows: torch.tensor(GLOBAL_NOISE.random(len(rows)))
    ),
    "worker_init_fn's": lambda: DataLoader(Noisy(None), 4, num_workers=1, worker_init_fn=new_generator),
    "seed_worker's": lambda: DataLoader(Noisy(np.random.rand), 4, num_workers=1, worker_init_fn=seed_worker),
}


@pytest.mark.parametrize("kind", NOISY)
def test_noise_never_repeats_and_no_layout_worker_or_resume_changes_it(kind):
    def make(flags=""):
        return loaded(NOISY[kind](), f"--batch-size 4 --micro-batch-size 2 {flags}")

    expected = values(make(), 6)
    assert len({value for batch in expected for value in batch}) == 24
    assert values(make("--workers 2"), 6) == on_layout(2, make, 6) == resumed(make, 3, 6) == expected
    assert values(make("--seed 9"), 6) != expected and not make().has_own_noise


def test_a_generator_that_is_made_at_the_first_row_is_found():
    assert values(loaded(Noisy(Lazy())), 3) == values(loaded(Noisy(Lazy()), "--workers 1"), 3)


def hidden(seed):
    """As a library's generator in C, which nothing leads to."""
    return iter(np.random.default_rng(seed).random(1000).tolist()).__next__


def test_noise_that_cannot_be_seeded_is_refused_only_if_workers_would_repeat_it(monkeypatch):
    warnings = []
    monkeypatch.setattr("trueloop.loading.own_noise.warn", warnings.append)
    with pytest.raises(ValueError, match="--workers would repeat that noise"):
        loaded(Noisy(hidden(0)), "--workers 2")

    def seed_library(number):
        get_worker_info().dataset.transform = hidden(get_worker_info().seed)

    seeded = DataLoader(Noisy(None), 4, num_workers=1, worker_init_fn=seed_library)
    for split, workers in [(Noisy(hidden(0)), 0), (seeded, 2), (Noisy(random.SystemRandom().random), 2)]:
        found = values(loaded(split, f"--batch-size 4 --workers {workers}"), 6)
        assert len({value for batch in found for value in batch}) == 24
        assert "a resume" in warnings.pop()


def test_worker_init_fn_is_called_where_torch_would_and_leaves_the_process_as_it_was():
    calls, threads = [], torch.get_num_threads()

    def start(number):
        calls.append((number, get_worker_info().num_workers, get_worker_info().dataset))
        torch.set_num_threads(threads + 1)

    loaded(DataLoader(ROWS, 2, worker_init_fn=start))
    assert not calls
    loaded(ROWS, val=DataLoader(ROWS, 2, num_workers=1, worker_init_fn=start))
    assert calls == [(0, 1, ROWS)] and get_worker_info() is None and torch.get_num_threads() == threads


class Streamed(IterableDataset):
    rows = ()

    def __iter__(self):
        return iter(self.rows)


def take_a_share(number):
    worker = get_worker_info()
    worker.dataset.rows = ROWS[number :: worker.num_workers]


class Backwards(SubsetRandomSampler):
    def __iter__(self):
        return reversed(self.indices)


class Named(DataLoader):
    def __init__(self, rows):
        super().__init__(rows, 3, collate_fn=lambda rows: [{"row": row} for row in rows])


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(ROWS),
        lambda: DataLoader(ROWS, 4, drop_last=True),
        lambda: DataLoader(ROWS, 4, collate_fn=list),
        lambda: DataLoader(ROWS, 2, sampler=Backwards([1, 5, 6])),
        lambda: DataLoader(ROWS, 4, num_workers=1, prefetch_factor=1, timeout=60, persistent_workers=True),
        lambda: DataLoader(Streamed(), 4, num_workers=1, worker_init_fn=take_a_share),
        lambda: Named(ROWS),
    ],
)
def test_a_loader_gives_what_it_gives_in_a_plain_loop(make):
    loader = make()
    expected = [batch for _ in range(2) for batch in loader]
    assert str([each.data for [each] in taken(loaded(make()), len(expected))]) == str(expected)


class OnDevice(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


@pytest.mark.parametrize("name", ["train", "val"])
@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (DataLoader(ROWS, None), "ready batches"),
        (DataLoader(ROWS, None, shuffle=True), "ready batches"),
        (DataLoader(ROWS, None, sampler=[2, 0]), "ready batches"),
        (DataLoader(Streamed(), None), "ready batches"),
        (OnDevice(range(4), 2), "OnDevice, has its own __iter__"),
    ],
)
def test_what_would_be_overruled_is_refused_by_name(name, loader, message):
    with pytest.raises(ValueError, match=f"the {name} loader.*{message}"):
        loaded(**{"train": ROWS, name: loader})


def test_an_older_run_leaves_a_data_sets_generator_alone():
    found = values(loaded(Noisy(random.Random(3).random), "--batch-size 4", run_format=3), 1)
    plain = random.Random(3)
    assert found == [[plain.random() for _ in range(4)]]
