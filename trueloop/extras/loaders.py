"""A DataLoader given as a split: its data set, collate function and sampler are used, on any layout."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
)

from trueloop.data import Collatable
from trueloop.messages import log, require
from trueloop.seeding import CPU, reseed
from trueloop.state import Run


def take_apart(run: Run) -> None:
    loaders = {name: split for name, split in run.splits.items() if isinstance(split, DataLoader)}
    loaders = {name: loader for name, loader in loaders.items() if loader.batch_sampler is not None}  # else a stream
    for name, loader in loaders.items():
        require(
            type(loader.batch_sampler) is BatchSampler,
            f"the {name} loader's batch_sampler makes batches that no other layout can repeat; give it a sampler",
        )
    if "train" in loaders and "batch_size" not in run.given:
        run.cfg.batch_size = batches_of(loaders["train"]).batch_size
        log.info(f"{run.cfg.batch_size} rows an update, as in the train loader (--batch-size)")
    for name, loader in loaders.items():
        if isinstance(loader.dataset, IterableDataset):
            require(not loader.drop_last, f"a stream cannot tell its last batch; drop drop_last from the {name} loader")
            run.splits[name] = LoaderStream(loader)
        else:
            run.splits[name] = LoaderRows(run, name, loader)


def batches_of(loader: DataLoader) -> Any:
    return loader.batch_sampler


class LoaderRows:
    def __init__(self, run: Run, name: str, loader: DataLoader) -> None:
        self.dataset = cast(Any, loader.dataset)
        self.collate = loader.collate_fn
        self.sampler: Any = batches_of(loader).sampler
        if isinstance(self.sampler, DistributedSampler):  # trueloop cuts the batches itself
            self.sampler = (RandomSampler if self.sampler.shuffle else SequentialSampler)(range(len(self.dataset)))
        # The split is the rows that the sampler can give, so that a subset's sampler keeps the others out.
        self.rows: Sequence[int] | None = None
        if isinstance(self.sampler, SubsetRandomSampler):
            self.rows = [int(index) for index in self.sampler.indices]
            self.sampler = RandomSampler(self.rows)
        order = self.order_in_epoch(run.cfg.seed, 0)
        require(
            np.array_equal(order, self.order_in_epoch(run.cfg.seed, 0)),
            f"the {name} loader's sampler has noise of its own, which a resume cannot repeat; draw from torch's",
        )
        if name != "train":
            self.hold_out(name, order, batches_of(loader))
        dropped = len(order) % run.cfg.batch_size if name == "train" and batches_of(loader).drop_last else 0
        self.rows_an_epoch = len(order) - dropped
        if name == "train":
            require(self.rows_an_epoch, "drop_last leaves the train loader no batch; lower its batch size")
            require(not run.cfg.shards, "--shards would pass over the train loader's sampler; return its data set")

    def hold_out(self, name: str, order: np.ndarray, batches: BatchSampler) -> None:
        """Each row that the loader would score, once."""
        require(
            len(np.unique(order)) == len(order),
            f"the {name} loader's sampler repeats rows, and a score counts each once; give that loader no sampler",
        )
        rows = np.asarray(self.rows)[np.sort(order)] if self.rows is not None else np.sort(order)
        if batches.drop_last and len(rows) % batches.batch_size:
            rows = rows[: len(rows) - len(rows) % batches.batch_size]
            log.info(f"{name}: scoring {len(rows):,} of {len(order):,} rows, since its loader has drop_last")
        self.rows = rows.tolist()

    def __len__(self) -> int:
        return len(self.dataset if self.rows is None else self.rows)

    def __getitems__(self, rows: list[int]) -> Any:
        rows = rows if self.rows is None else [self.rows[row] for row in rows]
        whole = getattr(self.dataset, "__getitems__", None)
        batch = self.collate(whole(rows) if whole else [self.dataset[row] for row in rows])
        return tuple(batch) if isinstance(batch, list) else batch  # a list would be collated again

    def order_in_epoch(self, seed: int, epoch: int) -> np.ndarray:
        reseed(CPU, seed, "sampler", epoch)
        if isinstance(generator := getattr(self.sampler, "generator", None), torch.Generator):
            generator.manual_seed(torch.initial_seed())
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        return np.fromiter(self.sampler, dtype=np.int64)[: getattr(self, "rows_an_epoch", None)]


class LoaderStream:
    def __init__(self, loader: DataLoader) -> None:
        self.dataset: Any = loader.dataset
        self.loaders_collate = loader.collate_fn

    def __iter__(self) -> Iterator[Any]:
        return (Collatable(row, self.loaders_collate) for row in self.dataset)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
