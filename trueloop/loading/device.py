"""Moving a batch to the device, without making the host wait."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import torch
from accelerate.utils import honor_type, send_to_device
from torch import Tensor

from trueloop.base.tensors import is_dense
from trueloop.processes import here


def to_device(batch: Any) -> Any:
    if here.on_cpu:
        return batch
    if not has_float64(here.device):  # default_collate makes it of Python's floats
        batch = changed(batch, lambda item: item.float() if getattr(item, "dtype", None) == torch.float64 else item)
    backend = torch.get_device_module(here.device)
    if not hasattr(backend, "Stream"):  # as on Apple's GPU, where a copy that does not block may read freed memory
        return changed(batch, lambda item: item.to(here.device))
    # From pinned memory and on a stream of its own, the copy overlaps the work that the GPU is still doing.
    training, copying = backend.current_stream(), copy_stream(here.device)

    def move(item: Any) -> Any:
        if not can_be_recorded(item):  # so on the stream that will read it
            return send_to_device(item, here.device, non_blocking=True)
        with backend.stream(copying):
            item = send_to_device(item, here.device, non_blocking=True)
        for leaf in leaves(item):
            if is_plain(leaf) and not leaf.is_cpu:
                leaf.record_stream(training)  # or the next copy could get its memory while training still reads it
        return item

    moved = changed(pinned(batch), move)
    training.wait_stream(copying)
    return moved


def is_plain(item: Any) -> bool:
    return is_dense(item) and not item.is_nested


def can_be_recorded(item: Any) -> bool:
    """Whether record_stream reaches all of its memory. A sparse or jagged tensor, or an object, may hide some."""
    return all(is_plain(leaf) or isinstance(leaf, str | int | float | None) for leaf in leaves(item))


def pinned(batch: Any) -> Any:
    def pin(item: Any) -> Any:
        if not (is_plain(item) and item.is_cpu):
            return item
        return (item.contiguous() if 0 in item.stride() else item).pin_memory()  # it fails on an expanded tensor

    return changed(batch, pin)


@cache
def copy_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream()


@cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):  # as on Apple's GPU
        return False
    return True


def changed(batch: Any, change: Callable[[Any], Any]) -> Any:
    """New containers, with change(item) for each tensor, and for each other object that can move itself with `to`."""
    if isinstance(batch, Mapping):
        new = copy.copy(batch) if isinstance(batch, MutableMapping) else {}  # a tokenizer's output has more than items
        new.update({name: changed(item, change) for name, item in batch.items()})
        return new
    if hasattr(batch, "to"):
        return change(batch)
    if isinstance(batch, list | tuple):
        return honor_type(batch, (changed(item, change) for item in batch))
    if is_dataclass(batch):
        batch = copy.copy(batch)
        for field in fields(batch):
            object.__setattr__(batch, field.name, changed(getattr(batch, field.name), change))  # it may be frozen
    return batch


def leaves(batch: Any) -> Iterator[Any]:
    """All that a batch holds, with the names and sizes of its containers."""
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, list | tuple):
        yield len(batch)
        for item in batch:
            yield from leaves(item)
    elif isinstance(batch, Mapping):
        yield from leaves(list(batch.items()))
    elif hasattr(batch, "__dict__") and (is_dataclass(batch) or hasattr(batch, "to")):
        yield from leaves(vars(batch))
    elif is_dataclass(batch):
        yield from leaves([getattr(batch, field.name) for field in fields(batch)])
    else:
        yield batch
