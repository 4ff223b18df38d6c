"""Make batches from rows of uneven length, and for --predict."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


class TokenRows:
    """Rows of token ids, stored without padding and padded a batch at a time."""

    def __init__(self, rows: Iterable[Sequence[int] | np.ndarray]) -> None:
        arrays = [np.asarray(row, dtype=np.int32) for row in rows]
        self.ids = np.concatenate([np.zeros(0, np.int32), *arrays])
        self.lengths = np.array([len(row) for row in arrays], dtype=np.int64)
        self.starts = self.lengths.cumsum() - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def padded(self, rows: Sequence[int], fill: int) -> Tensor:
        """These rows, filled on the right to the length of the longest among them."""
        lengths, starts = self.lengths[rows, None], self.starts[rows, None]
        places = np.arange(lengths.max())
        ids = self.ids.take(starts + places, mode="clip").astype(np.int64)
        return torch.from_numpy(np.where(places < lengths, ids, fill))

    def batches_by_length(self, size: int) -> Iterable[list[int]]:
        """All row numbers, in batches that need little padding. For prediction, where order is free."""
        order = iter(np.argsort(-self.lengths, kind="stable").tolist())
        return iter(lambda: list(itertools.islice(order, size)), [])


def rows_a_pass(cfg: Any) -> int:
    """The batch size for --predict, which the loop does not cut up."""
    return cfg.micro_batch_size if isinstance(cfg.micro_batch_size, int) else cfg.batch_size
