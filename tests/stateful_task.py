"""A task whose model has parts that keep state in unusual places, or change it when they should not."""

from collections import deque
from dataclasses import dataclass, field

import torch
from odd_task import WIDTH, make_rows
from torch import nn
from torch.ao.quantization import FakeQuantize

DEFAULTS = {"steps": 6, "batch_size": 8, "lr": 0.02, "schedule": "constant", "clip_norm": 0, "eval_every": 1}
DEFAULTS |= {"trackers": ["none"], "checkpoint_every": 100}


@dataclass
class Options:
    parts: list[str] = field(default_factory=list)


class Centring(nn.Module):
    """It follows all rows that it sees, in any mode, and keeps their mean in one of several ways."""

    def __init__(self, home):
        super().__init__()
        self.home, zeros = home, torch.zeros(WIDTH)
        kinds = {"frozen": nn.Parameter(zeros, False), "unlisted": nn.Buffer(zeros, persistent=False)}
        self.centre = kinds.get(home, zeros)

    def forward(self, x):
        new = 0.5 * self.centre + 0.5 * x.detach().mean(0)
        if self.home == "attribute":
            self.centre = new
        else:
            self.centre.data.copy_(new)
        return x - new


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.recent, self.calls = deque(maxlen=3), 0

    def forward(self, x):
        self.calls += 1
        centre = sum(self.recent) / (3 + self.calls)
        self.recent.append(x.detach().mean(0))
        return x - centre


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.is_set = nn.Parameter(torch.zeros(WIDTH)), False

    def forward(self, x):
        if not self.is_set:
            self.shift.data, self.is_set = -x.detach().mean(0), True
        return x + self.shift


class Merging(nn.Linear):
    """As loralib's layers: eval() adds the adapter to the frozen weight, and train() takes it off, which rounds."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.weight.requires_grad_(False)
        self.adapter, self.merged = nn.Parameter(0.1 * torch.randn(WIDTH, WIDTH)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += (-1 if mode else 1) * self.adapter.detach()
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.adapter.T)


class Thawing(nn.Linear):
    """At its second update it freezes its bias and stills its BatchNorm, once."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.norm, self.calls = nn.BatchNorm1d(WIDTH), nn.Buffer(torch.tensor(0))

    def forward(self, x):
        self.calls += self.training
        if self.calls == 2 and self.training:
            self.bias.requires_grad_(False)
            self.norm.eval()
        return super().forward(self.norm(x))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = nn.Buffer(torch.tensor([0, 0, 0, -torch.inf]))

    def forward(self, x):
        return x + (x + self.mask).softmax(1)


class Picture(nn.BatchNorm2d):
    """Over one picture, made of the whole batch."""

    def __init__(self):
        super().__init__(1)

    def forward(self, x):
        return super().forward(x[None, None])[0, 0]


PARTS = {
    "observer": FakeQuantize,
    "frozen": lambda: Centring("frozen"),
    "unlisted": lambda: Centring("unlisted"),
    "attribute": lambda: Centring("attribute"),
    "queue": Queue,
    "actnorm": ActNorm,
    "merging": Merging,
    "thawing": Thawing,
    "masked": Masked,
    "picture": Picture,
}


def load_data(cfg):
    return {"train": torch.utils.data.DataLoader(make_rows(24, 1), 8), "val": make_rows(8, 2)}, {}


def build_model(cfg, meta):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *(PARTS[name]() for name in cfg.parts), nn.Linear(WIDTH, 1))


def build_optimizer(model, cfg):
    """With timm's key for layer decay, which the scheduler reads."""
    groups = [{"params": layer.parameters(), "lr_scale": 0.8**depth} for depth, layer in enumerate(reversed(model))]
    return torch.optim.SGD(groups, cfg.lr, momentum=0.9)


class ByLayer(torch.optim.lr_scheduler.LRScheduler):
    def get_lr(self):
        return [each["initial_lr"] * each["lr_scale"] / (1 + self.last_epoch) for each in self.optimizer.param_groups]


def build_scheduler(optimizer, total_steps, cfg):
    return ByLayer(optimizer)


def run_batch(model, batch, cfg):
    inputs, targets = batch
    return {"loss": ((model(inputs) - targets).square().sum(), len(targets))}


def preview(model, batch, totals, cfg, meta):
    with torch.enable_grad():  # as a saliency map does, which leaves gradients on the weights
        model(batch[0]).sum().backward()
    return {}
