"""The moving average of the weights."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.swa_utils import AveragedModel

from trueloop.base.tensors import as_vector, by_type, cloned, fill_from, is_continuous, is_dense, local, sharded_like
from trueloop.forward.model_state import load
from trueloop.forward.module import Forward
from trueloop.forward.statistics import singular_vectors
from trueloop.messages import require
from trueloop.processes import here


class EMA:
    """In 32 bits or more; empty if `decay` is 0. Counters and extra state are not averaged, but the model's."""

    def __init__(self, forward: Forward, decay: float) -> None:
        self.state, self.decay = forward.state, decay
        self.updates = torch.zeros((), dtype=torch.int64, device=here.device)
        self.averages: dict[str, Tensor] = {}  # by the keys of the model's state_dict
        for name, slot in self.state.slots.items() if decay else ():
            tensor = slot.get().detach()
            if is_continuous(tensor) and is_dense(tensor) and name not in self.state.unsaved:
                self.averages[name] = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        # Those that may not be finite, such as a mask or a quantizer's range. The model's values then stand.
        not_finite = {name for name, average in self.averages.items() if not local(average).isfinite().all()}
        self.odd = [name for name in self.averages if name in self.state.buffers or name in not_finite]

    def update(self, applied: Tensor) -> None:
        """If `applied`. The decay warms up, so that a short run's average is not stale."""
        if not self.averages:
            return
        self.updates += applied
        share = (1 - ((1 + self.updates) / (10 + self.updates)).clamp(max=self.decay)) * applied
        with torch.no_grad():
            current = {name: local(self.state.slots[name].get()).to(each.dtype) for name, each in self.averages.items()}
            for name in self.odd:
                if local(self.averages[name]).shape != current[name].shape:  # a buffer that grew starts anew
                    self.averages[name] = current[name].clone()
            averages = [local(average) for average in self.averages.values()]
            shares = {dtype: share.to(dtype) for dtype in {average.dtype for average in averages}}
            torch._foreach_lerp_(averages, list(current.values()), [shares[average.dtype] for average in averages])
            odd = [local(self.averages[name]) for name in self.odd]
            for mixed, now in zip(by_type(odd), by_type(current[name] for name in self.odd), strict=True):
                vector = as_vector(mixed)
                fill_from(torch.where(vector.isfinite(), vector, as_vector(now)), mixed)

    def weights(self) -> dict[str, Any]:
        """A whole state_dict, or an empty one if nothing is averaged."""
        if not self.decay:
            return {}
        rest = {name: cloned(value) for name, value in self.state.to_save().items() if name not in self.averages}
        return rest | self.averages | singular_vectors(self.averages, self.state)

    def state_dict(self) -> dict[str, Any]:
        return self.state.by_kind(self.averages) | {"updates": int(self.updates)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.updates.fill_(saved["updates"])
        found = saved["weights"] | saved["buffers"]
        for name, average in self.averages.items():
            if average.shape == found[name].shape:
                average.copy_(sharded_like(average, found[name]))
            else:
                self.averages[name] = found[name]


class Averaged:
    """torch's AveragedModel, with the calls and the checkpoint of `EMA`."""

    def __init__(self, averaged: AveragedModel, forward: Forward) -> None:
        self.averaged, self.state = averaged, forward.state
        same = averaged.module.state_dict().keys() == forward.model.state_dict().keys()
        require(same, "AveragedModel must be given the whole plain model, as in AveragedModel(model)")

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("averaged"), name)

    def update(self, applied: Tensor) -> None:
        if applied:  # the host waits here, as it does in update_parameters anyway
            self.averaged.update_parameters(self.state.model)

    def weights(self) -> dict[str, Any]:
        return self.state.without_unsaved(self.averaged.module.state_dict())

    def state_dict(self) -> dict[str, Any]:
        return self.state.by_kind(self.weights()) | {"updates": int(self.averaged.n_averaged)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.averaged.n_averaged.fill_(saved["updates"])
        load(self.averaged.module, saved["weights"] | saved["buffers"])
