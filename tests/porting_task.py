"""A task with a switch for each thing that a ported script may bring, and the same training in plain torch."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

PATH = Path(__file__)
ROWS = 21  # so that the third batch of 10 has one row, and leaves a pass empty


@dataclass
class Options:
    noise: bool = False  # dropout
    batch_norm: bool = False
    kind: str = ""  # of the loss, the scheduler or the loader


DEFAULTS = {"batch_size": 10, "steps": 7, "optimizer": "sgd", "lr": 0.05, "momentum": 0.0, "weight_decay": 0.1}
DEFAULTS |= {"clip_norm": 0.0, "schedule": "constant", "log_every": 1, "eval_every": 4, "checkpoint_every": 0}
DEFAULTS |= {"trackers": ["none"]}


def make_rows(count=ROWS, seed=1):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 6, generator=generator)
    y = x[:, :4] + 0.5 * torch.randn(count, 4, generator=generator)
    return [{"number": number, "x": x[number], "y": y[number]} for number in range(count)]


def load_data(cfg):
    return {"train": make_rows(), "val": make_rows(11, 2)}, {}


def new_model(noise=False, batch_norm=False):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(8) if batch_norm else nn.Identity()
        body = nn.Sequential(nn.Linear(6, 8), norm, nn.Tanh(), nn.Dropout(0.3 * noise))
        return nn.ModuleDict({"body": body, "head": nn.Linear(8, 4), "side": nn.Linear(8, 4)})


def build_model(cfg, meta):
    return new_model(cfg.noise, cfg.batch_norm)


def squared_error(model, batch, head="head"):
    return (model[head](model["body"](batch["x"])) - batch["y"]).square().sum()


def run_batch(model, batch, cfg):
    return {"loss": (squared_error(model, batch), len(batch["x"]))}


def embed(model, batch):
    """The loss does not use "aside", so that head gets no gradient, and no weight decay."""
    hidden = model["body"](batch.pop("x"))  # as scripts do with their labels
    return {"guess": model["head"](hidden), "aside": model["side"](hidden), "y": batch["y"]}


def contrastive(outputs):
    logits = outputs["guess"] @ outputs["y"].T
    return F.cross_entropy(logits, torch.arange(len(logits)), reduction="sum"), len(logits)


def two_optimizers(model):
    first = torch.optim.Adam([*model["body"].parameters(), *model["head"].parameters()], 0.01, weight_decay=0.1)
    return [first, torch.optim.SGD(model["side"].parameters(), 0.05, momentum=0.9, weight_decay=0.1)]


def in_turns(model, batch, step, total_steps):
    """As in a GAN, the gradient of one turn flows through a part that is frozen for it."""
    model["side"].requires_grad_(step % 2 == 0)
    hidden = model["body"](batch["x"])
    if step % 2 == 0:
        return (model["side"](hidden.detach()) - batch["y"]).square().sum()
    return (model["head"](hidden) + model["side"](hidden) * step / total_steps - batch["y"]).square().sum()


def scheduler_of(kind, optimizer, total_steps):
    if kind == "transformers":
        from transformers.optimization import get_linear_schedule_with_warmup

        return get_linear_schedule_with_warmup(optimizer, 2, total_steps)
    if kind == "sequential":
        warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2)
        decay = lr_scheduler.CosineAnnealingLR(optimizer, total_steps - 2)
        return lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [2])
    if kind == "exponential":
        return lr_scheduler.ExponentialLR(optimizer, 0.5)
    return lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=total_steps)


def variant(folder, name, code):
    """The flags of this task with some of its functions replaced."""
    path = Path(folder) / f"{name}.py"
    path.write_text(
        f"import sys\nsys.path.append({str(PATH.parent)!r})\nfrom porting_task import *\n"
        f"from torch.utils.data import *\n{code}"
    )
    return ["--task", path]


COUPLED = """
def run_batch(model, batch, cfg):
    return embed(model, batch)

def batch_loss(outputs, cfg):
    return {"loss": contrastive(outputs)}
"""

TURNS = """
def build_optimizer(model, cfg):
    return two_optimizers(model)

def run_batch(model, batch, cfg):
    return {"loss": (in_turns(model, batch, cfg.step, cfg.total_steps), len(batch["x"]))}
"""

SCHEDULED = """
def build_scheduler(optimizer, total_steps, cfg):
    return scheduler_of(cfg.kind, optimizer, total_steps)
"""

BY_ROW = """
def run_batch(model, batch, cfg):
    numbers = batch["number"]
    values = {"numbers": numbers, "words": [f"row {n}" for n in numbers.tolist()], "x": batch["x"]}
    values["padded"] = numbers[:, None].expand(-1, int(numbers.max()) + 1)
    return {"loss": (squared_error(model, batch), len(numbers))} | values

def metrics(totals, meta):
    rows = make_rows(11, 2)
    assert totals["numbers"].tolist() == list(range(11))
    assert totals["words"] == [f"row {n}" for n in range(11)]
    assert [row[0] for row in totals["padded"]] == list(range(11))
    assert (totals["x"] == torch.stack([row["x"] for row in rows]).numpy()).all()
    return {"seen": len(totals["words"])}
"""

LOADED = """
def load_data(cfg):
    rows = make_rows()
    options = {
        "weighted": {"sampler": WeightedRandomSampler([0] * 10 + [1] * 10 + [10], 30, generator=torch.Generator())},
        "ordered": {"drop_last": True},
        "shuffled": {"shuffle": True},
        "subset": {"sampler": SubsetRandomSampler(range(3, 15))},
    }
    collate = lambda rows: default_collate(rows) | {"collated": True}
    train = DataLoader(rows, 6, collate_fn=collate, **options[cfg.kind])
    return {"train": train, "val": DataLoader(make_rows(11, 2), 4, shuffle=True, collate_fn=collate)}, {}

def run_batch(model, batch, cfg):
    assert batch["collated"]
    if model.training and torch.is_grad_enabled() and cfg.processes == 1:  # and not in the check for sums
        with open(f"{cfg.out}.txt", "a") as file:
            print(*batch["number"].tolist(), file=file)
    return {"loss": (squared_error(model, batch), len(batch["x"]))}
"""


def batches(steps=7, size=10):
    """Those of a run with seed 0."""
    import numpy as np

    rows = make_rows()
    orders = [np.random.default_rng([0, epoch]).permutation(ROWS) for epoch in range(steps)]
    cut = [order[start : start + size] for order in orders for start in range(0, ROWS, size)]
    return [torch.utils.data.default_collate([rows[row] for row in batch]) for batch in cut[:steps]]


def plain_sgd(model, momentum=0.0):
    vectors = [weight for weight in model.parameters() if weight.ndim < 2]
    matrices = [weight for weight in model.parameters() if weight.ndim >= 2]
    groups = [{"params": vectors}, {"params": matrices, "weight_decay": 0.1}]
    return torch.optim.SGD(groups, 0.05, momentum=momentum)


def plain_loop(model, optimizers, loss_of, steps=7, scheduler=None, clip_norm=None):
    """`loss_of(batch, step)` is the batch's summed loss."""
    for step, batch in enumerate(batches(steps)):
        model.zero_grad()
        (loss_of(batch, step) / len(batch["y"])).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm())
        for optimizer in optimizers:
            optimizer.step()
        if scheduler:
            scheduler.step()
    return model.state_dict()


def plain_coupled():
    model = new_model()
    return plain_loop(model, [plain_sgd(model)], lambda batch, step: contrastive(embed(model, batch))[0])


def plain_turns():
    model = new_model()
    return plain_loop(model, two_optimizers(model), lambda batch, step: in_turns(model, batch, step, 7))


def plain_scheduled(kind):
    model = new_model()
    optimizer = plain_sgd(model, 0.9)
    scheduler = scheduler_of(kind, optimizer, 7)
    return plain_loop(model, [optimizer], lambda batch, step: squared_error(model, batch), scheduler=scheduler)


def plain_coupled_in_pieces(cut):
    """With dropout and BatchNorm. `cut(rows)` gives the sizes of the micro-batches; all share one autograd graph."""
    from trueloop import reseed

    model = new_model(noise=True, batch_norm=True)
    norm = model["body"][1]

    def loss_of(batch, step):
        outputs, start, moved = [], 0, []
        first = dict(norm.named_buffers())
        for number, size in enumerate(cut(len(batch["y"]))):
            reseed(0, "train", step, number)
            norm._buffers.update({name: buffer.clone() for name, buffer in first.items()})
            norm.train(size > 1)
            outputs.append(embed(model, {name: value[start : start + size] for name, value in batch.items()}))
            start += size
            moved += [dict(norm.named_buffers())] * (size > 1)
        if moved:
            norm._buffers.update(
                {name: (sum(each[name] for each in moved) / len(moved)).to(first[name]) for name in first}
            )
        return contrastive({name: torch.cat([output[name] for output in outputs]) for name in outputs[0]})[0]

    return plain_loop(model, [plain_sgd(model)], loss_of)
