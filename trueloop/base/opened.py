"""Which files this process opens, as Python's audit events tell.

They do not tell of a library that opens files in C, as for Parquet, safetensors or `torch.save`.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from typing import Any

WRITING = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_TRUNC  # and not "r+", in which np.memmap reads
EVENTS = {"open", "sqlite3.connect", "os.listdir", "os.scandir", "os.rename"}


@dataclass
class Opened:
    """Absolute paths."""

    loaded: set[str] = field(default_factory=set)  # read or listed by load_data
    read: set[str] = field(default_factory=set)  # read or listed at any time
    written: set[str] = field(default_factory=set)
    since: int = field(default_factory=time.time_ns)
    is_loading: bool = False

    def note(self, event: str, arguments: tuple) -> None:
        path = arguments[1 if event == "os.rename" else 0]
        if not isinstance(path, str | bytes | os.PathLike):  # a file that is already open
            return
        path = os.fsdecode(path)
        if event == "sqlite3.connect" and path.startswith("file:"):
            path = path.removeprefix("file:").partition("?")[0]
        path = os.path.abspath(path)
        if event == "os.rename" or (event == "open" and arguments[2] & WRITING):
            self.written.add(path)
            return
        self.read.add(path)
        if self.is_loading:
            self.loaded.add(path)


current: list[Opened] = []


@cache
def listen() -> None:
    """Once, since a hook cannot be taken away."""

    def hear(event: str, arguments: tuple) -> None:
        if current and event in EVENTS:
            with suppress(OSError):  # as when the current folder is gone; the caller must not fail for it
                current[-1].note(event, arguments)

    sys.addaudithook(hear)
    if hasattr(os, "register_at_fork"):  # no one asks a loader's worker
        os.register_at_fork(after_in_child=current.clear)


@contextmanager
def watching(task: Any) -> Iterator[None]:
    opened, load_data = Opened(), task.load_data

    @wraps(load_data)
    def watched(*arguments: Any) -> Any:
        opened.is_loading = True
        try:
            return load_data(*arguments)
        finally:
            opened.is_loading = False

    listen()
    task.load_data = watched
    current.append(opened)
    try:
        yield
    finally:
        current.pop()


def take() -> Opened:
    """What was opened since the last call."""
    now = current[-1] if current else Opened()
    taken = Opened(now.loaded, now.read, now.written, now.since)
    now.loaded, now.read, now.written = set(), set(), set()
    return taken
