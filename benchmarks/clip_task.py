"""Two small Transformers under a contrastive loss, on random sequences, for grad_cache.py."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEFAULTS = {"steps": 3, "eval_every": 0, "checkpoint_every": 0, "log_every": 1}
ROWS, LENGTH, WIDTH = 3 * 4096, 32, 128


def load_data(cfg: Any) -> tuple[dict, dict]:
    return {"train": torch.randint(256, (ROWS, 2, LENGTH), dtype=torch.uint8)}, {}


def tower() -> nn.Module:
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(256, WIDTH), *layers)


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return nn.ModuleDict({"left": tower(), "right": tower()})


def run_batch(model: nn.ModuleDict, batch: Tensor, cfg: Any) -> dict:
    return {side: F.normalize(model[side](batch[:, index].long()).mean(1)) for index, side in enumerate(model)}


def batch_loss(outputs: dict[str, Tensor], cfg: Any) -> dict:
    logits = (10 * outputs["left"]) @ outputs["right"].T
    own = torch.arange(len(logits), device=logits.device)
    return {"loss": (F.cross_entropy(logits, own, reduction="sum"), len(own))}
