"""A run's inputs, known by their content: what its settings name, and the other files that load_data reads."""

import os
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from trueloop.base import opened
from trueloop.base.files import checksums, digest, stamp
from trueloop.config.invocation import out_of
from trueloop.messages import flag
from trueloop.processes import gather, here
from trueloop.rules.folder import FolderRules
from trueloop.settings import Settings
from trueloop.storage import input_files
from trueloop.storage.input_files import LIKE_AN_OUTPUT, UNSEEN, files_in, within

MOST_TIME_SHARE = 0.01  # that is spent on looking for changes in mid-run


class Watched:
    """Files as they were at the start."""

    def __init__(self, files: list[Path]) -> None:
        self.stamps = {path: stamp(path) for path in files}
        self.sums = dict(zip(files, checksums(files), strict=True))

    def record(self) -> dict[str, str]:
        return {path.as_posix(): content[:16] for path, content in self.sums.items()}

    def changed(self) -> list[Path]:
        return [path for path in self.sums if not self.is_unchanged(path)]

    def is_unchanged(self, path: Path) -> bool:
        try:
            if (now := stamp(path)) != self.stamps[path] and checksums([path])[0] != self.sums[path]:
                return False
        except OSError:
            return False
        self.stamps[path] = now
        return True


class Named:
    """What one setting names, without the files in it that the run writes."""

    def __init__(self, roots: list[Path], out: Path, outputs: Iterable[str] = ()) -> None:
        self.outputs = set(outputs)
        self.roots = [(root, Watched(list(files_in(root, out, self.outputs)))) for root in roots]

    def leave_out(self, written: Collection[str]) -> None:
        for root, files in self.roots:
            for name in within(root, written) if root.is_dir() else ():
                if not (root / name in files.sums and UNSEEN.search(name)):  # which may have been read
                    self.outputs.add(name)
                    files.sums.pop(root / name, None)

    def has_changed(self) -> bool:
        return any(files.changed() for _, files in self.roots)

    def content(self) -> str:
        names = [[path.relative_to(root).as_posix() for path in files.sums] for root, files in self.roots]
        return digest(names, [list(files.sums.values()) for _, files in self.roots])


def content_of(roots: list[Path], out: Path, saved: dict[str, Any], name: str) -> str:
    """To compare with what the run with the config.json `saved` has recorded for a setting."""
    return Named(roots, out, saved.get("outputs", {}).get(name, ())).content()


def opened_by_all() -> opened.Opened:
    own, *others = gather(opened.take())
    for other in others:
        own.loaded |= other.loaded
        own.read |= other.read
        own.written |= other.written
    return own


class Inputs:
    """The main process looks at them for all. `earlier` is the config.json of a run that goes on."""

    def __init__(self, cfg: Settings, earlier: dict[str, Any]) -> None:
        self.out, self.spares_outputs = out_of(cfg), FolderRules.of(cfg).outputs_are_no_inputs
        seen = opened_by_all()
        named = input_files.named_by(cfg) if here.rank == 0 else {}
        self.unread_folders: dict[str, list[Path]] = {}
        if "inputs" in earlier:
            chosen = {"data", *earlier["inputs"]}
        else:
            chosen, self.unread_folders = input_files.choose(named, seen, cfg)
        outputs = earlier.get("outputs", {})
        self.named = {name: Named(named[name], self.out, outputs.get(name, ())) for name in named if name in chosen}
        self.loaded = seen.loaded
        self.leave_out(seen.written - seen.read)
        self.unread_files = {  # as far as was seen, so they may yet turn out to be outputs
            name
            for name in self.named.keys() - {"data", "init_from"}
            if all(root.is_file() and not within(root, seen.read) for root in named[name])
        }
        listed = [(root, files.sums) for each in self.named.values() for root, files in each.roots]
        before = earlier.get("files_read", {})
        self.others = Watched(input_files.read_besides(listed, seen, cfg, before) if here.rank == 0 else [])
        self.next_look = 0.0
        opened.take()  # which are our own reads

    def record(self) -> dict[str, Any]:
        """For config.json."""
        return {
            "inputs": {name: each.content() for name, each in self.named.items()},
            "outputs": {name: sorted(each.outputs) for name, each in self.named.items() if each.outputs},
            "files_read": self.others.record(),
        }

    def leave_out(self, written: set[str]) -> None:
        for each in self.named.values() if self.spares_outputs else ():
            each.leave_out(written)

    def require_unchanged(self, thorough: bool) -> bool:
        """Rows may be read at any time, so a change would mix two kinds of data. Returns whether `record` differs."""
        before, seen = self.outline(), opened_by_all()
        self.leave_out(seen.written - self.loaded)
        for name, roots in list(self.unread_folders.items()):  # a stream reads only once it trains
            if any(within(root, seen.written) for root in roots):
                del self.unread_folders[name]
            elif any(within(root, seen.read) for root in roots):
                self.named[name] = Named(self.unread_folders.pop(name), self.out)
        for name in list(self.unread_files):
            is_written = any(within(root, seen.written) for root, _ in self.named[name].roots)
            if is_written or (LIKE_AN_OUTPUT.search(name) and self.named[name].has_changed()):
                self.release(name)
        if changed := gather(self.changed(thorough))[0]:
            advice = "put it back, and run this again to go on from the last checkpoint"
            raise ValueError(f"the data of {changed[0]} changed while the run was training; {advice}")
        return self.outline() != before

    def release_exports(self) -> None:
        """What has changed in the moment of the task's `export` is that function's work, whoever opened it."""
        for name in [name for name in self.unread_files if self.named[name].has_changed()]:
            self.release(name)
        self.leave_out(opened.take().written - self.loaded)

    def release(self, name: str) -> None:
        self.unread_files.remove(name)
        del self.named[name]

    def outline(self) -> dict[str, int]:
        return {name: len(each.outputs) for name, each in self.named.items()}

    def changed(self, thorough: bool) -> list[str]:
        start = time.monotonic()
        if start < self.next_look and not thorough:
            return []
        found = [flag(name) for name, each in self.named.items() if name != "init_from" and each.has_changed()]
        found += [str(path) for path in self.others.changed() if os.path.exists(path)]
        self.next_look = start + (time.monotonic() - start) / MOST_TIME_SHARE
        return found


def changed_files(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Of two records of the files that load_data read. One that has moved is followed by its name."""
    moved: dict[str, set[str]] = {}
    for path in now.keys() - before.keys():
        moved.setdefault(os.path.basename(path), set()).add(now[path])
    found = {path: {now[path]} if path in now else moved.get(os.path.basename(path)) for path in before}
    return [path for path, contents in found.items() if contents and before[path] not in contents]


def changed_since(saved: dict[str, Any], cfg: Settings) -> list[str]:
    """For a run that is scored: of the files that its load_data has just read."""
    seen, before = opened_by_all(), saved.get("files_read", {})
    files = input_files.read_besides([], seen, cfg, {}) if before and here.rank == 0 else []
    return gather(changed_files(before, Watched(files).record()))[0]
