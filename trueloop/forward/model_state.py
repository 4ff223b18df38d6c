"""The one record of a model's state: weights, buffers, extra state, attributes and modes, in whatever wrappers.

`Snapshot` puts all of it back after a probe, `Rollback` the buffers after a skipped update, and `Unlisted` has what
`state_dict` leaves out.
"""

from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor, nn

from trueloop.base.tensors import Shared, is_sharded, sharded_like, sums_of_bits
from trueloop.forward.rollback import Rollback
from trueloop.forward.unlisted import UNLISTED, Unlisted, put_unlisted
from trueloop.messages import require
from trueloop.processes import here
from trueloop.settings import Settings


class Slot(NamedTuple):
    """Where a tensor lives. A module may put a new buffer there at any time."""

    module: nn.Module
    name: str

    def get(self) -> Tensor:
        return getattr(self.module, self.name)


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """By the keys of `state_dict`, from which wrappers drop their own names. Extra state has no slot."""
    homes = {}
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            homes[id(tensor)] = Slot(module, name)
    return {key: homes[id(value)] for key, value in model.state_dict(keep_vars=True).items() if id(value) in homes}


def frozen_names(model: nn.Module) -> set[str]:
    state = model.state_dict(keep_vars=True)
    return {name for name, value in state.items() if isinstance(value, nn.Parameter) and not value.requires_grad}


class ModelState:
    def __init__(self, model: nn.Module, task: Any, cfg: Settings) -> None:
        self.model = model
        self.slots = slots_of(model)
        self.buffers = {key: slot for key, slot in self.slots.items() if not isinstance(slot.get(), nn.Parameter)}
        self.weight_names = self.slots.keys() - self.buffers.keys()
        self.modules = list(model.modules())
        self.rollback = Rollback(self.modules)
        self.unlisted = Unlisted(model)
        saves_frozen = getattr(task, "SAVE_FROZEN", True)
        self.unsaved = set() if (saves_frozen(cfg) if callable(saves_frozen) else saves_frozen) else frozen_names(model)
        self.was_trainable = [weight.requires_grad for weight in model.parameters()]
        self.stays_frozen = bool(here.processes > 1 or cfg.strategy or self.unsaved)
        self.outline: list[int] = []
        self.unsaved_sums: list[int] | None = None

    @cached_property
    def weights(self) -> list[nn.Parameter]:
        """First read after `accelerator.prepare`, in which FSDP replaces them."""
        return list(self.model.parameters())

    @cached_property
    def trainable(self) -> list[nn.Parameter]:
        """At the start. DDP, FSDP and the strategies exchange only these."""
        return [weight for weight, was in zip(self.weights, self.was_trainable, strict=True) if was]

    def to_save(self) -> dict[str, Any]:
        return self.without_unsaved(self.model.state_dict())

    def without_unsaved(self, state: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in state.items() if name not in self.unsaved}

    def with_unsaved(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A whole state_dict, with the versions of the modules."""
        whole = self.model.state_dict()
        whole.update(saved)
        return whole

    def by_kind(self, values: dict[str, Any]) -> dict[str, Any]:
        """Those of the weights are alike on all processes, and the rest may differ."""
        weights = Shared({name: value for name, value in values.items() if name in self.weight_names})
        return {"weights": weights, "buffers": {name: value for name, value in values.items() if name not in weights}}

    def require_same_outline(self) -> None:
        """A checkpoint must fit the model that build_model makes, and the optimizer must hold all that is used."""
        outline = [id(weight) for module in self.modules for weight in module._parameters.values()]
        outline += [len(module._modules) for module in self.modules]
        outline += [buffer is None for module in self.modules for buffer in module._buffers.values()]
        if outline != self.outline:  # only then is the slow look needed
            self.outline = outline
            changed = sorted(slots_of(self.model).keys() ^ self.slots.keys())
            known = set(self.weights)
            changed += [name for name, weight in self.model.named_parameters() if weight not in known]
            require(
                not changed,
                f"{', '.join(changed[:3])} came or went in mid-run, which no resume could repeat; make all weights "
                "and buffers in build_model (to prune, prune.identity there), and change their values in place",
            )
        if self.stays_frozen and len(self.trainable) < len(self.weights):
            require(
                all(was or weight.grad is None for weight, was in zip(self.weights, self.was_trainable, strict=True)),
                "a weight that build_model froze was unfrozen later; leave it trainable there, and freeze it in "
                "run_batch for as long as it should wait",
            )

    def require_unsaved_unchanged(self) -> None:
        """Since the first call."""
        names = sorted(self.unsaved)
        sums = sums_of_bits(self.slots[name].get() for name in names)
        self.unsaved_sums = self.unsaved_sums or sums
        for name, before, now in zip(names, self.unsaved_sums, sums, strict=True):
            require(before == now, f"the frozen weight {name} has changed, and would be lost; drop SAVE_FROZEN = False")


def load(model: nn.Module, weights: dict[str, Any]) -> None:
    """Some of a model's state, with the versions of its modules that `state_dict` attaches."""
    if not weights:
        return
    state = model.state_dict()
    for name, value in weights.items():
        if is_sharded(state.get(name)):
            state[name].copy_(sharded_like(state[name], value))  # at once, which spares a copy of all shards
        elif name != UNLISTED:
            state[name] = value
    model.load_state_dict(state)
    put_unlisted(model, weights.get(UNLISTED, {}))
