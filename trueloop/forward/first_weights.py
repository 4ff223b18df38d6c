"""A task's `on_first_weights`: its place to copy the weights that a run begins with, as a frozen reference does."""

from typing import Any

from torch import nn

from trueloop.base.seeding import reseed
from trueloop.base.tensors import is_dense, sums_of_bits
from trueloop.forward.fitting import load_exactly
from trueloop.messages import require, warn
from trueloop.settings import Settings

HOOK = "on_first_weights"


def begin_with(saved: dict[str, Any], model: nn.Module, task: Any, cfg: Settings, meta: dict) -> None:
    """Load the weights of --init-from, if there are any, and call the task."""
    if saved and not hasattr(task, HOOK):
        warn_of_copies(model, task, cfg)
    if saved:
        load_exactly(model, saved)
    if hasattr(task, HOOK):
        names = model.state_dict().keys()
        reseed(cfg.seed, HOOK)
        getattr(task, HOOK)(model, cfg, meta)
        require(model.state_dict().keys() == names, f"{HOOK} must add no part to the model; keep a copy on `cfg`")


def warn_of_copies(model: nn.Module, task: Any, cfg: Settings) -> None:
    """Not an error: a copy of a pretrained model may be meant to stay as it is."""
    held = [*vars(cfg).values(), *vars(model).values(), *getattr(task.run_batch, "__globals__", {}).values()]
    held += [item for each in held if isinstance(each, list | tuple) for item in each[:8]]
    held += [item for each in held if isinstance(each, dict) and each is not model._modules for item in each.values()]
    others = [each for each in held if isinstance(each, nn.Module) and each is not model]
    if others and any(sums_of(each) == sums_of(model) for each in others):
        warn(f"a copy of the model that build_model made lacks the weights of --init-from; make it in {HOOK}")


def sums_of(model: nn.Module) -> list[int]:
    return sums_of_bits(filter(is_dense, model.parameters()))
