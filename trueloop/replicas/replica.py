"""One process's copy of the model, as an algorithm sees it: flat weights, saved state and counted messages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trueloop.base.tensors import as_vector, cut_like, fill_from
from trueloop.processes import here, wire


@dataclass(eq=False)
class Replica:
    model: nn.Module
    parameters: list  # the trainable ones
    optimizer: Any  # `start` may put another here
    rate: Callable[[int], float]  # the learning rate of the update that follows so many updates
    cfg: Any  # with the algorithm's own options
    total_steps: int

    def __post_init__(self) -> None:
        self.rank, self.processes = here.rank, here.processes
        self.step = 0  # updates done
        self.state: dict[str, Any] = {}  # the algorithm's own; it is checkpointed
        self.bytes_sent = 0

    def weights(self) -> Tensor:
        """The trainable weights as one vector. Always a copy, so it can serve as an anchor."""
        return flatten(self.parameters)

    def set_weights(self, vector: Tensor) -> None:
        fill_from(vector, self.parameters)

    def mean(self, tensor: Tensor, among: Sequence[int] | None = None) -> Tensor:
        """The mean over all processes, or over the ranks `among`, which include this one."""
        ranks = sorted(range(self.processes) if among is None else among)
        if len(ranks) == 1 or not tensor.numel():
            return tensor.clone()
        self.bytes_sent += tensor.nbytes
        return (sum_over_all(tensor) if len(ranks) == self.processes else sum_among(tensor, ranks)).div_(len(ranks))

    def gather(self, tensor: Tensor) -> Tensor:
        """Every process's tensor, stacked by rank. All must give the same shape."""
        if self.processes == 1:
            return tensor[None].clone()
        self.bytes_sent += tensor.nbytes
        message = sendable(tensor)
        messages = message.new_empty(self.processes, *message.shape)
        dist.all_gather(list(messages), message)
        return messages.to(tensor.device)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """A new vector, of at least single precision."""
    vector = as_vector(tensors)
    return vector.to(torch.promote_types(vector.dtype, torch.float32))


unflatten = cut_like


def sendable(tensor: Tensor) -> Tensor:
    """A copy to send."""
    return tensor.detach().to(wire(), copy=True).contiguous()


def sum_over_all(tensor: Tensor) -> Tensor:
    message = sendable(tensor)
    dist.all_reduce(message)
    return message.to(tensor.device)


def from_first(tensor: Tensor) -> Tensor:
    """Process 0's tensor."""
    message = sendable(tensor)
    dist.broadcast(message, 0)
    return message.to(tensor.device)


def sum_among(tensor: Tensor, ranks: list[int]) -> Tensor:
    """An all-reduce from direct messages, since a process group for every possible island would never end.

    Each member adds up one slice and hands it to the others, which costs the link what a ring does.
    """
    message, me = sendable(tensor), dist.get_rank()
    slices = dict(zip(ranks, message.view(-1).tensor_split(len(ranks)), strict=True))
    theirs = {rank: piece for rank, piece in slices.items() if rank != me}
    received = {rank: torch.empty_like(slices[me]) for rank in theirs}
    exchange(send=theirs, receive=received)
    slices[me] += sum(received.values())
    exchange(send=dict.fromkeys(theirs, slices[me]), receive=theirs)
    return message.to(tensor.device)


def exchange(send: dict[int, Tensor], receive: dict[int, Tensor]) -> None:
    messages = [dist.P2POp(dist.isend, tensor, rank) for rank, tensor in send.items()]
    messages += [dist.P2POp(dist.irecv, tensor, rank) for rank, tensor in receive.items()]
    for request in dist.batch_isend_irecv(messages):
        request.wait()
