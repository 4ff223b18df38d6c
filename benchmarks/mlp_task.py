"""A 64-128-10 MLP on random rows: a model so small that an update's cost is mostly the loop's."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEFAULTS = {"batch_size": 64, "steps": 10_000}


@dataclass
class Options:
    rows: int = 64_000  # to train on


@dataclass
class Rows:
    inputs: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, rows: list[int]) -> dict[str, Tensor]:
        index = torch.from_numpy(np.array(rows))
        return {"inputs": self.inputs[index], "labels": self.labels[index]}


def random_rows(count: int) -> Rows:
    inputs = torch.randn(count, 64)
    return Rows(inputs, (inputs[:, :10] + torch.randn(count, 10)).argmax(1))


def load_data(cfg: Any) -> tuple[dict[str, Rows], dict]:
    return {"train": random_rows(cfg.rows), "val": random_rows(2_000), "test": random_rows(2_000)}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def run_batch(model: nn.Module, batch: dict[str, Tensor], cfg: Any) -> dict[str, tuple]:
    return {"loss": (F.cross_entropy(model(batch["inputs"]), batch["labels"], reduction="sum"), len(batch["labels"]))}
