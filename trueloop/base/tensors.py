"""Tensors that FSDP may have cut into shards, and the one way from a device to the host."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class Shared(dict):
    """A part of a state_dict in which no process has a value of its own: all hold a key alike, or one holds it."""


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor would slow every start


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def is_continuous(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def local(tensor: Any) -> Tensor:
    """This process's shard under FSDP, and otherwise the tensor itself."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def full_tensor(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sharded_like(target: Any, tensor: Any) -> Any:
    if is_sharded(target) and not is_sharded(tensor):
        return dist.tensor.distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
    return tensor


def cloned(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.deepcopy(value)


def by_type(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.dtype].append(tensor)
    return list(groups.values())


def as_vector(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])


def cut_like(vector: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = vector.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]


@torch.no_grad()
def fill_from(vector: Tensor, tensors: list[Tensor]) -> None:
    torch._foreach_copy_(tensors, cut_like(vector, tensors))


def bytes_of(tensor: Tensor) -> Tensor:
    flat = local(tensor).detach().resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)  # a lone number may have any stride


def same_bits(one: Tensor, other: Tensor) -> bool:
    """Unlike torch.equal, true of NaN too, and across devices."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    ours = bytes_of(one)
    return torch.equal(ours, bytes_of(other).to(ours.device))


def sums_of_bits(tensors: Iterable[Tensor]) -> list[int]:
    """A number for each, by which a change is noticed without a copy to the host."""
    raws = map(bytes_of, tensors)
    words = (raw.view(torch.int32) if len(raw) % 4 == raw.storage_offset() % 4 == 0 else raw for raw in raws)
    return to_host([each.sum(dtype=torch.int32) for each in words])


def to_host(values: Iterable[Any]) -> list[Any]:
    """Each tensor as a number or a NumPy array. It waits for the device, once for all scalars of a type."""
    values, scalars = list(values), defaultdict(list)
    for place, value in enumerate(values):
        if type(value) is not int and isinstance(value, Tensor):  # the first test is the quick one
            value = values[place] = full_tensor(value).detach()
            if value.ndim == 0:
                scalars[value.dtype, value.device].append(place)
            else:
                values[place] = value.cpu().to(torch.float32 if value.dtype == torch.bfloat16 else value.dtype).numpy()
    for places in scalars.values():
        for place, number in zip(places, torch.stack([values[place] for place in places]).tolist(), strict=True):
            values[place] = number
    return values
