"""The rows of an update: which they are, in what order an epoch gives them, and fetching them."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset, default_collate

from trueloop.loading.generators import generators_in, seed_all
from trueloop.messages import require
from trueloop.rules.loading import LoadingRules
from trueloop.rules.training import TrainingRules
from trueloop.settings import Settings

MOST_LISTED_ROWS = 10_000_000  # the order of a longer split is computed, not stored
MOST_KNOWN_SPLITS = 8  # for_epoch may give a new one in each epoch
FEISTEL_ROUNDS = 6


class Place(NamedTuple):
    """Where a batch begins."""

    step: int = 0
    epoch: int = 0
    row: int = 0
    sources: dict[str, tuple[int, float]] | None = None  # of a Mixture

    def after(self, size: int, rows_an_epoch: float) -> "Place":
        if self.row + size < rows_an_epoch:
            return Place(self.step + 1, self.epoch, self.row + size)
        return Place(self.step + 1, self.epoch + 1, 0)


class Rows(NamedTuple):
    split: Any
    indices: Sequence[int]
    most_own: int = 0  # if each process has rows of its own: the most that any has


@dataclass
class Collatable:
    """A row of a stream, or all rows of a batch, with the collate function that their DataLoader brought."""

    row: Any
    collate: Callable[[list], Any]


class Source:
    """Where training rows come from."""

    rows_an_epoch: float
    largest_batch = 0  # if the source sizes its batches itself

    def rows_at(self, place: Place, size: int) -> Rows:
        raise NotImplementedError

    def after(self, place: Place, size: int) -> Place:
        return place.after(size, self.rows_an_epoch)

    def advance(self, place: Place, size: int) -> Place:
        """As `after`, for the batch that training takes now."""
        return self.after(place, size)

    def places_from(self, place: Place, size: int) -> Iterator[Place]:
        """Those that workers may fetch ahead."""
        while True:
            yield place
            place = self.after(place, size)

    def steps_in(self, epoch: int, size: int) -> Any:
        return math.inf if self.rows_an_epoch == math.inf else math.ceil(self.rows_an_epoch / size)

    def epochs_before(self, place: Place, size: int) -> float:
        return place.epoch + place.row / size / self.steps_in(place.epoch, size)

    def counters(self, place: Place) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What the place does not tell."""
        return {}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        pass


class Shuffled(Source):
    """A split with a length, in an order that follows from the seed and the epoch."""

    def __init__(self, split: Any, cfg: Settings, seed: int) -> None:
        self.split, self.seed = split, seed
        self.few_rows = cfg.invocation.common.train_rows
        self.computes_order = len(split) > MOST_LISTED_ROWS and TrainingRules.of(cfg).long_orders_are_computed
        self.rows_an_epoch = min(self.few_rows or len(split), len(split))
        self.epoch = -1

    def rows_at(self, place: Place, size: int) -> Rows:
        if place.epoch != self.epoch:
            self.epoch = place.epoch
            varies = hasattr(self.split, "for_epoch") and not self.few_rows
            self.in_epoch = self.split.for_epoch(self.seed, self.epoch) if varies else self.split
            rows, wanted = len(self.in_epoch), len(self.split)
            require(rows == wanted, f"for_epoch gave {rows:,} rows for a split of {wanted:,}; let it keep its length")
            self.order = self.new_order(self.in_epoch)
        return Rows(self.in_epoch, self.order[place.row : place.row + size].tolist())

    def new_order(self, split: Any) -> Any:
        """Its slices are NumPy arrays."""
        shuffler = np.random.default_rng([self.seed, self.epoch])
        if self.few_rows:
            return shuffler.permutation(fixed_sample(len(split), self.few_rows))
        return Permutation(len(split), shuffler) if self.computes_order else shuffler.permutation(len(split))


class Permutation:
    """In constant memory: a Feistel network shuffles the numbers below a power of 4, and again those past the end."""

    def __init__(self, size: int, generator: np.random.Generator) -> None:
        self.size = size
        self.half_bits = np.uint64(((size - 1).bit_length() + 1) // 2)
        self.keys = generator.integers(2**64, size=FEISTEL_ROUNDS, dtype=np.uint64)

    def __getitem__(self, places: slice) -> np.ndarray:
        rows = self.scramble(np.arange(*places.indices(self.size), dtype=np.uint64))
        while (outside := rows >= self.size).any():
            rows[outside] = self.scramble(rows[outside])
        return rows.astype(np.int64)

    def scramble(self, numbers: np.ndarray) -> np.ndarray:
        mask = (np.uint64(1) << self.half_bits) - np.uint64(1)
        left, right = numbers >> self.half_bits, numbers & mask
        for key in self.keys:
            left, right = right, left ^ (mix(right + key) & mask)
        return left << self.half_bits | right


def mix(numbers: np.ndarray) -> np.ndarray:
    """A hash in which each bit depends on all of the input's, with SplitMix64's constants."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return numbers ^ numbers >> np.uint64(31)


def is_stream(split: Any) -> bool:
    kind = type(split)
    indexed = hasattr(kind, "__len__") and (hasattr(kind, "__getitem__") or hasattr(split, "__getitems__"))
    return isinstance(split, IterableDataset) or not indexed


def fixed_sample(size: int, most: int) -> Sequence[int]:
    """At most `most` row numbers (0: all), ascending, and the same in every run."""
    if not 0 < most < size:
        return range(size)
    return np.sort(np.random.default_rng(0).choice(size, most, replace=False)).tolist()


class Fetcher:
    """`fetch_rows`, which first seeds the generators that the split holds, as the global ones were seeded."""

    def __init__(self, task: Any, cfg: Settings) -> None:
        self.task = task
        # The shipped tasks hold none, and are spared the search.
        self.seeds_held = LoadingRules.of(cfg).held_generators_are_seeded and not cfg.invocation.is_all_shipped
        self.forget()

    def forget(self) -> None:
        self.known: dict[int, tuple[Any, dict]] = {}  # the split is kept, so that its id is not used again

    def __call__(self, split: Any, indices: Sequence[int]) -> Any:
        if self.seeds_held:
            seed_all(self.generators_of(None if type(split) is list else split))  # a stream has a list for each batch
        return fetch_rows(self.task, split, indices)

    def generators_of(self, split: Any) -> dict[str, Any]:
        if id(split) not in self.known:
            if len(self.known) == MOST_KNOWN_SPLITS:
                self.forget()
            self.known[id(split)] = split, generators_in((split, getattr(self.task, "collate", None)))
        return self.known[id(split)][1]


def items_of(split: Any, indices: Sequence[int]) -> Any:
    """A list of rows, or the batch that the split has made of them."""
    return split.__getitems__(indices) if hasattr(split, "__getitems__") else [split[row] for row in indices]


def fetch_rows(task: Any, split: Any, indices: Sequence[int]) -> Any:
    batch = items_of(split, indices)
    if isinstance(batch, Collatable):
        return batch.collate(batch.row)
    if not isinstance(batch, list):
        return batch
    if batch and isinstance(batch[0], Collatable):
        return batch[0].collate([item.row for item in batch])
    return getattr(task, "collate", default_collate)(batch)
