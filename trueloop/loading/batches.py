"""The loader. The rows of an update follow from the seed and the sizes asked for, so a resume needs one place."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from trueloop.base.clock import clock
from trueloop.base.seeding import reseed, reseed_host
from trueloop.config.invocation import trains
from trueloop.loading import own_noise, splits
from trueloop.loading.loaders import LoaderRows, Sampled, start_as_worker
from trueloop.loading.mixture import Mixed, Mixture
from trueloop.loading.pieces import Cutter, MicroBatch, Numbering, Part, halved
from trueloop.loading.plan import plan_of
from trueloop.loading.rows import Fetcher, Place, Rows, Shuffled, Source, fixed_sample, is_stream
from trueloop.loading.shards import Shard, require_same_everywhere
from trueloop.loading.streams import Stream
from trueloop.loading.workers import Prefetcher
from trueloop.messages import log, require
from trueloop.processes import here
from trueloop.settings import Settings

SECONDS_BEFORE_BAR = 2
ROWS_TO_TRY = 4
NO_NUMBERS = "the rows of a stream or of --shards own have no numbers; find and drop bad rows in load_data"


class Batches:
    """Calls the task's load_data, and completes the settings that depend on the data."""

    def __init__(self, task: Any, cfg: Settings) -> None:
        self.cfg = cfg
        self.fetch = Fetcher(task, cfg)
        self.splits, self.meta, self.first_meta = splits.load_splits(task, cfg)
        self.source = self.new_source(task)
        for name, split in self.splits.items():
            require(len(split), f"the {name} split has no rows; give more data, or change the fractions")
        self.cutter = Cutter(cfg, trains(cfg) and bool(cfg.shards), self.new_numbering(), self.source.largest_batch)
        self.place, self.size = Place(), cfg.batch_size
        self.last_place = self.place  # of the batch that was taken last
        self.rows_to_score = self.cutter.batch_size  # a size of their own, so that a probe never changes training
        self.may_back_off = cfg.micro_batch_size == "auto"
        self.has_own_noise = self.look_for_own_noise()
        self.prefetcher = Prefetcher(self.part_at, cfg.workers, self.source, self.start_worker) if cfg.workers else None
        self.plan = plan_of(cfg, self.source, self.held_out_names)
        self.total_steps = self.plan.total_steps

    def new_source(self, task: Any) -> Source:
        cfg, split = self.cfg, self.splits["train"]
        common = cfg.invocation.common
        few_rows = common.train_rows and trains(cfg)
        plain = not (cfg.shards or is_stream(split))
        require(plain or not few_rows, "--train-rows needs a split with a length, and no --shards; drop it")
        if is_stream(split):
            stream = Stream(split, task, cfg)
            self.splits["train"] = stream.first_rows  # by which a resume knows the data, and --bn-batches estimates
            return stream
        require(not common.shuffle_buffer, "--shuffle-buffer needs a stream; other rows are shuffled anyway")
        if cfg.shards:
            require_same_everywhere(self.splits, self.meta, task, cfg)
        if isinstance(split, Mixture) and trains(cfg):
            return Mixed(split, cfg)
        if isinstance(split, LoaderRows) and not common.train_rows:
            return Sampled(split, cfg)
        source = Shard(split, task, cfg) if cfg.shards and trains(cfg) else Shuffled(split, cfg, cfg.seed)
        if few_rows:
            log.info(f"training on {source.rows_an_epoch:,} of {len(split):,} rows (--train-rows)")
        return source

    def new_numbering(self) -> Numbering | None:
        skipped = self.cfg.invocation.common.skip_rows if trains(self.cfg) else None
        is_numbered = not (isinstance(self.source, Stream) or self.cfg.shards == "own")
        require(is_numbered or not skipped, f"--skip-rows cannot be used, since {NO_NUMBERS}")
        return Numbering(self.splits["train"], skipped or []) if is_numbered else None

    def look_for_own_noise(self) -> bool:
        cfg, split, numbering = self.cfg, self.splits["train"], self.cutter.numbering
        if not (trains(cfg) and self.fetch.seeds_held) or isinstance(self.source, Stream):
            return False
        rows = fixed_sample(len(split), ROWS_TO_TRY)
        start_worker = partial(self.start_worker, step=0, apart=True) if cfg.workers else None
        return own_noise.look_for(self.fetch, split, numbering.kept(rows) if numbering else rows, start_worker)

    def start_worker(self, number: int, step: int, apart: bool = False) -> None:
        """All start as the training process did, so that they change no row. Only noise that we cannot seed differs."""
        cfg, split = self.cfg, self.splits["train"]
        if isinstance(split, LoaderRows) and split.is_honoured:
            if apart or self.has_own_noise:
                start_as_worker(split.loader, (cfg.seed, here.rank, step), number, max(cfg.workers, number + 1))
            else:
                start_as_worker(split.loader, cfg.seed)
            self.fetch.forget()  # it may have new generators

    @property
    def held_out_names(self) -> list[str]:
        return sorted((name for name in self.splits if name != "train"), key=lambda name: name != "val")

    @property
    def step(self) -> int:
        """How many batches were taken."""
        return self.place.step

    @property
    def epoch(self) -> float:
        """How many are done. A stream's stays 0."""
        return self.source.epochs_before(self.place, self.size)

    def counters(self) -> dict[str, float]:
        """The rows and the epochs that each source of a Mixture has given, such as `rows/web` and `epochs/web`."""
        return self.source.counters(self.place)

    def take(self, size: int) -> list[MicroBatch]:
        """This process's micro-batches of the next `size` rows, or of the rest of the epoch."""
        if not (isinstance(size, int) and size > 0):
            raise ValueError(f"a batch takes a whole number of rows above 0, not {size}")
        clock.enter("data")
        place, self.size = self.place, size
        following = self.source.advance(place, size)
        ahead = self.prefetcher
        part = ahead(place, following, size, self.cutter.rows) if ahead else self.part_at(place, size)
        self.last_place, self.place = place, following
        clock.enter("train")
        if not self.may_back_off:
            return part.micro_batches()
        self.may_back_off = self.cfg.micro_batch_size == "auto"  # a move to another layout allows it once

        def cut_finer() -> Part:
            self.cutter.halve(is_trained=place.step > 0)
            return self.part_at(place, size)

        return [as_one(part, cut_finer)]

    def part_at(self, place: Place, size: int) -> Part:
        return self.cutter.cut(self.source.rows_at(place, size), place.step, False, self.fetch)

    def fetch_numbered(self, numbers: Sequence[int]) -> Any:
        """What run_batch gets for the train rows of these numbers, as they are in the epoch of the last batch taken."""
        if not self.cutter.numbering:
            raise ValueError(NO_NUMBERS)
        split = self.source.rows_at(self.last_place, self.size).split
        reseed_host(self.cfg.seed, "numbered", self.last_place.step)
        return self.fetch(split, self.cutter.numbering.indices(numbers))

    def held_out(self, name: str, most_rows: int = 0) -> Iterator[MicroBatch]:
        """This process's micro-batches of a split, or of a fixed sample of it. Each row comes once."""
        batches = batches_to_score(self.splits[name], most_rows, self.cfg.batch_size)
        reseed(self.cfg.seed, "evaluate", here.rank)
        hidden = True if here.rank else None  # None: shown only on a terminal
        for step, numbers in enumerate(tqdm(batches, name, leave=False, delay=SECONDS_BEFORE_BAR, disable=hidden)):
            cut = partial(self.part_to_score, name, numbers, step)
            if self.cfg.micro_batch_size == "auto":
                yield as_one(cut(), partial(cut, finer=True))
            else:
                yield from cut().micro_batches()

    def part_to_score(self, name: str, numbers: Sequence[int], step: int, finer: bool = False) -> Part:
        if finer:
            self.rows_to_score = halved(self.cutter.at_most(self.rows_to_score).rows)
        part = self.cutter.at_most(self.rows_to_score).cut(Rows(self.splits[name], numbers), step, True, self.fetch)
        return replace(part, split=name)

    def first(self, count: int) -> Iterator[MicroBatch]:
        """Those of the run's first batches again. A stream only moves forward, so its first rows stand in."""
        is_read_once = isinstance(self.source, Stream)
        source = Shuffled(self.splits["train"], self.cfg, self.cfg.seed) if is_read_once else self.source
        place, size = Place(), self.cfg.batch_size
        for _ in range(count):
            yield from self.cutter.cut(source.rows_at(place, size), place.step, False, self.fetch).micro_batches()
            place = source.after(place, size)

    def state_dict(self) -> dict[str, Any]:
        found = {"processes": here.processes, "most_rows": self.cutter.most_rows, "rows_to_score": self.rows_to_score}
        return {"place": tuple(self.place), "size": self.size, "auto": found, "source": self.source.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.place, self.size = Place(*saved["place"]), saved["size"]
        self.last_place = self.place
        self.source.load_state_dict(saved["source"])
        if self.cfg.micro_batch_size == "auto" and saved["auto"]["processes"] == here.processes:
            self.cutter = self.cutter.at_most(saved["auto"]["most_rows"])
            self.rows_to_score = saved["auto"]["rows_to_score"]


def batches_to_score(split: Any, most_rows: int, size: int) -> list[Sequence[int]]:
    """A loader's are its own, since its collate function may depend on them."""
    numbers = fixed_sample(len(split), most_rows)
    if isinstance(split, LoaderRows) and split.is_honoured:
        if split.draws.of_batches and split.rows is not None:  # else it is a train loader, scored on new data
            batches = np.split(np.array(numbers), np.searchsorted(numbers, split.draws.first.ends))
            return [batch.tolist() for batch in batches if len(batch)]
        size = split.batch_size or size
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def as_one(part: Part, cut_finer: Callable[[], Part]) -> MicroBatch:
    rows = sum(piece.rows for piece in part.pieces)
    numbers = [number for piece in part.pieces for number in piece.numbers]
    return MicroBatch(None, rows, here.rank, None, numbers, 0, part, cut_finer)
