"""Writing checkpoints: in the background, and whole or not at all."""

import os
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from trueloop.base import checksums, mapped, run_files
from trueloop.base.tensors import is_dense, is_sharded, local
from trueloop.config.invocation import out_of
from trueloop.messages import require
from trueloop.processes import here
from trueloop.settings import Settings


class Saver:
    """Training waits only while this process's entries are copied to the host."""

    def __init__(self, cfg: Settings, history: TextIO | None, kept: set[int]) -> None:
        self.cfg, self.history = cfg, history
        self.kept = kept  # the steps whose checkpoints stay for good
        # One thread, since a second team of OpenMP threads would slow every later update.
        self.writer = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,))
        here.cleanup.enter_context(self.writer)
        self.snapshot: dict[str, Any] = {}  # kept, since copying into touched or pinned memory is several times faster
        self.writing: Future | None = None

    def write(self, folder: Path, entries: dict[str, Any], size: int) -> None:
        self.finish()
        free = shutil.disk_usage(out_of(self.cfg)).free
        require(size < free, f"no space for {folder}: free {size >> 20} MB, and run this again")
        self.snapshot = {key: copied(value, self.snapshot.get(key)) for key, value in entries.items()}
        if not here.on_cpu:
            torch.accelerator.synchronize()
        self.writing = self.writer.submit(write_checkpoint, folder, self.snapshot, self.cfg, self.history, self.kept)

    def raise_error(self) -> None:
        """The writer's, as soon as it has one."""
        if self.writing and self.writing.done():
            self.finish()

    def finish(self) -> None:
        writing, self.writing = self.writing, None
        if writing:
            writing.result()


def copied(value: Any, room: Any) -> Any:
    if not is_dense(value):
        return value
    if not (is_dense(room) and (room.shape, room.dtype) == (value.shape, value.dtype)):
        room = new_room(value)
    local(room).copy_(local(value).detach(), non_blocking=value.is_cuda)
    return room


def new_room(tensor: Any) -> Tensor:
    if is_sharded(tensor) and here.on_cpu:
        return mapped.room_for_shard(tensor)
    room = torch.empty(local(tensor).shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return type(tensor.detach())(room, tensor._spec, requires_grad=False) if is_sharded(tensor) else room


def write_checkpoint(
    folder: Path, entries: dict[str, Any], cfg: Settings, history: TextIO | None, kept: set[int]
) -> None:
    """Each process writes its entries into a draft, which the main one then renames."""
    import torch.distributed.checkpoint as dcp  # too slow to import for every run

    out, draft = out_of(cfg), folder.with_name(f".{folder.name}.draft")
    run_files.look_again(draft)
    try:
        files = dcp.FileSystemWriter(draft, per_thread_copy_ahead=0)  # copying ahead would touch the first GPU
        planner = dcp.DefaultSavePlanner(False, False)
        dcp.save(entries, storage_writer=files, planner=planner, process_group=here.writers, no_dist=not here.writers)
    except dcp.CheckpointException as error:
        shutil.rmtree(draft, ignore_errors=True)
        raise OSError(f"cannot write {folder}; is the disk full? {next(iter(error.failures.values()))[0]}") from error
    if history:
        os.fsync(history)
        shutil.copyfile(draft / checksums.INDEX, draft / checksums.INDEX_COPY)
        checksums.seal(draft, [path.name for path in draft.iterdir()])
        if run_files.step_of(folder) in kept:
            (draft / "KEEP").touch()  # for later commands without the flag
        if folder.exists():  # a damaged one, which the resume passed over
            run_files.remove(out, folder)
        draft.rename(folder)
        older = [path for path in run_files.checkpoints(out) if path < folder and not (path / "KEEP").exists()]
        for path in [path for path in older if run_files.step_of(path) not in kept][cfg.keep - 1 :]:
            run_files.remove(out, path)
