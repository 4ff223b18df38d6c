"""A mistake to avoid: this Dice loss couples the rows of a batch, but `run_batch` returns it as a sum.

    python train.py --task examples/dice.py

It trains while the batch stays whole. With --micro-batch-size 8, the check for sums refuses it. That check takes four
groups of training rows, and tests that L(A,B) + L(C,D) = L(A,D) + L(C,B). dice_fixed.py shows the cure.
"""

from typing import Any

import torch
from torch import nn

DEFAULTS = {"steps": 200, "lr": 0.2}


def load_data(cfg: Any) -> tuple[dict, dict]:
    x = torch.randn(512, 16)
    rows = list(zip(x, (x > 1).float(), strict=True))
    return {"train": rows[:448], "val": rows[448:]}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return nn.Linear(16, 16)


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    x, mask = batch
    guess = model(x).sigmoid()
    dice = 2 * (guess * mask).sum() / (guess.sum() + mask.sum())
    return {"loss": (len(x) * (1 - dice), len(x))}
