"""Where the time goes, and the throughput."""

import sys
import time
from collections import defaultdict

import psutil
import torch

from trueloop.state import Run

PHASES = ("data", "train", "eval", "save")
PEAK_TFLOPS = {"A100": 312, "H100": 989, "H200": 989}


class Timer:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.phase = "data"
        self.now = time.monotonic()
        self.seconds: dict[str, float] = defaultdict(float)
        self.counted = run.progress.so_far

    def enter(self, phase: str) -> None:
        if phase in ("eval", "save") and self.run.device.type != "cpu":
            torch.accelerator.synchronize()  # or the updates that are still queued would count there
        now = time.monotonic()
        self.seconds[self.phase] += now - self.now
        self.phase = phase
        self.now = now

    def speeds(self) -> dict[str, float]:
        """Time, throughput and memory since the last log row."""
        run = self.run
        self.enter("train")
        perf = {f"{phase}_seconds": self.seconds.pop(phase, 0.0) for phase in PHASES}
        for name in ("_rows", "_count"):
            done = run.progress.so_far[name][0] - self.counted.get(name, (0, 0))[0]
            perf[f"{name[1:]}_per_second"] = done / max(perf["data_seconds"] + perf["train_seconds"], 1e-9)
        self.counted = run.progress.so_far
        gpu = torch.cuda.get_device_name() if run.device.type == "cuda" else ""
        perf["peak_memory_mb"] = (torch.cuda.max_memory_allocated() if gpu else peak_resident_bytes()) / 2**20
        peak = run.cfg.peak_tflops or next((tflops for name, tflops in PEAK_TFLOPS.items() if name in gpu), None)
        if peak and hasattr(run.task, "flops_per_row"):
            flops = perf["rows_per_second"] * run.task.flops_per_row(run.cfg, run.meta)
            perf["mfu"] = flops / (peak * 1e12 * run.processes)
        return {f"perf/{name}": value for name, value in perf.items()}


def peak_resident_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
