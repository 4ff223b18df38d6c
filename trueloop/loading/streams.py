"""Splits that can only be iterated: a `datasets` IterableDataset, a generator, any iterable.

Every process reads the whole stream and keeps its part of each batch, so the number and the sizes of
the stream's shards do not matter. If load_data gives each process a stream of its own, each reads only that.

A resume takes the stream to its place by `load_state_dict`, and checks that the next rows are the ones that
the run had seen there. Where that fails, or the stream has no state, it reads all again, which is always exact.
"""

import math
import pickle
import random
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from accelerate.utils import recursively_apply
from torch import Tensor

from trueloop.base.files import digest
from trueloop.base.seeding import host_noise, reseed_host, set_host_noise
from trueloop.base.tensors import Shared
from trueloop.base.unpickling import from_bytes, to_bytes
from trueloop.loading.rows import Place, Rows, Source, fetch_rows
from trueloop.messages import log, require
from trueloop.processes import gather, here
from trueloop.settings import Settings

MOST_HELD_OUT_ROWS = 1_000_000


def read_whole(task: Any, seed: int, name: str, stream: Iterable) -> list:
    """A held-out stream as a list, so that probes see fixed rows and each row counts once."""
    reseed_host(seed, "stream", name)
    rows = list(islice(stream, MOST_HELD_OUT_ROWS + 1))
    require(len(rows) <= MOST_HELD_OUT_ROWS, f"the {name} stream has over {MOST_HELD_OUT_ROWS:,} rows; take fewer")
    return list(chain(*gather(rows))) if differ_by_process(task, rows) else rows


def differ_by_process(task: Any, rows: list) -> bool:
    return len(set(gather((len(rows), digest_of(task, rows[:4]))))) > 1


def digest_of(task: Any, rows: list) -> str:
    reseed_host("compare")
    values = recursively_apply(Tensor.tolist, fetch_rows(task, rows, list(range(len(rows))))) if rows else None
    return digest(re.sub(r"0x\w+", "", str(values)))


class Stream(Source):
    rows_an_epoch = math.inf

    def __init__(self, stream: Any, task: Any, cfg: Settings) -> None:
        require(cfg.steps, "a stream has no length; give --steps")
        require(cfg.schedule_unit == "update", "a stream has no epochs; drop --schedule-unit")
        require(not cfg.workers, "a stream is read in the training process; drop --workers")
        require(cfg.shards != "skewed", "a stream cannot be skewed by label; drop --shards")
        self.stream, self.task, self.seed = stream, task, cfg.seed
        self.buffer_rows = cfg.invocation.common.shuffle_buffer or 0
        self.first_count = max(4, cfg.bn_batches * cfg.batch_size)
        self.first_state = to_bytes(stream.state_dict()) if can_seek(stream) else None
        self.first_epoch = getattr(stream, "epoch", 0)
        self.first_rows = self.begin()
        self.sizes = {0: cfg.batch_size}  # the size of a batch, from each step at which it changed
        self.own = differ_by_process(task, self.first_rows) or cfg.shards == "own"
        if self.own:
            require(not cfg.strategy, "--strategy needs the same stream on all processes")
            require(cfg.batch_size >= here.processes, "with a stream for each process, --batch-size must cover all")
            log.info("each process reads a stream of its own")
            cfg.shards = "own"
            self.first_rows = list(chain(*gather(self.first_rows)))

    def begin(self) -> list:
        """Stand before the first batch. Returns the first rows."""
        reseed_host(self.seed, "stream")
        self.step = 0  # the batches taken
        self.readings, self.began = 0, 0  # how often the stream has ended, and the step at which it last did
        self.noise: tuple | None = None  # the generators' states after a look ahead
        self.mark: tuple[bytes, str] | None = None
        self.rows: Iterator = iter(self.stream)
        self.ahead = list(islice(self.rows, self.first_count))  # read, but not yet used
        self.buffer: list = []
        return list(self.ahead)

    def rows_at(self, place: Place, size: int) -> Rows:
        if size != self.size_at(place.step):
            self.sizes[place.step] = size
        while self.step <= place.step:
            self.read_batch()
        return Rows(self.batch or self.first_rows, range(len(self.batch)), self.most_rows if self.own else 0)

    def size_at(self, step: int) -> int:
        return next(self.sizes[start] for start in reversed(self.sizes) if start <= step)

    def read_batch(self) -> None:
        """When all processes have reached the stream's end, it is read again."""
        self.seed_next_batch()
        for _ in range(2):
            self.batch = self.draw(self.wanted())
            self.most_rows = max(gather(len(self.batch))) if self.own else len(self.batch)
            if self.most_rows:
                self.step += 1
                return
            self.began = self.step
            self.start_reading(self.readings + 1)
        raise ValueError(f"the stream ended after {self.step} updates and cannot start again; lower --steps")

    def wanted(self) -> int:
        size = self.size_at(self.step)
        return len(range(here.rank, size, here.processes)) if self.own else size

    def seed_next_batch(self) -> None:
        if self.noise:
            set_host_noise(self.noise)
        else:
            reseed_host(self.seed, "stream", self.step, here.rank if self.own else 0)
        self.noise = None

    def start_reading(self, readings: int, state: Any = None) -> None:
        if readings != self.readings and hasattr(self.stream, "set_epoch"):
            self.stream.set_epoch(readings or self.first_epoch)
        if state is not None:
            self.stream.load_state_dict(state)
        self.readings, self.rows = readings, iter(self.stream)

    def read(self, count: int) -> list:
        rows, self.ahead = self.ahead[:count], self.ahead[count:]
        return rows + list(islice(self.rows, count - len(rows)))

    def draw(self, count: int) -> list:
        if not self.buffer_rows:
            return self.read(count)
        buffer, chance = self.buffer, random.Random(f"{self.seed} {self.step} {here.rank * self.own}")
        buffer += self.read(self.buffer_rows + count - len(buffer))
        drawn = []
        for _ in range(min(count, len(buffer))):
            chosen = chance.randrange(len(buffer))
            buffer[chosen], buffer[-1] = buffer[-1], buffer[chosen]
            drawn.append(buffer.pop())
        return drawn

    def look_ahead(self) -> str:
        """Read the next batch's rows now, with the noise that they would get then. Returns their digest."""
        self.seed_next_batch()
        self.ahead = self.read(max(self.wanted(), len(self.ahead)))
        self.noise = host_noise()
        return digest_of(self.task, self.ahead)

    def state_dict(self) -> dict[str, Any]:
        if self.first_state and not self.noise:  # else it has looked ahead already
            self.mark = None
            with suppress(pickle.PicklingError, AttributeError, TypeError):  # rows that cannot be saved
                self.mark = to_bytes((self.stream.state_dict(), self.ahead, self.buffer)), self.look_ahead()
        saved = {"step": self.step, "sizes": self.sizes, "reading": (self.readings, self.began), "mark": self.mark}
        return saved if self.own else Shared(saved)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if not saved.get("step"):
            return
        self.sizes = saved["sizes"]
        readings, began = saved["reading"]
        if self.first_state and all(gather(self.seeks(saved["step"], readings, saved["mark"]))):
            self.began = began
            return
        log.info("reading the stream again up to its place, since it has no state that leads there exactly")
        if self.first_state:
            self.start_reading(0, from_bytes(self.first_state))
            self.begin()
        if readings and hasattr(self.stream, "_ex_iterable"):  # in `datasets`, an epoch depends on no earlier one
            self.step, self.readings, self.rows, self.ahead = began, readings - 1, iter(()), []
        while self.step < saved["step"]:
            self.read_batch()

    def seeks(self, step: int, readings: int, mark: tuple[bytes, str] | None) -> bool:
        """Whether the saved state has led to the very rows that the run saw next."""
        with suppress(pickle.UnpicklingError):  # the buffer holds a library's objects
            if mark:
                state, self.ahead, self.buffer = from_bytes(mark[0])
                self.step, self.mark, self.noise = step, mark, None
                self.start_reading(readings, state)
                return self.look_ahead() == mark[1]
        return False


def can_seek(stream: Any) -> bool:
    return hasattr(stream, "load_state_dict") and not loses_its_buffer(getattr(stream, "_ex_iterable", None))


def loses_its_buffer(stage: Any) -> bool:
    """Whether a pipeline of `datasets` has a `shuffle` in it, whose buffer is not in its state."""
    earlier = getattr(stage, "ex_iterables", None) or [getattr(stage, "ex_iterable", None)]
    shuffles = "BufferShuffled" in type(stage).__name__
    return shuffles or any(loses_its_buffer(each) for each in earlier if each is not None)
