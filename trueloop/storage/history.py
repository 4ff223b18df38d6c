"""What a run logs: the means of its updates, history.csv, the trackers, and the probes' lines."""

import csv
import math
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, TextIO

import torch
from accelerate import Accelerator
from torch import Tensor

from trueloop.base.accelerate_patches import send_logs_to
from trueloop.base.clock import PHASES, clock, device_name, peak_memory_bytes
from trueloop.base.tensors import to_host
from trueloop.config.invocation import out_of
from trueloop.forward.meter import Meter
from trueloop.forward.totals import Totals
from trueloop.messages import log, require, warn
from trueloop.optim.optimizer import Optimizer
from trueloop.processes import gather, here
from trueloop.replicas.meter import ReplicaMeter
from trueloop.settings import Settings
from trueloop.storage import trackers

LONGEST_ROW = 1 << 16
PEAK_TFLOPS = {"A100": 312, "H100": 989, "H200": 989}


class History:
    """From here on, `accelerator.log` also writes history.csv, and takes scalar tensors, texts and pictures."""

    def __init__(self, accelerator: Accelerator, optimizer: Optimizer, cfg: Settings) -> None:
        require(
            isinstance(optimizer, Optimizer),
            "one of torch's optimizers must first pass through `prepare`; take that line from today's train.py",
        )
        trackers.check(cfg)
        self.accelerator, self.optimizer, self.cfg = accelerator, optimizer, cfg
        self.total_steps = optimizer.forward.batches.total_steps
        self.meter = ReplicaMeter(optimizer.rounds) if optimizer.rounds else Meter(str(cfg.out))
        self.progress: Any = optimizer.forward.batches  # until `open` is given the loop's own
        self.bytes = 0  # of history.csv at the checkpoint
        self.earlier_seconds = 0.0  # of the starts before this one
        self.file: TextIO | None = None  # on the main process
        send_logs_to(accelerator, self.log)

    @property
    def step(self) -> int:
        return self.progress.step

    def open(self, progress: Any) -> None:
        """Cut history.csv back to the checkpoint, so that each step is in it once."""
        self.progress = progress or self.progress
        if here.rank == 0:
            path = out_of(self.cfg) / "history.csv"
            self.file = here.cleanup.enter_context(path.open("a", encoding="utf-8", newline=""))
            if self.file.tell() < self.bytes:
                warn(f"{path} has lost its end, so the curves have a gap before step {self.step}")
            kept = self.file.seek(self.file.truncate(end_of_rows(path, self.bytes)))
            trackers.start(self.accelerator, self.cfg, self.step + 1 if self.bytes else 0)
            if not kept:
                self.file.write("step,name,value\n")
        clock.reset()
        self.timed = self.meter.so_far
        self.first_step, self.opened_at = self.step, time.monotonic()

    def add(self, totals: Totals, applied: Tensor, scalars: dict[str, Any]) -> None:
        """An update's pairs and more scalars. Each is logged as train/<name>, by its mean since the last log line."""
        if values := self.meter.add(self.step, totals, applied, scalars):
            self.log(values)

    def is_due(self) -> bool:
        """Whether to log now: every --log-every updates, and under a strategy once the processes meet."""
        every = self.cfg.log_every or 1
        return self.meter.met and (self.step // every > self.meter.logged_at // every or self.step == self.total_steps)

    def means(self) -> dict[str, float]:
        """Since the last call, with the counts so far and the speed. This is where the host waits for the GPU."""
        row = self.meter.close_window(self.step) | self.optimizer.forward.batches.counters()
        return {f"train/{name}": value for name, value in row.items()} | self.speeds()

    def speeds(self) -> dict[str, float]:
        clock.enter("train")
        perf = {f"{phase}_seconds": clock.seconds.pop(phase, 0.0) for phase in PHASES}
        for name in ("_rows", "_count"):
            done = self.meter.so_far[name][0] - self.timed.get(name, (0, 0))[0]
            perf[f"{name[1:]}_per_second"] = done / max(perf["data_seconds"] + perf["train_seconds"], 1e-9)
        self.timed = self.meter.so_far
        perf["peak_memory_mb"] = peak_memory_bytes() / 2**20
        forward = self.optimizer.forward
        peak = self.cfg.peak_tflops or next((each for name, each in PEAK_TFLOPS.items() if name in device_name()), 0)
        if peak and hasattr(forward.task, "flops_per_row"):
            flops = perf["rows_per_second"] * forward.task.flops_per_row(self.cfg, forward.batches.meta)
            perf["mfu"] = flops / (peak * 1e12 * here.processes)
        return {f"perf/{name}": value for name, value in perf.items()}

    def log(self, values: dict[str, Any], step: int | None = None, log_kwargs: dict | None = None) -> None:
        step = self.step if step is None else step
        shown = {name: value for name, value in values.items() if is_preview(value)}
        rest = {name: value for name, value in values.items() if name not in shown}
        scalars = (value.reshape(()) if torch.is_tensor(value) else value for value in rest.values())
        found = to_host(scalars)  # on all processes, since a sharded tensor must be gathered
        numbers = {name: value if type(value) is int else float(value) for name, value in zip(rest, found, strict=True)}
        if self.file:
            csv.writer(self.file, lineterminator="\n").writerows([step, *row] for row in numbers.items())
            self.file.flush()
            Accelerator.log(self.accelerator, numbers, step, log_kwargs or {})
            for name, value in shown.items():
                trackers.show_preview(self.accelerator.trackers, out_of(self.cfg), name, value, step)

    def show(self, scores: dict[str, float]) -> None:
        """A probe's line, by which a job without a terminal can be followed."""
        loss = self.meter.recent_loss()
        training = {} if loss is None else {"train/loss": float(loss)}
        parts = [f"step {self.step}/{self.total_steps}", format_scores(training | scores)]
        spent = f"{as_time(self.seconds())} spent"
        if rate := (self.step - self.first_step) / (time.monotonic() - self.opened_at):
            spent = f"{rate:.3g} updates/s, {spent}, {as_time((self.total_steps - self.step) / rate)} left"
        log.info("  ".join(filter(None, [*parts, f"({spent})"])))
        if not math.isfinite(scores.get(self.cfg.monitor, 0)):
            warn(f"{self.cfg.monitor} was not finite in a probe, which best/ passes over; check the data and --lr")

    def seconds(self) -> float:
        """Over all starts of the run, without what a kill took back."""
        return self.earlier_seconds + time.monotonic() - here.started

    def state_dict(self) -> dict[str, Any]:
        size, seconds = gather((self.file and self.file.tell(), self.seconds()))[0]
        return {"meter": self.meter.state_dict(), "bytes": size, "seconds": seconds}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.meter.load_state_dict(saved["meter"])
        self.bytes, self.earlier_seconds = saved["bytes"], saved["seconds"]


def end_of_rows(path: Path, most_bytes: int) -> int:
    """Where the last whole row within so many bytes ends."""
    with path.open("rb") as file:
        start = file.seek(max(min(most_bytes, path.stat().st_size) - LONGEST_ROW, 0))
        return start + file.read(min(most_bytes, LONGEST_ROW)).rfind(b"\n") + 1


def is_preview(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, Tensor) and (value.ndim > 1 or value.numel() != 1))


def format_scores(scores: dict[str, Any]) -> str:
    shown = [name for name, value in scores.items() if isinstance(value, float) and name.count("/") == 1]
    return "  ".join(f"{name} {scores[name]:.5g}" for name in shown if not name.startswith("perf/"))


def as_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
