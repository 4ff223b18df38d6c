"""The task of the run folders beside it. Like them, it stays as it is: it stands for a user's file."""

import torch
from torch import nn

DEFAULTS = {"steps": 8, "batch_size": 6, "optimizer": "adamw", "lr": 0.05, "eval_every": 2, "log_every": 2}
DEFAULTS |= {"checkpoint_every": 100, "keep": 1, "trackers": ["none"]}


def load_data(cfg):
    rows = [(torch.tensor([n % 3, n % 5]) / 4, torch.tensor([n % 3 - n % 5]) / 4) for n in range(22)]
    return {"train": rows[:16], "val": rows[16:19], "test": rows[19:]}, {}


def build_model(cfg, meta):
    return nn.Sequential(nn.Linear(2, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Tanh(), nn.Linear(4, 1))


def run_batch(model, batch, cfg):
    inputs, targets = batch
    return {"loss": ((model(inputs) - targets).square().sum(), len(targets))}
