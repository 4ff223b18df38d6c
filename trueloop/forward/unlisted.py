"""What training changes in a model, and `state_dict` does not list: other buffers, plain attributes, and switches."""

import random
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from trueloop.base.tensors import cloned, same_bits
from trueloop.loading.generators import GENERATORS
from trueloop.processes import CPU, here

UNLISTED = "trueloop.unlisted"  # its key in a set of weights
TORCHS_OWN = vars(nn.Module()).keys()
PLAIN = (bool, int, float, complex, str, bytes, type(None))


class Unlisted:
    """Only what differs from the model that build_model made, so that an edit there is not overruled."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.first = on_host(values_of(model))
        self.first_switches = switches_of(model)

    def changed(self) -> dict[str, Any]:
        values = values_of(self.model).items()
        return on_host({key: now for key, now in values if key not in self.first or not same(self.first[key], now)})

    def reset(self) -> None:
        put_unlisted(self.model, {key: self.first[key] for key in self.changed().keys() & self.first.keys()})

    def begin(self) -> None:
        """Just before the loop, since the script may have set switches of its own."""
        self.first_switches = switches_of(self.model)

    def state_dict(self) -> dict[str, Any]:
        switches = {key: on for key, on in switches_of(self.model).items() if on != self.first_switches.get(key)}
        return {"values": self.changed(), "switches": switches}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        put_unlisted(self.model, saved["values"])
        for key, (owner, name) in places_of_switches(self.model).items():
            if key in saved["switches"]:
                setattr(owner, name, saved["switches"][key])


def places_of_switches(model: nn.Module) -> dict[str, tuple[Any, str]]:
    """Which weights train, and which modules are in training mode."""
    weights = {f"{name}.requires_grad": (weight, "requires_grad") for name, weight in model.named_parameters()}
    return weights | {f"{name}.training": (module, "training") for name, module in model.named_modules()}


def switches_of(model: nn.Module) -> dict[str, bool]:
    return {key: getattr(*place) for key, place in places_of_switches(model).items()}


def values_of(model: nn.Module) -> dict[str, Any]:
    """By the module's name and their own, as data."""
    found = {}
    for path, module in model.named_modules():
        own = {name: value for name, value in vars(module).items() if name not in TORCHS_OWN and "fsdp" not in name}
        own |= {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}
        for name, value in own.items():
            data = as_data(value)
            if all(map(is_data, tree_flatten(data)[0])):
                found[f"{path}.{name}"] = data
    return found


def is_data(leaf: Any) -> bool:
    """A tensor with a gradient belongs to one pass, or is a weight."""
    is_plain_tensor = type(leaf) is Tensor and leaf.layout == torch.strided and not (leaf.requires_grad or leaf.is_meta)
    return is_plain_tensor or type(leaf) in PLAIN


def as_data(value: Any) -> Any:
    """In types that torch loads without running code."""
    if is_generator(value):
        return tree_map_only(np.ndarray, np.ndarray.tolist, generator_state(value))
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fib":
        return torch.tensor(np.ascontiguousarray(value).reshape(value.shape))
    if type(value) is deque:
        return list(value)
    is_library_container = isinstance(value, dict | tuple) and type(value) not in (dict, tuple)
    return NotImplemented if is_library_container else value


def as_the_model_has_it(data: Any, live: Any) -> Any:
    if is_generator(live):
        set_generator_state(live, data)
        return live
    if isinstance(live, np.ndarray | np.generic) and torch.is_tensor(data):
        return data.cpu().numpy().copy()[()]
    device = live.device if torch.is_tensor(live) else here.device
    data = tree_map_only(Tensor, lambda tensor: tensor.to(device, copy=True), data)
    return deque(data, live.maxlen) if type(live) is deque else data


def is_generator(value: Any) -> bool:
    """SystemRandom, a subclass of Python's, has no state."""
    return isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom)


def generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state.cpu() if torch.is_tensor(state) else state)


def put_unlisted(model: nn.Module, values: dict[str, Any]) -> None:
    modules = dict(model.named_modules()) if values else {}
    for key, data in values.items():
        path, _, name = key.rpartition(".")
        if path in modules and name not in TORCHS_OWN and not hasattr(nn.Module, name):
            setattr(modules[path], name, as_the_model_has_it(data, getattr(modules[path], name, None)))


def on_host(values: dict[str, Any]) -> dict[str, Any]:
    """Copies."""
    return tree_map_only(Tensor, lambda tensor: cloned(tensor).to(CPU), values)


def same(one: Any, other: Any) -> bool:
    (ones, outline), (others, other_outline) = tree_flatten(one), tree_flatten(other)
    return outline == other_outline and all(map(same_leaf, ones, others))


def same_leaf(one: Any, other: Any) -> bool:
    if torch.is_tensor(one) and torch.is_tensor(other):
        return same_bits(one, other)
    return type(one) is type(other) and repr(one) == repr(other)  # by which NaN equals NaN
