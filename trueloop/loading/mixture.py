"""A train split of several sources, in shares that may change with the step."""

import bisect
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, chain, groupby
from typing import Any

import numpy as np
from accelerate.utils import concatenate

from trueloop.base.seeding import reseed_host
from trueloop.loading.rows import Place, Rows, Shuffled, Source, is_stream, items_of
from trueloop.messages import require
from trueloop.settings import Settings

Weights = Mapping[str, float]


class Mixture:
    """`weights` maps the sources' names to numbers, or is a function from the updates done to such a mapping.

    As a split, it is its sources laid end to end.
    """

    def __init__(self, sources: Mapping[str, Any], weights: Weights | Callable[[int], Weights]) -> None:
        require(isinstance(sources, Mapping) and sources, "a Mixture's sources must map names to splits")
        for name, split in sources.items():
            is_plain = not (is_stream(split) or isinstance(split, Mixture))
            require(is_plain and len(split), f"the Mixture's source {name} must be a data set with a length and rows")
        self.sources, self.weights = dict(sources), weights
        self.starts = [0, *accumulate(map(len, sources.values()))]

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitems__(self, rows: list[int]) -> Any:
        splits = list(self.sources.values())
        runs = groupby(rows, lambda row: bisect.bisect_right(self.starts, row) - 1)
        parts = [items_of(splits[number], [row - self.starts[number] for row in run]) for number, run in runs]
        if all(isinstance(part, list) for part in parts):
            return list(chain(*parts))
        try:
            return concatenate(parts) if len(parts) > 1 else parts[0]
        except (TypeError, RuntimeError, LookupError) as error:
            raise ValueError(f"the batches of a Mixture's sources cannot be joined; give it rows: {error}") from error

    def shares_at(self, step: int) -> dict[str, float]:
        weights = self.weights(step) if callable(self.weights) else self.weights
        fault = f"the Mixture's weights after {step} updates are {weights}"
        has_names = isinstance(weights, Mapping) and weights.keys() == self.sources.keys()
        require(has_names, f"{fault}; give a number for each of {list(self.sources)}, and for no other name")
        numbers = {name: float(weights[name]) if hasattr(weights[name], "__float__") else -1 for name in self.sources}
        total = sum(numbers.values())
        require(min(numbers.values()) >= 0 and 0 < total < math.inf, f"{fault}; give finite numbers from 0, not all 0")
        return {name: number / total for name, number in numbers.items()}


class Mixed(Source):
    """A place holds each source's rows so far and the part of a row that it is owed, so a resume replays nothing."""

    def __init__(self, mixture: Mixture, cfg: Settings) -> None:
        require(not (cfg.shards or cfg.invocation.common.train_rows), "a Mixture takes no --shards or --train-rows")
        self.mixture = self.in_epoch = mixture
        self.seed, self.rows_an_epoch = cfg.seed, len(mixture)
        seeds = {name: zlib.crc32(f"{cfg.seed} {name}".encode()) for name in mixture.sources}
        self.shuffled = {name: Shuffled(split, cfg, seeds[name]) for name, split in mixture.sources.items()}
        self.start = dict.fromkeys(mixture.sources, (0, 0.0))
        self.after(Place(), cfg.batch_size)  # bad weights are refused before a run folder is made

    def after(self, place: Place, size: int) -> Place:
        if callable(self.mixture.weights):
            reseed_host(self.seed, "mixture", place.step)
        due = {name: round(size * share, 9) for name, share in self.mixture.shares_at(place.step).items()}
        before = place.sources or self.start
        owed = {name: before[name][1] + due[name] % 1 for name in due}
        # The rows that rounding down leaves go to the sources that are owed most, but to none whose share is whole.
        in_line = sorted((name for name in due if due[name] % 1), key=lambda name: -owed[name])
        served = in_line[: size - sum(map(int, due.values()))]
        extra = {name: int(name in served) for name in due}
        sources = {name: (before[name][0] + int(due[name]) + extra[name], owed[name] - extra[name]) for name in due}
        return super().after(place, size)._replace(sources=sources)

    def places_from(self, place: Place, size: int) -> Iterator[Place]:
        # Weights may fail past the run's end; before it, they fail again when their turn comes.
        with suppress(Exception):
            for each in super().places_from(place, size):
                self.after(each, size)
                yield each

    def rows_at(self, place: Place, size: int) -> Rows:
        before, after = place.sources or self.start, self.after(place, size).sources or self.start
        rows, splits = [], dict(self.in_epoch.sources)
        for (name, shuffled), start in zip(self.shuffled.items(), self.mixture.starts, strict=False):
            taken, wanted = before[name][0], after[name][0]
            while taken < wanted:  # through as many of the source's epochs as it takes
                epoch, row = divmod(taken, len(shuffled.split))
                splits[name], indices, _ = shuffled.rows_at(Place(place.step, epoch, row), wanted - taken)
                rows += [start + index for index in indices]
                taken += len(indices)
        if any(split is not self.in_epoch.sources[name] for name, split in splits.items()):  # by their for_epoch
            self.in_epoch = Mixture(splits, self.mixture.weights)
        return Rows(self.in_epoch, np.random.default_rng([self.seed, place.step]).permutation(rows).tolist())

    def counters(self, place: Place) -> dict[str, float]:
        rows = {name: taken for name, (taken, _) in (place.sources or self.start).items()}
        epochs = {f"epochs/{name}": rows[name] / len(split) for name, split in self.mixture.sources.items()}
        return {f"rows/{name}": taken for name, taken in rows.items()} | epochs
