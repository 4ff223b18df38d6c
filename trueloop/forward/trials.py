"""Running run_batch on chosen training rows, each time from the same state and with the same noise."""

import random
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from accelerate.utils import recursively_apply
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trueloop.base.seeding import reseed
from trueloop.base.tensors import is_continuous, is_dense, local
from trueloop.config.reads import reads
from trueloop.forward.modes import needs_gradients
from trueloop.forward.module import Forward
from trueloop.forward.outputs import checked_outputs
from trueloop.forward.snapshot import Snapshot
from trueloop.forward.totals import Pairs, add_up, by_row, on_host
from trueloop.loading.device import leaves, to_device
from trueloop.processes import gather, here


class Failed(Exception):
    """run_batch raised an error on some process."""


@dataclass
class Trial:
    pairs: Pairs
    conditions: str  # with the same shapes and as much noise drawn, a place in the batch gets the same noise
    is_noisy: bool
    first_half: float  # the size of the model's last output for those rows
    moved_state: bool = False

    @property
    def loss(self) -> float:
        return self.pairs["loss"][0]


class Trials:
    """All processes get the main one's results, and so run equally many."""

    def __init__(self, forward: Forward, snapshot: Snapshot, training: set[nn.Module] | None) -> None:
        self.forward, self.snapshot = forward, snapshot
        self.training = training  # the modules that are in training mode; None is the model's own eval()
        self.with_gradients = False

    def run(self, rows: list[int], choices: list[list[int]], seed: int = 0, shaken: bool = False) -> list[Trial]:
        """Each choice is of places among the rows. `shaken` moves the weights at random first."""
        found: list[Trial] = []
        failure = None
        try:
            for index, batch in enumerate(self.batches(rows, choices)):
                found.append(self.trial(batch, len(choices[index]), seed and seed + index, shaken))
                found[-1].moved_state = self.restore()
        except Exception as error:  # in run_batch, or in a collate function that takes only some rows together
            failure = f"{type(error).__name__}: {error}"
            self.restore()
        everyones, failures = zip(*gather((found, failure)), strict=True)
        if any(failures):
            raise Failed(next(filter(None, failures)))
        return everyones[0]

    def restore(self) -> bool:
        self.forward.reshard_weights()
        return self.snapshot.restore()

    def batches(self, rows: list[int], choices: list[list[int]]) -> list[Any]:
        """Cut from one batch where that can be done, since all are then padded alike."""

        def fetch(chosen: list[int]) -> Any:
            reseed("additive")
            return self.forward.batches.fetch(self.forward.batches.splits["train"], chosen)

        whole = fetch(rows)
        if has_rows_first(whole, len(rows)) and has_rows_first(fetch(rows[1:]), len(rows) - 1):  # once may be chance
            return [recursively_apply(itemgetter(choice), whole) for choice in choices]
        return [fetch([rows[place] for place in choice]) for choice in choices]

    def trial(self, batch: Any, rows: int, seed: int, shaken: bool) -> Trial:
        shapes = [leaf.shape for leaf in leaves(batch) if torch.is_tensor(leaf)]
        self.set_modes()
        if shaken:
            shake(self.forward.model)
        reseed("additive", seed)
        untouched = next_draws()
        reseed("additive", seed)
        last: list[Tensor] = []

        def note(module: nn.Module, inputs: Any, output: Any) -> None:
            by_rows = [each for each in tree_leaves(output) if is_dense(each) and each.shape[:1] == (rows,)]
            if floats := list(filter(is_continuous, by_rows)):
                last[:] = [floats[0][: rows // 2].detach().abs().sum(dtype=torch.float32)]

        with eagerly(), after_each_module(self.forward.model, note):
            outputs = self.outputs(to_device(batch))
        draws = next_draws()
        return Trial(add_up(on_host(outputs)), repr((shapes, draws)), draws != untouched, float(sum(last)))

    def set_modes(self) -> None:
        if self.training is None:
            self.forward.model.eval()
        else:
            for module in self.forward.model.modules():
                module.training = module in self.training

    def outputs(self, batch: Any) -> Pairs:
        """Without gradients, which need more memory than the run may have, unless the loss itself takes some."""
        forward = self.forward
        try:
            with torch.set_grad_enabled(self.with_gradients):
                outputs = forward.with_model(forward.task.run_batch, batch, forward.cfg)
        except RuntimeError as error:
            if self.with_gradients or not needs_gradients(error):
                raise
            self.with_gradients = True
            return self.outputs(batch)
        outputs = checked_outputs(outputs, bool(forward.coupled))
        if forward.coupled and reads.unread():  # it may read a setting too
            forward.task.batch_loss(by_row(outputs), forward.cfg)
        return outputs


def shake(model: nn.Module) -> None:
    reseed("shaken")
    for weight in model.parameters():
        if weight.requires_grad:
            values = local(weight.data)
            values += torch.randn_like(values) * (values.abs().mean() + 0.01)


def eagerly() -> Any:
    """A few odd shapes are not worth compiling. Nothing can be compiled before dynamo's slow import."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def after_each_module(model: nn.Module, hook: Callable) -> ExitStack:
    """Scripted modules take no hooks."""
    hooks = ExitStack()
    for module in model.modules():
        if not isinstance(module, torch.jit.ScriptModule):
            hooks.enter_context(module.register_forward_hook(hook))
    return hooks


def quiet_modules(forward: Forward) -> set[nn.Module]:
    """Those that are put in eval(), so that a row's loss is its own."""
    dropouts = [module for module in forward.model.modules() if isinstance(module, nn.modules.dropout._DropoutNd)]
    return {*forward.batch_norms.layers, *dropouts}


def next_draws() -> tuple:
    return random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=here.device).item()


def has_rows_first(batch: Any, rows: int) -> bool:
    if isinstance(batch, Mapping):
        return all(has_rows_first(value, rows) for value in batch.values())
    if isinstance(batch, list | tuple):
        return len(batch) != rows and all(has_rows_first(value, rows) for value in batch)
    return isinstance(batch, Tensor) and batch.ndim > 0 and len(batch) == rows
