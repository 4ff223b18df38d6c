"""A task small enough to train in milliseconds, with a switch for each trait or fault that the tests need."""

import os
import random
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

MOST_TARGETS = 50


@dataclass
class Options:
    rows: int = 21  # training rows
    held_out: int = 9  # rows in the validation and in the test split
    splits: list[str] = field(default_factory=lambda: ["train", "val", "test"])
    noise: bool = False  # dropout, and torch, NumPy and Python noise in both the rows and the model
    batch_norm: bool = False
    odd_parameters: bool = False  # one frozen, one unused and two tied
    empty_rows: list[int] = field(default_factory=list)  # rows without targets
    nan_rows: list[int] = field(default_factory=list)
    stream: str = ""  # generator, one-shot, shards or own
    journal: str = ""  # a folder where each process notes the rows and the noise of its passes
    pause: float = 0.0  # seconds that a micro-batch of training sleeps
    fail: str = ""  # where the last process raises: load, step, probe or save
    most_rows: int = 0  # a larger pass runs out of memory on the last process


DEFAULTS = {"batch_size": 8, "steps": 7, "optimizer": "sgd", "lr": 0.05, "momentum": 0.0, "weight_decay": 0.0}
DEFAULTS |= {"clip_norm": 0.0, "schedule": "constant", "log_every": 1, "eval_every": 3, "checkpoint_every": 1000}
DEFAULTS |= {"trackers": ["none"]}
MAY_CHANGE = {"journal", "pause", "fail", "most_rows"}


def make_rows(count, seed):
    """(id, inputs, targets, mask), with 1 to 50 targets a row."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 6, generator=generator)
    targets = inputs[:, :1] + 0.1 * torch.randn(count, MOST_TARGETS, generator=generator)
    lengths = torch.randint(1, MOST_TARGETS + 1, (count, 1), generator=generator)
    return list(zip(range(count), inputs, targets, torch.arange(MOST_TARGETS) < lengths, strict=True))


def any_noise():
    return 0.01 * (torch.rand(()).item() + np.random.rand() + random.random())


class Augmented(list):
    def __getitem__(self, index):
        number, inputs, targets, mask = super().__getitem__(index)
        return number, inputs + any_noise(), targets, mask


class Generated:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


def as_stream(rows, cfg):
    if cfg.stream == "shards":  # of 5 rows and the rest
        from datasets import IterableDataset

        def read(shards):
            return ({"number": number} for shard in shards for number in shard)

        return IterableDataset.from_generator(read, gen_kwargs={"shards": [range(5), range(5, len(rows))]})
    if cfg.stream == "own":
        return Generated(rows[5:] if cfg.rank else rows[:5])
    return iter(Generated(rows)) if cfg.stream == "one-shot" else Generated(rows)


def collate(rows):
    if isinstance(rows[0], dict):
        rows = [make_rows(7, 1)[row["number"]] for row in rows]
    return torch.utils.data.default_collate(rows)


def maybe_fail(cfg, place):
    if cfg.fail == place and cfg.rank == cfg.processes - 1:
        raise RuntimeError(f"planted failure in {place}")


def load_data(cfg):
    maybe_fail(cfg, "load")
    if cfg.fail == "save":
        dcp.FileSystemWriter.prepare_local_plan = lambda self, plan: maybe_fail(cfg, "save") or plan
    rows = make_rows(cfg.rows, 1 + len(Path(cfg.data).read_text()) if cfg.data else 1)
    for row in cfg.empty_rows:
        rows[row][3].fill_(False)
    for row in cfg.nan_rows:
        rows[row][1].fill_(float("nan"))
    rows = Augmented(rows) if cfg.noise else rows
    splits = {"train": as_stream(rows, cfg) if cfg.stream else rows}
    splits |= {"val": make_rows(cfg.held_out, 2), "test": make_rows(cfg.held_out, 3)}
    return {name: splits[name] for name in cfg.splits}, {"targets": MOST_TARGETS}


class Model(nn.Module):
    def __init__(self, noise=False, batch_norm=False, odd_parameters=False):
        super().__init__()
        self.first = nn.Linear(6, 10)
        self.norm = nn.BatchNorm1d(10) if batch_norm else nn.Identity()
        self.blocks = nn.ModuleList(nn.Linear(10, 10) for _ in range(3))
        self.dropout = nn.Dropout(0.2 if noise else 0.0)
        if odd_parameters:
            self.unused = nn.Parameter(torch.ones(3, 3))
            self.first.bias.requires_grad_(False)
            self.blocks[1].weight = self.blocks[0].weight
        self.last = nn.Linear(10, MOST_TARGETS)

    def forward(self, x):
        x = self.norm(self.first(x))
        for block in self.blocks:
            x = x + self.dropout(block(x).tanh())
        return self.last(x)


def build_model(cfg, meta):
    with torch.random.fork_rng():  # so that a test can build the same first weights
        torch.manual_seed(cfg.seed)
        return Model(cfg.noise, cfg.batch_norm, cfg.odd_parameters)


def run_batch(model, batch, cfg):
    numbers, inputs, targets, mask = batch
    maybe_fail(cfg, "step" if model.training else "probe")
    if model.training and 0 < cfg.most_rows < len(inputs) and cfg.rank == cfg.processes - 1:
        raise torch.OutOfMemoryError("planted")
    is_an_update = model.training and torch.is_grad_enabled()  # and no trial of the check for sums
    noise = any_noise() if cfg.noise else 0.0
    if cfg.journal and is_an_update:
        with open(os.path.join(cfg.journal, f"{cfg.rank}.txt"), "a") as file:
            print(noise, *numbers.tolist(), file=file)
    if cfg.pause and is_an_update:
        time.sleep(cfg.pause)
    errors = (model(inputs + noise).float() - targets) * mask
    return {"loss": (errors.square().sum(), mask.sum()), "number": (numbers.sum(), len(numbers))}
