"""The settings that --branch and --replay take from a run."""

import re
from pathlib import Path
from typing import Any, get_origin

from trueloop.base import run_files, secrets
from trueloop.config import flags
from trueloop.messages import flag

OF_ONE_COMMAND = {"out", "config", "restart", "allow_edits", "check", "replay", "evaluate", "predict", "use"}
OF_ONE_COMMAND |= {"stop_at", "max_minutes", "profile", "wandb_name", "wandb_upload"}


def branch_point(text: str) -> tuple[Path, int]:
    match = re.fullmatch(r"(.+)@(\d+)", text)
    if not match:
        raise ValueError(f"--branch takes a run folder and an update, such as runs/a@200, not {text}")
    return Path(match[1]).expanduser(), int(match[2])


def parent_of(words: flags.Words) -> Path | None:
    """The run whose settings the command starts from, if it names one. A branch that has begun has its own."""
    out, branch = (" ".join(words.get(name, [[]])[-1]) for name in ("out", "branch"))
    began = bool(out and run_files.began_in(Path(out)))
    if "replay" in words and began:
        return Path(out)
    if not (re.search(r"@\d+$", branch) and run_files.began_in(parent := branch_point(branch)[0])):
        began = began and "origin" in run_files.read_config(Path(out))  # whose parent may be gone
        return Path(out) if branch and began else None
    return Path(out) if began and "restart" not in words else parent


def inherited(stored: dict[str, Any], kinds: dict[str, Any], own: set[str], given: dict[str, Any]) -> dict[str, Any]:
    settings = {}
    for name, value in stored["settings"].items():
        is_masked = secrets.is_masked(name, value)
        if name in kinds and name not in OF_ONE_COMMAND - own and not (is_masked and value == secrets.MASK):
            if is_masked and name not in given:
                raise ValueError(f"{flag(name)} held a secret, which the run did not keep; give it again")
            settings[name] = as_declared(value, kinds[name])
    return settings


def as_declared(value: Any, kind: Any) -> Any:
    """JSON has no tuples and no paths."""
    members = list(flags.members(kind))
    if isinstance(value, list) and any(get_origin(member) is tuple for member in members):
        return tuple(value)
    return Path(value) if isinstance(value, str) and members == [Path] else value


def given_then(stored: dict[str, Any], settings: dict[str, Any], defaults: dict[str, Any]) -> set[str]:
    """The names that the run's own command gave. An older run has no record, but its values tell nearly all."""
    differing = [name for name, value in settings.items() if value != defaults.get(name)]
    return settings.keys() & stored.get("given", differing)
