"""A DataLoader given as a split: its data set, collate function and sampler are used, on any layout."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Any, cast

import numpy as np
import torch
from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from torch.utils.data._utils import worker as torch_worker
from torch.utils.data._utils.worker import WorkerInfo

from trueloop.base.seeding import host_noise, reseed_host, set_host_noise
from trueloop.config.invocation import adopt, trains
from trueloop.config.reads import reads
from trueloop.loading.mixture import Mixture
from trueloop.loading.rows import Collatable, Place, Rows, Source
from trueloop.loading.samplers import CHANGED, READY, Draws, Order
from trueloop.messages import log, require
from trueloop.processes import gather
from trueloop.rules.loading import LoadingRules
from trueloop.settings import Settings


def take_apart(loaders: dict[str, DataLoader], cfg: Settings) -> dict[str, Any]:
    """The splits that take their places."""
    if LoadingRules.of(cfg).loaders_are_honoured:
        for name, loader in loaders.items():
            refuse_what_would_be_lost(name, loader)
            start_as_worker(loader, cfg.seed)
    else:
        loaders = {name: each for name, each in loaders.items() if each.batch_sampler is not None}  # else a stream
    train: Any = loaders.get("train")
    if "train" in loaders and trains(cfg) and not makes_batches(train) and "batch_size" not in cfg.invocation.given:
        adopt(cfg, batch_size=train.batch_sampler.batch_size)
        log.info(f"{cfg.batch_size} rows an update, as in the train loader (--batch-size)")
    splits: dict[str, Any] = {}
    for name, loader in loaders.items():
        if isinstance(loader.dataset, IterableDataset):
            require(not loader.drop_last, f"a stream cannot tell its last batch; drop drop_last from the {name} loader")
            splits[name] = LoaderStream(loader)
        else:
            splits[name] = LoaderRows(cfg, name, loader)
    return splits


def refuse_what_would_be_lost(name: str, loader: DataLoader) -> None:
    for method in ("__iter__", "_get_iterator"):
        require(
            getattr(type(loader), method) is getattr(DataLoader, method),
            f"the {name} loader, a {type(loader).__name__}, has its own {method}, which would not be called; "
            "move that work into the collate_fn or the batch_sampler of a plain DataLoader",
        )
    require(not isinstance(loader.dataset, Mixture), "a DataLoader would pass over a Mixture's weights; return it bare")
    gives_items = isinstance(loader.dataset, IterableDataset) or type(loader.sampler).__module__.startswith("torch.")
    is_ready = loader.batch_sampler is None and gives_items and not isinstance(loader.sampler, BatchSampler)
    require(not is_ready, f"the {name} loader {READY}")


def makes_batches(loader: DataLoader) -> bool:
    """Whether a sampler decides the size of each batch."""
    return type(loader.batch_sampler) is not BatchSampler


def start_as_worker(loader: DataLoader, seed: Any, number: int = 0, workers: int = 1) -> None:
    """Call its worker_init_fn, if torch would. What that does to the threads and the global noise is undone."""
    if not (loader.num_workers and loader.worker_init_fn):
        return
    threads, noise, info = torch.get_num_threads(), host_noise(), torch_worker._worker_info
    seed = reseed_host(seed, "worker", number)
    torch_worker._worker_info = WorkerInfo(id=number, num_workers=workers, seed=seed, dataset=loader.dataset)
    try:
        loader.worker_init_fn(number)
    finally:
        torch_worker._worker_info = info
        set_host_noise(noise)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


class LoaderRows:
    def __init__(self, cfg: Settings, name: str, loader: DataLoader) -> None:
        self.loader, self.dataset = loader, cast(Any, loader.dataset)
        self.is_honoured = LoadingRules.of(cfg).loaders_are_honoured
        # The split is the rows that the sampler can give, so that a subset's sampler keeps the others out.
        self.rows: Sequence[int] | None = None
        self.draws = Draws(name, self.sampler_of_split(name), self.dataset, makes_batches(loader), cfg)
        order = self.draws.first
        require(
            not self.is_honoured or len(set(gather(order.checksum))) == 1,
            f"the {name} loader's sampler gives each process other rows; let it give all, which trueloop shares out",
        )
        batches: Any = loader.batch_sampler
        self.batch_size = 0 if makes_batches(loader) else batches.batch_size
        self.drops_last = not makes_batches(loader) and batches.drop_last
        if name != "train":
            self.hold_out(name, order)
        elif trains(cfg):
            require(not cfg.shards, "--shards would pass over the train loader's sampler; return its data set")
            if cfg.invocation.common.train_rows:  # which picks from the split, and asks no sampler
                self.keep_only(np.unique(order.rows))

    def sampler_of_split(self, name: str) -> Any:
        batches: Any = self.loader.batch_sampler
        if makes_batches(self.loader):
            return self.loader.sampler if batches is None else batches
        sampler = batches.sampler
        if isinstance(sampler, data.DistributedSampler):  # trueloop cuts the batches itself
            require(
                type(sampler).__iter__ is data.DistributedSampler.__iter__,
                f"the {name} loader's DistributedSampler has an order of its own; give a sampler of all the rows",
            )
            return (data.RandomSampler if sampler.shuffle else data.SequentialSampler)(range(len(self.dataset)))
        has_own_order = self.is_honoured and type(sampler).__iter__ is not data.SubsetRandomSampler.__iter__
        if isinstance(sampler, data.SubsetRandomSampler) and not has_own_order:
            self.rows = [int(index) for index in sampler.indices]
            return data.RandomSampler(self.rows)
        return sampler

    def hold_out(self, name: str, order: Order) -> None:
        """Each row that the loader would score, once."""
        require(
            len(np.unique(order.rows)) == len(order.rows),
            f"the {name} loader's sampler repeats rows, and a score counts each once; give that loader no sampler",
        )
        rows = order.rows if self.draws.of_batches else np.sort(order.rows)
        if self.drops_last and len(rows) % self.batch_size:
            rows = rows[: len(rows) - len(rows) % self.batch_size]
            log.info(f"{name}: scoring {len(rows):,} of {len(order.rows):,} rows, since its loader has drop_last")
        self.keep_only(rows)

    def keep_only(self, rows: np.ndarray) -> None:
        self.rows = (rows if self.rows is None else np.asarray(self.rows)[rows]).tolist()

    def __len__(self) -> int:
        return len(self.dataset if self.rows is None else self.rows)

    def __getitems__(self, rows: list[int]) -> Any:
        rows = rows if self.rows is None else [self.rows[row] for row in rows]
        if self.loader.batch_sampler is None:  # torch then indexes with the whole list
            return Collatable(self.dataset[rows], self.loader.collate_fn)
        whole = getattr(self.dataset, "__getitems__", None)
        items = whole(rows) if whole else [self.dataset[row] for row in rows]
        if self.is_honoured:
            return Collatable(items, self.loader.collate_fn)
        batch = self.loader.collate_fn(items)
        return tuple(batch) if isinstance(batch, list) else batch  # a list would be collated again


class Sampled(Source):
    """A train loader's rows, in its sampler's order. Each batch of a batch_sampler is one update."""

    def __init__(self, split: LoaderRows, cfg: Settings) -> None:
        self.split, self.draws, self.batch_size = split, split.draws, cfg.batch_size
        rows = len(self.draws.first.rows)
        self.rows_an_epoch = rows - rows % cfg.batch_size if split.drops_last and trains(cfg) else rows
        has_a_batch = self.rows_an_epoch or not trains(cfg)
        require(has_a_batch, "the train loader has no batch; lower its size, or drop drop_last")
        self.largest_batch = int(np.diff(self.draws.first.ends, prepend=0).max(initial=0))
        if self.largest_batch and trains(cfg) and "batch_size" in cfg.invocation.given:
            no_effect = "--batch-size has no effect, since the train loader makes its own batches"
            require(reads.include("batch_size"), f"{no_effect}; read it in load_data, or drop the flag")
        is_fixed = type(self.draws.sampler) in (data.RandomSampler, data.SequentialSampler)
        self.may_change = split.is_honoured and not is_fixed
        self.epoch = -1
        self.begun: dict[int, int] = {}  # the checksum of the epoch that training is within

    def order_in(self, epoch: int) -> Order:
        if epoch != self.epoch:
            self.epoch, self.order = epoch, self.draws.in_epoch(epoch)
            require(self.begun.get(epoch, self.order.checksum) == self.order.checksum, CHANGED)
            require(len(self.order.rows), f"the train sampler gives no rows in epoch {epoch}; train for fewer")
            fits = self.largest_batch or len(self.order.rows) == len(self.draws.first.rows)
            require(fits, "the train sampler's epochs differ in length; let each have equally many rows")
        return self.order

    def bounds(self, place: Place, size: int) -> tuple[int, int]:
        """The end of this batch, and of its epoch."""
        if not self.largest_batch:
            return min(place.row + size, int(self.rows_an_epoch)), int(self.rows_an_epoch)
        require(size == self.batch_size, "the train loader's batch_sampler sizes the batches; take cfg.batch_size")
        ends = self.order_in(place.epoch).ends
        return int(ends[ends.searchsorted(place.row, "right")]), int(ends[-1])

    def rows_at(self, place: Place, size: int) -> Rows:
        return Rows(self.split, self.order_in(place.epoch).rows[place.row : self.bounds(place, size)[0]].tolist())

    def after(self, place: Place, size: int) -> Place:
        end, last = self.bounds(place, size)
        return place.after(end - place.row, last)

    def advance(self, place: Place, size: int) -> Place:
        following = self.after(place, size)
        if self.may_change:
            self.begun = {place.epoch: self.order_in(place.epoch).checksum}
            if following.epoch > place.epoch:
                self.draw_again()
                self.begun = {}
        return following

    def draw_again(self) -> None:
        """As a resume would, so that a sampler which has changed meanwhile is refused."""
        noise = host_noise()
        for epoch in self.begun:
            self.epoch = -1
            self.order_in(epoch)
        set_host_noise(noise)

    def places_from(self, place: Place, size: int) -> Iterator[Place]:
        """Workers hold a copy of the sampler. As under torch, new ones see what has changed between two epochs."""
        places = super().places_from(place, size)
        return takewhile(lambda each: each.epoch == place.epoch, places) if self.may_change else places

    def steps_in(self, epoch: int, size: int) -> Any:
        return len(self.draws.in_epoch(epoch).ends) if self.largest_batch else super().steps_in(epoch, size)

    def epochs_before(self, place: Place, size: int) -> float:
        if not self.largest_batch:
            return super().epochs_before(place, size)
        return place.epoch + (place.row / self.bounds(place, size)[1] if place.row else 0.0)

    def state_dict(self) -> dict[str, Any]:
        self.draw_again()
        return {"begun": self.begun}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.epoch, self.begun = -1, saved.get("begun", {})


class LoaderStream:
    def __init__(self, loader: DataLoader) -> None:
        self.dataset: Any = loader.dataset
        self.loaders_collate = loader.collate_fn

    def __iter__(self) -> Iterator[Any]:
        return (Collatable(row, self.loaders_collate) for row in self.dataset)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.dataset, name)  # set_epoch and state_dict, if it has them
