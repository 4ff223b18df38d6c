"""A stream as a split: a `datasets` IterableDataset, or any other iterable. It needs --steps.

    python train.py --task examples/stream.py

Rows come in the stream's order. --shuffle-buffer N shuffles them through a buffer of N rows, which is saved with the
checkpoints. No row is repeated within an epoch. A stream that ends is started again, after `set_epoch` if it has one,
and one that cannot start again ends the run with an error. Validation and test streams are read into memory, up to a
million rows.

By default each process reads the whole stream and keeps its part of each batch. So shards may be few or uneven, and the
run may move to another number of processes. If the processes' first rows differ, or with `--shards own`, each reads a
stream of its own, and sits out once that has ended. Another number of processes is then refused.

A resume is bit-identical with any stream. What it must read again depends on the stream:
- at most one shard, if it has `state_dict` and `load_state_dict` as those of `datasets` do, even with --shuffle-buffer;
- the current epoch behind the `.shuffle()` of `datasets`, whose state leaves its buffer out;
- all rows from the start for any other iterable, such as this one.
A stream's state is trusted only if the rows that follow it are the ones that the run saw there.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

DEFAULTS = {"steps": 60, "lr": 0.1, "shuffle_buffer": 100}


class Measurements:
    """Stands in for a file that is too large to hold. Each pass gives the same rows."""

    def __init__(self, seed: int, rows: int) -> None:
        self.seed, self.rows = seed, rows

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        generator = torch.Generator().manual_seed(self.seed)
        for _ in range(self.rows):
            x = torch.randn(8, generator=generator)
            yield x, x.sum(0, keepdim=True)


def load_data(cfg: Any) -> tuple[dict, dict]:
    return {"train": Measurements(seed=0, rows=1000), "val": Measurements(seed=1, rows=64)}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return nn.Linear(8, 1)


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    x, y = batch
    return {"loss": (F.mse_loss(model(x), y, reduction="sum"), len(y))}
