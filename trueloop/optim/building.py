"""Choosing the optimizer: the script's own, the task's, or that of --optimizer."""

import inspect
from typing import Any

import torch
from torch import nn

from trueloop.config.reads import reads
from trueloop.forward.strangers import STRANGER
from trueloop.messages import require
from trueloop.optim.fused import SGD, AdamWMuon, Fused
from trueloop.rules.training import TrainingRules
from trueloop.settings import Settings

FLAGS = ("optimizer", "muon_lr", "weight_decay", "momentum", "beta2", "scale_betas")


def build(model: nn.Module, task: Any, cfg: Settings, own: Any) -> Any:
    """An optimizer, or a list of them. `own` is the script's, if it has built one itself."""
    is_tasks = hasattr(task, "build_optimizer")
    if own is None and not is_tasks:
        return default_optimizer(model, cfg)
    require(own is None or not is_tasks, "train.py's own optimizer overrules the task's build_optimizer; keep one")
    source = "the task's build_optimizer" if is_tasks else "the line of train.py that builds the optimizer"
    reads.leave_to(source, cfg, FLAGS if hasattr(task, "learning_rate") else [*FLAGS, "lr", "base_batch_size"])
    return checked(task.build_optimizer(model, cfg) if is_tasks else own, model, source)


def default_optimizer(model: nn.Module, cfg: Settings) -> Fused:
    """It holds the frozen weights too, which then train if the task unfreezes them."""
    ends = {weight for layer in end_layers(model, TrainingRules.of(cfg)) for weight in layer.parameters(recurse=False)}
    vectors, matrices, hidden = [], [], []
    for weight in model.parameters():
        if weight.ndim < 2:
            vectors.append(weight)
        elif cfg.optimizer == "muon" and min(weight.shape[:2]) > 1 and weight not in ends and not weight.is_complex():
            hidden.append(weight)
        else:
            matrices.append(weight)
    common = {name: getattr(cfg, name) for name in ("lr", "weight_decay", "momentum", "beta2")}
    precision = torch.bfloat16 if cfg.mixed_precision == "bf16" else torch.float32
    groups: list[Any] = [
        common | {"params": vectors, "weight_decay": 0.0},
        common | {"params": matrices},
        common | {"params": hidden, "lr": cfg.muon_lr, "muon": precision},
    ]
    return SGD(groups) if cfg.optimizer == "sgd" else AdamWMuon(groups)


def end_layers(model: nn.Module, rules: TrainingRules) -> list[nn.Module]:
    """The embeddings and the last linear layer, which Muon leaves to AdamW."""
    tables = [layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    last = nn.Linear
    if not rules.muon_spares_all_tables:  # those runs have Muon's state for these
        tables = [layer for layer in tables if isinstance(layer, nn.Embedding) or layer.sparse]
        last = nn.Linear | nn.Embedding  # type: ignore[assignment]
    return [*tables, *[layer for layer in model.modules() if isinstance(layer, last)][-1:]]


def checked(built: Any, model: nn.Module, source: str) -> Any:
    parts = parts_of(built)
    require(
        parts and all(hasattr(part, "param_groups") for part in parts),
        f"{source} must return an optimizer, or a list of them; a scheduler belongs in build_scheduler",
    )
    held = [weight for part in parts for group in part.param_groups for weight in group["params"]]
    require(len(parts) == 1 or len(set(held)) == len(held), "a weight is in two of the optimizers; keep it in one")
    require(set(held) <= set(model.parameters()), f"the optimizer of {source} holds {STRANGER}")
    for part in parts:
        require(
            not needs_arguments(part.step),
            f"{type(part).__name__} needs a closure, to run a batch several times; use an optimizer without one",
        )
        if has_modes(part):
            part.train()
    return built


def needs_arguments(method: Any) -> bool:
    parameters = inspect.signature(method).parameters.values()
    named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "self"]
    return any(each.default is each.empty for each in named)  # a scheduler's wrapper shows the method's `self`


def parts_of(built: Any) -> list[Any]:
    return list(built) if isinstance(built, list | tuple) else [built]


def has_modes(optimizer: Any) -> bool:
    """As the schedule-free optimizers have, whose eval() puts other weights into the model."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
