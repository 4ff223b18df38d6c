"""--replay: what one update is made of. It only looks, so the update comes out as it did."""

import copy
import math
from collections import defaultdict
from operator import itemgetter
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import nn
from torch.utils._pytree import tree_leaves

from trueloop.base.seeding import reseed
from trueloop.base.tensors import full_tensor, is_continuous, is_dense, to_host
from trueloop.forward.module import Forward
from trueloop.forward.trials import after_each_module, eagerly, has_rows_first, quiet_modules
from trueloop.loading.device import to_device
from trueloop.loading.pieces import Part, Piece
from trueloop.processes import gather, here


class Autopsy:
    """Every process looks at the pieces of all, as FSDP needs."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.losses: dict[Any, float] = {}  # by row
        self.norms: dict[str, float] = {}  # of the summed gradient, by layer
        self.first_not_finite = ""
        self.has_looked = False

    def attach(self, forward: Forward) -> "Autopsy":
        self.forward = forward
        here.cleanup.callback(delattr, self, "forward")  # which holds FSDP's process groups
        return self

    def begin(self, piece: Piece, part: Part) -> None:
        done = vars(self.forward.cfg).get("step", part.step)  # which --cuda-graphs leaves out
        if self.has_looked or done + 1 != self.step:
            return
        self.has_looked = True
        for each in (each for pieces in gather(part.pieces) for each in pieces if each.rows):
            self.first_not_finite = self.first_not_finite or self.find_not_finite(each)
            for place in range(0 if self.forward.coupled else each.rows):
                row = each.numbers[place] if each.numbers else f"{place} of micro-batch {each.number}"
                self.losses[row] = self.loss_of(each, place)

    def finish(self, part: Part) -> None:
        if self.has_looked and not self.norms:
            squares: dict[str, float] = defaultdict(float)
            for name, weight in self.forward.model.named_parameters():
                if weight.grad is not None:
                    sizes = full_tensor(weight.grad).detach().to_dense().cpu().abs().double()
                    squares[name.rpartition(".")[0] or name] += float(sizes.square().sum())
            self.norms = {name: math.sqrt(square) for name, square in squares.items()}

    def discard(self) -> None:
        pass

    def run(self, batch: Any, piece: Piece, quiet: set[nn.Module]) -> Any:
        forward = self.forward
        with forward.leaving_no_trace(getattr(forward.task.run_batch, "__globals__", {})), eagerly():
            for module in quiet:
                module.training = False
            forward.batch_norms.prepare_for(piece.rows)
            reseed(forward.cfg.seed, "train", *piece.noise or ())
            with torch.set_grad_enabled(forward.cfg.parallel != "fsdp"):
                outputs = forward.with_model(forward.task.run_batch, to_device(copy.deepcopy(batch)), forward.cfg)
            forward.batch_norms.release()
        return outputs

    def loss_of(self, piece: Piece, place: int) -> float:
        """The row's sum, by which it weighs in the update."""
        if has_rows_first(piece.data, piece.rows):
            batch = recursively_apply(itemgetter([place]), piece.data)
        else:
            batch = self.forward.batches.fetch_numbered(piece.numbers[place : place + 1])
        return to_host(self.run(batch, piece, quiet_modules(self.forward))["loss"])[0]

    def find_not_finite(self, piece: Piece) -> str:
        found: list[str] = []
        names = {module: name or "the model" for name, module in self.forward.model.named_modules()}

        def note(module: nn.Module, inputs: Any, output: Any) -> None:
            if not found and not is_finite(output):
                cause = "" if is_finite(inputs) else ", whose input was not finite either"
                found.append(f"{names[module]} ({type(module).__name__}){cause}")

        with after_each_module(self.forward.model, note):
            self.run(piece.data, piece, set())
        return "".join(found)


def is_finite(value: Any) -> bool:
    return all(leaf.isfinite().all() for leaf in tree_leaves(value) if is_continuous(leaf) and is_dense(leaf))
