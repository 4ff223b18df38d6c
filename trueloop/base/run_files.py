"""Which files of a run folder are the run's own. All that is deleted there goes through this module."""

import csv
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from trueloop.base import small_files
from trueloop.base.files import draft_of, read_json
from trueloop.messages import require
from trueloop.rules import FORMAT

OWN = re.compile(  # paths within the folder, and all that is below them
    r"config\.json|history\.csv|summary\.json|model\.txt|best|final|previews|profile|tensorboard|(wandb|mlflow)-id"
    r"|train(-rank\d+)?\.log|checkpoints/step-\d{8}|source/(.+-[0-9a-f]{8}\.py\.txt|(config|(first-)?meta)(-copy)?\.json)"
)
MOVING = ".old.moving"  # where --restart gathers the old run's files
OWN_DRAFT = re.compile(  # see files.replacing
    r"\.[0-9a-f]{16}\.draft|\.old\.draft|checkpoints/\.step-\d{8}(\.\d+)?\.draft"
    rf"|(\.({OWN.pattern})|(best|final|previews|source)/\..+)\.\d+\.draft"
)


def is_own(out: Path, path: Path) -> bool:
    """Whether `path` is one of the files of the run in `out`. A link may lead to such a file, or be one."""
    as_written = has_own_name(Path(os.path.abspath(out)), Path(os.path.abspath(path)))
    return as_written or has_own_name(Path(out).resolve(), Path(path).resolve())


def has_own_name(out: Path, path: Path) -> bool:
    inside = [place.relative_to(out).as_posix() for place in (path, *path.parents) if out in place.parents]
    return any(OWN.fullmatch(name) or name in ("STOP", ".lock") for name in inside)


def entries(out: Path, pattern: re.Pattern) -> list[Path]:
    below = [path for name in ("checkpoints", "best", "final", "previews", "source") for path in out.glob(f"{name}/*")]
    return sorted(path for path in [*out.glob("*"), *below] if pattern.fullmatch(path.relative_to(out).as_posix()))


def remove(out: Path, path: Path) -> None:
    is_draft = OWN_DRAFT.fullmatch(path.relative_to(out).as_posix())
    if not (is_draft or is_own(out, path)):
        raise RuntimeError(f"{path} is not the run's own, and so is not removed")
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path if is_draft else path.rename(draft_of(path)))  # so that a kill leaves no half of it
    else:
        path.unlink(missing_ok=True)


def remove_all(out: Path) -> None:
    """And the folder, unless the user has files there."""
    for path in [*entries(out, OWN), out / ".lock"]:
        remove(out, path)
    for folder in (out / "checkpoints", out / "source", out):
        with suppress(OSError):
            folder.rmdir()


def look_again(path: Path) -> None:
    """NFS remembers for a minute that a name was missing, unless its folder is opened again. See nfs(5)."""
    for folder in reversed(path.resolve().parents):
        with suppress(OSError):  # it may be missing, or not ours to list
            os.scandir(folder).close()


def checkpoints(out: Path) -> list[Path]:
    """The newest first."""
    return sorted(out.glob("checkpoints/step-" + "[0-9]" * 8), reverse=True)


def checkpoint_at(out: Path, step: int) -> Path:
    return out / "checkpoints" / f"step-{step:08d}"


def list_of_steps(out: Path) -> str:
    """Those that have a checkpoint, for a message."""
    return ", ".join(str(step_of(each)) for each in reversed(checkpoints(out)))


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def holds_work(out: Path) -> bool:
    return bool(checkpoints(out)) or (out / "best").exists() or (out / "final").exists()


def is_config(saved: Any) -> bool:
    """A run's config.json, and not another program's."""
    return isinstance(saved, dict) and {"format_version", "shaping"} <= saved.keys()


def read_config(out: Path) -> dict[str, Any]:
    saved = small_files.read(out, "config.json")
    if saved is None and (out / "config.json").is_file():
        read_json(out / "config.json")  # which names the damage
    require(is_config(saved), f"{out} is not a run folder; check --out")
    is_known = saved["format_version"] in range(1, FORMAT + 1)
    require(is_known, f"{out} has an unknown format; use the train.py that wrote it")
    return saved


def began_in(out: Path) -> int | None:
    """The format in which the folder's run began; None if it holds no run's work."""
    with suppress(ValueError):  # `claim` names the cause
        return read_config(out).get("began_in_format", 1) if holds_work(out) and not (out / MOVING).exists() else None
    return None


def read_history(out: Path) -> dict[str, dict[int, float]]:
    """By name and step."""
    history: dict[str, dict[int, float]] = {}
    path = out / "history.csv"
    lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True) if path.exists() else []
    whole = [line for line in lines[1:] if line.endswith("\n")]  # the run may be writing the last one
    for line in whole:
        with suppress(ValueError, csv.Error):  # a damaged row
            [(step, name, value)] = csv.reader([line])
            point = {int(step): float(value)}
            history.setdefault(name, {}).update(point)
    return history
