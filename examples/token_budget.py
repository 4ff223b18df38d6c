"""Batches by a token budget: a loader's `batch_sampler` puts rows of like length together, so little is padding.

    python train.py --task examples/token_budget.py

Each of its batches is one update over all processes. It is drawn once an epoch, from the run's seed, and epochs may
differ in their number of batches. `--by-length false` gives random batches with as many real tokens, to compare with.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

DEFAULTS = {"epochs": 2, "lr": 0.01}
VOCABULARY, WIDTH, PADDING = 32, 64, -100


@dataclass
class Options:
    rows: int = 2000
    max_tokens: int = 1024  # of a batch, with its padding
    by_length: bool = True


class TokenBudget:
    def __init__(self, rows: list[Tensor], max_tokens: int) -> None:
        self.lengths, self.max_tokens = [len(row) for row in rows], max_tokens

    def __iter__(self) -> Iterator[list[int]]:
        shuffled = torch.randperm(len(self.lengths)).tolist()  # so that equally long rows meet anew in each epoch
        batches: list[list[int]] = [[]]
        for row in sorted(shuffled, key=self.lengths.__getitem__):
            if batches[-1] and (len(batches[-1]) + 1) * self.lengths[row] > self.max_tokens:
                batches.append([])
            batches[-1].append(row)
        return (batches[number] for number in torch.randperm(len(batches)).tolist())


def make_rows(count: int, follows: Tensor) -> list[Tensor]:
    """Rows of 4 to 256 tokens, most of them short. The two tokens before decide a token, nine times in ten."""
    tokens = torch.randint(VOCABULARY, (count, 256))
    for place in range(2, 256):
        expected = follows[tokens[:, place - 2], tokens[:, place - 1]]
        tokens[:, place] = torch.where(torch.rand(count) < 0.9, expected, tokens[:, place])
    lengths = (24 * torch.randn(count).exp()).clamp(4, 256).long()
    return [row[:length] for row, length in zip(tokens, lengths, strict=True)]


def pad(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=PADDING)


def load_data(cfg: Any) -> tuple[dict, dict]:
    follows = torch.randint(VOCABULARY, (VOCABULARY, VOCABULARY))
    splits = {"train": make_rows(cfg.rows, follows), "val": make_rows(cfg.rows // 20, follows)}
    loaders: dict[str, DataLoader] = {
        name: DataLoader(rows, batch_sampler=TokenBudget(rows, cfg.max_tokens), collate_fn=pad)  # type: ignore[arg-type]
        for name, rows in splits.items()
    }
    if not cfg.by_length:
        size = max(1, round(cfg.max_tokens * cfg.rows / sum(map(len, splits["train"]))))
        loaders["train"] = DataLoader(splits["train"], size, shuffle=True, collate_fn=pad)  # type: ignore[arg-type]
    return loaders, {}


class Model(nn.Module):
    """A token's features come from it and the two before."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, 8 * WIDTH), nn.ReLU(), nn.Linear(8 * WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        return self.head(torch.cat([F.pad(x, (0, 0, back, -back)) for back in range(3)], dim=-1))


def build_model(cfg: Any, meta: dict) -> nn.Module:
    return Model()


def run_batch(model: nn.Module, batch: Tensor, cfg: Any) -> dict:
    inputs, targets = batch[:, :-1].clamp(min=0), batch[:, 1:]
    loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="sum")
    real = (targets != PADDING).sum()
    return {"loss": (loss, real), "real_share": (real, targets.numel())}
