"""The task of the run folders beside it. Like them, it stays as it is: it stands for a user's file."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Options:
    width: int = 3  # hidden units


DEFAULTS = {"steps": 8, "batch_size": 4, "optimizer": "muon", "lr": 0.05, "ema_decay": 0.9, "eval_every": 2}


def load_data(cfg):
    rows = [(torch.tensor([n % 3, n % 5]) / 4, torch.tensor([n % 3 - n % 5]) / 4) for n in range(16)]
    return {"train": rows[:10], "val": rows[10:13], "test": rows[13:]}, {"inputs": 2}


def build_model(cfg, meta):
    return nn.Sequential(nn.Linear(meta["inputs"], cfg.width), nn.Tanh(), nn.Linear(cfg.width, 1))


def run_batch(model, batch, cfg):
    inputs, targets = batch
    return {"loss": ((model(inputs) - targets).square().sum(), len(targets))}
