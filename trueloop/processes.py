"""Starting and ending a run's processes, and what they tell each other."""

import gc
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive at exit
from accelerate import Accelerator

from trueloop import heap, rendezvous
from trueloop.launcher import threads_asked_for
from trueloop.seeding import CPU
from trueloop.state import Run

warnings.filterwarnings(
    "ignore", "torch.distributed is disabled|`broadcast_buffers` is deprecated|barrier\\(\\): using"
)
CGROUP = Path("/sys/fs/cgroup")


def gather(run: Run, value: Any = None) -> list[Any]:
    """Every process's value, by rank. Nobody passes until all have arrived."""
    values = [value] * run.processes
    if run.group:
        dist.all_gather_object(values, value, group=run.group)
    return values


def device_type() -> str:
    if os.getenv("ACCELERATE_USE_CPU", "").lower() == "true" or not torch.accelerator.is_available():
        return "cpu"
    kind = getattr(torch.accelerator.current_accelerator(), "type", "cpu")
    several = int(os.getenv("WORLD_SIZE", "1")) > 1
    return "cpu" if kind == "mps" and several else kind  # MPS has no collectives


def use_cpu() -> bool:
    """Accelerate must be told, or several CPU processes would each run alone."""
    return device_type() == "cpu"


@contextmanager
def processes(run: Run) -> Iterator[None]:
    """At the end, all that holds a process group must go first, or gloo's threads can abort or hang the exit."""
    rendezvous.export_rank()
    threads = run.cfg.threads or default_threads()
    if device_type() == "cuda" and "LOCAL_RANK" in os.environ:  # Accelerate takes it for the card's index
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if int(os.getenv("WORLD_SIZE", "1")) > 1:
        timeout = timedelta(minutes=run.cfg.timeout_minutes)
        run.group, run.writer_group = rendezvous.join_peers(device_type(), timeout)
        os.environ.setdefault("OMP_NUM_THREADS", str(threads))  # or Accelerate chooses, and warns
    set_up_torch(run, threads)
    with run.cleanup:
        yield
        gather(run)
    accelerator = run.accelerator
    getattr(run.mesh, "_pg_registry", {}).clear()  # DTensor's caches keep the mesh for good
    vars(run).clear()
    accelerator.state.device_mesh = None
    accelerator.free_memory()
    while dist.is_initialized() and gc.collect():  # FSDP's cycles come apart in several rounds
        pass
    accelerator.end_training()
    accelerator.state._reset_state(reset_partial_state=True)  # so that main() can be called again


def attach_accelerator(run: Run, accelerator: Accelerator) -> None:
    # Accelerate ignores fp16 on a CPU, and its scaler misses a fused optimizer's overflow. `LossScale` does that job.
    accelerator.native_amp = run.cfg.mixed_precision != "no"
    accelerator.scaler = None
    run.accelerator = accelerator
    run.device = CPU if accelerator.device.type == "cpu" else accelerator.device  # not cpu:0, to which .to() copies
    run.rank = accelerator.process_index
    run.processes = accelerator.num_processes
    run.tell(rank=run.rank, processes=run.processes, device=run.device)


def set_up_torch(run: Run, threads: int) -> None:
    torch.set_num_threads(threads)
    if use_cpu() and run.cfg.parallel != "fsdp":  # whose gathered weights would leave holes in the heap
        heap.keep_freed_memory()
    torch.backends.cuda.matmul.allow_tf32 = run.common.tf32
    torch.backends.cudnn.allow_tf32 = run.common.tf32
    if run.cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def default_threads() -> int:
    cores = min(psutil.cpu_count(logical=False) or 1, cpu_quota())
    if hasattr(os, "sched_getaffinity"):  # a scheduler may grant fewer
        cores = min(cores, len(os.sched_getaffinity(0)))
    return threads_asked_for() or max(int(cores) // int(os.getenv("LOCAL_WORLD_SIZE", "1")), 1)


def cpu_quota() -> float:
    """The cores that a container may use, by cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # "max" is no number, and no limit
            quota, period = map(int, " ".join((CGROUP / name).read_text() for name in names).split())
            return math.ceil(quota / period) if quota > 0 else math.inf
    return math.inf
