"""Tokens cut into the rows of a language model."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

IGNORED = -100  # a target that carries no loss


@dataclass
class Windows:
    """Each token after the first is a target exactly once."""

    text: np.ndarray
    context: int
    shift: bool = False  # move all windows in each epoch, so that no cut falls in the same place twice
    offset: int = 0

    def __len__(self) -> int:
        return math.ceil((len(self.text) - 1) / self.context)

    def for_epoch(self, seed: int, epoch: int) -> "Windows":
        if not self.shift:
            return self
        return replace(self, offset=int(np.random.default_rng([seed, epoch, 1]).integers(self.context)))

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        last = len(self.text) - 1
        places = np.array(rows)[:, None] * self.context + np.arange(self.context)
        real = places < last  # the last row is padded
        places = np.where(real, (places + self.offset) % last, last)  # what an offset skips comes last
        inputs = self.text.take(places).astype(np.int64)
        targets = self.text.take(places + 1, mode="clip").astype(np.int64)
        return torch.from_numpy(inputs), torch.from_numpy(np.where(real, targets, IGNORED))
