"""--parallel zero: each parameter's optimizer state lives on one process only (ZeRO stage 1).

The owner updates the parameter and sends it to the others. Parameters stay whole, so any optimizer
works, and its state is saved under the same names as in every other layout.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from train import Run

BUCKET_BYTES = 1 << 26


def attach(run: Run) -> None:
    if run.cfg.processes == 1:
        return
    optimizer: Any = run.optimizer
    shares = divide([p for group in optimizer.param_groups for p in group["params"]], run.cfg.processes)
    mine = set(shares[run.cfg.rank])
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter in mine]
    step_own_share = optimizer.step

    @torch.no_grad()
    def step() -> None:
        step_own_share()
        for owner, share in enumerate(shares):
            if share:
                dist._broadcast_coalesced(dist.group.WORLD, share, BUCKET_BYTES, owner)  # type: ignore[arg-type]

    optimizer.step = step


def divide(parameters: list[Tensor], processes: int) -> list[list[Tensor]]:
    """Shares of about equal size: the largest parameter first, each to whoever has least."""
    shares: list[list[Tensor]] = [[] for _ in range(processes)]
    sizes = [0] * processes
    for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
        owner = sizes.index(min(sizes))
        shares[owner].append(parameter)
        sizes[owner] += parameter.numel()
    return shares
