"""A torch optimizer that honours `found_inf`, whatever it wraps. ZeRO, CUDA graphs and strategies are steps in it."""

from collections import ChainMap, OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from trueloop.base import accelerate_patches
from trueloop.base.profiling import named
from trueloop.base.tensors import Shared, cloned, is_sharded, local
from trueloop.config.invocation import tell
from trueloop.forward import agreement, batchnorm
from trueloop.forward.model_state import load
from trueloop.forward.module import Forward
from trueloop.messages import require
from trueloop.optim import saving
from trueloop.optim.building import build, has_modes, parts_of
from trueloop.optim.ema import EMA, Averaged
from trueloop.optim.fused import AdamWMuon, Fused, can_skip
from trueloop.optim.recorded import RecordedStep
from trueloop.processes import broadcast, here, share_out
from trueloop.replicas import averaging
from trueloop.replicas.replica import Replica
from trueloop.replicas.rounds import Rounds
from trueloop.settings import Settings


class Optimizer(torch.optim.Optimizer):
    """Wraps the task's build_optimizer, or else --optimizer. Build it after `accelerator.prepare`."""

    def __init__(self, forward: Forward, task: Any, cfg: Settings, own: Any = None) -> None:
        self.forward, self.cfg = forward, cfg
        accelerate_patches.leave_unwrapped(self)
        self.weights: dict[str, Tensor] = dict(forward.model.named_parameters())
        require(forward.state.trainable, "the model has no trainable parameters")
        self.built = build(forward.model, task, cfg, own)
        self.parts = parts_of(self.built)
        self.defaults = getattr(self.parts[0], "defaults", {})
        self._optimizer_step_pre_hooks = OrderedDict()  # into which torch's register_step_pre_hook puts them
        self._optimizer_step_post_hooks = OrderedDict()
        self.found_inf = torch.zeros((), dtype=torch.bool, device=here.device)  # if true, a step changes nothing
        self.steps = 0
        self.rounds: Rounds | None = None
        self.known_scales: list[float | None] = []
        self.scales()
        self.as_built = [saving.settings_of(group) for group in self.param_groups]
        self.owners: dict[Tensor, int] = {}  # under ZeRO, the process that alone has a weight's state and steps it
        if isinstance(self.built, AdamWMuon):
            self.built.stacks = not forward.batches.cutter.ordered
        # A replica that has only skipped has no moments to average, and Apple's kernels may ignore found_inf.
        self.skips_on_device = not (here.on_cpu or cfg.strategy) and can_skip(here.device)
        self.recorded: RecordedStep | None = None
        if cfg.parallel == "zero" and here.hosts:
            self.owners = share_out({weight: weight.numel() for weight in forward.state.trainable})
        elif cfg.cuda_graphs and isinstance(self.built, Fused) and self.skips_on_device:
            self.recorded = RecordedStep(self.built)
        if cfg.profile:
            vars(self)["update"] = named("optimizer")(self.update)

    def __getattr__(self, name: str) -> Any:
        """What else the wrapped optimizer has."""
        return getattr(vars(self).get("built"), name)

    @property
    def param_groups(self) -> list[dict]:  # type: ignore[override]
        if len(self.parts) == 1:
            return self.parts[0].param_groups
        return [group for part in self.parts for group in part.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.parts[0].state if len(self.parts) == 1 else ChainMap(*(dict(part.state) for part in self.parts))

    def add_param_group(self, param_group: dict) -> None:
        weights = param_group["params"]
        weights = [weights] if torch.is_tensor(weights) else list(weights)
        self.parts[-1].add_param_group(param_group | {"params": weights})
        self.param_groups[-1].setdefault("lr", self.cfg.lr)

    def scales(self) -> list[float | None]:
        """Each group's first rate over --lr, a ratio that the schedule keeps. None for a group without a rate."""
        for group in self.param_groups[len(self.known_scales) :]:
            first = group.get("initial_lr", group.get("lr"))  # a scheduler of torch's notes where it began
            self.known_scales.append(None if first is None else float(first) / self.cfg.lr)
        return self.known_scales

    def start_strategy(self, rate: Callable[[int], float]) -> None:
        """`Scheduler` calls it, since an algorithm may ask for the rate of any step."""
        inner, forward = self.parts[0] if len(self.parts) == 1 else self, self.forward
        replica = Replica(forward.model, forward.state.trainable, inner, rate, self.cfg, forward.batches.total_steps)
        self.rounds = Rounds(replica, forward.state)
        if replica.optimizer is not inner:  # the algorithm's own, which takes its rates from `rate`
            self.parts = [replica.optimizer]
            for group, scale in zip(self.param_groups, self.known_scales, strict=False):
                group["lr_scale"] = scale

    def clip_grad_norm_(self, max_norm: float) -> Tensor:
        """As torch's, over all of the model's gradients, but also sparse and sharded ones. 0 clips nothing."""
        gradients: list[Any] = [weight.grad for weight in self.forward.state.weights if weight.grad is not None]
        mesh = gradients[0].device_mesh if gradients and is_sharded(gradients[0]) else None
        gradients = list(map(local, gradients)) if mesh else gradients
        dense = [gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients]
        if not dense:
            return torch.zeros((), device=here.device)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense)))
        norm = norm if norm.element_size() >= 4 else norm.float()
        if mesh:  # over one copy of the shards, since under HSDP there are several
            dist.all_reduce(norm.square_(), group=mesh.get_group(mesh.ndim - 1))
            norm.sqrt_()
        if max_norm and self.cfg.invocation.common.clip_follows_lr:
            first = self.param_groups[0]
            peak = first.get("max_lr", self.cfg.lr * self.known_scales[0])
            max_norm = max(max_norm * float(first["lr"]) / peak, 1e-12)
        if max_norm and not here.on_cpu:
            torch._foreach_div_(gradients, (norm / max_norm).clamp_(min=1))
        elif max_norm and not norm.item() <= max_norm:  # on a CPU, looking costs no wait
            torch._foreach_div_(gradients, norm / max_norm)
        return norm

    def step(self) -> None:  # type: ignore[override]
        """If `found_inf`, weights and moments stay as they are, and the model's buffers go back to what they were."""
        self.call_hooks(self._optimizer_step_pre_hooks, _global_optimizer_pre_hooks)
        self.forward.end_update(self.found_inf)
        self.update(self.found_inf)
        self.steps += 1
        tell(self.cfg, step=self.steps)
        if self.cfg.strategy:
            require(self.rounds, "--strategy needs the rate of any step; use trueloop's Scheduler")
            self.rounds.after_update()  # type: ignore[union-attr]
        self.call_hooks(self._optimizer_step_post_hooks, _global_optimizer_post_hooks)

    def call_hooks(self, own: dict, of_all_optimizers: dict) -> None:
        """One of torch's optimizers calls the global hooks itself."""
        others = of_all_optimizers.values() if isinstance(self.parts[0], Fused) else ()
        for hook in (*others, *own.values()):
            hook(self, (self,), {})

    def update(self, skipped: Tensor) -> None:
        if self.owners:
            self.step_own_share(skipped)
        elif self.recorded:
            self.recorded(skipped)
        else:
            self.step_unless(skipped)

    def step_unless(self, skipped: Tensor) -> None:
        for part in self.parts:
            if self.skips_on_device and isinstance(part, Fused):
                part.step(skipped.float())
            elif self.skips_on_device and isinstance(part, torch.optim.Adam) and part.defaults.get("fused"):
                # Not torch's fused SGD, whose skipped first step leaves garbage as its momentum.
                part.found_inf = skipped.float()  # type: ignore[attr-defined]
                part.step()
                del part.found_inf  # type: ignore[attr-defined]
            elif not skipped:  # this makes the host wait
                part.step()

    def step_own_share(self, skipped: Tensor) -> None:
        """ZeRO's first stage. The weights stay whole, so any optimizer works."""
        hidden = {weight: weight.grad for weight, owner in self.owners.items() if owner != here.rank}
        for weight in hidden:
            weight.grad = None
        self.step_unless(skipped)
        for weight, gradient in hidden.items():
            weight.grad = gradient
        for rank in range(here.processes):
            broadcast([weight for weight, owner in self.owners.items() if owner == rank], rank)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """All of the model's gradients."""
        for weight in self.forward.state.weights:
            weight.grad = None

    def weights_to_score(self, ema: EMA | Averaged) -> dict[str, Any]:
        """State dicts, by the prefix of their scores. None is the model as it stands. All processes get the same."""
        state, averaged = self.forward.state, ema.weights()
        if self.rounds:
            sets = averaging.weight_sets(state.to_save(), averaged)
        else:
            agreement.require_same_weights(state)
            sets = {"val": self.evaluation_weights()} | ({"val_ema": averaged} if averaged else {})
        if self.cfg.bn_batches:
            sets = batchnorm.reestimate(self.forward, sets)
        return {name: agreement.as_on_main(weights, state) for name, weights in sets.items()}

    def evaluation_weights(self) -> dict[str, Any] | None:
        """Those that an optimizer's eval() puts into the model. Its way back rounds, so the model gets a copy back."""
        parts, state = list(filter(has_modes, self.parts)), self.forward.state
        if not parts:
            return None
        require(self.cfg.parallel != "zero", "an optimizer with eval() needs all of its state; use --parallel ddp")
        before = {name: cloned(value) for name, value in state.to_save().items()}
        for part in parts:
            part.eval()
        found = {name: cloned(value) for name, value in state.to_save().items()}
        for part in parts:
            part.train()
        load(state.model, before)
        return found

    def state_dict(self) -> dict[str, Any]:
        """Each weight's state goes by its name, so that any layout reads it."""
        slots, rests = zip(*(saving.taken_apart(part, self.weights) for part in self.parts), strict=True)
        saved = {"state": Shared(ChainMap(*slots)), "parts": list(rests), "steps": self.steps, "built": self.as_built}
        extras = {"scaler": self.forward.scaler, "strategy": self.rounds}
        return saved | {name: extra.state_dict() for name, extra in extras.items() if extra}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.steps = saved["steps"]
        tell(self.cfg, step=self.steps)
        rests = saved.get("parts") or saving.rests_of_format_2(self.parts, self.weights, saved["groups"])
        for part, rest in zip(self.parts, rests, strict=True):
            saving.put_together(part, self.weights, saved["state"], rest)
        for group, now, then in zip(self.param_groups, self.as_built, saved.get("built", ()), strict=False):
            # What a new flag or an edit has changed wins over what was saved.
            group |= {name: value for name, value in now.items() if then.get(name, value) != value}
        if scaler := self.forward.scaler:
            scaler.load_state_dict(scaler.state_dict() | saved.get("scaler", {}))
        if self.rounds:
            self.rounds.load_state_dict(saved["strategy"])
