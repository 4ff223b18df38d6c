"""--workers: fetch the coming updates' batches in other processes. They are the same batches."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from trueloop.messages import require
from trueloop.state import Passes, Run


@dataclass
class Updates(Dataset):
    run: Run
    batch_at: Callable[[Any, int], Passes]

    def __getitem__(self, step: int) -> Passes:
        return self.batch_at(self.run, step)


class Prefetcher:
    """Wraps `batch_at`."""

    def __init__(self, run: Run, batch_at: Callable[[Any, int], Passes]) -> None:
        self.updates = Updates(run, batch_at)
        run.cleanup.callback(self.close)
        self.expected: tuple[int, int] | None = None
        self.batches: Any = None

    def __call__(self, run: Run, step: int) -> Passes:
        if self.expected != (step, run.micro_rows):  # the first update, or --micro-batch-size auto backed off
            self.close()
            self.batches = prefetch(self.updates, step)
        self.expected = step + 1, run.micro_rows
        return next(self.batches)

    def close(self) -> None:
        if self.batches:
            self.batches.close()


def prefetch(updates: Updates, first_step: int) -> Iterator[Passes]:
    run = updates.run
    require("fork" in multiprocessing.get_all_start_methods(), "this system cannot fork; drop --workers")
    yield from DataLoader(
        updates,
        batch_size=None,
        sampler=range(first_step, run.total_steps),
        num_workers=run.cfg.workers,
        collate_fn=lambda passes: passes,
        pin_memory=run.device.type == "cuda",
        generator=torch.Generator(),  # or starting would draw from the global one
        multiprocessing_context="fork",
        worker_init_fn=outlive_stop_signals,
    )


def outlive_stop_signals(worker: int) -> None:
    """A worker that died of the signal would crash the run before it saves."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
