"""As task.py, a user's file."""

import torch
from task import DEFAULTS, build_model, load_data, run_batch  # noqa: F401


def build_optimizer(model, cfg):
    return torch.optim.AdamW(model.parameters(), 0.03, amsgrad=True)


def build_scheduler(optimizer, total_steps, cfg):
    return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
