"""What run_batch and batch_loss may return, and what of it counts."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trueloop.base.tensors import is_sharded
from trueloop.forward.strangers import leaves_of
from trueloop.forward.totals import Pairs, by_row
from trueloop.messages import require
from trueloop.processes import here
from trueloop.settings import Settings

PAIRS = 'run_batch must return (sum, count) pairs, such as {"loss": (losses.sum(), len(losses))}'


def checked_run_batch(task: Any, cfg: Settings) -> Callable[[nn.Module, Any], Pairs]:
    run_batch = task.run_batch
    if hasattr(task, "batch_loss"):
        return lambda model, batch: checked_outputs(run_batch(model, batch, cfg), coupled=True)
    return lambda model, batch: checked_loss(checked_outputs(run_batch(model, batch, cfg)), model)


def checked_outputs(outputs: Any, coupled: bool = False) -> Pairs:
    """All but what is optimized is detached, or DDP would wait for the gradients of weights that it alone used."""
    require(isinstance(outputs, dict), PAIRS)
    checked: Pairs = {}
    for name, value in outputs.items():
        if isinstance(value, tuple):
            require(len(value) == 2, PAIRS)
            checked[name] = (value[0] if name == "loss" else summable(value[0]), summable(value[1]))
        else:
            has_rows = isinstance(value, list) or (isinstance(value, Tensor | np.ndarray) and value.ndim > 0)
            require(has_rows, f"{PAIRS}, or a value for each row; {name!r} is neither")
            checked[name] = value.detach() if isinstance(value, Tensor) and not coupled else value
    require(not (coupled and "loss" in checked), "with batch_loss, run_batch must return no loss; add it there")
    return checked


def summable(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().long() if value.dtype == torch.bool else value.detach()
    return np.array(value) if isinstance(value, list) else value


def has_loss(pairs: Pairs) -> bool:
    loss = pairs.get("loss")
    return isinstance(loss, tuple) and isinstance(loss[0], Tensor) and loss[0].ndim == 0


def checked_loss(pairs: Pairs, model: nn.Module) -> Pairs:
    require(has_loss(pairs), PAIRS)
    if model.training and not pairs["loss"][0].requires_grad:  # DDP needs a backward pass even with no targets
        require(pairs["loss"][1] == 0, "run_batch's loss depends on no trainable weight")
        return pairs | {"loss": (0 * next(p for p in model.parameters() if p.requires_grad).sum().real, 0)}
    return pairs


def counting(outputs: Pairs, rows: int, training: bool) -> Pairs:
    """If `rows` is 0, the micro-batch held a borrowed row, which counts for nothing."""
    for name, value in outputs.items():
        if not isinstance(value, tuple):
            wanted = max(rows, 1)
            require(len(value) == wanted, f"{PAIRS}, or a value for each row; {name!r} has {len(value)} for {wanted}")
            outputs[name] = value[:rows]
        elif not here.on_cpu:
            outputs[name] = tuple(map(off_the_host, value))
    if rows:
        return outputs
    return by_row(outputs) | ({"loss": (0 * outputs["loss"][0], 0)} if training and "loss" in outputs else {})


def off_the_host(value: Any) -> Any:
    """A count that the task left there becomes a plain number."""
    is_scalar = isinstance(value, Tensor) and value.is_cpu and value.ndim == 0
    return value.item() if is_scalar and not value.requires_grad else value


class Empties:
    """Pairs with a count of 0. `mean * count` is NaN there, and must harm neither the sums nor the gradient.

    A finite sum beside a count of 0 stays, since it is a part of the whole batch's sum.
    """

    def __init__(self, trusted: bool) -> None:
        self.trusted = trusted  # the shipped tasks take plain sums, and need no such work on a GPU
        self.hooks: list[Any] = []

    def made_harmless(self, pairs: Pairs, weights: list[nn.Parameter]) -> Pairs:
        for name, pair in pairs.items():
            if isinstance(pair, tuple) and self.may_be_zero(pair[1]):
                amount, count = pair
                if not isinstance(amount, Tensor):
                    pairs[name] = 0 if isinstance(amount, float) and not math.isfinite(amount) else amount, count
                    continue
                is_empty = (~amount.isfinite() | (amount == 0)) & (count == 0)
                pairs[name] = torch.where(is_empty, 0, amount), count
                if amount.requires_grad and amount.ndim == 0:
                    self.mask_gradients(amount, weights, is_empty)
        return pairs

    def may_be_zero(self, count: Any) -> bool:
        """Without waiting for the device."""
        if isinstance(count, Tensor):
            return count.ndim == 0 and (count.item() == 0 if count.is_cpu else not self.trusted)
        return isinstance(count, int | float) and count == 0

    def mask_gradients(self, loss: Tensor, weights: list[nn.Parameter], is_empty: Tensor) -> None:
        """At the weights, since a division by the count makes NaN even of a gradient of 0."""

        def masked(gradient: Tensor) -> Tensor:
            if not gradient.is_sparse:
                return torch.where(is_empty, 0, gradient)
            return torch.sparse_coo_tensor(gradient._indices(), masked(gradient._values()), gradient.shape)

        leaves = leaves_of(loss) if any(map(is_sharded, weights)) else weights  # FSDP computes with whole copies
        self.hooks += [leaf.register_hook(masked) for leaf in leaves if leaf.requires_grad]

    def clear(self) -> None:
        """After the micro-batch's backward pass."""
        while self.hooks:
            self.hooks.pop().remove()
