"""A model's state as it really is: weights, buffers, extra state and modes, in whatever wrappers."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trueloop.messages import require, warn
from trueloop.model import cloned
from trueloop.state import Run

BUCKET_BYTES = 1 << 26


@dataclass(frozen=True)
class Slot:
    """Where a tensor lives. A module may put a new buffer there at any time."""

    module: nn.Module
    name: str

    def get(self) -> Tensor:
        return getattr(self.module, self.name)


def slots_of(model: nn.Module) -> dict[str, Slot]:
    """By the keys of `state_dict`, from which wrappers drop their own names. Extra state has no slot."""
    homes = {}
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            homes[id(tensor)] = Slot(module, name)
    return {key: homes[id(value)] for key, value in model.state_dict(keep_vars=True).items() if id(value) in homes}


def unsaved_names(run: Run, model: nn.Module) -> set[str]:
    """The frozen weights, if the task says SAVE_FROZEN = False."""
    save = getattr(run.task, "SAVE_FROZEN", True)
    return set() if (save(run.cfg) if callable(save) else save) else frozen_names(model)


def frozen_names(model: nn.Module) -> set[str]:
    state = model.state_dict(keep_vars=True)
    return {name for name, value in state.items() if isinstance(value, nn.Parameter) and not value.requires_grad}


def checksum_of(model: nn.Module, names: set[str]) -> str | None:
    hashed, state = hashlib.sha256(), model.state_dict()
    for name in sorted(names):
        hashed.update(state[name].cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return hashed.hexdigest()[:16] if names else None


class ModelState:
    def __init__(self, run: Run) -> None:
        self.run = run
        model = run.model
        self.parameters = list(model.parameters())
        run.parameters = [parameter for parameter in self.parameters if parameter.requires_grad]
        require(run.parameters, "the model has no trainable parameters")
        self.frozen = [parameter for parameter in self.parameters if not parameter.requires_grad]
        self.unsaved = unsaved_names(run, model)
        self.slots = slots_of(model)
        self.buffers = {key: slot for key, slot in self.slots.items() if not isinstance(slot.get(), nn.Parameter)}
        self.with_extra_state = [m for m in model.modules() if type(m).get_extra_state is not nn.Module.get_extra_state]
        start_training_mode(model, keep_frozen=run.format > 1)
        self.batch_norms = [m for m in model.modules() if "BatchNorm" in type(m).__name__ and m.training]
        synced = [module for module in self.batch_norms if isinstance(module, nn.SyncBatchNorm)]
        self.on_their_own = [m for m in self.batch_norms if run.processes == 1 or m not in synced]
        self.paused: list[nn.Module] = []
        self.before: list[tuple[list[Slot], list[torch.Size], Tensor]] = []
        self.odd_before: dict[Any, Any] = {}
        if run.trains:
            warn_of_16_bits(model)

    def to_save(self) -> dict[str, Any]:
        return {name: value for name, value in self.run.model.state_dict().items() if name not in self.unsaved}

    def use_batch_statistics(self, rows: int) -> None:
        """One row has none, so its pass takes the running ones. SyncBatchNorm must stay in its collective."""
        if self.run.model.training:
            for module in self.paused:
                module.training = True
            self.paused = [module for module in self.on_their_own if module.training] if rows < 2 else []
            for module in self.paused:
                module.training = False

    def check_frozen(self) -> None:
        """DDP, FSDP and the strategies exchange only the weights that were trainable at the start."""
        if self.run.processes > 1 or self.run.strategy or self.unsaved:
            require(
                all(parameter.grad is None for parameter in self.frozen),
                "a weight that build_model froze was unfrozen later; leave it trainable there, and freeze it in "
                "run_batch for as long as it should wait",
            )

    def remember(self) -> None:
        """Copy all that a pass may change, a dtype's buffers as one vector."""
        if not self.buffers and not self.with_extra_state:
            return
        by_type = defaultdict(list)
        self.odd_before = {module: cloned(module.get_extra_state()) for module in self.with_extra_state}
        for slot in dict.fromkeys(self.buffers.values()):
            buffer = slot.get()
            if buffer.layout == torch.strided:
                by_type[buffer.dtype].append(slot)
            else:
                self.odd_before[slot] = buffer.clone()
        self.before = [(slots, [slot.get().shape for slot in slots], as_vector(slots)) for slots in by_type.values()]

    def restore_unless(self, applied: Tensor) -> None:
        """Sparse buffers, extra state and buffers that have changed their shape make the host wait."""
        for slots, shapes, before in self.before:
            sizes = [shape.numel() for shape in shapes]
            if shapes == [slot.get().shape for slot in slots]:
                pieces = torch.where(applied, as_vector(slots), before).split(sizes)
                with torch.no_grad():
                    torch._foreach_copy_([slot.get() for slot in slots], list(map(Tensor.view, pieces, shapes)))
            elif not applied:
                for slot, piece, shape in zip(slots, before.split(sizes), shapes, strict=True):
                    setattr(slot.module, slot.name, piece.view(shape).clone())
        for owner, value in self.odd_before.items() if self.odd_before and not applied else ():
            if isinstance(owner, Slot):
                setattr(owner.module, owner.name, value.clone())
            else:
                owner.set_extra_state(cloned(value))

    def restore(self) -> None:
        self.restore_unless(torch.zeros((), dtype=torch.bool, device=self.run.device))

    def share_buffers(self) -> None:
        """All processes go on with the main one's statistics."""
        if buffers := [slot.get() for slots, _, _ in self.before for slot in slots]:
            dist._broadcast_coalesced(dist.group.WORLD, buffers, BUCKET_BYTES, 0)  # type: ignore[arg-type]


def as_vector(slots: list[Slot]) -> Tensor:
    return torch.cat([slot.get().detach().reshape(-1) for slot in slots])


def start_training_mode(model: nn.Module, keep_frozen: bool) -> None:
    """A frozen part that the task left in eval() stays there. The rest trains, even from `from_pretrained`."""
    resting = [module for part in parts_at_rest(model) for module in part.modules() if not module.training]
    model.train()
    for module in resting if keep_frozen else ():
        module.training = False


def parts_at_rest(parent: nn.Module) -> list[nn.Module]:
    parts = []
    for child in parent.children():
        trainable = [parameter.requires_grad for parameter in child.parameters()]
        # A part without weights, such as dropout, counts only if it was put in eval() apart from its parent.
        if not child.training and not any(trainable) and (trainable or parent.training):
            parts.append(child)
        else:
            parts += parts_at_rest(child)
    return parts


def warn_of_16_bits(model: nn.Module) -> None:
    narrow = [name for name, p in model.named_parameters() if p.requires_grad and p.element_size() < 4]
    if narrow:
        warn(
            f"{len(narrow)} trainable weights, such as {narrow[0]}, have 16 bits, in which small updates are lost; "
            "return model.float() from build_model, and use --mixed-precision bf16 for speed"
        )
