"""The replicas' common model: an equal start, buffers that follow the syncs, and the weights to score."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trueloop.model import cloned
from trueloop.processes import gather
from trueloop.replicas.replica import Replica, flatten, from_first, sum_over_all, unflatten, unflatten_into
from trueloop.state import Run


def start_equal(run: Run) -> None:
    """As DDP does, in case build_model drew noise from elsewhere than the seeded generators."""
    if run.group:
        tensors = [tensor for tensor in run.model.state_dict().values() if is_float(tensor)]
        unflatten_into(tensors, from_first(flatten(tensors)))
        for name, average in run.ema.items():
            average.copy_(run.model_state.slots[name].get().detach())


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def float_buffers(run: Run) -> list[Tensor]:
    return [slot.get() for _, slot in sorted(run.model_state.buffers.items()) if is_float(slot.get())]


class Buffers:
    """Running statistics and codebooks are averaged whenever a sync has made the weights equal.

    Only buffers that have moved travel: masks and scalers would cost bytes and pick up rounding.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.remember()

    def remember(self) -> None:
        self.before = [buffer.clone() for buffer in float_buffers(self.run)]

    def moved(self) -> set[int]:
        pairs = enumerate(zip(float_buffers(self.run), self.before, strict=True))
        return {index for index, (now, before) in pairs if not torch.equal(now, before)}

    def average_if_replicas_agree(self, replica: Replica, moved_earlier: set[int]) -> None:
        if not self.before or not self.run.group:
            return
        checksums, moved = zip(*gather(self.run, (replica.checksum(), moved_earlier | self.moved())), strict=True)
        moved_earlier.update(*moved)
        if moved_earlier and len(set(checksums)) == 1:
            buffers = float_buffers(self.run)
            buffers = [buffers[index] for index in sorted(moved_earlier)]
            unflatten_into(buffers, replica.mean(flatten(buffers)))


def weight_sets(replica: Replica) -> dict[str, Any]:
    """State dicts to score, the same on every process. This traffic is not training's, and is not counted."""
    run, own = replica.run, replica.run.model_state.to_save()

    def mean(vector: Tensor) -> Tensor:
        return sum_over_all(vector).div_(replica.processes)

    average, first = combined(run, own, mean, from_first)
    sets = {"val": average, "val_local": first}
    return sets | ({"val_ema": combined(run, run.ema.as_weights(), mean)[0]} if run.ema else {})


def combined(run: Run, own: dict[str, Tensor], *ways: Callable[[Tensor], Tensor]) -> list[dict[str, Tensor]]:
    """A state dict for each way to combine the replicas. Tensors on which they agree are neither sent nor rounded."""
    floats = {name: tensor for name, tensor in own.items() if is_float(tensor)}
    checksums = torch.stack([flatten([tensor]).view(torch.int32).sum() for tensor in floats.values()]).tolist()
    by_tensor = zip(*gather(run, checksums), strict=True)
    names = [name for name, sums in zip(floats, by_tensor, strict=True) if len(set(sums)) > 1]
    copy = {name: cloned(tensor) for name, tensor in own.items()}
    if not names:
        return [copy] * len(ways)
    tensors = [own[name] for name in names]
    results = [zip(names, unflatten(way(flatten(tensors)), tensors), strict=True) for way in ways]
    return [copy | {name: tensor.to(own[name].dtype) for name, tensor in result} for result in results]
