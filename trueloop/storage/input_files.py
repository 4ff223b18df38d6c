"""Which files are a run's inputs, told by what it reads and writes."""

import os
import re
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from trueloop.base import run_files
from trueloop.base.errors import is_installed
from trueloop.base.opened import Opened
from trueloop.config.invocation import out_of
from trueloop.config.plugins import PACKAGE
from trueloop.settings import Settings
from trueloop.storage.init_from import file_in

NOT_DATA = {"task", "strategy", "init_from", "optimizer", "schedule", "schedule_unit", "monitor", "shards"}
LITTER = re.compile(r"\..*|__.*|.*\.(lock|log|out)|cache-\w+\.arrow|predictions.*\.csv|Thumbs\.db|desktop\.ini")
UNSEEN = re.compile(r"\.(parquet|pq|arrow|feather|safetensors|h5|hdf5|nc|mdb)$")  # they are opened in C
LIKE_AN_OUTPUT = re.compile(r"(^|_)(out|outputs?|logs?|cache|save|tmp|temp|results?|export)(_|$)")  # if nothing is seen
SYSTEM = ("/proc", "/sys", "/etc", "/lib", "/usr/lib", "/usr/share", "/System", sys.prefix, sys.base_prefix, PACKAGE)
CACHE_VARIABLE = re.compile(r"(XDG|HF|TORCH)_\w*(HOME|CACHE)")


def named_by(cfg: Settings) -> dict[str, list[Path]]:
    """The files, and the folders with files, by the setting that names them."""
    found = {}
    for name in sorted(cfg.invocation.shaping.keys() - NOT_DATA):
        value = getattr(cfg, name)
        words = value if isinstance(value, list | tuple) else [value]
        paths = [Path(os.path.expanduser(word)) for word in words if isinstance(word, str | Path) and word]
        if paths := [path for path in paths if os.path.exists(path) and next(files_in(path, out_of(cfg)), None)]:
            found[name] = paths
    if cfg.init_from and file_in(Path(cfg.init_from)).is_file():
        found["init_from"] = [file_in(Path(cfg.init_from))]
    return found


def files_in(root: Path, out: Path, outputs: Collection[str] = ()) -> Iterator[Path]:
    """Without runs, hidden files, and what programs leave there. Of a project's own folder, without its code."""
    if root.is_file():
        yield root
    is_project, left_out = holds_the_project(root), {root / name for name in outputs}
    seen = {os.path.realpath(out)}
    for parent, folders, names in os.walk(root, followlinks=True):
        if os.path.realpath(parent) in seen or {"config.json", "history.csv"} <= set(names) or "pyvenv.cfg" in names:
            folders.clear()
            continue
        seen.add(os.path.realpath(parent))
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__")))
        kept = [name for name in names if not LITTER.fullmatch(name) and not (is_project and name.endswith(".py"))]
        paths = (Path(parent, name) for name in sorted(kept))
        yield from (path for path in paths if path.is_file() and path not in left_out)


def holds_the_project(folder: Path) -> bool:
    return Path.cwd().is_relative_to(folder.resolve())


def within(root: Path, paths: Collection[str]) -> dict[str, str]:
    """Those of these absolute paths that are `root` or lie in it, by their names there."""
    bases = {os.path.join(base, "") for base in (os.path.abspath(root), os.path.realpath(root))}
    inside = ((base, path) for base in bases for path in paths if (path + os.sep).startswith(base))
    return {path[len(base) :].replace(os.sep, "/") or ".": path for base, path in inside}


def is_made(path: Path, seen: Opened) -> bool:
    """By this command. A file's time also tells of a write in C, or by another process."""
    return os.path.abspath(path) in seen.written or seen.since < path.stat().st_ctime_ns <= time.time_ns()


def choose(named: dict[str, list[Path]], seen: Opened, cfg: Settings) -> tuple[set[str], dict[str, list[Path]]]:
    """The settings that name inputs, and the folders that will be inputs if the task goes on to read in them."""
    out = out_of(cfg)
    chosen, folders = {"data", "init_from"}, {}
    for name, roots in named.items():
        if name.split("_")[-1] == "data" and not LIKE_AN_OUTPUT.search(name):
            chosen.add(name)
        elif all(root.is_file() for root in roots):
            if not any(is_made(root, seen) for root in roots):
                chosen.add(name)
        elif "cache" not in name and not any(map(holds_the_project, roots)):  # other runs add to a cache
            folders[name] = roots

    # A folder around another input, such as species/ for --target species, counts only for what else is read there.
    certain = [root for name in chosen & named.keys() for root in named[name]]
    around = {os.path.abspath(folder) for root in certain for folder in root.absolute().parents}
    read = seen.read - around - {path for root in certain for path in within(root, seen.read).values()}
    unread = {}
    for name, roots in folders.items():
        is_apart = not any(os.path.abspath(root) in around or root in certain for root in roots)
        may_be_read_unseen = is_apart and not LIKE_AN_OUTPUT.search(name) and not cfg.invocation.is_all_shipped
        files = (path for root in roots for path in files_in(root, out))
        if any(within(root, read) for root in roots):
            if not any(is_made(path, seen) for path in files):
                chosen.add(name)
        elif may_be_read_unseen and any(UNSEEN.search(path.name) for path in files):
            chosen.add(name)
        elif is_apart:
            unread[name] = roots
    return chosen, unread


def read_besides(
    listed: Sequence[tuple[Path, Collection[Path]]], seen: Opened, cfg: Settings, before: Collection[str]
) -> list[Path]:
    """What load_data has read, now or `before`, besides the files that are `listed` under each root."""
    paths = seen.loaded | set(map(os.path.abspath, before))
    for root, files in listed:
        paths -= {path for name, path in within(root, paths).items() if root / name in files}
    places: list[Any] = [*SYSTEM, *Path(os.path.expanduser("~")).glob(".*")]
    places += [place for name, place in os.environ.items() if CACHE_VARIABLE.fullmatch(name) and place]
    for place in map(Path, places + ([cfg.init_from] if cfg.init_from else [])):
        if not holds_the_project(place):
            paths -= set(within(place, paths).values())
    found = [path for path in map(Path, sorted(paths)) if is_data(path, out_of(cfg)) and not is_made(path, seen)]
    return [path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path for path in found]


def is_data(path: Path, out: Path) -> bool:
    is_code = path.suffix in (".py", ".pyc") or is_installed(path)
    return os.path.isfile(path) and not (is_code or path.name.startswith(".") or run_files.is_own(out, path))
