"""What the processes must know of each other in an update: the loss, the count and the gradient's norm."""

import torch
import torch.distributed as dist
from torch import Tensor

from trueloop.messages import require
from trueloop.processes import gather
from trueloop.state import Run, Totals
from trueloop.tensors import local

INFINITY = torch.tensor(torch.inf, device="cpu")


class Undivided:
    """A loss that `accelerator.backward` cannot divide by the number of passes. Multiplying it first costs more."""

    def __init__(self, loss: Tensor) -> None:
        self.loss = loss

    def __truediv__(self, passes: int) -> Tensor:
        return self.loss


def all_reduce_totals(run: Run, totals: Totals) -> tuple[Tensor, Tensor | float, Tensor]:
    """The whole batch's loss and count, and the norm of the gradient as it stands. All processes then decide alike."""
    if run.back_off:
        run.back_off.exchange_gradients()
    run.model_state.check_frozen()
    loss, count = totals["loss"]
    norm = gradient_norm(run)
    if run.averaged_over == 1:
        return loss.detach(), count, norm
    if not isinstance(count, Tensor):
        count = norm.new_full((), count, dtype=torch.float64)  # filled, since a copy from the host would wait
    if run.sharded:
        used = tuple(parameter.grad is None for parameter in run.parameters)
        same = len(set(gather(run, used))) == 1
        require(same, "under FSDP, all processes must use the same weights; use --parallel zero")
    run.model_state.share_buffers()
    square = norm.double().square() * (run.sharded or run.rank == 0)  # under DDP, each has the whole gradient
    message = torch.stack([loss.detach().double(), count.double(), square])
    dist.all_reduce(message)
    return message[0], message[1], message[2].sqrt()


def are_finite(loss: Tensor, norm: Tensor) -> Tensor:
    """In two kernels, where isfinite takes four for each."""
    return torch.hypot(loss, norm) < INFINITY


def gradient_norm(run: Run) -> Tensor:
    """Of this process's gradients, or of its shards of them."""
    gradients = [local(weight.grad) for weight in run.model_state.parameters if weight.grad is not None]
    dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
    if not dense:
        return torch.zeros((), device=run.device)
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))
    return norm if norm.element_size() >= 4 else norm.float()
