"""The built-in optimizers. They divide the gradient and skip an update on the device, so the host need not wait."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueloop.tensors import full_tensor, is_sharded, local, sharded_like

ONE = torch.ones((), dtype=torch.float32, device="cpu")  # torch would convert a Python number in each update
USUAL = {(Tensor, torch.float32, torch.strided)}
MOST_GATHERED = 1 << 23  # numbers that Muon gathers from FSDP's shards at a time, unless one matrix has more


class Scaling(NamedTuple):
    """As the kernels take it: 32-bit scalars on the device."""

    divisor: Tensor
    taken: Tensor  # 1, or 0 if the update is skipped
    skipped: Tensor


class Fused(torch.optim.Optimizer):
    """It leaves out Optimizer's own set-up, whose wrappers cost a second to import and a third of a small update."""

    def __init__(self, param_groups: list[dict]) -> None:
        self.param_groups = param_groups
        self.state = defaultdict(dict)
        self.defaults = {"momentum": param_groups[0]["momentum"]}  # by which torch's schedulers find it

    @torch.no_grad()
    def step(self, divisor: Tensor | None = None, applied: Tensor | None = None) -> None:  # type: ignore[override]
        """Step along gradient / divisor, unless `applied` is false."""
        if divisor is None:
            divisor = next(local(weight) for group in self.param_groups for weight in group["params"]).real.new_ones(())
        divisor = divisor.float()
        taken = torch.ones_like(divisor) if applied is None else applied.float()
        scaling = Scaling(divisor, taken, skipped=ONE - taken)
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self.step_group(weights, group, scaling)

    def step_group(self, weights: list, group: dict, scaling: Scaling) -> None:
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad = None

    def slots(self, weights: list, name: str) -> list[Tensor]:
        for weight in weights:
            if self.state[weight].get(name) is None:
                self.state[weight][name] = torch.zeros_like(weight)
        return [self.state[weight][name] for weight in weights]


def as_kernels_need(rows: list[list[Tensor]]) -> Iterable[Iterable[tuple[Tensor, ...]]]:
    """From rows of a weight, its gradient and its state to columns: of one type, real, dense and laid out alike."""
    usual = {(type(gradient), gradient.dtype, gradient.layout) for _, gradient, *_ in rows} == USUAL
    if usual and all(map(Tensor.is_contiguous, chain(*rows))):
        return [zip(*rows, strict=True)]
    return converted(rows)


def converted(rows: list[list[Tensor]]) -> Iterator[Iterable[tuple[Tensor, ...]]]:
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
        yield zip(*alike, strict=True)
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
    def step_group(self, weights: list, group: dict, scaling: Scaling) -> None:
        momenta = [self.slots(weights, "momentum_buffer")] if group["momentum"] else []
        rows = [[weight, weight.grad, *momentum] for weight, *momentum in zip(weights, *momenta, strict=True)]
        for values, gradients, *buffers in as_kernels_need(rows):
            torch._fused_sgd_(
                values,
                gradients,
                buffers[0] if buffers else (),
                lr=group["lr"],
                momentum=group["momentum"],
                weight_decay=group["weight_decay"],
                dampening=0.0,
                nesterov=False,
                maximize=False,
                is_first_step=False,
                grad_scale=scaling.divisor,
                found_inf=scaling.skipped,
            )


class AdamWMuon(Fused):
    """Muon (Jordan et al., 2024) for the groups marked "muon", and torch's fused AdamW for the rest."""

    def step_group(self, weights: list, group: dict, scaling: Scaling) -> None:
        if "muon" not in group:
            self.adamw(weights, group, scaling)
            return
        for stack in stacks_of_equal_shape(weights):
            self.muon(stack, group, scaling)

    def adamw(self, weights: list, group: dict, scaling: Scaling) -> None:
        for values, gradients, first, second, steps in as_kernels_need(list(map(self.adamw_row, weights))):
            torch._foreach_add_(steps, [scaling.taken] * len(steps))
            torch._fused_adamw_(
                values,
                gradients,
                first,
                second,
                (),
                steps,
                lr=group["lr"],
                beta1=group["momentum"],
                beta2=group["beta2"],
                weight_decay=group["weight_decay"],
                eps=1e-8,
                amsgrad=False,
                maximize=False,
                grad_scale=scaling.divisor,
                found_inf=scaling.skipped,
            )

    def adamw_row(self, weight: Any) -> list[Tensor]:
        state = self.state[weight]
        if "step" not in state:
            state["exp_avg"] = torch.zeros_like(weight)
            state["exp_avg_sq"] = torch.zeros_like(weight)
            state["step"] = torch.zeros((), device=weight.device)
        return [weight, weight.grad, state["exp_avg"], state["exp_avg_sq"], state["step"]]

    def muon(self, weights: list, group: dict, scaling: Scaling) -> None:
        """On weights of one shape, as a stack."""
        beta, divisor, keep = group["momentum"], scaling.divisor, scaling.taken
        momenta = [local(momentum) for momentum in self.slots(weights, "momentum")]
        gradient = torch.stack([local(weight.grad).to_dense() for weight in weights])
        gradient = gradient.div_(divisor).nan_to_num_(0, 0, 0)  # so that a skipped update's share of 0 leaves no trace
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
