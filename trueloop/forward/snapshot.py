"""Putting back whatever a probe, a preview or a check changes in a model.

It notes all that the modules hold, without asking what it is for. Frozen weights and other large tensors may be too
many to copy. They are watched, and each is copied just before something first writes into it.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trueloop.base import mapped
from trueloop.base.tensors import cloned, is_dense, is_sharded, local, same_bits, sums_of_bits
from trueloop.base.unpickling import is_users_class
from trueloop.forward.rollback import LARGE, with_extra_state
from trueloop.forward.unlisted import generator_state, is_generator, set_generator_state
from trueloop.messages import require
from trueloop.processes import here
from trueloop.settings import Settings

MOST_ITEMS = 4096  # a longer container is data, which is not looked into
is_users = cache(is_users_class)


@dataclass
class Held:
    """A tensor as it was."""

    tensor: Any
    data: Tensor  # its memory, which `tensor.data = ...` would replace
    requires_grad: bool
    grad: Tensor | None
    values: Any = None  # a copy; None while it is only watched

    def copy(self) -> None:
        if is_sharded(self.data) and here.on_cpu:
            self.values = mapped.room_for_shard(self.data).copy_(self.data)
        else:
            self.values = self.data.clone()

    def restore(self) -> bool:
        """Returns whether it was seen to have changed."""
        tensor = self.tensor
        has_moved = is_plain(self.data) and place_of(tensor) != place_of(self.data)
        if has_moved:
            tensor.data = self.data
        comparable = is_plain(local(self.data))
        was_written = self.values is not None and not (comparable and same_bits(self.data, self.values))
        if was_written:
            (self.data if is_dense(self.data) else tensor.detach()).copy_(self.values)
        if tensor.is_leaf and (tensor.requires_grad != self.requires_grad or tensor.grad is not self.grad):
            tensor.requires_grad, tensor.grad = self.requires_grad, self.grad
        return has_moved or (was_written and comparable)


class Snapshot:
    def __init__(self, model: nn.Module, *more: Any) -> None:
        self.names = {weight: name for name, weight in [*model.named_parameters(), *model.named_buffers()]}
        self.modes = {module: module.training for module in model.modules()}  # a scripted one's is not in its vars
        self.extra_states = {each: cloned(each.get_extra_state()) for each in with_extra_state(list(self.modes))}
        self.held: list[Held] = []
        self.undo: list[tuple[Callable, Any]] = []  # for all else: how to put a value back, and the value
        self.watched: dict[int, list[Held]] = {}  # by their memory
        waiting, seen = [model, *self.names, *more], set()
        for value in waiting:
            if id(value) not in seen:
                seen.add(id(value))
                waiting += self.note(value)
        unseen = [held for group in self.watched.values() for held in group if is_plain(local(held.data))]
        self.sums = list(zip(unseen, sums_of_bits(held.data for held in unseen), strict=True))

    def note(self, value: Any) -> list[Any]:
        """Returns what the value holds in turn."""
        if isinstance(value, Tensor):
            self.note_tensor(value)
        elif is_generator(value):
            self.undo.append((partial(set_generator_state, value), generator_state(value)))
        elif isinstance(value, np.ndarray) and value.size <= LARGE and value.flags.writeable:
            self.undo.append((partial(np.copyto, value), value.copy()))
        elif type(value) is tuple or isinstance(value, dict | list | set | deque):
            items = list(value.values() if isinstance(value, dict) else value)
            if not isinstance(value, tuple):
                self.undo.append((partial(refill, value), dict(value.items()) if isinstance(value, dict) else items))
            return items if len(items) <= MOST_ITEMS else []
        elif isinstance(value, type) and is_users(value):
            self.undo.append((partial(set_class_variables, value), class_variables(value)))
            return [*class_variables(value).values(), *value.__bases__]
        elif is_looked_into(value):
            return [vars(value)]
        return []

    def note_tensor(self, tensor: Tensor) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return
        held = Held(tensor, tensor.data, tensor.requires_grad, tensor.grad if tensor.is_leaf else None)
        self.held.append(held)
        is_weight = isinstance(tensor, nn.Parameter)
        if is_dense(tensor) and (not tensor.requires_grad if is_weight else tensor.numel() > LARGE):
            self.watched.setdefault(memory_of(tensor), []).append(held)
        elif tensor.grad_fn is None:  # or it belongs to an earlier pass
            held.copy()

    def before_write(self, tensor: Tensor) -> None:
        for held in self.watched.pop(memory_of(tensor), ()):
            held.copy()

    def restore(self) -> bool:
        """Returns whether a tensor had changed, or another had been put in its place."""
        for module, training in self.modes.items():
            module.training = training
        with torch.no_grad():
            for module, state in self.extra_states.items():
                module.set_extra_state(cloned(state))
            changes = [put_back(before) is True for put_back, before in self.undo]
            changes += [held.restore() for held in self.held]
        return any(changes)

    def require_no_unseen_write(self) -> None:
        """Such as by NumPy, or by a compiled kernel."""
        for (held, before), now in zip(self.sums, sums_of_bits(held.data for held, _ in self.sums), strict=True):
            name = self.names.get(held.tensor, "a tensor of the model")
            require(before == now, f"a probe changed {name} past torch's sight; change it only `if self.training`")


@contextmanager
def kept(model: nn.Module, *more: Any) -> Iterator[Snapshot]:
    """Afterwards the model, and any more containers, are as they were."""
    snapshot = Snapshot(model, *more)
    try:
        with Writes(snapshot) if snapshot.watched else nullcontext():
            yield snapshot
    finally:
        snapshot.restore()
    snapshot.require_no_unseen_write()


class Writes(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self.snapshot = snapshot

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or torch.compile would give up on whatever runs meanwhile

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        for place, name in written_by(operator):
            for target in tree_leaves(args[place] if place < len(args) else (kwargs or {}).get(name)):
                if is_dense(target) and memory_of(target) in self.snapshot.watched:
                    if operator is torch.ops.aten.copy_.default and changes_nothing(target, args[1]):
                        return target  # as when a state_dict is loaded
                    self.snapshot.before_write(target)
        return operator(*args, **kwargs or {})


@cache
def written_by(operator: Any) -> list[tuple[int, str]]:
    arguments = operator._schema.arguments if isinstance(operator, torch._ops.OpOverload) else []
    return [(place, each.name) for place, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write]


def changes_nothing(target: Tensor, source: Any) -> bool:
    comparable = is_plain(local(target)) and is_plain(local(source))
    return comparable and same_bits(local(target), local(source).to(target.dtype))


def is_looked_into(value: Any) -> bool:
    """A lazy module changes for good at its first call, and the settings are no part of a model."""
    if isinstance(value, nn.modules.lazy.LazyModuleMixin) and value.has_uninitialized_params():  # type: ignore[misc]
        return False
    kind: type = type(value)
    is_own = is_users(kind) and hasattr(value, "__dict__") and not isinstance(value, Settings)
    return is_own or isinstance(value, nn.Module)


def refill(container: Any, before: Any) -> bool:
    """Returns whether a tensor in it had been replaced."""
    is_dict = isinstance(container, dict)
    if same_objects(container, before) and (not is_dict or same_objects(container.values(), before.values())):
        return False
    replaced = is_dict and any(torch.is_tensor(old) and container.get(key) is not old for key, old in before.items())
    container.clear()
    fill = container.update if isinstance(container, dict | set) else container.extend
    fill(before)
    return replaced


def class_variables(kind: type) -> dict[str, Any]:
    return {name: value for name, value in vars(kind).items() if not name.startswith("__")}


def set_class_variables(kind: type, before: dict[str, Any]) -> None:
    now = class_variables(kind)
    for name in now.keys() - before.keys():
        delattr(kind, name)
    for name, value in before.items():
        if name not in now or now[name] is not value:
            setattr(kind, name, value)


def same_objects(ones: Any, others: Any) -> bool:
    return len(ones) == len(others) and all(map(is_, ones, others))


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and is_dense(value) and not value.is_quantized


def memory_of(tensor: Tensor) -> int:
    return local(tensor).untyped_storage()._cdata


def place_of(tensor: Tensor) -> tuple:
    return memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
