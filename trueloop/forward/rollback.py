"""Taking back what an update's forward passes did to the buffers. It is decided on the device, as the skip is."""

from typing import Any

import torch
from torch import Tensor, nn

from trueloop.base.tensors import as_vector, by_type, cloned, cut_like, fill_from, is_dense
from trueloop.processes import here

LARGE = 1 << 20  # a buffer of more numbers that no state_dict lists is a table or a cache, and not worth a copy


def with_extra_state(modules: list[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if type(module).get_extra_state is not nn.Module.get_extra_state]


class Rollback:
    def __init__(self, modules: list[nn.Module]) -> None:
        self.with_buffers: list[Any] = [module for module in modules if module._buffers]
        self.with_extra_state = with_extra_state(modules)
        self.forget()

    def forget(self) -> None:
        self.is_remembered = False
        self.held: list[tuple[Any, str, Tensor]] = []  # each buffer, and its place
        self.vectors: list[tuple[list[Tensor], list[torch.Size], Tensor]] = []  # the dense ones of a dtype
        self.extra_states: dict[nn.Module, Any] = {}

    def remember(self) -> None:
        self.forget()
        self.is_remembered = True
        self.extra_states = {module: cloned(module.get_extra_state()) for module in self.with_extra_state}
        for module in self.with_buffers:
            for name, buffer in module._buffers.items():
                if buffer is not None and (is_listed(module, name) or is_small(buffer)):
                    self.held.append((module, name, buffer if is_dense(buffer) else buffer.clone()))
        dense = dict.fromkeys(buffer for _, _, buffer in self.held if is_dense(buffer))
        self.vectors = [(group, [each.shape for each in group], as_vector(group)) for group in by_type(dense)]

    def restore(self) -> None:
        self.restore_if(torch.ones((), dtype=torch.bool, device=here.device))

    def restore_if(self, skipped: Tensor) -> None:
        """Sparse buffers, extra state and buffers that have changed their shape make the host wait."""
        for buffers, shapes, before in self.vectors:
            if shapes == [buffer.shape for buffer in buffers]:
                fill_from(torch.where(skipped, before, as_vector(buffers)), buffers)
            elif skipped:
                like = [torch.empty(shape, device="meta") for shape in shapes]
                for buffer, old in zip(buffers, cut_like(before, like), strict=True):
                    buffer.data = old.clone()
        for module, name, old in self.held:
            new = module._buffers[name]
            if new is not old and is_alike(old, new):
                setattr(module, name, torch.where(skipped, old, new).detach())
            elif new is not old and is_listed(module, name) and skipped:  # a cache that grew stays so
                setattr(module, name, old.clone())
        if self.extra_states and skipped:
            for module, state in self.extra_states.items():
                module.set_extra_state(cloned(state))


def is_listed(module: nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def is_small(buffer: Tensor) -> bool:
    """And plain enough to be written back."""
    is_plain = is_dense(buffer) and buffer.is_contiguous() and buffer.device.type == here.device.type
    return is_plain and buffer.numel() <= LARGE and not buffer.requires_grad


def is_alike(old: Any, new: Any) -> bool:
    return is_dense(old) and is_dense(new) and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
