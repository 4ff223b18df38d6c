"""A mixture of experts, whose balance loss (Fedus et al., 2021) is exact on any layout.

    python train.py --task examples/moe.py

That loss multiplies two means over the batch: the share of rows that each expert got, and the chance that the router
gave it. Taken over a micro-batch, it would depend on how the batch is cut. So `run_batch` returns both for each row,
and `batch_loss` sees those of the whole batch.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEFAULTS = {"steps": 300, "batch_size": 128, "lr": 0.01, "monitor": "val/error"}
WIDTH = 8


@dataclass
class Options:
    experts: int = 4  # of which each row takes one
    balance: float = 0.05  # the weight of the balance loss


def load_data(cfg: Any) -> tuple[dict, dict]:
    inputs, maps = torch.randn(4608, WIDTH), torch.randn(4, WIDTH)
    quadrants = 2 * (inputs[:, 0] > 0) + (inputs[:, 1] > 0)  # each has a linear map of its own
    rows = list(zip(inputs, (inputs * maps[quadrants]).sum(1), strict=True))
    return {"train": rows[:4096], "val": rows[4096:]}, {}


class Experts(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, 1)) for _ in range(count)
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        chances = self.router(x).softmax(1)
        gates, choices = chances.max(1)
        outputs = torch.zeros_like(gates)
        for number, expert in enumerate(self.experts):  # one without rows runs too, as FSDP needs
            [rows] = torch.where(choices == number)
            outputs = outputs.index_add(0, rows, gates[rows] * expert(x[rows])[:, 0])
        return outputs, chances


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return Experts(cfg.experts)


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    inputs, targets = batch
    outputs, chances = model(inputs)
    return {"errors": (outputs - targets).square(), "chances": chances}


def batch_loss(outputs: dict, cfg: Any) -> dict:
    errors, chances = outputs["errors"], outputs["chances"]
    rows = len(errors)
    shares = F.one_hot(chances.argmax(1), cfg.experts).float().mean(0)
    balance = rows * cfg.experts * (shares * chances.mean(0)).sum()  # 1 a row if all experts get equally many
    return {
        "loss": (errors.sum() + cfg.balance * balance, rows),
        "error": (errors.sum(), rows),
        "balance": (balance, rows),
    }
