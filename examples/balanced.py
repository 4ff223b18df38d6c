"""A `DataLoader` as a split, here with a sampler that balances the classes.

    python train.py --task examples/balanced.py

A loader is taken for its data set, its collate function and its sampler. The train loader's batch size is the rows of
an update, over all processes, unless --batch-size is given. The sampler is drawn once an epoch, from the run's seed.
`shuffle=False` and `drop_last` mean what they say, and a `DistributedSampler` stands for its `shuffle`. --workers takes
the place of `num_workers` and its options.

These are refused:
- ready batches (`batch_size=None`), and a subclass with its own `__iter__`;
- a sampler whose noise cannot be seeded, or that changes within an epoch (see examples/mixture.py);
- a subclass of `DistributedSampler` with its own order, or a sampler that gives each process other rows;
- a sampler whose epochs differ in length, since the rows of an update follow from its number;
- a held-out loader whose sampler repeats rows, since a score counts each row once;
- `drop_last` on a stream, which cannot tell its last batch.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

DEFAULTS = {"epochs": 3, "lr": 0.05}


def load_data(cfg: Any) -> tuple[dict, dict]:
    x = torch.randn(1200, 4)
    y = (x[:, 0] > 1.3).long()  # a tenth of the rows
    weights = 1 / y[:1000].bincount()[y[:1000]]
    sampler = WeightedRandomSampler(weights.tolist(), num_samples=1000)
    train = DataLoader(TensorDataset(x[:1000], y[:1000]), batch_size=48, sampler=sampler, drop_last=True)
    return {"train": train, "val": TensorDataset(x[1000:], y[1000:])}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return nn.Linear(4, 2)


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    x, y = batch
    return {"loss": (F.cross_entropy(model(x), y, reduction="sum"), len(y)), "rare": (y.sum(), len(y))}
