"""Buffers that every forward pass moves: BatchNorm's statistics, and the singular vectors of `spectral_norm`.

Each micro-batch moves them from the same start, and an update takes the mean. So no layout changes them.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.spectral_norm import SpectralNorm

from trueloop.base.tensors import as_vector, by_type, cut_like, fill_from, full_tensor
from trueloop.forward.model_state import ModelState, Slot
from trueloop.forward.totals import sum_over_pieces
from trueloop.loading.pieces import Part, Piece
from trueloop.processes import broadcast, here

POWER_ITERATIONS = 50


def is_batch_norm(module: nn.Module) -> bool:
    return any("BatchNorm" in kind.__name__ for kind in type(module).__mro__)  # libraries have their own


class BatchNorms:
    """The layers that normalize over a micro-batch."""

    def __init__(self, model: nn.Module, sees_lone_rows: bool) -> None:
        self.layers = [module for module in model.modules() if is_batch_norm(module) and module.training]
        synced = [layer for layer in self.layers if isinstance(layer, nn.SyncBatchNorm) and here.processes > 1]
        self.on_their_own = [layer for layer in self.layers if layer not in synced]
        self.sees_lone_rows = sees_lone_rows
        self.paused: set[nn.Module] = set()  # in the current micro-batch
        self.hooks: list[Any] = []

    def prepare_for(self, rows: int) -> None:
        """One value has no statistics, so it takes the running ones. SyncBatchNorm must stay in its collective."""
        self.release()
        if rows < 2:
            self.hooks = [layer.register_forward_pre_hook(self.pause_if_lone) for layer in self.on_their_own]

    def pause_if_lone(self, layer: nn.Module, inputs: tuple) -> None:
        values = inputs[0] if inputs else None
        has_several = isinstance(values, Tensor) and values.ndim > 1 and values.numel() > values.size(1)
        if layer.training and not (has_several and self.sees_lone_rows):
            layer.training = False
            self.paused.add(layer)

    def release(self) -> None:
        """After the backward pass, in which activation checkpointing runs the layers again."""
        while self.hooks:
            self.hooks.pop().remove()
        while self.paused:
            self.paused.pop().training = True


class Statistics:
    def __init__(self, slots: list[Slot], paused: set[nn.Module], in_turn: bool) -> None:
        self.slots = slots
        self.paused = paused  # the layers for which the current piece does not count
        self.in_turn = in_turn  # an older run's move on and on, and all processes take the main one's
        self.discard()

    def discard(self) -> None:
        self.start: list[Tensor] = []
        self.moves: dict[int, Tensor] = {}  # by piece: how far each number moved, and whether that counts
        self.running: Piece | None = None

    def buffers(self) -> list[list[Tensor]]:
        return by_type(slot.get() for slot in self.slots)

    def begin(self, piece: Piece, part: Part) -> None:
        if self.in_turn or not (part.count > 1 or part.pooled or part.ordered):
            return
        self.collect()
        self.start = self.start or list(map(as_vector, self.buffers()))
        self.running = piece

    def collect(self) -> None:
        """Only after the piece's backward pass, which may read the buffers."""
        if not self.running:
            return
        moves, groups = [], self.buffers()
        for start, buffers in zip(self.start, groups, strict=True):
            now = as_vector(buffers)
            moves.append(torch.where(now == start, 0, now - start))  # an infinite one has not moved by NaN
            fill_from(start, buffers)
        move = torch.cat(moves)
        move = move.to(torch.promote_types(move.dtype, torch.float32))
        both = torch.stack([move, self.counted(move, [buffer for buffers in groups for buffer in buffers])])
        self.moves[self.running.number] = both if self.running.rows else torch.zeros_like(both)
        self.running = None

    def counted(self, move: Tensor, buffers: list[Tensor]) -> Tensor:
        counts = torch.ones_like(move)
        if idle := {slot.get() for slot in self.slots if slot.module in self.paused}:
            parts = zip(buffers, cut_like(counts, buffers), strict=True)
            torch._foreach_zero_([part for buffer, part in parts if buffer in idle])
        return counts

    def finish(self, part: Part) -> None:
        self.collect()
        if self.moves:
            total, counts = sum_over_pieces(self.moves, part)
            means = (total / counts.real.clamp(min=1)).split(list(map(len, self.start)))
            for start, mean, buffers in zip(self.start, means, self.buffers(), strict=True):
                is_count = not (start.is_floating_point() or start.is_complex())
                fill_from(start + (mean.real.round().to(start.dtype) if is_count else mean), buffers)
        elif self.in_turn and part.pooled:
            broadcast([slot.get() for slot in self.slots])
        self.discard()


def statistics_of(model: nn.Module, batch_norms: BatchNorms, in_turn: bool) -> list[Statistics]:
    slots: list[Slot] = []
    for module in model.modules():
        if is_batch_norm(module) or isinstance(module, nn.modules.batchnorm._NormBase):
            slots += [Slot(module, name) for name, _ in module.named_buffers(recurse=False)]
    slots += [vector for _, _, *vectors in spectral_norms(model) for vector in vectors]
    return [Statistics(slots, batch_norms.paused, in_turn)] if slots else []


def spectral_norms(model: nn.Module) -> list[tuple[int, Slot, Slot, Slot]]:
    """The dimension, the weight, u and v, in both of torch's versions."""
    found: list[tuple] = []
    for module in model.modules():
        if isinstance(module, nn.utils.parametrize.ParametrizationList) and hasattr(module[0], "_u"):
            found.append((module[0].dim, Slot(module, "original"), Slot(module[0], "_u"), Slot(module[0], "_v")))
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                found.append((hook.dim, *(Slot(module, f"{hook.name}_{end}") for end in ("orig", "u", "v"))))
    return found


def singular_vectors(averages: dict[str, Tensor], state: ModelState) -> dict[str, Tensor]:
    """Those of `spectral_norm`, found anew: the mean of vectors that flip and turn belongs to no matrix."""
    names = {slot: name for name, slot in state.slots.items() if name in averages}
    found: dict[str, Tensor] = {}
    for dim, weight, left, right in spectral_norms(state.model):
        if {weight, left, right} <= names.keys():
            matrix = full_tensor(averages[names[weight]]).movedim(dim, 0).flatten(1)
            v = right.get().to(matrix)
            for _ in range(POWER_ITERATIONS):
                u = F.normalize(matrix @ v, dim=0)
                v = F.normalize(matrix.mH @ u, dim=0)
            found |= {names[left]: u, names[right]: v}
    return found
