"""Checkpoint files: written in the background, whole or not at all, and read back by any layout."""

import copy
import os
import pickle
import shutil
import time
from collections import ChainMap, defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trueloop import checksums, run_folder
from trueloop.identity import require_extendable
from trueloop.messages import log, require, warn
from trueloop.processes import gather
from trueloop.state import Run
from trueloop.tensors import is_sharded, local


class Saver:
    """Training waits only while the state is copied to the host."""

    def __init__(self, run: Run) -> None:
        self.run = run
        # One thread, since a second team of OpenMP threads would slow every later update.
        self.writer = run.cleanup.enter_context(ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)))
        self.snapshot: dict[str, Any] = {}
        self.writing: Future | None = None
        self.saved_at = time.monotonic()

    def is_due(self, status: str | None) -> bool:
        """`status` says why the run ends here, if it does."""
        cfg, step = self.run.cfg, self.run.progress.step
        periodic = cfg.checkpoint_every and (status or step % cfg.checkpoint_every == 0)
        return bool(periodic or self.run.stop_requests.save or status == "stopped" or step in (cfg.keep_steps or []))

    def get_ready(self, training_state: Callable[[Any], dict]) -> None:
        """Between saves: raise the writer's error early, and have the snapshot's memory ready for the first one."""
        if self.writing and self.writing.done():
            self.finish()
        if self.run.cfg.checkpoint_every and not (self.snapshot or self.writing or self.run.strategy):
            self.writing = self.writer.submit(self.make_room, training_state(self.run))

    def make_room(self, state: dict[str, Any]) -> None:
        """It reads nothing from the device. Copying into touched or pinned memory is several times faster."""
        self.snapshot["progress"] = None
        for key, value in state.items():
            if is_dense(value) and (key not in self.snapshot or not fits(self.snapshot[key], value)):
                if is_sharded(value):
                    self.snapshot[key] = torch.zeros_like(value).to("cpu")
                else:
                    self.snapshot[key] = torch.zeros(value.shape, dtype=value.dtype, pin_memory=value.is_cuda)

    def write(self, folder: Path, state: dict[str, Any]) -> None:
        self.finish()
        sizes = {key: value.numel() * value.element_size() for key, value in state.items() if is_dense(value)}
        size = sum(ChainMap(*gather(self.run, sizes)).values())
        free = shutil.disk_usage(self.run.out).free
        require(size < free, f"no space for {folder}: free {size >> 20} MB, and run this again")
        self.take_snapshot(state)
        self.writing = self.writer.submit(write_checkpoint, self.run, folder, self.snapshot)
        self.saved_at = time.monotonic()

    def take_snapshot(self, state: dict[str, Any]) -> None:
        self.make_room(state)
        self.snapshot = {key: self.snapshot.get(key) for key in state}
        for key, value in state.items():
            if is_dense(value):
                local(self.snapshot[key]).copy_(local(value).detach(), non_blocking=value.is_cuda)
            else:
                self.snapshot[key] = Sparse(value.cpu().clone()) if isinstance(value, Tensor) else copy.deepcopy(value)
        if self.run.device.type == "cuda":
            torch.cuda.synchronize()

    def finish(self) -> None:
        writing, self.writing = self.writing, None
        if writing:
            writing.result()  # raises the writer's error, if it had one


class Sparse:
    """Saved as an object, since torch.distributed.checkpoint takes only dense tensors."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


def is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided


def fits(room: Any, value: Any) -> bool:
    return is_dense(room) and room.shape == value.shape and room.dtype == value.dtype


def write_checkpoint(run: Run, folder: Path, state: dict[str, Any]) -> None:
    """Each process writes its shards into a draft, which is then renamed."""
    import torch.distributed.checkpoint as dcp  # too slow to import for every run

    draft = folder.with_name(f".{folder.name}.draft")
    try:
        files = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)  # copying ahead would touch the first GPU
        dcp.save(
            state, storage_writer=files, planner=dcp.DefaultSavePlanner(False, False), process_group=run.writer_group
        )
    except dcp.CheckpointException as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise OSError(f"cannot write {folder}; is the disk full? {next(iter(error.failures.values()))[0]}") from error
    if run.history:
        os.fsync(run.history)
        checksums.seal(draft, [path.name for path in draft.iterdir()])
        if run_folder.step_of(folder) in (run.cfg.keep_steps or []):
            (draft / "KEEP").touch()
        if folder.exists():  # a damaged one, which the resume passed over
            run_folder.remove(run.out, folder)
        draft.rename(folder)
        older = [path for path in run_folder.checkpoints(run.out) if path < folder and not (path / "KEEP").exists()]
        for path in older[run.cfg.keep - 1 :]:
            run_folder.remove(run.out, path)


def read_entries(folder: Path, room_for: Callable[[str, Any], Any], wanted: Callable[[str], bool]) -> dict[str, Any]:
    """`room_for(key, entry)` gives the tensor into which this process reads its part of a saved tensor."""
    import torch.distributed.checkpoint as dcp

    from trueloop.unpickling import Planner, Reader

    entries = Reader(folder).read_metadata().state_dict_metadata
    state = {
        key: room_for(key, entry) if isinstance(entry, dcp.TensorStorageMetadata) else None
        for key, entry in entries.items()
        if wanted(key)
    }
    try:
        dcp.load(state, storage_reader=Reader(folder), planner=Planner(False, False), no_dist=True)
    except dcp.CheckpointException as error:
        raise OSError(str(error).strip().splitlines()[-1]) from error
    return {key: value.tensor if isinstance(value, Sparse) else value for key, value in state.items()}


def read(run: Run, folder: Path, prefix: str = "") -> dict[str, Any]:
    """What `training_state` gave, with "model/x" as ["model"]["x"]. Each process reads its own shards."""
    stepped = {weight for group in run.optimizer.param_groups for weight in group["params"]}
    weights = dict(run.model.named_parameters())
    live = {"model": run.model.state_dict(), "ema": run.ema}

    def parts_of(key: str) -> tuple[str, str, Any]:
        kind, _, name = key.removeprefix(prefix).partition("/")
        return kind, name, weights.get(name.rpartition("/")[0])

    def wanted(key: str) -> bool:
        kind, _, weight = parts_of(key)
        return key.startswith(prefix) and kind != "strategy" and (kind != "optimizer" or weight in stepped)

    def room_for(key: str, entry: Any) -> Tensor:
        kind, name, weight = parts_of(key)
        if kind == "optimizer":
            like = weight if entry.size == weight.shape else local(weight).new_empty(entry.size)
            return torch.empty_like(like, dtype=entry.properties.dtype)
        tensor: Any = live.get(kind, {}).get(name)
        in_place = is_dense(tensor) and tensor.shape == entry.size and name in run.model_state.slots  # spares a copy
        return tensor if in_place else torch.empty(entry.size, dtype=entry.properties.dtype)

    saved: dict[str, Any] = defaultdict(dict)
    for key, value in read_entries(folder, room_for, wanted).items():
        kind, name, _ = parts_of(key)
        if name:
            saved[kind][name] = value
        else:
            saved[kind] = value
    return saved


def resume(run: Run, load_checkpoint: Callable[..., None]) -> None:
    """Go on from the newest checkpoint that is whole."""
    fault = None
    for folder in run_folder.checkpoints(run.out):
        own_files = slice(run.rank, None, run.processes)
        fault = first_fault(run, checksums.damage(folder, own_files))
        if not (fault := fault or first_fault(run, try_to_load(run, folder, load_checkpoint))):
            require_extendable(run.out, run.progress.step)
            log.info(f"resuming from {folder}")
            run.resumed = True
            return
        warn(f"{folder} is damaged; falling back to the one before it ({fault})")
    require(
        not fault, f"all checkpoints in {run.out} are damaged ({fault}); --init-from it, to a new --out, or --restart"
    )


def first_fault(run: Run, own: str | None) -> str | None:
    return next(filter(None, gather(run, own)), None)


def try_to_load(run: Run, folder: Path, load_checkpoint: Callable[..., None]) -> str | None:
    """The fault, if there is one. Without checksums, a damaged index can raise nearly anything as it is unpickled."""
    from trueloop.unpickling import Reader

    try:
        Reader(folder).read_metadata()
    except Exception as error:
        return f"{type(error).__name__} {error}"
    unchecked = () if (folder / checksums.NAME).exists() else (LookupError, AttributeError, TypeError, RuntimeError)
    try:
        if run.strategy:
            run.strategy.load_checkpoint(folder, load_checkpoint)
        else:
            load_checkpoint(run, folder)
    except (OSError, EOFError, pickle.UnpicklingError, *unchecked) as error:
        return f"{type(error).__name__} {error}".strip().splitlines()[-1]
    return None
