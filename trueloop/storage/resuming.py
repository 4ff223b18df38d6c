"""Reading the newest checkpoint that is whole, on any layout."""

import pickle
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trueloop.base import checksums, run_files
from trueloop.base.tensors import is_dense
from trueloop.base.unpickling import from_bytes
from trueloop.config.invocation import out_of, trains
from trueloop.messages import require, warn
from trueloop.processes import CPU, gather, here
from trueloop.settings import Settings
from trueloop.storage import upgrade
from trueloop.storage.entries import OF_THE_MODEL, PROCESSES, is_mark, mapped, own_prefix


def newest_whole(state: dict[str, Any], cfg: Settings, step: int | None = None) -> tuple[Path | None, dict[str, Any]]:
    """Its folder, and a state_dict for each name, laid out as the things in `state` are. `step` picks one."""
    out, fault = out_of(cfg), None
    for folder in (each for each in run_files.checkpoints(out) if step in (None, run_files.step_of(each))):
        fault = first_fault(checksums.damage(folder, slice(here.rank, None, here.processes)))
        unchecked = () if checksums.listed(folder) else (LookupError, AttributeError, TypeError, RuntimeError)
        if not fault:
            try:
                saved = read(folder, state, cfg)
            except (OSError, EOFError, pickle.UnpicklingError, *unchecked) as error:
                fault = f"{type(error).__name__} {error}".strip().splitlines()[-1]
            if not (fault := first_fault(fault)):
                if blemish := checksums.blemish(folder):
                    warn(f"{folder} is damaged, but could be read all the same ({blemish})")
                return folder, saved
        warn(f"{folder} is damaged; falling back to the one before it ({fault})")
    require(not fault, f"all checkpoints in {out} are damaged ({fault}); --init-from it, to a new --out, or --restart")
    return None, {}


def first_fault(own: str | None) -> str | None:
    return next(filter(None, gather(own)), None)


def read(folder: Path, state: dict[str, Any], cfg: Settings) -> dict[str, Any]:
    from trueloop.storage.checkpoint import Checkpoint

    checkpoint = Checkpoint(folder)
    if PROCESSES in checkpoint.entries:
        prefix = prefix_to_read(checkpoint, cfg)
        stored = {key.removeprefix(prefix): key for key in checkpoint.entries if key.removeprefix(prefix)[0] == "."}
        found = checkpoint.objects(stored.values())
        skeletons = {name[1:]: from_bytes(found[key]) for name, key in stored.items()}
    else:
        steps_per_epoch = state["batches"].plan.steps_per_epoch if "batches" in state else 0
        prefix, skeletons = "", upgrade.skeletons(checkpoint, cfg.batch_size, steps_per_epoch)
    rooms: dict[str, Tensor] = {}

    def room_for(part: Any, live: Any, place: tuple, path: tuple) -> Tensor:
        _, key, on_device = place
        key = prefix + key if prefix + key in checkpoint.entries else key
        size, dtype = checkpoint.entries[key].size, checkpoint.entries[key].properties.dtype
        like = weight_of(part, path) if hasattr(part, "param_groups") else item_at(live(), path)
        if not (is_dense(like) and like.shape == size):
            device = like.device if is_dense(like) else here.device if on_device else CPU
            rooms[key] = torch.empty(size, dtype=dtype, device=device)
        elif isinstance(part, nn.Module) and like.dtype == dtype and not str(path[0]).endswith("_extra_state"):
            rooms[key] = like  # in place, which spares a copy of the model
        else:
            rooms[key] = torch.empty_like(like, dtype=dtype)
        return rooms[key]

    saved = {}
    for name, skeleton in skeletons.items():
        if (part := state.get(name)) is not None:
            fill = partial(room_for, part, cache(part.state_dict))
            saved[name] = mapped(without_others_state(part, skeleton), (), fill, is_mark)
    checkpoint.read_into(rooms)
    return saved


def prefix_to_read(checkpoint: Any, cfg: Settings) -> str:
    """Of this process's own entries. A strategy decides itself whether its replicas may be dealt anew."""
    before = checkpoint.objects([PROCESSES])[PROCESSES]
    own = [key.partition("/")[2].lstrip(".") for key in checkpoint.entries if key.startswith("replica-")]
    own = [key for key in own if key.partition("/")[0] != OF_THE_MODEL]  # such as a cache; any process's will do
    require(
        before == here.processes or cfg.strategy or not own or not trains(cfg),
        f"{checkpoint.folder} holds state that differs between its {before} processes, such as {''.join(own[:1])}; "
        f"go on with --num_processes {before}, or --init-from it",
    )
    return own_prefix(here.rank % before)


def item_at(tree: Any, path: tuple) -> Any:
    for name in path:
        names = range(len(tree)) if isinstance(tree, list | tuple) else tree if isinstance(tree, dict) else ()
        if name not in names:
            return None
        tree = tree[name]
    return tree


def weight_of(optimizer: Any, path: tuple) -> Any:
    """An optimizer has no state before its first step, so a tensor of it is laid out as its weight is."""
    by_number = dict(enumerate(weight for group in optimizer.param_groups for weight in group["params"]))
    weights = by_number | getattr(optimizer, "weights", {})
    return weights.get(path[1]) if len(path) > 2 and path[0] == "state" else None


def without_others_state(part: Any, skeleton: Any) -> Any:
    """Under ZeRO."""
    if not getattr(part, "owners", None):
        return skeleton
    own = {name for name, weight in part.weights.items() if part.owners.get(weight, here.rank) == here.rank}
    return skeleton | {"state": {name: slots for name, slots in skeleton["state"].items() if name in own}}
