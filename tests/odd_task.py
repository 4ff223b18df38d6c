"""A task whose model is put together from odd parts."""

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

WIDTH = 4
DEFAULTS = {"steps": 6, "batch_size": 8, "lr": 0.02, "schedule": "constant", "weight_decay": 0.1, "clip_norm": 0.5}
DEFAULTS |= {"ema_decay": 0.5, "eval_every": 2, "checkpoint_every": 100, "trackers": ["none"], "beta2": 0.99}


@dataclass
class Options:
    parts: list[str] = field(default_factory=list)
    nan_row: bool = True


class Weighted(nn.Module):
    def __init__(self, weight, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(weight), function

    def forward(self, x):
        return self.function(x, self.weight)


class Counting(nn.Linear):
    """Its extra state counts the training passes, and shapes its output."""

    calls = 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(x) * (1 + self.calls) / 7

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)


class CountingInADict(Counting):
    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, WIDTH, sparse=True)

    def forward(self, x):
        return x + self.table(x.nan_to_num().argmax(1))


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.links = nn.Buffer(torch.eye(WIDTH).roll(1, 0).to_sparse())

    def forward(self, x):
        return x + (self.links @ x.T).T


class Rebinding(nn.Module):
    """It puts a new tensor in its buffer's place."""

    def __init__(self):
        super().__init__()
        self.centre = nn.Buffer(torch.zeros(WIDTH))

    def forward(self, x):
        if self.training:
            self.centre = 0.5 * self.centre + 0.5 * x.detach().mean(0)
        return x - self.centre


def tied():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def normed():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH))


def spectral(x, weight):
    return (x * weight).real + (x * weight).imag


PARTS = {
    "frozen": lambda: nn.Sequential(*normed(), nn.Dropout(0.5)).requires_grad_(False).eval(),
    "tied": tied,
    "lazy": lambda: nn.LazyLinear(WIDTH),
    "wrapped": lambda: checkpoint_wrapper(normed()),
    "compiled": lambda: torch.compile(nn.Linear(WIDTH, WIDTH), backend="eager"),
    "sparse-gradient": Bag,
    "sparse-buffer": Graph,
    "complex": lambda: Weighted(torch.randn(WIDTH, dtype=torch.cfloat), spectral),
    "transposed": lambda: Weighted(torch.randn(WIDTH, WIDTH).T, torch.matmul),
    "strided": lambda: Weighted(torch.randn(WIDTH, 2 * WIDTH)[:, ::2], torch.matmul),
    "double": lambda: Weighted(torch.randn(WIDTH, dtype=torch.double), lambda x, weight: (x * weight).float()),
    "scalar": lambda: Weighted(torch.tensor(1.5), torch.mul),
    "extra-tensor": lambda: Counting(WIDTH, WIDTH),
    "extra-dict": lambda: CountingInADict(WIDTH, WIDTH),
    "rebinding": Rebinding,
}


def make_rows(count, seed):
    inputs = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))
    return list(zip(inputs, inputs[:, :1].sin(), strict=True))


def load_data(cfg):
    rows = make_rows(24, 1)
    if cfg.nan_row:
        rows[5][0][0] = torch.nan
    return {"train": rows, "val": make_rows(8, 2)}, {}


def build_model(cfg, meta):
    torch.manual_seed(0)
    layers = [layer for name in cfg.parts for layer in (PARTS[name](), nn.Tanh())]
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), *layers, nn.Linear(WIDTH, 1))


def run_batch(model, batch, cfg):
    inputs, targets = batch
    return {"loss": ((model(inputs) - targets).square().sum(), len(targets))}
