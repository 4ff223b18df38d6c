"""Training mode and evaluation mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch
from torch import nn

from trueloop.rules.training import TrainingRules

put_to_rest: WeakSet[nn.Module] = WeakSet()  # on which eval() was called, and not just on a module that holds them


@contextmanager
def noting_eval() -> Iterator[None]:
    """Around build_model. The flags alone cannot tell `backbone.eval()` from the eval() of `from_pretrained`."""
    plain, depth = nn.Module.train, 0

    def train(module: nn.Module, mode: bool = True) -> nn.Module:
        nonlocal depth
        if not (depth or mode):
            put_to_rest.add(module)
        depth += 1
        try:
            return plain(module, mode)
        finally:
            depth -= 1

    nn.Module.train = train  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        nn.Module.train = plain  # type: ignore[method-assign]


def start_training_mode(model: nn.Module, rules: TrainingRules) -> None:
    """A frozen part that the task put in eval() stays there. The rest trains, even from `from_pretrained`."""
    parts = parts_at_rest(model, rules) if rules.frozen_parts_rest else []
    resting = [module for part in parts for module in part.modules() if not module.training]
    model.train()
    for module in resting:
        module.training = False


def parts_at_rest(parent: nn.Module, rules: TrainingRules) -> list[nn.Module]:
    parts = []
    for child in parent.children():
        trainable = [weight.requires_grad for weight in child.parameters()]
        is_chosen = child in put_to_rest if rules.only_chosen_parts_rest else bool(trainable)
        if not child.training and not any(trainable) and (is_chosen or parent.training):
            parts.append(child)
        else:
            parts += parts_at_rest(child, rules)
    return parts


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Inside `snapshot.kept`, which puts each module's own flag back."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    except RuntimeError as error:
        if needs_gradients(error):
            raise ValueError("a probe runs without gradients; put `with torch.enable_grad():` in run_batch") from error
        raise
    finally:
        model.train(was_training)  # for modules that do more there than set the flag


def needs_gradients(error: Exception) -> bool:
    return "does not require grad" in str(error)
