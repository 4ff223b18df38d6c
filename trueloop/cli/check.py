"""--check: run a command's first updates in several ways, and compare the state. The script is a black box."""

import math
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
from dataclasses import replace
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from trueloop.base.errors import in_a_library
from trueloop.base.run_files import read_history
from trueloop.cli import recording, rendezvous
from trueloop.cli.recording import Way
from trueloop.cli.start import default_threads, own_device
from trueloop.messages import is_main, log, require
from trueloop.settings import Settings

UPDATES = 6
# A fork of a server that has only imported is quick, and safe beside a GPU and on a Mac.
FORKS = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
FIRST_START = "spawn"  # so that one run has other hashes, and so another order of sets
SLOW_IMPORTS = ["trueloop.cli.recording", "torch._dynamo", "torch.distributed.checkpoint"]
OF_A_LAUNCHER = r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|(SLURM|OMPI|PMIX?|MV2|TORCHELASTIC|PARALLELISM)_.*"
CURES = {
    "again": "Draw noise from the global generators of torch, NumPy or random, sort each set, and leave out the clock",
    "probes": "Something outside the model is changed by a probe; change it only `if model.training`",
    "resume": "Something that training changes is not saved; keep it in `state`, or in a buffer of the model",
    "processes": "Something uses one process's share, as `batch` and `totals` are; all-reduce it, or use the gradients",
    "cut": "Something depends on the micro-batches; add up sums and counts over them, and act once an update",
}
ROUNDING = 0.02  # of how far a tensor has moved
LOGGED_ROUNDING = 2e-3
ONLY_ROUNDING = 1e-4  # a gradient below this share of the model's usual one, which Adam makes a full step of


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def check(script: Any, argv: list[str], cfg: Settings) -> dict[str, str]:
    """Prints a line for each way, and returns them."""
    require(hasattr(script, "__file__"), "--check needs the script in a file")
    rendezvous.export_rank()
    if not is_main():  # it starts its own processes
        return {}
    lines: dict[str, str] = {}
    with tempfile.TemporaryDirectory(prefix="trueloop-check-") as top:
        ways = Ways(Runs(str(Path(script.__file__).resolve()), argv, cfg, Path(top)), cfg)
        for name, cure in CURES.items():
            try:
                if lines.get("again", "").startswith("FAILED"):
                    raise Skipped("two equal runs differ already")
                difference = getattr(ways, name)()
                lines[name] = f"FAILED: {difference}. {cure}" if difference else "ok"
            except Failed as error:
                lines[name] = f"FAILED: {error}. {cure}"
            except Skipped as reason:
                lines[name] = f"skipped: {reason}"
            log.info(f"{name:10} {lines[name]}")
    failed = [name for name, line in lines.items() if line.startswith("FAILED")]
    require(not failed, f"--check failed in {', '.join(failed)}")
    return lines


class Ways:
    """Each returns the first difference, if there is one."""

    def __init__(self, runs: "Runs", cfg: Settings) -> None:
        self.runs, self.cfg = runs, cfg
        self.lacks_cards = runs.device.type != "cpu" and torch.accelerator.device_count() < 2
        self.has_roles = bool(cfg.strategy or cfg.shards)
        asked = cfg.invocation.common.check
        self.plain = Way(UPDATES if asked is True else int(asked or 0))
        if self.has_roles:
            self.plain = replace(self.plain, processes=2, on_cpu=self.lacks_cards)
        try:
            self.first = runs.of(self.plain, start=FIRST_START)
        except Failed as error:
            raise ValueError(f"--check cannot run the command: {error}") from None
        self.facts = torch.load(self.first / "facts.note")
        rows, size = self.facts["rows_a_piece"], self.facts["batch_size"]
        self.finer = math.ceil(rows / 2) if rows > 1 else min(2, size)

    def again(self) -> str | None:
        return in_bits(self.first, self.runs.anew(self.plain))

    def probes(self) -> str | None:
        if self.facts["follows_probes"]:
            raise Skipped("the schedule follows the probes")
        probed = self.runs.of(replace(self.plain, probes=True))
        return in_bits(self.first, probed, ("model/", "optimizer/", "ema/", "unlisted/"))

    def resume(self) -> str | None:
        stopped = self.runs.of(replace(self.plain, stops_half_way=True))
        return in_bits(self.first, self.runs.anew(self.plain, stopped))

    def processes(self) -> str | None:
        if self.has_roles:
            raise Skipped("a strategy and --shards give each process a role of its own")
        rows = min(self.finer, self.facts["rows_a_piece"])
        one = replace(self.in_fp32(), rows_a_piece=rows, on_cpu=self.lacks_cards)
        return beyond_rounding(self.runs.of(one), self.runs.of(replace(one, processes=2)))

    def cut(self) -> str | None:
        if reason := self.facts["why_uncut"]:
            raise Skipped(reason)
        whole = self.in_fp32()
        return beyond_rounding(self.runs.of(whole), self.runs.of(replace(whole, rows_a_piece=self.finer)))

    def in_fp32(self) -> Way:
        return replace(self.plain, in_fp32=self.cfg.mixed_precision != "no" or self.runs.device.type != "cpu")


class Runs:
    def __init__(self, script: str, argv: list[str], cfg: Settings, top: Path) -> None:
        self.script, self.argv, self.cfg, self.top = script, argv, cfg, top
        self.device, self.threads = own_device(), cfg.threads or max(default_threads() // 2, 1)
        self.done: dict[Way, Path] = {}
        self.most_seconds: float | None = None  # once the first run has shown what is usual
        if FORKS == "forkserver":  # which imports while the first run does
            files = {name: vars(module).get("__file__") for name, module in list(sys.modules.items()) if module}
            libraries = [name for name, file in files.items() if isinstance(file, str) and in_a_library(file)]
            multiprocessing.set_forkserver_preload(
                [name for name in SLOW_IMPORTS + libraries if "__main__" not in name]
            )
            with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):  # or it may find another trueloop
                forkserver.ensure_running()

    def of(self, way: Way, start: str = FORKS) -> Path:
        """The run's folder."""
        if way not in self.done:
            self.done[way] = self.anew(way, start=start)
        return self.done[way]

    def anew(self, way: Way, out: Path | None = None, start: str = FORKS) -> Path:
        out, began = out or Path(tempfile.mkdtemp(dir=self.top)), time.monotonic()
        context: Any = multiprocessing.get_context(start)
        shared = self.script, [*self.argv, *self.flags_for(way)], way, out, os.getcwd()
        workers = [context.Process(target=recording.run, args=(*shared, each)) for each in self.variables_for(way)]
        try:
            with mock.patch.dict(vars(sys.modules["__main__"]), __file__=None, __spec__=None):  # or each would run it
                for worker in workers:
                    worker.start()
            failure = self.failure_of(workers, out)
        finally:
            for worker in (worker for worker in workers if worker.pid):
                worker.kill()
                worker.join()
        if failure:
            noted = max(notes_of(out), default=None)
            raise Failed(failure if noted is None else f"in update {noted + 1}, {failure}")
        self.most_seconds = self.most_seconds or 120 + 20 * (time.monotonic() - began)
        return out

    def failure_of(self, workers: list[Any], out: Path) -> str | None:
        while running := [worker for worker in workers if worker.exitcode is None]:
            if any(worker.exitcode for worker in workers):
                break
            if not wait([worker.sentinel for worker in running], self.most_seconds):
                return "the run hangs; every process must run every line"
        if not any(worker.exitcode for worker in workers):
            return None
        said = out.with_suffix(".log").read_text(errors="replace").splitlines() or ["it ended without a word"]
        return next((line.removeprefix("error: ") for line in said if line.startswith("error: ")), said[-1]).rstrip(".")

    def flags_for(self, way: Way) -> list[str]:
        flags = [f"--threads={self.threads}", f"--mixed-precision={'no' if way.in_fp32 else self.cfg.mixed_precision}"]
        if self.device.type != "cpu":
            flags.append("--deterministic")
        if way.in_fp32 and "tf32" not in self.cfg.invocation.own:
            flags.append("--tf32=false")
        return flags

    def variables_for(self, way: Way) -> list[dict[str, str]]:
        """Those of each process."""
        variables = {name: value for name, value in os.environ.items() if not re.fullmatch(OF_A_LAUNCHER, name)}
        variables.pop("ACCELERATE_MIXED_PRECISION", None)  # it is among the flags
        if way.on_cpu:
            variables["ACCELERATE_USE_CPU"] = "true"
        if way.processes == 1:
            return [variables]
        with socket.create_server(("127.0.0.1", 0)) as free:
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(way.processes))
        return [variables | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) for rank in range(way.processes)]


def notes_of(out: Path) -> dict[int, dict[str, Any]]:
    steps = sorted(int(path.stem) for path in out.glob("[0-9]*.note"))
    return {step: torch.load(out / f"{step}.note") for step in steps}


def in_bits(one: Path, other: Path, parts: tuple[str, ...] = ("",)) -> str | None:
    """Of the entries of `state` that begin with one of these parts."""
    ours, theirs = notes_of(one), notes_of(other)
    for step in sorted(ours.keys() | theirs.keys()):
        if step not in ours or step not in theirs:
            return f"only one of the runs reached update {step}"
        a, b = ours[step]["digests"], theirs[step]["digests"]
        for name in a | b:
            if name.startswith(parts) and a.get(name) != b.get(name):
                return f"{name} differs {after(step)}"
    return None


def beyond_rounding(one: Path, other: Path) -> str | None:
    ours, theirs = notes_of(one), notes_of(other)
    histories = read_history(one), read_history(other)
    first = ours[min(ours)]["samples"]
    sound: dict[str, Any] = {}  # by name, the numbers whose gradients have been more than rounding
    for step, note in ours.items():
        if step not in theirs:
            return f"only one of the runs reached update {step}"
        for gradients in (note["gradients"], theirs[step]["gradients"]):
            usual = torch.cat([torch.zeros(1), *(each.abs() for each in gradients.values())]).square().mean().sqrt()
            for name, gradient in gradients.items():
                is_rounding = (gradient != 0) & (gradient.abs() < ONLY_ROUNDING * usual)
                sound[name] = ~is_rounding & sound.get(name, True)
        for name, value in note["samples"].items():
            if share := share_of_movement(first.get(name), value, theirs[step]["samples"].get(name), sound.get(name)):
                return f"{name} differs {after(step)}, by {share:.0%} of its movement"
        for name in ("train/loss", "train/grad_norm"):
            a, b = (history.get(name, {}).get(step, 0) for history in histories)
            if not math.isclose(a, b, rel_tol=LOGGED_ROUNDING, abs_tol=1e-5):
                return f"{name} is {a:.4g} and {b:.4g} at update {step}"
    return None


def share_of_movement(first: Any, one: Any, other: Any, sound: Any) -> float:
    """How far two values of a tensor are apart, or 0 if that may be rounding."""
    if other is None or one.shape != other.shape:
        return math.inf
    kept = one.isfinite() if sound is None else one.isfinite() & sound
    start = first if first is not None and first.shape == one.shape else torch.zeros_like(one)
    gap = float((one - other)[kept].norm())
    moved = max(float((each - start)[kept].nan_to_num(0, 0, 0).norm()) for each in (one, other))
    return 0 if gap <= ROUNDING * moved + 1e-6 * float(one[kept].norm()) + 1e-9 else gap / (moved or gap)


def after(step: int) -> str:
    return f"after update {step}" if step else "before the first update"
