"""A task that loads another run as its teacher. This one distils the classifier of linear_probe.py.

    python train.py --task examples/linear_probe.py --out runs/large
    python train.py --task examples/distill.py --out runs/small

`infer` is what `trueloop.load("runs/small").predict(inputs)` calls, without gradients and in the run's precision.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from linear_probe import load_data  # noqa: F401
from torch import nn

import trueloop

DEFAULTS = {"steps": 60, "lr": 0.1}


@cache
def teacher(device: torch.device) -> nn.Module:
    """It stays outside the model, so that it is neither trained nor saved."""
    return trueloop.load("runs/large", device=device).model.requires_grad_(False)


def build_model(cfg: Any, meta: dict) -> nn.Module:
    teacher(cfg.device)  # loads it before training begins
    return nn.Linear(8, 2)


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    x, y = batch
    logits = model(x)
    loss = F.cross_entropy(logits, teacher(cfg.device)(x).softmax(-1), reduction="sum")
    return {"loss": (loss, len(y)), "accuracy": ((logits.argmax(1) == y).sum(), len(y))}


def infer(model: nn.Module, inputs: Any, cfg: Any, meta: dict) -> torch.Tensor:
    return model(torch.as_tensor(inputs, device=cfg.device)).softmax(-1)
