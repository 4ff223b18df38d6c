"""Weights that the loss uses, but that are not the model's. Nothing exchanges, divides or clips their gradients."""

from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trueloop.messages import require
from trueloop.processes import here

STRANGER = (
    "a weight that is not the model's, so its gradient would be wrong; make it a part of the model in build_model"
)


def leaves_of(loss: Tensor) -> set[Tensor]:
    waiting, seen = [loss.grad_fn], set()
    for node in waiting:
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def keep_from_optimizers(loss: Tensor, weights: list[nn.Parameter]) -> None:
    """They do no harm, as in a teacher that was not frozen, until an optimizer steps one."""
    strangers = leaves_of(loss) - set(weights)

    def refuse(optimizer: Any, *_: Any) -> None:
        held = (weight for group in optimizer.param_groups for weight in group["params"])
        require(strangers.isdisjoint(held), f"a {type(optimizer).__name__} optimizer steps {STRANGER}")

    if strangers:
        here.cleanup.callback(register_optimizer_step_pre_hook(refuse).remove)
