"""Each replica's part of a checkpoint, and what happens when the number of processes has changed."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trueloop.checkpoints import read_entries
from trueloop.messages import require
from trueloop.replicas.replica import Replica
from trueloop.totals import add_up


@dataclass
class Facts:
    """What is not a tensor, in one object: dcp takes dicts apart, and drops the empty ones."""

    processes: int
    checksum: int
    bytes_sent: int
    ledger: dict[str, Any]
    plain_state: dict[str, Any]
    on_host: dict[str, bool]  # for each tensor of the algorithm's state


def state_of(replica: Replica, ledger: dict[str, Any], training_state: dict[str, Any]) -> dict[str, Any]:
    """Under a prefix of its own, since tensors that share a key are taken from one process only."""
    tensors = {name: value for name, value in replica.state.items() if isinstance(value, Tensor)}
    plain = {name: value for name, value in replica.state.items() if name not in tensors}
    on_host = {name: tensor.is_cpu for name, tensor in tensors.items()}
    state = training_state | {f"strategy/{name}": tensor for name, tensor in tensors.items()}
    state["facts"] = Facts(replica.processes, replica.checksum(), replica.bytes_sent, ledger, plain, on_host)
    return {f"replica-{replica.rank}/{key}": value for key, value in state.items()}


def load(replica: Replica, folder: Path, load_checkpoint: Callable[..., None]) -> dict[str, Any]:
    """Restore this replica, and return its ledger. A process that is new copies one of the saved replicas."""
    saved = read(folder, ["replica-0/facts"])[0].processes
    prefix = f"replica-{replica.rank % saved}/"
    [facts] = read(folder, [f"{prefix}facts"])
    if saved != replica.processes:
        facts.ledger["unreported"] = hand_over(replica, folder, saved)
    load_checkpoint(replica.run, folder, prefix)
    replica.state, replica.bytes_sent = facts.plain_state, facts.bytes_sent
    tensors = read(folder, [f"{prefix}strategy/{name}" for name in facts.on_host])
    for (name, on_host), tensor in zip(facts.on_host.items(), tensors, strict=True):
        replica.state[name] = tensor if on_host else tensor.to(replica.run.device)
    return facts.ledger


def hand_over(replica: Replica, folder: Path, saved: int) -> dict[str, Any]:
    """Refuse another process count unless the replicas agree. Process 0 takes over all that is not yet logged."""
    everyone = read(folder, [f"replica-{rank}/facts" for rank in range(saved)])
    synced = not everyone[0].ledger["round_length"] and len({facts.checksum for facts in everyone}) == 1
    require(
        synced,
        f"{folder} was saved between global syncs by {saved} processes, not {replica.processes}; "
        f"go on with --num_processes {saved}, and change it after a --stop-at on a global sync",
    )
    return add_up(*(facts.ledger["unreported"] for facts in everyone)) if replica.rank == 0 else {}


def read(folder: Path, keys: list[str]) -> list[Any]:
    """Entries whose types and shapes only the checkpoint knows."""
    found = read_entries(
        folder, lambda _, entry: torch.empty(entry.size, dtype=entry.properties.dtype), keys.__contains__
    )
    return [found[key] for key in keys]
