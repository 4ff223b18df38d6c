"""One of --check's runs, in a process of its own: the user's script, with a RunFolder that notes every update."""

import os
import runpy
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trueloop.base.digests import digest_of
from trueloop.base.seeding import reseed
from trueloop.base.tensors import full_tensor, is_continuous
from trueloop.forward import agreement
from trueloop.forward.trials import Trials
from trueloop.processes import here
from trueloop.settings import Settings
from trueloop.storage.folder import RunFolder
from trueloop.storage.history import History

SAMPLE = 4096  # numbers of each tensor
NOT_STATE = ("history", "batches")  # the clock, and what the weights show anyway


@dataclass(frozen=True)
class Way:
    """How a run differs from the user's command."""

    updates: int
    processes: int = 1
    on_cpu: bool = False
    in_fp32: bool = False
    rows_a_piece: int | None = None
    probes: bool = False
    stops_half_way: bool = False


def run(script: str, argv: list[str], way: Way, out: Path, cwd: str, variables: dict[str, str]) -> None:
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(variables)
    log = os.open(out.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    torch.default_generator.seed()  # as in a new process, whatever this one was forked from
    np.random.seed()
    Recording.way = way
    sys.modules["trueloop"].RunFolder = Recording  # type: ignore[attr-defined]
    sys.argv = [script, *argv, f"--out={out}"]
    sys.path.insert(0, str(Path(script).parent))
    runpy.run_path(script, run_name="__main__")


class Recording(RunFolder):
    way: ClassVar[Any] = None

    def __init__(self, cfg: Settings) -> None:
        vars(cfg).update(trackers=["none"], stop_at=None, max_minutes=None, checkpoint_minutes=0, profile=False)
        vars(cfg).update(probe_rows=min(cfg.probe_rows or 32, 32), preview_every=2)
        cfg.cuda_graphs &= not here.on_cpu
        cfg.invocation.common.restart = False
        if self.way.rows_a_piece:
            cfg.micro_batch_size, cfg.invocation.common.gradient_accumulation_steps = self.way.rows_a_piece, None
        super().__init__(cfg)

    def start(self, history: History) -> None:
        super().start(history)
        cfg, model = self.cfg, self.forward.model
        vars(cfg).update(eval_every=2 * self.way.probes, patience=0, log_every=1, checkpoint_every=1)
        first = self.config.get("origin", {}).get("step", 0)
        updates = min(self.way.updates, history.total_steps - first)
        cfg.stop_at = first + (updates // 2 if self.way.stops_half_way else updates)
        self.gradients: dict[str, Tensor] = {}
        history.optimizer.register_step_pre_hook(lambda *_: self.note_gradients())
        if history.step == first:
            self.note("facts", self.facts())
            self.write_checkpoint(first, {"model": model.state_dict()}, is_whole=False)

    def read_checkpoint(self, like: dict[str, Any]) -> dict[str, Any]:
        self.state = like
        return super().read_checkpoint(like)

    def facts(self) -> dict[str, Any]:
        """By which a way may not apply."""
        forward, schedulers = self.forward, getattr(self.state.get("scheduler"), "schedulers", [])
        is_plateau = self.cfg.schedule == "plateau" or any(isinstance(each, ReduceLROnPlateau) for each in schedulers)
        narrow = any(weight.element_size() < 4 for weight in forward.model.parameters())
        narrow |= bool(forward.autocast_type and self.cfg.mixed_precision == "no")
        reasons = {
            "BatchNorm normalizes over a micro-batch": bool(forward.batch_norms.layers),
            "noise is drawn for each micro-batch": self.draws_noise(),
            "16-bit weights round too much": narrow,
            "a batch of one row cannot be cut": self.cfg.batch_size == 1,
        }
        return {
            "rows_a_piece": forward.batches.cutter.rows,
            "batch_size": self.cfg.batch_size,
            "follows_probes": is_plateau,
            "why_uncut": next((reason for reason, holds in reasons.items() if holds), None),
        }

    def draws_noise(self) -> bool:
        """In fetching a micro-batch, or in run_batch."""
        forward = self.forward
        rows = list(range(min(len(forward.batches.splits["train"]), forward.batches.cutter.rows)))
        with forward.leaving_no_trace(getattr(forward.task.run_batch, "__globals__", {})) as snapshot:
            trials = Trials(forward, snapshot, {module for module in forward.model.modules() if module.training})
            forward.batch_norms.prepare_for(len(rows))
            is_noisy = trials.run(rows, [rows])[0].is_noisy
            forward.batch_norms.release()
        fetched = []
        for seed in range(3):
            reseed("fetch", seed)
            fetched.append(digest_of(forward.batches.fetch(forward.batches.splits["train"], rows)))
        return is_noisy or len(set(fetched)) > 1

    def note_gradients(self) -> None:
        weights = self.forward.model.named_parameters(remove_duplicate=False)
        self.gradients = {f"model/{name}": sample_of(each.grad) for name, each in weights if each.grad is not None}

    def write_checkpoint(self, step: int, state: dict[str, Any], is_whole: bool = True) -> None:
        if not self.cfg.strategy:
            agreement.require_same_weights(self.forward.state)
        parts = {name: part for name, part in state.items() if name not in NOT_STATE}
        values = dict(flattened(parts | {"unlisted": self.forward.state.unlisted.changed()}))
        digests = {name: digest_of(full_tensor(value)) for name, value in values.items()}
        # Not the buffers: BatchNorm's mean follows the bias before it, which rounding alone moves.
        weights = [f"model/{name}" for name in self.forward.state.slots if name in self.forward.state.weight_names]
        samples = {name: sample_of(values[name]) for name in weights if is_continuous(values.get(name))}
        self.note(str(step), {"digests": digests, "samples": samples, "gradients": self.gradients})
        if is_whole and self.way.stops_half_way and step == self.cfg.stop_at:
            super().write_checkpoint(step, state)

    def note(self, name: str, value: Any) -> None:
        if here.rank == 0:
            torch.save(value, self.out / f"{name}.note")


def flattened(tree: Any, path: str = "") -> Any:
    if isinstance(tree, dict | list | tuple):
        for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from flattened(item, f"{path}/{key}".lstrip("/"))
    else:
        yield path, tree


def sample_of(tensor: Tensor) -> Tensor:
    flat = full_tensor(tensor).detach().to_dense().flatten()
    widest = torch.complex128 if flat.is_complex() else torch.float64
    return flat[:: len(flat) // SAMPLE | 1].to("cpu", widest, copy=True)
