"""Taking a folder for a run: its lock, its log, and setting an earlier run aside."""

import itertools
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import filelock

from trueloop.base import small_files
from trueloop.base.files import read_json
from trueloop.base.run_files import MOVING, OWN, OWN_DRAFT, entries, holds_work, is_config, look_again, remove
from trueloop.config.launcher import is_elastic
from trueloop.messages import log, log_to_file, require
from trueloop.processes import gather, here

FIRST_LOG_LINE = "trueloop's log of this folder"
SECONDS_TO_APPEAR = 5


def claim(out: Path, restart: bool) -> None:
    """Lock the run folder, and make sure that all processes see the same one."""
    marker = out / f".{gather(os.urandom(8).hex())[0]}.draft"
    if here.rank == 0:
        if not (out / MOVING).exists():
            refuse_users_files(out)
        out.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(out / ".lock")
        with suppress(filelock.Timeout):  # under torchrun's agent, another machine's process may still be saving
            here.cleanup.enter_context(lock.acquire(timeout=60 if is_elastic() else 2))
        require(lock.is_locked, f"another run is using {out}; stop it, or give another --out")
        if restart or (out / MOVING).exists():
            set_aside(out)
        small_files.mend(out)
        marker.touch()
    gather()
    require(all(gather(appears(marker))), f"not all machines see {out}; put --out on a shared file system")
    for draft in entries(out, OWN_DRAFT) if here.rank == 0 else []:
        remove(out, draft)
    path = out / (f"train-rank{here.rank}.log" if here.rank else "train.log")
    if not path.exists():
        path.write_text(FIRST_LOG_LINE + "\n")
    log_to_file(path)


def appears(path: Path) -> bool:
    """Another machine has just made it."""
    deadline = time.monotonic() + SECONDS_TO_APPEAR
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
        look_again(path)
    return path.exists()


def refuse_users_files(out: Path) -> None:
    """Until config.json is written, a run has made nothing there but its logs."""
    taken = [path for path in entries(out, OWN) if not is_our_log(path)]
    if not taken or is_config(small_files.read(out, "config.json")):
        return
    if (out / "config.json").is_file() and (out / "history.csv").is_file() and holds_work(out):
        read_json(out / "config.json")  # ours, and damaged
    raise ValueError(f"{out} is not a run folder, and a run would overwrite {taken[0]}; give another --out")


def is_our_log(path: Path) -> bool:
    if path.suffix != ".log":
        return False
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return not start or start.startswith(FIRST_LOG_LINE.encode()) or b"the run failed\nTraceback" in start


def set_aside(out: Path) -> None:
    """For --restart. The next start finishes a move that a kill has cut short."""
    moving = out / MOVING
    if not (small_files.read(out, "config.json") or moving.exists()):
        return
    for path in entries(out, OWN):
        target = moving / path.relative_to(out)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir() and target.exists():  # half copied, as checkpoints/ may be a link to another disk
            shutil.copytree(path, target, dirs_exist_ok=True)
            remove(out, path)
        else:
            shutil.move(path, target)
    aside = moving.rename(next_place_aside(out))
    log.info(f"the old run is now in {aside}; to go on with the new one later, leave out --restart")


def copy_aside(out: Path) -> None:
    """A finished run, before it is made longer."""
    draft = out / ".old.draft"
    for path in entries(out, OWN):
        target = draft / path.relative_to(out)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            is_checkpoint = path.parent.name == "checkpoints"
            shutil.copytree(path, target, copy_function=link_or_copy if is_checkpoint else shutil.copy2)
        else:
            shutil.copy2(path, target)
    log.info(f"the finished run is kept in {draft.rename(next_place_aside(out))}")


def link_or_copy(source: str, target: str) -> None:
    """For files that are never written again."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def next_place_aside(out: Path) -> Path:
    return next(path for number in itertools.count(1) if not (path := out / f"old-{number}").exists())
