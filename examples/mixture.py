"""A `Mixture` of a large, noisy source and a small, clean one, which takes over towards the end.

    python train.py --task examples/mixture.py

Each batch holds the sources in the shares of its step, and each source goes through its own shuffled epochs. Fixed
weights are a plain mapping, such as {"web": 3, "books": 1}. Hold out each source under a name of its own to score it.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from trueloop import Mixture

DEFAULTS = {"steps": 120, "batch_size": 32, "lr": 0.05}


@dataclass
class Options:
    anneal_from: int = 80  # the update after which the clean source has most of a batch


def make_rows(count: int, noise: float) -> TensorDataset:
    x = torch.randn(count, 4)
    return TensorDataset(x, x[:, :1] - x[:, 1:2] + noise * torch.randn(count, 1))


def load_data(cfg: Any) -> tuple[dict, dict]:
    def weights(step: int) -> dict[str, float]:
        return {"web": 0.9, "books": 0.1} if step < cfg.anneal_from else {"web": 0.25, "books": 0.75}

    train = Mixture({"web": make_rows(5000, noise=1.0), "books": make_rows(200, noise=0.05)}, weights)
    return {"train": train, "val": make_rows(200, noise=0.05), "val_web": make_rows(200, noise=1.0)}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return nn.Linear(4, 1)


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    x, y = batch
    return {"loss": (F.mse_loss(model(x), y, reduction="sum"), len(y))}
