"""--parallel zero: each parameter's optimizer state lives on one process only (ZeRO stage 1).

The owner updates the parameter and sends it to the others. Parameters stay whole, so any optimizer
works, and its state is saved under the same names as in every other layout.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from trueloop.state import Run

BUCKET_BYTES = 1 << 26


def shard_optimizer(run: Run) -> Callable[[Tensor, Tensor], None]:
    """Leave the optimizer this process's share of the weights, and return its step with the exchange added."""
    step_own_share = run.step_optimizer
    if run.processes == 1:
        return step_own_share
    groups = run.optimizer.param_groups
    shares = divide([weight for group in groups for weight in group["params"] if weight.requires_grad], run.processes)
    mine = set(shares[run.rank])
    for group in groups:
        group["params"] = [weight for weight in group["params"] if weight in mine]

    @torch.no_grad()
    def step(divisor: Tensor, applied: Tensor) -> None:
        step_own_share(divisor, applied)
        for owner, share in enumerate(shares):
            if share:
                dist._broadcast_coalesced(dist.group.WORLD, share, BUCKET_BYTES, owner)  # type: ignore[arg-type]

    return step


def divide(parameters: list[Tensor], processes: int) -> list[list[Tensor]]:
    """Shares of about equal size: the largest parameter first, each to whoever has least."""
    shares: list[list[Tensor]] = [[] for _ in range(processes)]
    sizes = [0] * processes
    for parameter in sorted(parameters, key=Tensor.numel, reverse=True):
        owner = sizes.index(min(sizes))
        shares[owner].append(parameter)
        sizes[owner] += parameter.numel()
    return shares
