"""--deterministic: the pieces' gradients are added along one tree, whichever processes hold them.

The tree halves the range of the pieces again and again. A process keeps only the sums of finished branches, which
are logarithmically many, and sends a branch to the holder of its left sibling. The first holder ends with the whole.
"""

import bisect

import torch
import torch.distributed as dist
from torch import Tensor

from trueloop.base.tensors import as_vector, by_type, cut_like
from trueloop.forward.model_state import ModelState
from trueloop.loading.device import to_device
from trueloop.loading.pieces import Part, Piece, first_piece
from trueloop.processes import broadcast, here, wire

Branch = tuple[int, int]  # a range of pieces


class OrderedSum:
    def __init__(self, state: ModelState) -> None:
        self.state = state
        self.discard()

    def discard(self) -> None:
        self.sums: dict[Branch, list[Tensor]] = {}  # a vector a dtype, and one that counts each weight's uses
        self.running: Piece | None = None
        self.earlier: dict[Tensor, Tensor] = {}  # gradients that were there before this batch
        self.used: set[Tensor] = set()

    def begin(self, piece: Piece, part: Part) -> None:
        if part.count == 1 and not part.pooled:
            return
        if self.running:
            self.collect(part)
        else:
            self.earlier = self.take_gradients()
        self.running = piece

    def take_gradients(self) -> dict[Tensor, Tensor]:
        gradients = {weight: weight.grad for weight in self.state.trainable if weight.grad is not None}
        for weight in gradients:
            weight.grad = None
        return gradients  # type: ignore[return-value]

    def collect(self, part: Part) -> None:
        gradients = self.take_gradients()
        if self.running and self.running.number < part.count:  # one that --skip-rows has emptied adds zeros
            self.used.update(gradients)
            self.sums[self.running.number, self.running.number + 1] = self.as_vectors(gradients)
            self.add_siblings(0, part.count)

    def as_vectors(self, gradients: dict[Tensor, Tensor]) -> list[Tensor]:
        def dense(weight: Tensor) -> Tensor:
            return gradients[weight].to_dense() if weight in gradients else torch.zeros_like(weight)

        vectors = [as_vector(map(dense, group)) for group in by_type(self.state.trainable)]
        uses = torch.tensor([weight in gradients for weight in self.state.trainable], dtype=torch.int32)
        return [*vectors, to_device(uses)]

    def add_siblings(self, start: int, end: int) -> None:
        """All that can be added on this process."""
        if any(start <= low and high <= end and high - low < end - start for low, high in self.sums):
            middle = (start + end) // 2
            self.add_siblings(start, middle)
            self.add_siblings(middle, end)
            if (start, middle) in self.sums and (middle, end) in self.sums:
                self.sums[start, end] = self.sums.pop((start, middle))
                torch._foreach_add_(self.sums[start, end], self.sums.pop((middle, end)))

    def add_across(self, start: int, end: int, count: int) -> None:
        """All processes walk the tree in one order, so none waits for a message that another holds back."""
        middle = (start + end) // 2
        left, right = holder(start, count), holder(middle, count)
        if left == holder(end - 1, count):
            return
        self.add_across(start, middle, count)
        self.add_across(middle, end, count)
        if here.rank == right != left:
            for vector in self.sums.pop((middle, end)):
                dist.send(vector.to(wire()), left)
        elif here.rank == left != right:
            received = [torch.empty_like(vector, device=wire()) for vector in self.sums[start, middle]]
            for vector in received:
                dist.recv(vector, right)
            self.sums[middle, end] = [vector.to(here.device) for vector in received]
        self.add_siblings(start, end)

    def finish(self, part: Part) -> None:
        if not self.running:
            return
        self.collect(part)
        self.add_across(0, part.count, part.count)
        *vectors, uses = total = self.sums.get((0, part.count)) or self.as_vectors({})
        broadcast(total, holder(0, part.count))
        trainable = self.state.trainable
        if part.pooled and len(self.used) < len(trainable):  # only then does the host wait, as under DDP
            self.used = {weight for weight, count in zip(trainable, uses.tolist(), strict=True) if count}
        for vector, group in zip(vectors, by_type(trainable), strict=True):
            for weight, gradient in zip(group, cut_like(vector, group), strict=True):
                weight.grad = torch.empty_like(weight).copy_(gradient) if weight in self.used else None
        for weight, gradient in self.earlier.items():
            weight.grad = gradient if weight.grad is None else weight.grad + gradient
        self.discard()


def holder(piece: int, count: int) -> int:
    return bisect.bisect_right(range(here.processes), piece, key=lambda rank: first_piece(rank, count)) - 1
