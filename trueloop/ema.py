"""The moving average of the weights."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm

from trueloop.model import cloned
from trueloop.state import Run
from trueloop.tensors import full_tensor, local

POWER_ITERATIONS = 50


class Average(dict[str, Tensor]):
    """By the keys of `state_dict`, in 32 bits or more. Counters and extra state are not averaged, but the model's."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.updates = torch.zeros((), dtype=torch.int64, device=run.device)
        for name, slot in run.model_state.slots.items() if run.cfg.ema_decay else ():
            tensor = slot.get().detach()
            continuous = tensor.is_floating_point() or tensor.is_complex()
            if continuous and tensor.layout == torch.strided and name not in run.model_state.unsaved:
                self[name] = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)

    @torch.no_grad()
    def move_toward_model(self, share: Tensor) -> None:
        slots = self.run.model_state.slots
        averages = [local(average) for average in self.values()]
        current = [local(slots[name].get()).to(average.dtype) for name, average in self.items()]
        shares = {dtype: share.to(dtype) for dtype in {average.dtype for average in averages}}
        torch._foreach_lerp_(averages, current, [shares[average.dtype] for average in averages])

    def load(self, saved: dict[str, Tensor], updates: int) -> None:
        self.updates.fill_(updates)
        for name, average in self.items():
            average.copy_(saved[name])

    def as_weights(self) -> dict[str, Any]:
        """A whole state_dict."""
        weights = {name: cloned(value) for name, value in self.run.model_state.to_save().items() if name not in self}
        return weights | self | self.singular_vectors()

    def singular_vectors(self) -> dict[str, Tensor]:
        """Those of `spectral_norm`, found anew: the mean of vectors that flip and turn belongs to no matrix."""
        names = {slot: name for name, slot in self.run.model_state.slots.items() if name in self}
        keys = {(slot.module, slot.name): name for slot, name in names.items()}
        found: dict[str, Tensor] = {}
        for dim, *places in spectral_norms(self.run.model):
            if all(place in keys for place in places):
                weight, left, right = (keys[place] for place in places)
                matrix = full_tensor(self[weight]).movedim(dim, 0).flatten(1)
                v = getattr(*places[2]).to(matrix)
                for _ in range(POWER_ITERATIONS):
                    u = F.normalize(matrix @ v, dim=0)
                    v = F.normalize(matrix.mH @ u, dim=0)
                found |= {left: u, right: v}
        return found


def spectral_norms(model: nn.Module) -> list[tuple]:
    """The dimension, and (module, name) of the weight, of u and of v, in both of torch's versions."""
    found: list[tuple] = []
    for module in model.modules():
        if isinstance(module, nn.utils.parametrize.ParametrizationList) and hasattr(module[0], "_u"):
            found.append((module[0].dim, (module, "original"), (module[0], "_u"), (module[0], "_v")))
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                found.append((hook.dim, *((module, f"{hook.name}_{end}") for end in ("orig", "u", "v"))))
    return found
