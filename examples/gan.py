"""A GAN: several networks, an optimizer for each, and a term that is annealed by the step.

    python train.py --task examples/gan.py

`build_optimizer` may return a list. A weight belongs to one optimizer, and --clip-norm takes one norm over all of them.
A weight that got no gradient in an update is not stepped, so the networks can take turns. A GAN's two steps are thus
two updates, each with its own batch. A GAN needs no "val" split: without one it still gets its previews, and best/
holds the last weights.

`run_batch` can read `cfg.step`, which counts the updates that are done, and `cfg.total_steps`. A data set must not read
the step, since rows may be fetched ahead. --compile makes a few graphs for `cfg.step`, and not one an update.
--cuda-graphs would freeze it, and is refused.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

DEFAULTS: dict = {"steps": 600, "batch_size": 64, "lr": 2e-3, "clip_norm": 0, "schedule": "constant"}
DEFAULTS |= {"monitor": "val/distance", "monitor_mode": "min"}  # a GAN's loss does not say which weights are best


def load_data(cfg: Any) -> tuple[dict, dict]:
    points = 2 + 0.3 * torch.randn(1280, 2)
    return {"train": points[:1024], "val": points[1024:]}, {}


def build_model(cfg: Any, meta: dict) -> nn.Module:
    generator = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))
    critic = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 1))
    return nn.ModuleDict({"generator": generator, "critic": critic})


def build_optimizer(model: nn.ModuleDict, cfg: Any) -> list[torch.optim.Optimizer]:
    return [torch.optim.Adam(network.parameters(), cfg.lr, betas=(0.5, 0.999)) for network in model.values()]


def run_batch(model: nn.ModuleDict, real: torch.Tensor, cfg: Any) -> dict:
    critics_turn = cfg.step % 2 == 0
    critic = model["critic"].requires_grad_(critics_turn)
    fake = model["generator"](torch.randn(len(real), 4, device=real.device))
    blur = 0.5 * (1 - cfg.step / cfg.total_steps) * torch.randn_like(real)  # annealed
    if critics_turn:
        loss = F.softplus(-critic(real + blur)).sum() + F.softplus(critic(fake.detach() + blur)).sum()
    else:
        loss = F.softplus(-critic(fake + blur)).sum()
    return {"loss": (loss, len(real)), "distance": ((fake - 2).norm(dim=1).sum(), len(real))}
