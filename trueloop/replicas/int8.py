"""A mean over the processes with a byte for each number on the wire, and sums in full precision.

An all-reduce would add in 8 bits. Instead each process averages one slice and hands it to the others,
which costs the link what a ring does.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from trueloop.replicas.replica import Replica, exchange, sendable

BLOCK = 256  # numbers that share a scale


def mean(replica: Replica, vector: Tensor) -> Tensor:
    if replica.processes == 1:
        return vector.clone()
    padded = F.pad(vector.float(), (0, -len(vector) % (BLOCK * replica.processes)))
    slices = sendable(encode(padded.view(replica.processes, -1, BLOCK)))
    replica.bytes_sent += slices.nbytes
    own = encode(decode(swap(slices, replica.rank)).mean(dim=0))
    means = swap(own.expand_as(slices), replica.rank)  # its owner too goes on with the rounded slice
    return decode(means).flatten()[: len(vector)].to(vector)


def swap(slices: Tensor, me: int) -> Tensor:
    """Send slice r to process r, and return what each process sent here."""
    received, others = slices.contiguous().clone(), [rank for rank in range(len(slices)) if rank != me]
    exchange(send={rank: slices[rank] for rank in others}, receive={rank: received[rank] for rank in others})
    return received


def encode(blocks: Tensor) -> Tensor:
    """Each block as multiples of a step, followed by the four bytes of that step."""
    steps = (blocks.abs().amax(dim=-1, keepdim=True) / 127).clamp(min=torch.finfo().tiny)
    return torch.cat([(blocks / steps).round().to(torch.int8), steps.view(torch.int8)], dim=-1)


def decode(blocks: Tensor) -> Tensor:
    return blocks[..., :BLOCK] * blocks[..., BLOCK:].contiguous().view(torch.float32)
