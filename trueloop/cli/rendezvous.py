"""How the processes find each other. It is done before Accelerate would, since its way fails after a restart."""

import os
import re
import socket
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from trueloop.messages import log, require

MPI_VARIABLES = [  # the rank, the size, and both on this machine
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
]
stores: dict[tuple, Any] = {}


def export_rank() -> None:
    """Under `srun` or `mpirun`, set the variables that torch.distributed reads."""
    env = os.environ
    by_mpirun = any(local_size in env for *_, local_size in MPI_VARIABLES)  # srun sets none of those
    if "RANK" in env or (is_in_a_slurm_shell() and not by_mpirun):
        return
    if int(env.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and not by_mpirun:
        export_slurm_rank()
        return
    for rank, size, local_rank, local_size in MPI_VARIABLES:
        if int(env.get(size, "1")) > 1:
            one_machine = env.get(local_size) == env[size]
            require(one_machine or "MASTER_ADDR" in env, "under mpirun, set MASTER_ADDR to the first machine's name")
            env["RANK"], env["WORLD_SIZE"] = env[rank], env[size]
            env["LOCAL_RANK"], env["LOCAL_WORLD_SIZE"] = env.get(local_rank, "0"), env.get(local_size, "1")
            env.setdefault("MASTER_ADDR", "127.0.0.1")
            env.setdefault("MASTER_PORT", "29500")
            return


def join_peers(device: torch.device, timeout: timedelta) -> tuple[Any, Any]:
    """Start the default process group. Returns two more, over gloo, for messages between the hosts."""
    store, rank, size = meeting_place(timeout)
    store = dist.PrefixStore(agree_on_attempt(store, rank, size, timeout), store)
    backend = choose_backend(store, rank, size, device)
    try:
        dist.init_process_group(backend, timeout=timeout, store=store, rank=rank, world_size=size)
        return dist.new_group(backend="gloo", timeout=timeout), dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise ConnectionError(
            "the processes found each other, but could not connect. On several machines, set GLOO_SOCKET_IFNAME "
            f"(and NCCL_SOCKET_IFNAME) to the network interface that joins them, such as eth0. {error}"
        ) from error


def meeting_place(timeout: timedelta) -> tuple[Any, int, int]:
    """Kept for the next run of this program, whose processes might otherwise reach a store that is just closing."""
    address = tuple(os.getenv(name) for name in ("MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"))
    if address not in stores:
        stores[address] = next(dist.rendezvous("env://", timeout=timeout))
    stores[address][0].set_timeout(timeout)
    return stores[address]


def agree_on_attempt(store: Any, rank: int, size: int, timeout: timedelta) -> str:
    """A fresh prefix for this start's keys, since the store may still hold the addresses of dead processes.

    The launcher's count of restarts will not do: after one machine's restart, the machines' counts differ.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"hello/{rank}", token)
        attempt = store.get(f"welcome/{token}").decode()
        store.set(f"{attempt}/arrived/{rank}", "")
        return attempt
    deadline = time.monotonic() + timeout.total_seconds()
    missing = list(range(1, size))
    while missing := [peer for peer in missing if not store.check([f"{token}/arrived/{peer}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"rank {missing[0]} did not start within --timeout-minutes; see its log")
        for peer in missing:
            if store.check([f"hello/{peer}"]):  # a dead process's greeting is answered too, which does no harm
                store.set(f"welcome/{store.get(f'hello/{peer}').decode()}", token)
        time.sleep(0.005)
    return token


def choose_backend(store: Any, rank: int, size: int, device: torch.device) -> str:
    if device.type != "cuda":
        return dist.Backend.default_device_backend_map.get(device.type, "gloo")
    card = torch.cuda.get_device_properties(device).uuid
    store.set(f"card/{rank}", f"{os.getenv('NCCL_HOSTID', socket.gethostname())} {card}")
    cards = {store.get(f"card/{peer}") for peer in range(size)}
    if len(cards) == size:
        return "nccl"
    log.info(f"{size} processes share {len(cards)} GPU(s), which NCCL cannot do; they talk over gloo, which is slower")
    return "gloo"


def is_in_a_slurm_shell() -> bool:
    """That of `srun --pty bash` or salloc, where no other task runs this command.

    An srun from that shell hands SLURM_PTY_PORT on to its own tasks, but gives them no terminal.
    """
    task = int(os.getenv("SLURM_TASK_PID", "0"))
    if "SLURM_PTY_PORT" not in os.environ or task == os.getpid():
        return False
    with suppress(psutil.Error):
        if task and psutil.Process(task).terminal():  # the shell keeps it, even if this command is under nohup
            return True
    return os.isatty(0)


def export_slurm_rank() -> None:
    env = os.environ
    env["RANK"], env["LOCAL_RANK"] = env["SLURM_PROCID"], env["SLURM_LOCALID"]
    env["WORLD_SIZE"] = env["SLURM_STEP_NUM_TASKS"]
    env["LOCAL_WORLD_SIZE"] = str(tasks_on_nodes(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])])
    env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
    # Different for jobs and steps that share a node, and below the ports that Linux hands out itself.
    env.setdefault("MASTER_PORT", str(15000 + (16 * int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % 15000))
    if "SLURM_CPUS_PER_TASK" in env:
        env.setdefault("OMP_NUM_THREADS", env["SLURM_CPUS_PER_TASK"])


def tasks_on_nodes(compressed: str) -> list[int]:
    """`4(x2),1` is 4, 4 and 1."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", compressed)
    return [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))]


def first_host(nodes: str) -> str:
    """`rack[2-3]-gpu[07,09],login` starts with rack2-gpu07."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
