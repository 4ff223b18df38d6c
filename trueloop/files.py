"""Hashing files, and writing them whole or not at all."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*things: Any) -> str:
    """A short hash of values, and of the content of files."""
    hashed = hashlib.sha256()
    for thing in things:
        hashed.update(repr(checksum(thing) if isinstance(thing, Path) else thing).encode())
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
