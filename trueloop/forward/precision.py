"""The type for autocast, fp16's loss scale, and weights that come in 16 bits."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from trueloop.base.tensors import is_continuous
from trueloop.processes import here
from trueloop.rules.training import TrainingRules
from trueloop.settings import Settings

TYPES = {"no": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def widen(model: nn.Module, cfg: Settings) -> torch.dtype | None:
    """Small updates are lost in 16 bits, so such weights get 32, and autocast keeps their arithmetic as it was.

    Returns the type for autocast.
    """
    narrow = [weight for weight in model.parameters() if weight.requires_grad and weight.dtype in TYPES.values()]
    if not narrow or not TrainingRules.of(cfg).narrow_weights_widen:
        return TYPES[cfg.mixed_precision]
    kind = narrow[0].dtype
    owners = [module for module in model.modules() if any(p.requires_grad for p in module.parameters(recurse=False))]
    for tensor in [*narrow, *(buffer for module in owners for buffer in module.buffers(recurse=False))]:
        if is_continuous(tensor) and tensor.dtype in TYPES.values():
            tensor.data = tensor.data.float()
    return TYPES[cfg.mixed_precision] or kind


class Scaler(torch.amp.GradScaler):
    """It unscales the model's gradients, whichever optimizers hold them, and as often as an update takes them."""

    def __init__(self, batch_size: int) -> None:
        super().__init__(here.device.type, 2.0 ** (16 - batch_size.bit_length()))  # 2**16 is usual, but for a mean
        self.holders: list[Any] = []  # GradScaler tells optimizers apart by their addresses

    def unscale(self, weights: list[nn.Parameter]) -> None:
        self.holders.append(SimpleNamespace(param_groups=[{"params": weights}]))
        self.unscale_(self.holders[-1])

    def end_update(self) -> None:
        if self.holders:
            self.update()
        self.holders.clear()
