"""This process's place among those of the run, and what they tell each other."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CPU = torch.device("cpu")
BUCKET_BYTES = 1 << 26


@dataclass
class Here:
    """`launch` fills it in, as torch.distributed does its own state."""

    rank: int = 0
    processes: int = 1
    device: torch.device = CPU
    on_cpu: bool = True
    hosts: Any = None  # the gloo group that carries `gather`; None for a lone process
    writers: Any = None  # another, for the threads that write checkpoints
    timeout: timedelta | None = None  # for every process group; torch gives a new one its own default
    cleanup: ExitStack = field(default_factory=ExitStack)  # unwound when the run ends
    started: float = field(default_factory=time.monotonic)


here = Here()


def gather(value: Any = None) -> list[Any]:
    """Every process's value, by rank. Nobody passes until all have arrived."""
    values = [value] * here.processes
    if here.hosts:
        dist.all_gather_object(values, value, group=here.hosts)
    return values


def broadcast(tensors: list[Tensor], source: int = 0) -> None:
    """In place, and in a few large messages."""
    if tensors and here.hosts:
        with torch.no_grad():
            dist._broadcast_coalesced(dist.group.WORLD, tensors, BUCKET_BYTES, source)  # type: ignore[arg-type]


def wire() -> torch.device:
    """Where a message must lie. Processes that share a GPU talk over gloo, which wants host memory."""
    return CPU if dist.get_backend() == "gloo" else here.device


def share_out(sizes: dict[Any, int]) -> dict[Any, int]:
    """An owner for each thing, so that all own about as much: the largest first, each to whoever has least."""
    owners, loads = {}, [0] * here.processes
    for thing in sorted(sizes, key=sizes.__getitem__, reverse=True):
        owners[thing] = loads.index(min(loads))
        loads[owners[thing]] += sizes[thing]
    return owners
