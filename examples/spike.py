"""A regression with one mistyped target, which wrecks the run when its turn comes. docs/debugging.md mends it.

    python train.py --task examples/spike.py --out runs/spike

Nothing clips the gradient here, so one update throws the weights far off, and Adam is slow to bring them back.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

DEFAULTS = {"steps": 400, "lr": 0.003, "clip_norm": 0, "schedule": "constant", "log_every": 10, "eval_every": 10}


def load_data(cfg: Any) -> tuple[dict, dict]:
    inputs = torch.randn(14_000, 8)
    targets = 3 + inputs[:, :1].sin() + inputs[:, 1:2] * inputs[:, 2:3]
    targets[6483] *= 10_000  # as if its decimal point were lost
    rows = list(zip(inputs, targets, strict=True))
    return {"train": rows[:12_800], "val": rows[12_800:]}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 1))


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    inputs, targets = batch
    return {"loss": (F.mse_loss(model(inputs), targets, reduction="sum"), len(targets))}
