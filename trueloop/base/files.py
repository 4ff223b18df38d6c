"""Hashing files, and writing them whole or not at all."""

import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

MOST_REREAD_BYTES = 1 << 23
FILE_COST_BYTES = 1 << 14  # opening a file takes about as long as hashing this much
CLOCK_TICK_NS = 10**9  # a second change this soon after the first may leave the stamp as it is


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cache_folder() -> Path:
    """Only its owner may read it, since it holds their data."""
    try:
        folder = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "trueloop").expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    except (RuntimeError, OSError) as error:  # the first where there is no home folder
        raise OSError(f"there is no place for a cache ({error}); set XDG_CACHE_HOME to a folder") from None
    return folder


def stamp(path: Path) -> tuple[int, ...]:
    """It changes whenever the file does. Unlike the time of modification, that of change cannot be set back."""
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def kept_checksum(path: Path) -> str:
    """A process reads the file again only once its stamp has changed."""
    found = stamp(path)
    return checksum_by_stamp(path, found) if time.time_ns() - found[-1] > CLOCK_TICK_NS else checksum(path)


@lru_cache(maxsize=1024)
def checksum_by_stamp(path: Path, _: tuple[int, ...]) -> str:
    return checksum(path)


def checksums(paths: Sequence[Path]) -> list[str]:
    """Of inputs. Those that are slow to read are read once, and then known by their stamps."""
    stamps = [stamp(path) for path in paths]
    settled = all(time.time_ns() - changed > CLOCK_TICK_NS for *_, changed in stamps)
    if settled and sum(size + FILE_COST_BYTES for _, size, *_ in stamps) > MOST_REREAD_BYTES:
        with suppress(OSError, ValueError):  # without a cache, they are read each time
            note = cache_folder() / "checksums" / digest([os.path.abspath(path) for path in paths], stamps)
            if not note.exists():
                write_json(note, list(map(checksum, paths)))
            return read_json(note)
    return list(map(checksum, paths))


def digest(*things: Any) -> str:
    """A short hash of values, and of the content of files."""
    hashed = hashlib.sha256()
    for thing in things:
        hashed.update(repr(checksums([thing])[0] if isinstance(thing, Path) else thing).encode())
    return hashed.hexdigest()[:16]


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.draft")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a draft to write. It takes the place of `path` only once it is whole and on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        draft.touch()
        mode = draft.stat().st_mode  # the umask's, which safetensors would narrow to 0600
        yield draft
        draft.chmod(mode)
        with draft.open("r+b") as file:  # Windows syncs only a file that is open for writing
            os.fsync(file)
        draft.replace(path)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(value, indent=2, default=str) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged, or is not JSON: {error}") from error
