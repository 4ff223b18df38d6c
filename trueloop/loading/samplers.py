"""Drawing any epoch of a loader's sampler, so that every process and every resume gets the same rows."""

import copy
import operator
import zlib
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from trueloop.base.seeding import reseed_host
from trueloop.loading.generators import generators_in, seed_all
from trueloop.messages import require
from trueloop.rules.loading import LoadingRules
from trueloop.settings import Settings

CHANGED = (
    "the train sampler has changed within an epoch, or its change was lost at a resume, so its rows cannot be "
    "repeated; let them follow from set_epoch, or use trueloop.Mixture for shares that change with the step"
)
READY = (
    "gives ready batches (batch_size=None), which cannot be cut; give it rows and a batch_size or a batch_sampler, "
    "or if its items are rows, return its data set"
)
ENDLESS_ROWS = 10_000_000


class Order(NamedTuple):
    rows: np.ndarray
    ends: np.ndarray  # of the batches, if the sampler makes them
    checksum: int


class Draws:
    def __init__(self, name: str, sampler: Any, dataset: Any, of_batches: bool, cfg: Settings) -> None:
        self.name, self.sampler, self.dataset, self.of_batches = name, sampler, dataset, of_batches
        self.seed, self.seeds_held = cfg.seed, LoadingRules.of(cfg).held_generators_are_seeded
        self.is_torchs = type(sampler).__module__.startswith("torch.") and not of_batches
        trial = self.untouched()
        self.first = self.drawn(trial, 0)
        # Such as one that shuffles its own list, or counts its epochs. It is taken through them in turn.
        self.remembers = self.drawn(trial, 0).checksum != self.first.checksum
        require(
            not self.remembers or self.drawn(self.untouched(), 0).checksum == self.first.checksum,
            f"the {name} loader's sampler has noise of its own, which a resume cannot repeat; draw from torch's",
        )
        self.moving, self.epoch, self.last = None, 0, self.first

    def untouched(self) -> Any:
        with suppress(Exception):  # without a copy, one that remembers is refused
            if not self.is_torchs:
                return copy.deepcopy(self.sampler, {id(self.dataset): self.dataset})
        return self.sampler

    def in_epoch(self, epoch: int) -> Order:
        if not self.remembers:
            return self.drawn(self.sampler, epoch)
        fresh = self.untouched()
        require(self.drawn(fresh, 0).checksum == self.first.checksum, CHANGED)
        if self.moving is None or epoch < self.epoch:
            self.moving, self.epoch, self.last = fresh, 0, self.first
        while self.epoch < epoch:
            self.epoch += 1
            self.last = self.drawn(self.moving, self.epoch)
        return self.last

    def drawn(self, sampler: Any, epoch: int) -> Order:
        reseed_host(self.seed, "sampler", epoch)
        if self.seeds_held and not self.is_torchs:
            seed_all(generators_in(sampler, but=self.dataset))
        if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
            generator.manual_seed(torch.initial_seed())
        inner = getattr(sampler, "sampler", None) if self.of_batches else None
        if set_epoch := getattr(sampler, "set_epoch", getattr(inner, "set_epoch", None)):
            set_epoch(epoch)
        rows, ends = (np.fromiter(sampler, np.int64), []) if self.is_torchs else self.listed(sampler)
        bounds = np.array(ends, np.int64)
        return Order(rows, bounds, zlib.crc32(bounds.data, zlib.crc32(rows.data)))

    def listed(self, sampler: Any) -> tuple[np.ndarray, list[int]]:
        rows: list[Any] = []
        ends = []
        most = np.inf if hasattr(sampler, "__len__") else max(ENDLESS_ROWS, 10 * len(self.dataset))
        for item in sampler:
            if not self.of_batches:
                rows.append(item)
            elif not np.iterable(item):
                raise ValueError(f"the {self.name} loader {READY}")
            elif batch := list(item):
                rows += batch
                ends.append(len(rows))
            if len(rows) > most:
                raise ValueError(f"the {self.name} loader's sampler seems endless; let it end with each epoch")
        try:
            return np.fromiter(map(operator.index, rows), np.int64), ends
        except TypeError:
            raise ValueError(f"the {self.name} loader's sampler must give row numbers, not {rows[0]!r:.40}") from None
