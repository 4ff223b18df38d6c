"""--workers: fetch the coming updates' batches in other processes. They are the same batches."""

import signal
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset

from train import Passes, Run


@dataclass
class Updates(Dataset):
    run: Run
    batch_at: Callable[[Run, int], Passes]

    def __getitem__(self, step: int) -> Passes:
        return self.batch_at(self.run, step)


def attach(run: Run) -> None:
    batches: Any = prefetch(Updates(run, run.batch_at))
    run.cleanup.callback(batches.close)
    run.batch_at = lambda run, step: next(batches)


def prefetch(updates: Updates) -> Iterator[Passes]:
    """A generator, so that the workers start at the first update: by then a resume has set the step."""
    run = updates.run
    yield from DataLoader(
        updates,
        batch_size=None,
        sampler=range(run.progress.step, run.total_steps),
        num_workers=run.cfg.workers,
        collate_fn=lambda passes: passes,
        pin_memory=run.device.type == "cuda",
        multiprocessing_context="fork",
        worker_init_fn=outlive_stop_signals,
    )


def outlive_stop_signals(worker: int) -> None:
    """A worker that died of the signal would crash the run before it saves."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
