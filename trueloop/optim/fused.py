"""The built-in optimizers. They skip an update on the device, so the host need not wait."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from trueloop.base.tensors import full_tensor, is_sharded, local, sharded_like

USUAL = {(Tensor, torch.float32, torch.strided)}
ONE = torch.ones((), dtype=torch.float32, device="cpu")  # a CPU would make one of a plain number, for each use
MOST_GATHERED = 1 << 23  # numbers that Muon gathers from FSDP's shards at a time, unless one matrix has more


class Fused(torch.optim.Optimizer):
    """It leaves out Optimizer's own set-up, whose wrappers cost a second to import and a third of a small update."""

    def __init__(self, param_groups: list[dict]) -> None:
        self.param_groups = param_groups
        self.state = defaultdict(dict)
        self.defaults = param_groups[1] | {"params": None}  # torch's schedulers look for the momentum there

    def step(self, skipped: Tensor | None = None) -> None:  # type: ignore[override]
        """`skipped` is 1 or 0, as a 32-bit scalar on the device."""
        with torch.set_grad_enabled(False):
            for group in self.param_groups:
                if weights := [weight for weight in group["params"] if weight.grad is not None]:
                    self.step_group(weights, group, skipped)

    def step_group(self, weights: list, group: dict, skipped: Tensor | None) -> None:
        raise NotImplementedError

    def add_param_group(self, param_group: dict) -> None:
        self.param_groups.append(self.defaults | param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None

    def slots(self, weights: list, name: str) -> list[Tensor]:
        for weight in weights:
            if self.state[weight].get(name) is None:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


def as_kernels_need(rows: list[list[Tensor]]) -> Iterable[Iterable[list]]:
    """From rows of a weight, its gradient and its state to columns: of one type, real, dense and laid out alike."""
    usual = {(type(gradient), gradient.dtype, gradient.layout) for _, gradient, *_ in rows} == USUAL
    if usual and all(map(Tensor.is_contiguous, chain(*rows))):
        return [map(list, zip(*rows, strict=True))]
    return converted(rows)


def converted(rows: list[list[Tensor]]) -> Iterator[Iterable[list]]:
    """Yields the columns of each type, and then writes any copies back."""
    by_type, copies = defaultdict(list), []
    for row in rows:
        if is_sharded(row[0]):
            row = list(map(local, row))
        if not is_plain(row):
            originals = row
            row = [tensor.to_dense().resolve_conj().contiguous() for tensor in row]
            copies += [(a, b) for a, b in zip(originals, row, strict=True) if a is not b and a is not originals[1]]
            row = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in row]
        by_type[row[0].dtype].append(row)
    for alike in by_type.values():
        yield map(list, zip(*alike, strict=True))
    for original, copy in copies:
        original.copy_(copy)


def is_plain(row: list[Tensor]) -> bool:
    first = row[0]
    if first.is_complex() or row[1].is_sparse:
        return False
    if all(map(Tensor.is_contiguous, row)):
        return True
    strides = {tensor.stride() for tensor in row if tensor.ndim}
    return first.is_contiguous(memory_format=torch.channels_last) and len(strides) == 1


class SGD(Fused, torch.optim.SGD):
    def step_group(self, weights: list, group: dict, skipped: Tensor | None) -> None:
        momenta = [self.slots(weights, "momentum_buffer")] if group["momentum"] else []
        rows = [[weight, weight.grad, *momentum] for weight, *momentum in zip(weights, *momenta, strict=True)]
        for values, gradients, *buffers in as_kernels_need(rows):
            sgd(
                values,
                gradients,
                buffers[0] if buffers else [None] * len(values),
                lr=group["lr"],
                momentum=group["momentum"],
                weight_decay=group["weight_decay"],
                dampening=0.0,
                nesterov=False,
                maximize=False,
                fused=True,
                found_inf=skipped,
            )


class AdamWMuon(Fused):
    """Muon (Jordan et al., 2024) for the groups marked "muon", and torch's fused AdamW for the rest."""

    stacks = True  # Muon's matrices of one shape, which is faster, but rounds by how many there are

    def step_group(self, weights: list, group: dict, skipped: Tensor | None) -> None:
        if "muon" not in group:
            self.adamw(weights, group, skipped)
            return
        keep = torch.ones((), device=weights[0].device) if skipped is None else 1 - skipped
        for stack in stacks_of_equal_shape(weights) if self.stacks else [[weight] for weight in weights]:
            self.muon(stack, group, keep)

    def adamw(self, weights: list, group: dict, skipped: Tensor | None) -> None:
        for values, gradients, first, second, steps in as_kernels_need(list(map(self.adamw_row, weights))):
            # The kernel itself: torch's `adamw` would sort these by device and type again, which costs as much.
            torch._foreach_add_(steps, [ONE] * len(steps) if steps[0].is_cpu else 1)
            torch._fused_adamw_(
                values,
                gradients,
                first,
                second,
                [],
                steps,
                lr=group["lr"],
                beta1=group["momentum"],
                beta2=group["beta2"],
                weight_decay=group["weight_decay"],
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                found_inf=skipped,
            )
            if skipped is not None:
                torch._foreach_sub_(steps, [skipped] * len(steps))

    def adamw_row(self, weight: Any) -> list[Tensor]:
        state = self.state[weight]
        if "step" not in state:
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
            state["step"] = torch.zeros((), dtype=torch.float32, device=weight.device)  # as the kernel reads it
        return [weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], state["step"]]

    def muon(self, weights: list, group: dict, keep: Tensor) -> None:
        """On weights of one shape, as a stack. `keep` is 0 if the update is skipped, and else 1."""
        beta = group["momentum"]
        momenta = [local(momentum) for momentum in self.slots(weights, "momentum")]
        gradient = torch.stack([local(weight.grad).to_dense() for weight in weights])
        gradient = gradient.nan_to_num_(0, 0, 0)  # so that a skipped update's share of 0 leaves no trace
        momentum = torch.stack(momenta).lerp_(gradient, (keep * (1 - beta)).to(gradient.dtype))
        torch._foreach_copy_(momenta, momentum.unbind())
        nesterov = gradient.lerp_(momentum, beta)
        if is_sharded(weights[0]):
            nesterov = torch.stack([gathered(weight, part) for weight, part in zip(weights, nesterov, strict=True)])
        matrices = orthogonalize(nesterov.flatten(2).to(group["muon"])).to(gradient.dtype).nan_to_num_(0, 0, 0)
        rate = group["lr"] * keep
        updates = (matrices * (rate * max(1, matrices.size(1) / matrices.size(2)) ** 0.5)).contiguous()
        shards = [local(sharded_like(w, update.view(w.shape))) for w, update in zip(weights, updates, strict=True)]
        values = [local(weight) for weight in weights]
        if group["weight_decay"]:
            torch._foreach_mul_(values, 1 - rate * group["weight_decay"])
        torch._foreach_sub_(values, shards)


def can_skip(device: torch.device) -> bool:
    """Whether its fused kernels honour found_inf."""
    weight = torch.ones(1, dtype=torch.float32, device=device)
    weight.grad = weight.clone()
    group = {"params": [weight], "lr": 1.0, "momentum": 0.5, "beta2": 0.5, "weight_decay": 0.0}
    for kind in (SGD, AdamWMuon):
        kind([group, group]).step(weight.new_ones(()))
    return weight.item() == 1


def stacks_of_equal_shape(weights: list) -> Iterator[list]:
    by_shape = defaultdict(list)
    for weight in weights:
        by_shape[weight.shape, weight.dtype].append(weight)
    for equals in by_shape.values():
        most = max(1, MOST_GATHERED // equals[0].numel()) if is_sharded(equals[0]) else len(equals)
        for start in range(0, len(equals), most):
            yield equals[start : start + most]


def gathered(weight: Any, shard: Tensor) -> Tensor:
    """The whole of a tensor that is sharded as `weight` is."""
    whole = torch.empty_like(weight)
    local(whole).copy_(shard)
    return full_tensor(whole)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1."""
    if matrices.size(1) > matrices.size(2):
        return orthogonalize(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
