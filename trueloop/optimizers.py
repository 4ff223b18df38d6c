"""Choosing the optimizer, stepping it whatever its kind, and its part of a checkpoint."""

import inspect
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from trueloop.conflicts import left_to_the_task
from trueloop.fused import SGD, AdamWMuon, Fused
from trueloop.messages import require, warn
from trueloop.settings import Settings
from trueloop.state import Run
from trueloop.tensors import local


def build(run: Run) -> Any:
    cfg = run.cfg
    ratio = cfg.batch_size / (cfg.base_batch_size or cfg.batch_size)
    cfg.lr *= ratio
    cfg.muon_lr *= ratio
    if cfg.scale_betas:
        cfg.momentum **= ratio
        cfg.beta2 **= ratio
    optimizer = tasks_optimizer(run) if hasattr(run.task, "build_optimizer") else default_optimizer(run.model, cfg)
    for group in optimizer.param_groups:
        # A scheduler that the task built and dropped has moved the rate, but noted where it was.
        group["lr_scale"] = float(group.get("initial_lr", group["lr"])) / cfg.lr
        if "initial_lr" in group and not hasattr(run.task, "build_scheduler"):
            warn("the scheduler that build_optimizer made is never stepped; return it from build_scheduler")
    return optimizer


def default_optimizer(model: nn.Module, cfg: Settings) -> Fused:
    """It holds the frozen weights too, which then train if the task unfreezes them."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding | nn.EmbeddingBag)]
    tables = [layer for layer in layers if isinstance(layer, nn.Embedding) or getattr(layer, "sparse", False)]
    last = [layer for layer in layers if not isinstance(layer, nn.EmbeddingBag)][-1:]
    ends = {weight for layer in tables + last for weight in layer.parameters(recurse=False)}
    vectors, matrices, hidden = [], [], []
    for weight in model.parameters():
        if weight.ndim < 2:
            vectors.append(weight)
        elif cfg.optimizer == "muon" and min(weight.shape[:2]) > 1 and weight not in ends and not weight.is_complex():
            hidden.append(weight)
        else:
            matrices.append(weight)
    common: dict[str, Any] = {"lr": cfg.lr, "weight_decay": cfg.weight_decay, "momentum": cfg.momentum}
    common |= {"beta1": cfg.momentum, "beta2": cfg.beta2}
    precision = torch.bfloat16 if cfg.mixed_precision == "bf16" else torch.float32
    groups: list[Any] = [
        common | {"params": vectors, "weight_decay": 0.0},
        common | {"params": matrices},
        common | {"params": hidden, "lr": cfg.muon_lr, "muon": precision},
    ]
    return SGD(groups) if cfg.optimizer == "sgd" else AdamWMuon(groups)


def tasks_optimizer(run: Run) -> Any:
    names = ["weight_decay", "momentum", "beta2", *([] if run.has_learning_rate else ["lr"])]
    with left_to_the_task(run, "build_optimizer", *names):
        built = run.task.build_optimizer(run.model, run.cfg)
    parts = list(built) if isinstance(built, list | tuple) else [built]
    require(
        parts and all(hasattr(part, "param_groups") for part in parts),
        "build_optimizer must return an optimizer, or a list of them; a scheduler belongs in build_scheduler",
    )
    for part in parts:
        closure = inspect.signature(part.step).parameters.get("closure")
        require(
            closure is None or closure.default is not closure.empty,
            f"{type(part).__name__} needs a closure, to run a batch several times; use an optimizer without one",
        )
        if has_modes(part):
            part.train()
    return Several(parts) if isinstance(built, list | tuple) else built


def parts_of(optimizer: Any) -> list[Any]:
    return optimizer.parts if isinstance(optimizer, Several) else [optimizer]


def has_modes(optimizer: Any) -> bool:
    """As the schedule-free optimizers have, whose eval() puts other weights into the model."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))


class Several:
    """A task's list of optimizers, as one."""

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts
        self.param_groups = [group for part in parts for group in part.param_groups]
        owners = [(weight, part) for part in parts for group in part.param_groups for weight in group["params"]]
        require(len(dict(owners)) == len(owners), "a weight is in two of build_optimizer's optimizers; keep it in one")
        self.state = States(dict(owners))

    def step(self) -> None:
        for part in self.parts:
            part.step()


class States(MutableMapping):
    """Each weight's state, in the optimizer that has the weight."""

    def __init__(self, owners: dict[Tensor, Any]) -> None:
        self.owners = owners

    def __getitem__(self, weight: Tensor) -> dict:
        return self.owners[weight].state[weight]

    def __setitem__(self, weight: Tensor, state: dict) -> None:
        self.owners[weight].state[weight] = state

    def __delitem__(self, weight: Tensor) -> None:
        del self.owners[weight].state[weight]

    def __iter__(self) -> Iterator[Tensor]:
        return (weight for weight, owner in self.owners.items() if weight in owner.state)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Step:
    """Step along gradient / divisor if `applied`, and clear the gradients."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def __call__(self, divisor: Tensor, applied: Tensor) -> None:
        optimizer, weights = self.run.optimizer, self.run.model_state.parameters
        if not isinstance(divisor, Tensor):  # the task's count is a plain number, and nothing is clipped
            divisor = torch.full((), float(divisor), device=applied.device)
        if isinstance(optimizer, Fused):
            if not self.run.strategy or applied:  # a replica that has only skipped has no moments to average
                optimizer.step(divisor, applied)
        elif applied:  # any other optimizer makes the host wait
            with torch.no_grad():
                for weight in weights:
                    if weight.grad is not None:
                        local(weight.grad).div_(divisor)
            optimizer.step()
        for weight in weights:
            weight.grad = None


def group_settings(optimizer: Any) -> list[dict]:
    return [group | {"params": None, "lr": float(group["lr"])} for group in optimizer.param_groups]


def load_state(run: Run, slots: dict[str, Any], groups: list[dict]) -> None:
    """`slots` has keys such as "head.weight/exp_avg", and under ZeRO only this process's."""
    for key, value in slots.items():
        name, _, slot = key.rpartition("/")
        run.optimizer.state[run.model.get_parameter(name)][slot] = value
    for group, saved in zip(run.optimizer.param_groups, groups, strict=True):
        group |= saved | {"params": group["params"]}
