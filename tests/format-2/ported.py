"""The task of a run folder beside it. Like that, it stays as it is: it stands for a user's file."""

import torch
from torch import nn
from torch.utils.data import DataLoader, WeightedRandomSampler

DEFAULTS = {"steps": 8, "eval_every": 2}
SAVE_FROZEN = False


def load_data(cfg):
    rows = [(torch.tensor([n % 3, n % 5]) / 4, torch.tensor([n % 3 - n % 5]) / 4) for n in range(22)]
    train = DataLoader(rows[:16], 6, sampler=WeightedRandomSampler(range(1, 17), 18))
    return {"train": train, "val": rows[16:19], "test": rows[19:]}, {}


def build_model(cfg, meta):
    frozen = nn.Linear(2, 2, bias=False).requires_grad_(False)
    nn.init.eye_(frozen.weight)
    return nn.Sequential(frozen, nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))


def build_optimizer(model, cfg):
    return [torch.optim.Adam(model[1].parameters(), 0.05), torch.optim.SGD(model[3].parameters(), 0.1, momentum=0.9)]


def build_scheduler(optimizers, total_steps, cfg):
    return [torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5) for optimizer in optimizers]


def run_batch(model, batch, cfg):
    inputs, targets = batch
    return {"loss": ((model(inputs) - targets).square().sum(), len(targets))}
