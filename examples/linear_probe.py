"""A head on a large frozen backbone, which is left out of what the run saves.

    python train.py --task examples/linear_probe.py

With `SAVE_FROZEN = False`, checkpoints, best/ and final/ leave out the weights that `build_model` froze, and
frozen.json holds their checksum. A resume, --evaluate and --predict build them again, and refuse to go on if the
checksum differs. A run in which they change is refused too. `SAVE_FROZEN` may also be a function of `cfg`.

Buffers are saved, since training may move them. To load such weights elsewhere, give `load_state_dict` `strict=False`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

DEFAULTS = {"steps": 60, "lr": 0.02}
SAVE_FROZEN = False


def load_data(cfg: Any) -> tuple[dict, dict]:
    x = torch.randn(512, 8)
    rows = list(zip(x, (x[:, 0] > 0).long(), strict=True))
    return {"train": rows[:448], "val": rows[448:]}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    backbone = nn.Sequential(nn.Linear(8, 512), nn.ReLU(), nn.Linear(512, 512))  # or from_pretrained(...)
    return nn.Sequential(backbone.requires_grad_(False), nn.Linear(512, 2))


def run_batch(model: nn.Module, batch: Any, cfg: Any) -> dict:
    x, y = batch
    return {"loss": (F.cross_entropy(model(x), y, reduction="sum"), len(y))}
