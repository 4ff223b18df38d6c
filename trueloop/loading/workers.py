"""--workers: fetch the coming updates' batches in other processes. They are the same batches."""

import multiprocessing
import signal
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trueloop.loading.pieces import Part
from trueloop.loading.rows import Place, Source
from trueloop.messages import require
from trueloop.processes import here


@dataclass
class Calls(Dataset):
    function: Callable[[Any], Any]

    def __getitem__(self, argument: Any) -> Any:
        return self.function(argument)


class Prefetcher:
    """Stands in for `part_at`. Each worker first calls start_worker(its number, the step at which it was forked)."""

    def __init__(
        self, part_at: Callable[[Place, int], Part], workers: int, source: Source, start_worker: Callable
    ) -> None:
        here.cleanup.callback(self.close)
        self.part_at, self.workers, self.source, self.start_worker = part_at, workers, source, start_worker
        self.expected: tuple = ()
        self.parts: Generator[Any, None, None] | None = None

    def __call__(self, place: Place, following: Place, size: int, rows_a_piece: int) -> Part:
        is_expected = self.expected == (place, size, rows_a_piece)
        self.expected = following, size, rows_a_piece
        if self.parts and is_expected:
            span, part = next(self.parts, ("", None))
            if part and span == str((place, following)):  # else they have run out, or hold a Mixture's old weights
                return part
        self.close()
        work = partial(self.span_and_part, size=size)
        start = partial(self.start_worker, step=place.step)
        self.parts = in_workers(work, self.source.places_from(place, size), self.workers, start)
        return next(self.parts)[1]

    def span_and_part(self, place: Place, size: int) -> tuple[str, Part]:
        return str((place, self.source.after(place, size))), self.part_at(place, size)

    def close(self) -> None:
        if self.parts:
            self.parts.close()


def in_workers(function: Callable, arguments: Iterable, workers: int, start: Callable[[int], None]) -> Generator:
    require("fork" in multiprocessing.get_all_start_methods(), "this system cannot fork; drop --workers")

    def start_worker(number: int) -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a worker that died of it would crash the run before it saves
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        start(number)

    yield from DataLoader(
        Calls(function),
        batch_size=None,
        sampler=arguments,
        num_workers=workers,
        collate_fn=lambda result: result,
        pin_memory=here.device.type == "cuda",
        generator=torch.Generator(),  # or starting would draw from the global one
        multiprocessing_context="fork",
        worker_init_fn=start_worker,
    )
