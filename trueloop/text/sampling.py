"""Text from a language model that maps (rows, length) tokens to logits."""

from typing import Any

import torch
from torch import nn

from trueloop.messages import printable


def sample(model: nn.Module, cfg: Any, meta: dict) -> str:
    """The prompt of --predict, and what the model writes after it."""
    device = next(model.parameters()).device
    tokens = list((cfg.predict or "\n").encode())
    for _ in range(160):
        logits = model(torch.tensor([tokens[-cfg.context :]], device=device))[0, -1]
        tokens.append(int((logits.float().nan_to_num() / 0.8).softmax(-1).multinomial(1)))
    return printable(bytes(tokens).decode(errors="replace"))
