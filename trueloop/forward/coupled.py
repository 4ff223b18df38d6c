"""Losses that couple rows: a task's `batch_loss`.

The gradient is cached as in Gao et al., 2021 ("GradCache"). All micro-batches first run without gradients. `batch_loss`
sees their outputs for the whole batch, and each then runs again, with the same noise, to take its outputs' gradient in.
"""

from typing import Any

import torch
from accelerate.utils import send_to_device

from trueloop.base.seeding import reseed
from trueloop.base.tensors import is_continuous
from trueloop.forward.outputs import checked_outputs, has_loss, off_the_host
from trueloop.forward.totals import Pairs, by_row, merged
from trueloop.loading.pieces import Part
from trueloop.messages import require
from trueloop.processes import gather, here
from trueloop.settings import Settings

NO_WEIGHTS = "batch_loss's loss depends on no trainable weight"


class CoupledLoss:
    def __init__(self, task: Any, cfg: Settings) -> None:
        self.function, self.cfg = task.batch_loss, cfg
        self.outputs: list[Pairs] = []  # of this process's micro-batches of the current batch

    def pairs_of(self, values: dict[str, Any], part: Part) -> Pairs:
        place = ("evaluate", part.step) if part.held_out else (part.step,)
        reseed(self.cfg.seed, "batch_loss", *place)  # the same noise on every process
        pairs = checked_outputs(self.function(values, self.cfg))
        require(has_loss(pairs) and not by_row(pairs), 'batch_loss must return (sum, count) pairs, "loss" among them')
        for name in pairs:
            require(name not in values, f"run_batch and batch_loss both return {name!r}; rename one")
        amount, count = pairs["loss"]
        if torch.is_grad_enabled() and not amount.requires_grad:  # as a Cox loss may, of a batch without events
            require(count == 0, NO_WEIGHTS)
            tracked = [value for value in values.values() if is_continuous(value) and value.requires_grad]
            pairs["loss"] = sum(0 * value.sum().real for value in tracked), 0
        return pairs if here.on_cpu else {name: tuple(map(off_the_host, pair)) for name, pair in pairs.items()}

    def score(self, outputs: Pairs, index: int, part: Part) -> Pairs:
        """In a probe. With the last micro-batch of a batch come its pairs, which the main process alone counts."""
        self.outputs[index:] = [outputs]
        if len(self.outputs) < len(part.pieces):
            return outputs
        pairs = self.pairs_of(whole_batch(self.outputs, part)[0], part)
        return outputs | pairs if here.rank == 0 else outputs

    def cache_gradients(self, outputs: list[Pairs], part: Part) -> None:
        values, self.start = whole_batch(outputs, part)
        leaves = {name: value.requires_grad_() for name, value in values.items() if is_continuous(value)}
        pairs = self.pairs_of(values, part)
        loss, count = pairs["loss"]
        loss.backward()
        # A value that the loss does not use gives no gradient, which to an optimizer is not the same as one of 0.
        self.gradients = {name: leaf.grad.conj() for name, leaf in leaves.items() if leaf.grad is not None}
        has_first_row = self.start == 0 and any(piece.rows for piece in part.pieces)
        reports = has_first_row or not part.pooled  # one process does
        self.unreported = pairs | {"loss": (loss.detach(), count)} if reports else {}

    def with_loss(self, outputs: Pairs, rows: int) -> Pairs:
        """The gradient of the stand-in is this micro-batch's share of the batch's."""
        own = {name: gradient[self.start : self.start + rows] for name, gradient in self.gradients.items()}
        tracked = [name for name in own if outputs[name].requires_grad]
        require(tracked, NO_WEIGHTS)
        stand_in: Any = sum((outputs[name] * own[name]).real.sum() for name in tracked)
        unreported, self.unreported = self.unreported, {}
        amount, count = unreported.get("loss", (0, 0))
        self.start += rows
        return outputs | unreported | {"loss": (stand_in - stand_in.detach() + amount, count)}


def whole_batch(outputs: list[Pairs], part: Part) -> tuple[dict[str, Any], int]:
    """The values of all rows, and the place of this process's first row among them."""
    own = joined(outputs)
    require(own, "with batch_loss, run_batch must return a value for each row, such as the rows' embeddings")
    if not part.pooled:
        return own, 0
    everyone = gather(send_to_device(own, "cpu"))
    before = sum(len(next(iter(values.values()))) for values in everyone[: here.rank])
    return send_to_device(joined(everyone), here.device), before


def joined(outputs: list[Pairs]) -> dict[str, Any]:
    values = merged(list(map(by_row, outputs)))
    for name, rows in values.items():
        same = isinstance(rows, list) == isinstance(outputs[0][name], list)
        require(same, f"batch_loss needs rows of one shape, and those of {name!r} differ; pad them in run_batch")
    return values
