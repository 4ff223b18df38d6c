"""A scheduler of torch or transformers, in place of --schedule.

    python train.py --task examples/one_cycle.py

`build_scheduler` returns a scheduler or a list of them, and gets the list of optimizers if there are several. It is
stepped once an update, or once an epoch under --schedule-unit epoch. `ReduceLROnPlateau` is stepped at each evaluation,
with the score of --monitor. A scheduler is resumed, and a run that is made longer goes on where the longer schedule
stands at that step.

`--schedule onecycle --cycle-momentum` gives this very schedule without code. A strategy needs the rate of any step, so
it refuses `build_scheduler`, and takes `learning_rate(step, total_steps, cfg)`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

DEFAULTS = {"steps": 60, "optimizer": "sgd", "lr": 0.05}


def load_data(cfg: Any) -> tuple[dict, dict]:
    x = torch.randn(512, 8)
    rows = list(zip(x, x.sum(1, keepdim=True), strict=True))
    return {"train": rows[:448], "val": rows[448:]}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return nn.Linear(8, 1)


def build_scheduler(optimizer: torch.optim.Optimizer, total_steps: int, cfg: Any) -> OneCycleLR:
    return OneCycleLR(optimizer, cfg.lr, total_steps=total_steps)  # moves the momentum too


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    x, y = batch
    return {"loss": (F.mse_loss(model(x), y, reduction="sum"), len(y))}
