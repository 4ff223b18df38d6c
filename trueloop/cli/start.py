"""Starting and ending a run's processes, each with its device, its threads and its precision."""

import gc
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive at exit
from torch.backends import cuda, cudnn, mkldnn

from trueloop.base import accelerate_patches
from trueloop.base.clock import clock
from trueloop.cli import heap, rendezvous
from trueloop.config.invocation import shards_weights, tell
from trueloop.config.launcher import threads_asked_for
from trueloop.processes import CPU, Here, gather, here
from trueloop.settings import Settings

COLLECTIONS = 10  # FSDP's cycles come apart in several rounds, but another thread may make new ones for ever
QUIET = r"torch.distributed is disabled|`broadcast_buffers` is deprecated|barrier\(\): using"
CGROUP = Path("/sys/fs/cgroup")


def own_device() -> torch.device:
    """As Accelerate will choose it."""
    if os.getenv("ACCELERATE_USE_CPU", "").lower() == "true":
        return CPU
    best = torch.accelerator.current_accelerator(check_available=True) or CPU
    device = torch.device(os.getenv("ACCELERATE_TORCH_DEVICE") or best.type)
    kind, index = device.type, device.index
    if kind == "cpu" or (kind == "mps" and int(os.getenv("WORLD_SIZE", "1")) > 1):  # MPS has no collectives
        return CPU
    if index is None:
        index = int(os.getenv("LOCAL_RANK", "0")) % torch.get_device_module(kind).device_count()
    return torch.device(kind, index)


@contextmanager
def processes(cfg: Settings) -> Iterator[None]:
    """At the end, all that holds a process group must go first, or gloo's threads can abort or hang the exit."""
    warnings.filterwarnings("ignore", QUIET)
    rendezvous.export_rank()
    device, threads = own_device(), cfg.threads or default_threads()
    vars(here).update(vars(Here(device=device, on_cpu=device.type == "cpu", started=here.started)))
    here.timeout = timedelta(minutes=cfg.timeout_minutes)
    if hasattr(module := torch.get_device_module(device), "set_device"):
        module.set_device(device)  # so that streams, waits and seeds are this card's
    try:
        if int(os.getenv("WORLD_SIZE", "1")) > 1:
            here.hosts, here.writers = rendezvous.join_peers(device, here.timeout)
            here.rank, here.processes = dist.get_rank(), dist.get_world_size()
        with accelerate_patches.hidden(), here.cleanup:
            set_up_torch(cfg, threads)
            state = accelerate_patches.start_state(device, here.processes, threads)
            tell(cfg, rank=here.rank, processes=here.processes, device=device)
            yield
            gather()
        here.hosts = here.writers = None
        accelerate_patches.release_mesh()
        for _ in range(COLLECTIONS if dist.is_initialized() else 0):
            if not gc.collect():
                break
        state.destroy_process_group()
    finally:  # so that the script's `main` can be called again
        accelerate_patches.forget_state()
        vars(here).update(vars(Here()))
        clock.reset()


def set_up_torch(cfg: Settings, threads: int) -> None:
    torch.set_num_threads(threads)
    if shards_weights(cfg):
        heap.return_freed_memory()
    elif here.on_cpu:
        heap.keep_freed_memory()
    set_up_tf32(cfg.invocation.common.tf32, insists="tf32" in cfg.invocation.given - cfg.invocation.own)
    if cfg.deterministic and not here.on_cpu:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if cfg.deterministic and not torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(True)
        here.cleanup.callback(torch.use_deterministic_algorithms, False)


def set_up_tf32(allowed: bool, insists: bool) -> None:
    """A task's choice wins over the default, and a flag over that choice. Only `fp32_precision` never raises."""
    if cuda.matmul.fp32_precision == "none":  # nobody has chosen
        cuda.matmul.allow_tf32 = allowed
        here.cleanup.callback(forget_tf32)
    elif not allowed:
        torch.set_float32_matmul_precision("highest")  # allow_tf32 alone could contradict the task's, and torch raise
    elif insists and cuda.matmul.fp32_precision != "tf32":
        cuda.matmul.allow_tf32 = True
    if insists or not allowed:  # it is on unless the task has turned it off
        was_allowed = cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
        here.cleanup.callback(setattr, cudnn, "allow_tf32", was_allowed)
        cudnn.allow_tf32 = allowed


def forget_tf32() -> None:
    """Or the next run of this program would take ours for its task's."""
    torch.set_float32_matmul_precision("highest")
    cuda.matmul.fp32_precision = mkldnn.matmul.fp32_precision = "none"  # type: ignore[attr-defined]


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
