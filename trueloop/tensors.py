"""Tensors that FSDP may have cut into shards."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor would slow every start


def local(tensor: Any) -> Tensor:
    """This process's shard under FSDP, and otherwise the tensor itself."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def full_tensor(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def sharded_like(target: Any, tensor: Any) -> Any:
    if is_sharded(target) and not is_sharded(tensor):
        return dist.tensor.distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
    return tensor
